"""The Python effects of a captured call, which a program would not repeat."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import torch

from torchwick.errors import Location, Unsupported
from torchwick.frontend.objects.effect_names import described, entry_of
from torchwick.frontend.objects.heap import Effect
from torchwick.frontend.values import MISSING, is_atom, same_atom
from torchwick.frontend.vm.interpreter import Interpreter
from torchwick.runtime.patterns import attributes_of, pattern_of

_REMEDY = "Take that out of the model. State can be kept in a buffer, and updated in place with .copy_()."


def require_no_effects(vm: Interpreter, arguments: Any) -> None:
    """Warnings and logging happen while it is exported. What is done to the arguments is judged by its outcome."""
    for variable, token in vm.context.items():
        raise refusal(f"sets the context variable `{variable.name}`", token.location)
    ours = set(map(id, _containers_in(arguments)))
    effects = vm.heap.lasting_effects()
    last_writes = {entry: effect for effect in effects if (entry := entry_of(effect))}
    for effect in effects:
        target = effect.args[0] if effect.args else None
        entry = entry_of(effect)
        is_message = vm.heap.is_message(effect) or isinstance(target, logging.Logger)
        if not (is_message or id(target) in ours or (entry and _restores(vm, last_writes[entry]))):
            raise refusal(described(vm.heap, effect), vm.heap.location_of(effect))


def changed_argument(vm: Interpreter, arguments: Any) -> Unsupported:
    """For a call that does more to a container among its arguments than a program can."""
    ours = set(map(id, _containers_in(arguments)))
    changes = [effect for effect in vm.heap.lasting_effects() if effect.args and id(effect.args[0]) in ours]
    others = (each for each in changes if not (entry_of(each) and isinstance(each.args[-1], torch.Tensor)))
    effect = next(others, changes[-1])
    cause = (
        f"{described(vm.heap, effect)}, a container among its arguments, by more than replacing tensors or adding keys"
    )
    return refusal(cause, vm.heap.location_of(effect), "Make the container inside the call, and return it.")


def refusal(effect: str, location: Location | None, remedy: str = _REMEDY) -> Unsupported:
    reason = Unsupported(f"it {effect}, which a program would not repeat", remedy)
    reason.location = location
    return reason


def _containers_in(arguments: Any) -> Iterator[Any]:
    seen: list[Any] = []
    pattern_of(arguments, lambda part: seen.append(part))
    for part in seen:
        if not (isinstance(part, torch.Tensor) or callable(part) or is_atom(part)):
            yield from (part, getattr(part, "__dict__", part)) if attributes_of(part) else [part]


def _restores(vm: Interpreter, write: Effect) -> bool:
    table, key, last = (*write.args, MISSING)[:3]
    first = dict.get(table, key, MISSING)
    tracked = vm.heap.tracked(last)
    return (tracked.value if tracked else last) is first or (is_atom(last) and same_atom(last, first))
