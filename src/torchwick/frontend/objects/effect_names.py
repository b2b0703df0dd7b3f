"""Says what an effect does, in the program's own names."""

from __future__ import annotations

import torch

from torchwick.frontend.objects.heap import Effect, Heap
from torchwick.frontend.values import name_of

_HIDDEN = ("", "model", "_buffers", "_parameters", "_modules", "__dict__")
_SWITCHES = {
    "set_grad_enabled": "leaves gradients switched",
    "_set_grad_enabled": "leaves gradients switched",
    "_set_autocast_state": "leaves autocast switched",
    "emit_record": "logs",
    "emit_warning": "warns",
    "id": "hooks a gradient",
}


def entry_of(effect: Effect) -> tuple[int, str] | None:
    """For a write to a dict by name, which is also how an attribute is set."""
    is_write = getattr(effect.function, "__name__", "") in ("__setitem__", "__delitem__") and len(effect.args) > 1
    if is_write and isinstance(effect.args[0], dict) and type(effect.args[1]) is str:
        return id(effect.args[0]), effect.args[1]
    return None


def described(heap: Heap, effect: Effect) -> str:
    """As in "changes `self.total`"."""
    if words := _SWITCHES.get(getattr(effect.function, "__name__", "")):
        return words
    tracked = heap.tracked(effect.args[0]) if effect.args else None
    if tracked is None or effect.function is print:
        return f"calls `{name_of(effect.function)}`"
    if isinstance(tracked.value, torch.Tensor):
        member = getattr(getattr(effect.function, "__self__", None), "__name__", "")
    else:
        member = (entry_of(effect) or (0, ""))[1]
    first, *rest = [*tracked.source.label.rpartition("__globals__.")[2].split("."), member]
    parts = [*([] if first in _HIDDEN else [first]), *(part for part in rest if part == "model" or part not in _HIDDEN)]
    return f"changes `{'.'.join(parts) or type(tracked.value).__name__}`"
