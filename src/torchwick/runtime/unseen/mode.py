"""The function mode of `trace` and `make_graph`, for what only matters when a graph is recorded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchwick.dispatch import checks
from torchwick.dispatch.dispatcher import Dispatcher
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.tracing import Tracing
from torchwick.dispatch.watching import Watching, static_if_need_be
from torchwick.errors import NeedsData, Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import leaves
from torchwick.ir.symbolic import example_of, specialised
from torchwick.ir.symint import from_torch, type_of
from torchwick.ops import primitives
from torchwick.runtime.unseen.frames import Onlooker
from torchwick.runtime.unseen.text import is_only_printed

_TAKING_SIZES = ("tensor_split", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu")  # as second argument
_LONGEST_INDEX_TUPLE = 31  # PyTorch takes a list of up to so many tensors as a tuple of indices


class Recording(Watching):
    def __init__(self, dispatcher: Dispatcher, onlooker: Onlooker) -> None:
        super().__init__(dispatcher)
        self._onlooker = onlooker
        self.shown: set[str] = set()  # the text of tensors

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        try:
            self._onlooker.look_around()
            if name in _CASES and args and isinstance(args[0], Tensor):
                return _CASES[name](self, function, *args, **(kwargs or {}))
            if not self._dispatcher.route.keeps_composites:
                for tensor in _read_directly(name, args, kwargs or {}):
                    self._read_values(Tensor.tolist, tensor)
        except Unsupported as reason:
            raise reason.for_user() from None
        return super().__torch_function__(function, types, args, kwargs)

    @property
    def _tracing(self) -> Tracing:
        assert self._dispatcher.route.tracing is not None
        return self._dispatcher.route.tracing

    def _real(self, tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, FakeTensor):
            return tensor
        return None if self._tracing.is_subgraph else tensor.payload

    def _as_number(self, function: Any, tensor: Tensor) -> Any:
        """`torch.Tensor([a, b])` asks for these with the dispatcher turned off."""
        count = len(self._tracing.graph.nodes)
        number = static_if_need_be(function, (tensor,), {})
        if len(self._tracing.graph.nodes) == count:
            self._read_values(Tensor.tolist, tensor)
        return number

    def _storage_offset(self, function: Any, tensor: Tensor) -> Any:
        real = self._real(tensor)
        offset = from_torch(function(tensor if real is None or self._dispatcher.route.is_fake else real))
        self._tracing.record(checks.expect_offset, (tensor, offset), None)
        return offset if type(offset) is int else function(tensor)

    def _repr(self, function: Any, tensor: Tensor, **kwargs: Any) -> str:
        real = self._real(tensor)
        with torch_private.modes_set_aside():
            text: str = function(tensor, **kwargs) if real is None or real is tensor else repr(real)
        self.shown.add(text)
        return text

    def _format(self, function: Any, tensor: Tensor, spec: str) -> str:
        real = self._real(tensor)
        if not tensor.ndim and real is not None and is_only_printed():
            with torch_private.modes_set_aside():
                return format(real, spec)
        if not tensor.ndim and real is not tensor and spec:
            return format(specialised(from_torch(tensor.item())), spec)
        if real is tensor and not tensor.ndim:
            return str(function(tensor, spec))
        with torch_private.modes_set_aside():
            text: str = function(tensor if real is None else real, spec)
        self.shown.add(text)
        return text

    def _as_subclass(self, function: Any, tensor: Tensor, cls: type) -> Any:
        if isinstance(tensor, FakeTensor):
            raise Unsupported(f"a tensor becomes a `{cls.__name__}`, which cannot be recorded")
        return function(tensor, cls)

    def _pickle(self, function: Any, tensor: Tensor, protocol: int) -> Any:
        if isinstance(tensor, FakeTensor):
            raise NeedsData("pickle")
        return function(tensor, protocol)

    def _deep_copy(self, function: Any, tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
        """PyTorch's own copies the storage, out of the dispatcher's sight."""
        if tensor.layout is not torch.strided or not tensor.is_leaf:
            raise NeedsData("copy.deepcopy")
        real = self._real(tensor)
        memory = real.untyped_storage() if real is not None else tensor.memory  # type: ignore[attr-defined]
        is_shared = memo.setdefault((Recording, id(memory)), (memory, tensor))[1] is not tensor
        if is_shared or type_of(tensor).map_sizes(example_of).may_overlap:
            raise Unsupported("a deep copy would have elements that share memory", "Use .clone().")
        copy = primitives.exact_copy(tensor.detach()).requires_grad_(tensor.requires_grad)
        if isinstance(copy, FakeTensor) and isinstance(tensor, torch.nn.Parameter):
            torch_private.mark_as_parameter(copy)
        memo[id(tensor)] = copy
        return copy


def _read_directly(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors whose memory the call's C++ reads, to make sizes or a literal of what it finds."""
    if name in _TAKING_SIZES:
        given = [*args[1:2], *(value for key, value in kwargs.items() if key != "input")]
        return [tensor for tensor in given if isinstance(tensor, Tensor) and tensor.dtype == torch.int64]
    if name in ("__getitem__", "__setitem__"):
        is_one_index = type(args[1]) is list and len(args[1]) > _LONGEST_INDEX_TUPLE
        args = args[1] if type(args[1]) is tuple else args[1:2] if is_one_index else ()
    elif name != "new" and not name.startswith("sparse_"):
        return []
    return list(leaves(Tensor, [part for part in (*args, *kwargs.values()) if type(part) in (list, tuple)]))


_CASES: dict[str, Any] = {
    **dict.fromkeys(("__float__", "__int__", "__index__", "__complex__"), Recording._as_number),
    "storage_offset": Recording._storage_offset,
    "__repr__": Recording._repr,
    "__format__": Recording._format,
    "as_subclass": Recording._as_subclass,
    "__reduce_ex__": Recording._pickle,
    "__deepcopy__": Recording._deep_copy,
}
