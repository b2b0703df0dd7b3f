"""A subgraph repeats only tensor ops, so the Python that it was captured from must have no other effect.

What is undone before its end is no effect.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torchwick.errors import Location, Unsupported
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.control_flow.snapshots import Snapshot, objects_from, path_to
from torchwick.frontend.objects.changes import is_same_value
from torchwick.frontend.objects.effect_names import described
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.values import Raised
from torchwick.host import torch_private


@contextlib.contextmanager
def in_subgraph(vm: PathRunner, roots: list[Any]) -> Iterator[Snapshot]:
    """Interprets from inside a control-flow operator. Gives the new objects that `roots` reach, as they were."""
    with torch_private.modes_set_aside(1):
        if vm.dispatcher.route.tracing is vm.tracing:  # the operator was decided, and runs the function in line
            yield Snapshot(vm, ())
            return
        if torch_private.transforms_active():
            raise Unsupported(
                "a branch or a loop on a tensor is inside a transform of `torch.func`", "Use torch.where."
            )
        before, modes = Snapshot(vm, with_effects(vm, roots)), _modes(vm)
        with vm.heap.watching(takes_back=True) as changes:
            try:
                yield before
            except Raised as raised:
                raise Unsupported(f"a branch or a loop raises {type(raised.error).__name__}") from None
            for effect in vm.heap.not_undone(changes):
                if not (vm.plan.is_exported and vm.heap.is_message(effect)):  # a program neither logs nor warns
                    raise _refusal(described(vm.heap, effect), vm.heap.location_of(effect))
        for place, old in before.overwritten():
            if is_same_value(place.get(), old):
                place.set(old)
        for value in before.changed():
            raise _refusal(f"changes {path_to(vm, value)}", changes.locations.get(id(value)))
        for mode in (mode for mode, state in _modes(vm).items() if state != modes[mode]):
            raise _refusal(f"leaves {mode} changed", None)


def _refusal(effect: str, location: Location | None) -> Unsupported:
    reason = Unsupported(f"a branch or a loop has a side effect in Python: it {effect}", "Return the value instead.")
    reason.location = location
    return reason


def _modes(vm: PathRunner) -> dict[str, Any]:
    return {
        "the grad mode": torch.is_grad_enabled(),
        "autocast": torch_private.any_autocast_enabled(),
        "a context variable": dict(vm.context),
    }


def with_effects(vm: PathRunner, roots: list[Any]) -> list[Any]:
    """A new object may also be reached through an older one, or a context variable, that it was put in."""
    return [*roots, *((effect.args, effect.kwargs) for effect in vm.heap.effects), *vm.context.values()]


def reaches(vm: PathRunner, roots: list[Any], wanted: Any) -> bool:
    """Whether a new object can be found from `roots`. Any generator counts."""
    return any(value is wanted or type(value) is Generator for value, _ in objects_from(vm, with_effects(vm, roots)))
