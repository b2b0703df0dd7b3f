"""The dispatcher, which hands each op to a stack of layers."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from torchwick import torch_private
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.schema import behaviour
from torchwick.errors import Unsupported
from torchwick.ir.graph import map_leaves
from torchwick.ops.table import aten

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Layer(Protocol):
    """Does one job to a call, and passes it to the layer below."""

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any: ...


class Dispatcher(torch_private.DispatchMode):
    """While it is entered, every ATen call on this thread goes to `top`, with fakes for all its tensors."""

    def __init__(self, top: Layer) -> None:
        self.top = top

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten":
            raise Unsupported(f"`{op}` is not an ATen operator, so its effects are unknown")
        if behaviour(op).is_composite:
            with self:
                return torch_private.call_composite(op, args, kwargs)
        if op is aten.lift_fresh.default:  # a literal, which each run must get its own copy of
            op = aten.lift_fresh_copy.default
        return self.top.handle(op, *map_leaves(torch.Tensor, _as_fake, (args, kwargs)))


def _as_fake(tensor: torch.Tensor) -> FakeTensor:
    """The only real tensors that get this far are those that PyTorch made from Python numbers."""
    return tensor if isinstance(tensor, FakeTensor) else FakeTensor.of_constant(tensor)
