"""Strings that show a tensor or a dynamic number. They are made after the graph has run, if they are needed at all."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.objects import numbers, tensors
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.plain import snapshot
from torchwick.frontend.values import LazyString, is_atom


def as_it_is_now(vm: ObjectSpace, value: Any) -> Any:
    """A copy that can be shown later, whatever happens to the value meanwhile."""

    def leaf(part: Any) -> Any:
        if type(part) is FakeTensor and vm.classes.type_of(part) is torch.Tensor and not part.requires_grad:
            return tensors.recorded(vm, part.clone)
        if type(part) is LazyString or numbers.is_dynamic(part):
            return part
        raise Unsupported(
            f"the text of a `{vm.classes.type_of(part).__name__}` cannot be put off until the graph has run"
        )

    return snapshot(vm, value, leaf)


def formatted(vm: ObjectSpace, value: Any, spec: Any) -> Any:
    if vm.plan.defers_text and not is_atom(value) and _can_be_put_off(value):
        return LazyString(format, as_it_is_now(vm, value), spec)
    return vm.call(format, value, spec)


def _can_be_put_off(value: Any) -> bool:
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return all(map(_can_be_put_off, value))
    return is_atom(value) or numbers.is_dynamic(value) or type(value) in (FakeTensor, LazyString)


def joined(parts: list[Any]) -> Any:
    return LazyString(str.join, "", tuple(parts)) if LazyString in map(type, parts) else "".join(parts)
