"""The few ops that ATen lacks. Offsets in them count from their first operand, not from the start of its storage."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick.errors import GuardFailed
from torchwick.host import torch_private
from torchwick.ir.graph import leaves
from torchwick.ir.scalar import Scalar
from torchwick.ir.types import Size, TensorType
from torchwick.ops.table import At, Call, Kind, Operand, aten, composite, primitive, require
from torchwick.ops.views import alias, view


class Interceptor(torch_private.DispatchMode):
    """A dispatch mode that can also be given primitives, which never pass through PyTorch's dispatcher."""

    takes_every_op = False

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class PrimitiveOp:
    """An op defined by a Python function, which is also how it runs on PyTorch's kernels.

    When a graph is captured again, an op that is not `opaque` gives way to the ATen ops that it runs.
    """

    with_autograd: Callable[..., Any] | None = None  # records an opaque op for autograd, which cannot see into it

    def __init__(self, run: Callable[..., Any], name: str | None = None, *, opaque: bool = False) -> None:
        self.run = run
        self.opaque = opaque
        self.name = name or f"torchwick.{run.__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for mode in torch_private.dispatch_modes():
            if isinstance(mode, Interceptor) and (self.opaque or mode.takes_every_op):
                if self.with_autograd is not None and needs_autograd(args):
                    return self.with_autograd(*args, **kwargs)
                return mode.call(self, *args, **kwargs)
        return self.run(*args, **kwargs)

    def __repr__(self) -> str:
        return self.name


opaque_op = functools.partial(PrimitiveOp, opaque=True)


def only_native(*args: Any) -> Any:
    raise AssertionError("this op exists only in native code")


@PrimitiveOp
def data(x: torch.Tensor) -> torch.Tensor:
    """`x.data`: unlike `detach`, it hides writes from autograd's version counter."""
    return x.data


@PrimitiveOp
def leaf(x: torch.Tensor) -> torch.Tensor:
    """What `x` is after `x.requires_grad_()`."""
    return x.detach().requires_grad_()


@PrimitiveOp
def window(x: torch.Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> torch.Tensor:
    """Any chain of views of `x`, as one."""
    return x.as_strided(shape, strides, x.storage_offset() + offset)


@PrimitiveOp
def overwrite(x: torch.Tensor, source: torch.Tensor, strides: Sequence[Size], offset: Size) -> torch.Tensor:
    """A copy of `x`, with the same strides, in which one window holds `source`."""
    result = exact_copy(x)
    window(result, source.shape, strides, offset).copy_(source)
    return result


@PrimitiveOp
def convert(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype, copy=True)


@PrimitiveOp
def move(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    return x.to(device, copy=True)


@PrimitiveOp
def custom_function(cls: Any, result: Any, *args: Any) -> Any:
    """A `torch.autograd.Function`. If its forward is in the graph too, that `result` serves unless gradients flow."""
    return cls.apply(*args) if result is None or needs_autograd(args) else result


@PrimitiveOp
def recurrent_layer_for_training(*args: Any) -> Any:
    """The kernel makes the workspace that its backward needs only while gradients are on."""
    with torch.enable_grad(), torch_private.below_autograd():
        return aten.mkldnn_rnn_layer.default(*args)


def needs_autograd(arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in leaves(torch.Tensor, arguments))


def write_back(target: torch.Tensor, contents: torch.Tensor) -> None:
    """A leaf that takes gradients can only have been written with them off."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not (target.requires_grad and target.grad_fn is None)):
        target.copy_(contents)


@PrimitiveOp
def values(x: torch.Tensor) -> Any:
    return x.tolist()


@opaque_op
def random_state() -> torch.Tensor:
    return torch.get_rng_state()


@opaque_op
def set_random_state(state: torch.Tensor) -> None:
    torch.set_rng_state(state)


@opaque_op
def check(holds: torch.Tensor) -> None:
    """Fails the whole graph, whose caller then lets eager raise the proper error."""
    if not holds:
        raise RuntimeError("a check on the data failed")


@PrimitiveOp
def choose(test: torch.Tensor, then: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
    """`where`, on a test of one element. Native code need not compute the side that is not taken."""
    return torch.where(test, then, otherwise)


@opaque_op
def expect(value: Any, read: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Python took `value` from a tensor while the graph was captured, and the rest of the graph depends on it."""
    found = read(*args, **kwargs)
    if found != value and repr(found) != repr(value):  # NaN is itself
        raise GuardFailed(
            f"the program read {reprlib.repr(value)} from a tensor, which now gives {reprlib.repr(found)}"
        )


@PrimitiveOp
def assume(holds: Any, condition: str) -> None:
    if not holds:
        raise GuardFailed(f"the graph assumes that {condition}")


def exact_copy(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


view(data, leaf)(alias)
view(window)(TensorType.viewed)


@primitive(overwrite, kind=Kind.EFFECT)
class Overwrite:
    @staticmethod
    def rule(call: Call, x: TensorType, *where: Any) -> TensorType:
        return x._replace(offset=0)


@primitive(choose, kind=Kind.GATHER)
class Choose:
    @staticmethod
    def rule(call: Call, test: TensorType, then: TensorType, otherwise: TensorType) -> TensorType:
        return then._replace(offset=0)

    @staticmethod
    def element(at: At, *operands: Operand) -> Scalar:
        return Scalar("choose", at.type.dtype, tuple(operand[at.point] for operand in operands), None)


@primitive(check, kind=Kind.EFFECT)
class DataCheck:
    @staticmethod
    def rule(call: Call, holds: TensorType) -> None:
        return None


@composite(expect)
def expect_natively(value: Any, read: Any, *args: Any, **kwargs: Any) -> None:
    require(read is aten._local_scalar_dense.default and type(value) in (bool, int))
    check((args[0] == value).view(()))
