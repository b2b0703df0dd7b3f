"""The instructions of `match` statements. Those that take a subject apart give a tuple of its parts, or None."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchwick.frontend import attributes, protocols
from torchwick.frontend.frames import Frame
from torchwick.frontend.instructions import instruction
from torchwick.frontend.plain import as_key
from torchwick.frontend.values import MISSING, Raised, is_frozen_class

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

# Bits of a class's `__flags__`.
_KINDS = {"sequence": 1 << 5, "mapping": 1 << 6}
_MATCHES_ITSELF = 1 << 22  # as in `case int(number)`


def _has_flag(cls: type, flag: int) -> bool:
    return bool(vars(type)["__flags__"].__get__(cls) & flag)


@instruction
def match_kind(vm: Interpreter, frame: Frame, kind: str) -> None:
    cls = vm.classes.type_of(frame.stack[-1])
    # Registering a class with `Sequence` or `Mapping` changes its flags, and those of its subclasses.
    for ancestor in vm.classes.order(cls):
        if not is_frozen_class(ancestor) and vm.heap.older(ancestor):
            vm.heap.query(_has_flag, ancestor, _KINDS[kind])
    frame.stack.append(_has_flag(cls, _KINDS[kind]))


@instruction
def match_keys(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.append(_values_at(vm, *frame.stack[-2:]))


def _values_at(vm: Interpreter, mapping: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Through `get`, so that a `defaultdict` gains no entries."""
    found: dict[Any, Any] = {}
    absent, get = object(), attributes.get_attribute(vm, mapping, "get")
    for key in keys:
        if as_key(vm, key) in found:
            raise Raised(ValueError("mapping pattern checks duplicate key"))
        found[key] = vm.call(get, key, absent)
        if found[key] is absent:
            return None
    return tuple(found.values())


@instruction
def match_class(vm: Interpreter, frame: Frame, positional: int) -> None:
    subject, cls, keywords = frame.pop(3)
    if not issubclass(type(cls), type):
        raise Raised(TypeError("called match pattern must be a class"))
    is_instance = protocols.truth(vm, vm.call(isinstance, subject, cls))
    frame.stack.append(_parts_of(vm, subject, cls, positional, keywords) if is_instance else None)


def _parts_of(
    vm: Interpreter, subject: Any, cls: type, positional: int, keywords: tuple[str, ...]
) -> tuple[Any, ...] | None:
    found: dict[Any, Any] = {}
    for name in (*_positional_names(vm, cls, positional), *keywords):
        if name is not MISSING and type(name) is not str:
            raise Raised(TypeError("__match_args__ elements must be strings"))
        if name in found:
            raise Raised(TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}"))
        found[name] = subject if name is MISSING else attributes.find_attribute(vm, subject, name)
        if found[name] is MISSING:
            return None
    return tuple(found.values())


def _positional_names(vm: Interpreter, cls: type, count: int) -> tuple[Any, ...]:
    """The attributes that the first `count` sub-patterns stand for. MISSING stands for the subject itself."""
    names = attributes.find_attribute(vm, cls, "__match_args__") if count else ()
    if names is MISSING:
        names = (MISSING,) if _has_flag(cls, _MATCHES_ITSELF) else ()
    if type(names) is not tuple:
        raise Raised(TypeError(f"{cls.__name__}.__match_args__ must be a tuple"))
    if count > len(names):
        raise Raised(TypeError(f"{cls.__name__}() accepts {len(names)} positional sub-patterns ({count} given)"))
    return names[:count]
