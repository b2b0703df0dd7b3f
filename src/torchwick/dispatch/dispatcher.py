"""The dispatcher, which hands each op to a stack of layers."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchwick.dispatch import devices
from torchwick.dispatch.fake_tensor import FakeTensor, as_fake
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.schema import behaviour
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import map_leaves
from torchwick.ir.symint import TORCH_NUMBERS, for_torch, from_torch, type_of
from torchwick.ir.types import CPU
from torchwick.ops.primitives import Interceptor, needs_autograd
from torchwick.ops.table import aten

_CONVERTED = (torch.Tensor, torch.device, *TORCH_NUMBERS)
# C++ that cannot handle symbolic sizes asks for plain ones.
_STATIC_QUERIES = {aten.size.default: "shape", aten.stride.default: "strides"}
# Forward-mode autograd asks these of a tensor and its tangent.
_COMPARISONS: dict[Any, Any] = {
    aten.is_same_size.default: lambda a, b: a.shape == b.shape,
    aten._has_same_storage_numel.default: lambda a, b: a.offset + a.span == b.offset + b.span,
}
_KEEPING_ZERO = {aten.mul.Tensor: 2, aten.dot.default: 2, aten.div.Tensor: 1, aten._to_copy.default: 1}  # by operands
# What is left of these composites is what a graph should show: a conversion or nothing, and a read of a value.
_ALWAYS_OPENED = (aten.to, aten.type_as, aten.item, aten.is_nonzero)
# These read values only to validate them, which they may skip on fakes, or to make sizes that their result lacks.
_KEPT_WHOLE = (aten.cov, aten.corrcoef, aten.combinations, aten.ctc_loss, aten.one_hot)
PRIVATE_READERS: tuple[Any, ...] = (
    torch.cov,
    torch.corrcoef,
    torch.combinations,
    torch.ctc_loss,
    torch.nn.functional.ctc_loss,
    torch.nn.functional.one_hot,
    aten.one_hot,
    aten.one_hot.default,
)
PRIVATE_READERS += (torch.Tensor.cov, torch.Tensor.corrcoef)


class Layer(enum.Enum):
    """The stages that a call passes through, first to last. Each entry point uses some of them."""

    AUTOGRAD = enum.auto()
    FUNCTIONALIZE = enum.auto()
    TRACE = enum.auto()
    FAKE = enum.auto()
    BACKEND = enum.auto()


@dataclass(frozen=True)
class Route:
    """The way that calls take."""

    top: Handler
    layers: tuple[Layer, ...] = (Layer.FAKE,)
    tracing: Tracing | None = None
    keeps_composites: bool = False
    decompositions: dict[Any, Any] | None = None

    @property
    def is_fake(self) -> bool:
        return Layer.FAKE in self.layers


class Dispatcher(Interceptor):
    """While it is entered, every ATen call on this thread takes its route.

    `public`: the user called it up, so there is no slower path, and what cannot be handled is their error.
    """

    def __init__(self, route: Route, *, public: bool = False, takes_every_op: bool = False) -> None:
        self.route = route
        self.public = public
        self.takes_every_op = takes_every_op

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if op in _STATIC_QUERIES:
            return [int(number) for number in getattr(args[0].tensor_type, _STATIC_QUERIES[op])]
        if op in _COMPARISONS and self.route.is_fake:
            return _COMPARISONS[op](*map(type_of, args))
        if behaviour(op).is_composite and not self._keeps(op, args):
            with self:
                return torch_private.call_composite(op, args, kwargs)
        if op is aten.one_hot.default and len(args) == 1 and args[0].numel() and self.route.is_fake:
            with self:  # the labels then decide one size of the result, and not all of them
                args = args[0], args[0].max().item() + 1
        if op.namespace == "profiler" and self.public:
            return op(*args, **kwargs)
        if op is aten._to_copy.default and not isinstance(args[0], torch.Tensor):  # as `vmap` does to a Python number
            op, kwargs = aten.scalar_tensor.default, {"dtype": kwargs.get("dtype"), "device": CPU}
        if op is aten.lift_fresh.default:  # a literal, which each run must get its own copy of
            op = aten.lift_fresh_copy.default
        if self.route.is_fake and _gives_absent_gradient(op, args):
            zeros = aten.zeros.default, args, kwargs
            if op is not aten._efficientzerotensor.default:
                zeros = aten.zeros_like.default, (self._send(op, args, kwargs),), {}
            result = self._send(*zeros)
            result.memory.is_absent_gradient = True
            return result
        return self._send(op, args, kwargs)

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch_private.modes_set_aside(), torch_private.functions_disabled():
            return self._send(op, args, kwargs)

    def _keeps(self, op: Any, args: Args) -> bool:
        packet = op.overloadpacket
        if packet is aten.one_hot and type_of(args[0]).device != CPU:  # the op table covers no other device
            return self.route.keeps_composites
        return packet in _KEPT_WHOLE or (self.route.keeps_composites and packet not in _ALWAYS_OPENED)

    def _send(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            return for_torch(self.route.top.handle(op, *map_leaves(_CONVERTED, self._converted, (args, kwargs))))
        except Unsupported as reason:
            if self.public:
                raise reason.for_user() from reason.__cause__
            raise

    def _converted(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return as_fake(argument) if self.route.is_fake else argument
        return devices.from_cpp(argument) if isinstance(argument, torch.device) else from_torch(argument)

    @contextlib.contextmanager
    def rerouted(self, route: Route) -> Iterator[None]:
        outer = self.route
        self.route = route
        try:
            yield
        finally:
            self.route = outer


def _gives_absent_gradient(op: Any, args: Args) -> bool:
    """Autograd has a zero for a tangent that is absent. Unlike a real one, it stays zero when it meets infinity."""
    if op in _KEEPING_ZERO:
        return any(isinstance(x, FakeTensor) and x.memory.is_absent_gradient for x in args[: _KEEPING_ZERO[op]])
    return op is aten._efficientzerotensor.default


def callable_for_replay(op: Any) -> Any:
    """Autograd would open a composite that must stay whole, if the replay is being captured."""

    def call_whole(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if needs_autograd((args, kwargs)) else torch_private.below_autograd():
            return op(*args, **kwargs)

    return call_whole if getattr(op, "overloadpacket", None) in _KEPT_WHOLE else torch_private.fast_callable(op)


def innermost() -> Dispatcher | None:
    return next((mode for mode in torch_private.dispatch_modes() if isinstance(mode, Dispatcher)), None)
