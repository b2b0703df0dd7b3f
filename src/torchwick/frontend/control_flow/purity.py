"""A subgraph repeats only tensor ops, so the Python that it was captured from must have no other effect."""

from __future__ import annotations

import contextlib
import gc
import operator
from collections.abc import Iterator
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.values import Raised, is_atom
from torchwick.host import torch_private


@contextlib.contextmanager
def in_subgraph(vm: PathRunner, roots: list[Any]) -> Iterator[set[int]]:
    """Interprets from inside a control-flow operator. Gives the ids of the new objects that `roots` reach."""
    with torch_private.modes_set_aside(1):
        if vm.dispatcher.route.tracing is vm.tracing:  # the operator was decided, and runs the function in line
            yield set()
            return
        if torch_private.transforms_active():
            raise Unsupported(
                "a branch or a loop on a tensor is inside a transform of `torch.func`", "Use torch.where."
            )
        before = list(_new_objects(vm, roots))
        shared = _shared_state(vm)
        try:
            yield {id(value) for value, _, _ in before}
        except Raised as raised:
            raise Unsupported(f"a branch or a loop raises {type(raised.error).__name__}") from None
        if _shared_state(vm) != shared or any(_state(value) != state for value, state, _ in before):
            raise Unsupported("a branch or a loop has a side effect in Python", "Return the value instead.")


class Watch:
    """Notices a change to the objects of the call's own that some values hold."""

    def __init__(self, vm: PathRunner, values: list[Any]) -> None:
        self._before = list(_objects_from(vm, values))

    def has_changed(self) -> bool:
        return any(_state(value) != state for value, state, _ in self._before)


def reaches(vm: PathRunner, roots: list[Any], wanted: Any) -> bool:
    """Whether a new object can be found from `roots`. Generators are not looked into, so any of them counts."""
    return any(value is wanted or type(value) is Generator for value, _, _ in _new_objects(vm, roots))


def _shared_state(vm: PathRunner) -> Any:
    return len(vm.heap.effects), torch.is_grad_enabled(), torch_private.any_autocast_enabled(), dict(vm.context)


def _state(value: Any) -> list[int]:
    if type(value) is Generator:
        return [value.resumptions]
    is_native = type(value).__module__ in ("builtins", "collections", "itertools")
    position = hash(repr(value)) if type(value).__name__ == "count" else 0
    return [position, operator.length_hint(value) if is_native else 0, *map(id, gc.get_referents(value))]


def _new_objects(vm: PathRunner, pending: list[Any]) -> Iterator[tuple[Any, list[int], list[Any]]]:
    """Each comes with its state, and with the parts that keep the ids in that valid."""
    return _objects_from(vm, [*pending, *((effect.args, effect.kwargs) for effect in vm.heap.effects)])


def _objects_from(vm: PathRunner, pending: list[Any]) -> Iterator[tuple[Any, list[int], list[Any]]]:
    seen: dict[int, Any] = {id(vm): vm}
    while pending:
        value = pending.pop()
        is_inert = is_atom(value) or isinstance(value, FakeTensor) or numbers.is_dynamic(value)
        if not (id(value) in seen or is_inert or vm.heap.tracked(value)):
            seen[id(value)] = value
            parts = [] if type(value) is Generator else gc.get_referents(value)
            pending += parts
            yield value, _state(value), parts
