"""A subgraph repeats only tensor ops, so the Python that it was captured from must have no other effect."""

from __future__ import annotations

import contextlib
import gc
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from torchwick import torch_private
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend import numbers
from torchwick.frontend.generators import Generator
from torchwick.frontend.values import Raised, is_atom

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


@contextlib.contextmanager
def in_subgraph(vm: Interpreter, roots: list[Any]) -> Iterator[set[int]]:
    """Interprets from inside a control-flow operator. Gives the ids of the new objects that `roots` reach."""
    with torch_private.modes_set_aside(1):
        if vm.dispatcher.route.tracing is vm.tracing:  # the operator was decided, and runs the function in line
            yield set()
            return
        if torch_private.transforms_active():
            raise Unsupported(
                "a branch or a loop on a tensor is inside a transform of `torch.func`", "Use torch.where."
            )
        before, shared = list(_new_objects(vm, roots)), _shared_state(vm)
        try:
            yield {id(value) for value, _, _ in before}
        except Raised as raised:
            raise Unsupported(f"a branch or a loop raises {type(raised.error).__name__}") from None
        if _shared_state(vm) != shared or any(_state(value) != state for value, state, _ in before):
            raise Unsupported("a branch or a loop has a side effect in Python", "Return the value instead.")


def reaches(vm: Interpreter, roots: list[Any], wanted: Any) -> bool:
    """Whether a new object can be found from `roots`. Generators are not looked into, so any of them counts."""
    return any(value is wanted or type(value) is Generator for value, _, _ in _new_objects(vm, roots))


def _shared_state(vm: Interpreter) -> Any:
    return len(vm.heap.effects), torch.is_grad_enabled(), torch_private.any_autocast_enabled(), dict(vm.context)


def _state(value: Any) -> list[int]:
    if type(value) is Generator:
        return [value.resumptions]
    is_native = type(value).__module__ in ("builtins", "collections", "itertools")
    position = hash(repr(value)) if type(value).__name__ == "count" else 0
    return [position, operator.length_hint(value) if is_native else 0, *map(id, gc.get_referents(value))]


def _new_objects(vm: Interpreter, pending: list[Any]) -> Iterator[tuple[Any, list[int], list[Any]]]:
    """Each comes with its state, and with the parts that keep the ids in that valid."""
    pending = [*pending, *((effect.args, effect.kwargs) for effect in vm.heap.effects)]
    seen: dict[int, Any] = {id(vm): vm}
    while pending:
        value = pending.pop()
        is_inert = is_atom(value) or isinstance(value, FakeTensor) or numbers.is_varying(value)
        if not (id(value) in seen or is_inert or vm.heap.older(value)):
            seen[id(value)], parts = value, [] if type(value) is Generator else gc.get_referents(value)
            pending += parts
            yield value, _state(value), parts
