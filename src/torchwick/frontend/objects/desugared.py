"""What operators and builtins do around a call into the program, in Python, so that a break can interrupt it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_NUMBERS = (bool, int, float, complex)


def instantiate(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    instance = cls.__new__(cls, *args, **kwargs)
    if type.__instancecheck__(cls, instance):
        returned = type(instance).__init__(instance, *args, **kwargs)
        if returned is not None:
            raise TypeError(f"__init__() should return None, not '{type(returned).__name__}'")
    return instance


def attribute(getter: Any, args: tuple[Any, ...], fallback: Any, owner: Any, name: str) -> Any:
    try:
        return getter(*args)
    except AttributeError:
        if fallback is None:
            raise
    return fallback(owner, name)


def attribute_or(owner: Any, name: str, default: Any) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        return default


def has_attribute(owner: Any, name: str) -> bool:
    try:
        getattr(owner, name)
    except AttributeError:
        return False
    return True


def for_effect(function: Any, *args: Any) -> None:
    function(*args)


def truth(negated: bool, function: Any, *args: Any) -> bool:
    return bool(function(*args)) is not negated


def first_answer(attempts: tuple[tuple[Any, Any], ...], name: str, left: Any, right: Any) -> Any:
    while attempts:
        method, other = attempts[0]
        attempts = attempts[1:]
        if (result := method(other)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return (left is right) == (name == "eq")
    raise TypeError(f"unsupported operand type(s) for {name}: '{type(left).__name__}' and '{type(right).__name__}'")


def next_or(iterator: Any, default: Any) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


def advance(iterator: Any, sent: Any) -> tuple[bool, Any]:
    """Whether the iterator has ended, and what it returned or yielded."""
    try:
        return False, next(iterator) if sent is None else iterator.send(sent)
    except StopIteration as stop:
        return True, stop.value


def close(generator: Any) -> None:
    try:
        generator.throw(GeneratorExit())
    except (GeneratorExit, StopIteration):
        return
    raise RuntimeError("generator ignored GeneratorExit")


def extend(items: list[Any], iterable: Any) -> None:
    for item in iterable:
        list.append(items, item)


def with_list(function: Any, before: tuple[Any, ...], iterable: Any, after: Any, kwargs: dict[str, Any]) -> Any:
    items: list[Any] = []
    extend(items, iterable)
    return function(*before, items, *after, **kwargs)


def call_unpacked(function: Callable[..., Any], iterable: Any, kwargs: dict[str, Any]) -> Any:
    return function(*tuple(iterable), **kwargs)


def unpack(iterable: Any, count: int) -> tuple[Any, ...]:
    items: tuple[Any, ...] = ()
    for item in iterable:
        items += (item,)
        if len(items) > count:
            raise ValueError(f"too many values to unpack (expected {count})")
    if len(items) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    return items


def unpack_starred(iterable: Any, before: int, after: int) -> tuple[Any, ...]:
    items = list(iterable)
    if len(items) < before + after:
        raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {len(items)})")
    return *items[:before], items[before : len(items) - after], *items[len(items) - after :]


def fold_lazily(whole: Any, loop: Any, iterable: Any, *start: Any, **named_start: Any) -> Any:
    """`sum` or `math.prod`. The leading numbers go to the real one, `whole`, which may round less than `loop`."""
    numbers: list[Any] = []
    source = iter(iterable)
    for item in source:
        if type(item) not in _NUMBERS:
            return loop(source, loop((item,), whole(numbers, *start, **named_start)))
        numbers.append(item)
    return whole(numbers, *start, **named_start)
