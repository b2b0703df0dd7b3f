"""The bottom layer when a trace runs for real."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from torchwick.dispatch import schema
from torchwick.dispatch.fake_tensor import FakeTensor, require_typed
from torchwick.dispatch.handler import Args, Kwargs
from torchwick.errors import calling_location, warn
from torchwick.host import torch_private
from torchwick.ir.graph import map_leaves
from torchwick.ir.symbolic import Scope, Symbolic, example_of
from torchwick.ir.types import TensorType
from torchwick.ops.table import aten


class Computing:
    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(op, schema.TypedOp):
            return op(*args, **kwargs)
        with torch.no_grad():  # its results must be objects of their own, even if a branch returns its operand
            return map_leaves(torch.Tensor, aten.alias.default, op.run(*args))


class Measuring:
    """Runs each op on payloads, and gives every size and stride of its results a symbol of its own.

    So the graph needs no shape rules, and assumes nothing about sizes but what Python did with them.
    """

    def __init__(self, below: Computing) -> None:
        self.below = below
        self.scope: Scope
        self._made: list[weakref.ref[FakeTensor]] = []

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        about = schema.behaviour(op)
        if getattr(op, "overloadpacket", None) in schema.RESIZING:
            cause = f"`{op}` changes a tensor's size in place, and any new elements are uninitialised"
            warn(cause, calling_location(), "It is replayed as it is, on PyTorch's kernels. Prefer an out-of-place op.")
        result = self.below.handle(op, *map_leaves((FakeTensor, Symbolic), _value, (args, kwargs)))
        if op is aten._local_scalar_dense.default and type(result) in (int, float):
            return self.scope.symbol(result)
        for target in schema.written_arguments(op, args, kwargs):
            if isinstance(target, FakeTensor) and (about.changes_metadata or "out" in kwargs):
                target.retype(self._measured(_value(target)))
        return schema.with_written_results(op, args, kwargs, map_leaves(torch.Tensor, self.wrap, result))

    def wrap(self, tensor: torch.Tensor) -> torch.Tensor:
        require_typed(tensor)
        if tensor.layout != torch.strided:
            return tensor
        fake = FakeTensor.of_type(self._measured(tensor))
        fake.payload = tensor
        self._made.append(weakref.ref(fake))
        return fake

    def _measured(self, tensor: torch.Tensor) -> TensorType:
        return TensorType.of(tensor).map_sizes(lambda size: self.scope.symbol(size, low=0))._replace(offset=0)

    def unwrap_survivors(self) -> None:
        """Turns each fake that the program has kept into the real tensor, in place."""
        for fake in [fake for reference in self._made if (fake := reference()) is not None]:
            torch_private.swap_contents(fake, _value(fake).detach())
            vars(fake).clear()
            fake.__class__ = torch.Tensor  # type: ignore[assignment]


def _value(argument: Any) -> Any:
    if isinstance(argument, FakeTensor):
        return argument if argument.payload is None else argument.payload
    return example_of(argument)
