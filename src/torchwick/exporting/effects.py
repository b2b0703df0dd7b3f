"""The Python effects of a captured call, which a program would not repeat."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import torch

from torchwick.errors import Unsupported
from torchwick.frontend.library import deferred
from torchwick.frontend.objects.heap import Effect
from torchwick.frontend.values import MISSING, is_atom, name_of, same_atom
from torchwick.frontend.vm.interpreter import Interpreter
from torchwick.runtime.patterns import attributes_of, pattern_of

_REMEDY = "Take that out of the model. State can be kept in a buffer, and updated in place with .copy_()."
_HIDDEN = ("", "model", "_buffers", "_parameters", "_modules", "__dict__")


def require_no_effects(vm: Interpreter, arguments: Any) -> None:
    """Warnings and logging happen while it is exported. What is done to the arguments is judged by its outcome."""
    if vm.context:
        raise Unsupported("it sets a context variable, which a program would not repeat", _REMEDY)
    ours = set(map(id, _containers_in(arguments)))
    effects = vm.heap.lasting_effects()
    last_writes = {entry: effect for effect in effects if (entry := _entry_of(effect))}
    for effect in effects:
        target = effect.args[0] if effect.args else None
        entry = _entry_of(effect)
        is_message = effect.function is deferred.emit_warning or isinstance(target, logging.Logger)
        if not (is_message or id(target) in ours or (entry and _restores(vm, last_writes[entry]))):
            raise Unsupported(f"it {_described(vm, effect)}, which a program would not repeat", _REMEDY)


def _containers_in(arguments: Any) -> Iterator[Any]:
    seen: list[Any] = []
    pattern_of(arguments, lambda part: seen.append(part))
    for part in seen:
        if not (isinstance(part, torch.Tensor) or callable(part) or is_atom(part)):
            yield from (part, getattr(part, "__dict__", part)) if attributes_of(part) else [part]


def _entry_of(effect: Effect) -> tuple[int, str] | None:
    """For a write to a dict by name, which is also how an attribute is set."""
    is_write = getattr(effect.function, "__name__", "") in ("__setitem__", "__delitem__") and len(effect.args) > 1
    if is_write and isinstance(effect.args[0], dict) and type(effect.args[1]) is str:
        return id(effect.args[0]), effect.args[1]
    return None


def _restores(vm: Interpreter, write: Effect) -> bool:
    table, key, last = (*write.args, MISSING)[:3]
    first = dict.get(table, key, MISSING)
    tracked = vm.heap.tracked(last)
    return (tracked.value if tracked else last) is first or (is_atom(last) and same_atom(last, first))


def _described(vm: Interpreter, effect: Effect) -> str:
    tracked = vm.heap.tracked(effect.args[0]) if effect.args else None
    if tracked is None or effect.function is print:
        return "hooks a gradient" if effect.function is id else f"calls `{name_of(effect.function)}`"
    if isinstance(tracked.value, torch.Tensor):
        member = getattr(getattr(effect.function, "__self__", None), "__name__", "")
    else:
        member = (_entry_of(effect) or (0, ""))[1]
    first, *rest = [*tracked.source.label.rpartition("__globals__.")[2].split("."), member]
    parts = [*([] if first in _HIDDEN else [first]), *(part for part in rest if part == "model" or part not in _HIDDEN)]
    return f"changes `{'.'.join(parts) or type(tracked.value).__name__}`"
