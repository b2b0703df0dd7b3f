"""Inference tensors, for a program that enters `torch.inference_mode` itself.

Its graph runs outside that mode, on ordinary tensors. So the results are converted, and the mode's rules checked here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchwick.dispatch import schema
from torchwick.dispatch.fake_tensor import FakeTensor, Memory
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.errors import Unsupported
from torchwick.frontend.guards.sources import Source
from torchwick.frontend.objects.heap import Heap, TrackedObject
from torchwick.ir.graph import leaves
from torchwick.ops.table import aten

# Autograd keeps none of their operands.
_SAVE_NOTHING = (aten.add, aten.add_, aten.sub, aten.sub_, aten.cat, aten.stack, aten.copy_)


class InferenceTensors:
    """A dispatch layer that notes the memory which is made in inference mode."""

    def __init__(self, below: Handler, heap: Heap, is_enabled: Callable[[], bool]) -> None:
        self.below = below
        self._heap = heap
        self._is_enabled = is_enabled
        self._made: set[Memory] = set()
        self._written: set[Memory] = set()  # of the caller's inference tensors

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        written = {fake.memory for fake in leaves(FakeTensor, schema.written_arguments(op, args, kwargs))}
        operands = list(leaves(FakeTensor, (args, kwargs)))
        if not self._is_enabled():
            self._require_allowed(op, operands, written)
            return self.below.handle(op, args, kwargs)
        result = self.below.handle(op, args, kwargs)
        self._made |= {fake.memory for fake in leaves(FakeTensor, result)} - {fake.memory for fake in operands}
        if written:
            given = {tracked.stand_in.memory for tracked in self._heap.inputs if tracked.value.is_inference()}
            self._written |= written & given
        return result

    def _require_allowed(self, op: Any, operands: list[FakeTensor], written: set[Memory]) -> None:
        """Where eager may raise, it runs the op itself."""
        if written & (self._made | self._written):
            raise Unsupported("an inference tensor is changed outside inference mode", "Change a clone of it.")
        is_tracked = torch.is_grad_enabled() and any(fake.requires_grad for fake in operands)
        if is_tracked and any(map(self.includes, operands)) and getattr(op, "overloadpacket", op) not in _SAVE_NOTHING:
            raise Unsupported("autograd may need to save an inference tensor", "Use a clone of it, or torch.no_grad.")

    def includes(self, value: Any) -> bool:
        return type(value) is FakeTensor and (value.memory in self._made or value.memory in self._written)

    def argument_source(self, tracked: TrackedObject) -> Source:
        """The graph may not write to an inference tensor, so it gets an ordinary one with the same memory."""
        is_written = tracked.stand_in.memory in self._written
        return self._heap.guards.applied(_alias, tracked.source) if is_written else tracked.source


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike a view, it is an inference tensor exactly if it is made in inference mode."""
    return tensor.new_empty(0).set_(tensor)  # type: ignore[call-overload, no-any-return]


def as_inference_tensor(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        alias = _alias(tensor)
        alias = alias.conj() if tensor.is_conj() else alias
        return tensor.clone() if tensor.is_neg() else alias
