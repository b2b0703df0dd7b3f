"""Strings that show a tensor or a varying number. They are made after the graph has run, if they are needed at all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend import numbers, tensors
from torchwick.frontend.plain import snapshot
from torchwick.frontend.values import Later, is_atom

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


def as_it_is_now(vm: Interpreter, value: Any) -> Any:
    """A copy that can be shown later, whatever happens to the value meanwhile."""

    def leaf(part: Any) -> Any:
        if type(part) is FakeTensor and vm.classes.type_of(part) is torch.Tensor and not part.requires_grad:
            return tensors.recorded(vm, part.clone)
        if type(part) is Later or numbers.is_varying(part):
            return part
        raise Unsupported(
            f"the text of a `{vm.classes.type_of(part).__name__}` cannot be put off until the graph has run"
        )

    return snapshot(vm, value, leaf)


def formatted(vm: Interpreter, value: Any, spec: Any) -> Any:
    if vm.plan.defers_text and not is_atom(value) and _can_be_put_off(value):
        return Later(format, as_it_is_now(vm, value), spec)
    return vm.call(format, value, spec)


def _can_be_put_off(value: Any) -> bool:
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return all(map(_can_be_put_off, value))
    return is_atom(value) or numbers.is_varying(value) or type(value) in (FakeTensor, Later)


def joined(parts: list[Any]) -> Any:
    return Later(str.join, "", tuple(parts)) if Later in map(type, parts) else "".join(parts)
