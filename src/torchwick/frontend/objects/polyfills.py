"""Python bodies for builtins that call back into the program. The interpreter runs these in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchwick.control_flow.operators import scan
from torchwick.host.torch_private import pytree

_ABSENT: Any = object()


def contains(container: Iterable[Any], wanted: Any) -> bool:
    return any(item is wanted or item == wanted for item in container)


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            item = sequence[position]
        except (IndexError, StopIteration):
            return
        yield item
        position += 1


def iterate_backwards(sequence: Any) -> Iterator[Any]:
    return (sequence[position] for position in range(len(sequence) - 1, -1, -1))


def index(sequence: Any, wanted: Any) -> int:
    for position, item in enumerate(sequence):
        if item is wanted or item == wanted:
            return position
    raise ValueError("the value is not in the sequence")


def count(sequence: Any, wanted: Any) -> int:
    return len([item for item in sequence if item is wanted or item == wanted])


def remove(sequence: Any, wanted: Any) -> None:
    list.__delitem__(sequence, index(sequence, wanted))


def equal_sequences(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(a is b or a == b for a, b in zip(first, second))


def any_of(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def total(items: Iterable[Any], start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def product(items: Iterable[Any], start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def fold(function: Callable[[Any, Any], Any], items: Iterable[Any], result: Any = _ABSENT) -> Any:
    for item in items:
        result = item if result is _ABSENT else function(result, item)
    if result is _ABSENT:
        raise TypeError("reduce() of empty iterable with no initial value")
    return result


def better(smallest: bool, best: Any, item: Any) -> Any:
    return item if (item < best if smallest else item > best) else best


def _extreme(smallest: bool, args: tuple[Any, ...], key: Callable[[Any], Any] | None, default: Any) -> Any:
    best = best_rank = _ABSENT
    for item in args[0] if len(args) == 1 else args:
        if key is None:
            best = item if best is _ABSENT else better(smallest, best, item)
            continue
        rank = key(item)
        if best is _ABSENT or (rank < best_rank if smallest else rank > best_rank):
            best, best_rank = item, rank
    if best is _ABSENT and default is _ABSENT:
        raise ValueError("the iterable argument is empty")
    return default if best is _ABSENT else best


def minimum(*args: Any, key: Callable[[Any], Any] | None = None, default: Any = _ABSENT) -> Any:
    return _extreme(True, args, key, default)


def maximum(*args: Any, key: Callable[[Any], Any] | None = None, default: Any = _ABSENT) -> Any:
    return _extreme(False, args, key, default)


def sort(items: list[Any], *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
    list.__setitem__(items, slice(None), sorted(items, key=key, reverse=reverse))


def place_after(items: Any, wanted: Any) -> int:
    low = 0
    high = len(items)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if wanted < items[middle] else (middle + 1, high)
    return low


def missing_default(mapping: Any, key: Any) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    mapping[key] = value = mapping.default_factory()
    return value


def fill_one_by_one(method: Any, container: Any, iterator: Any) -> None:
    """The iterator may look at the container, or raise part of the way."""
    for item in iterator:
        method(container, (item,))


def update_by_items(mapping: Any, entries: Iterable[tuple[Any, Any]]) -> None:
    for key, value in entries:
        mapping[key] = value


def count_elements(counts: Any, items: Iterable[Any]) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def call_by_name(owner: Any, name: str, args: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> Any:
    return getattr(owner, name)(*args, **dict(options))


def differs(first: Any, second: Any) -> Any:
    cls: Any = type(first)
    equal = cls.__eq__(first, second)
    return equal if equal is NotImplemented else not equal


def cached_attribute(descriptor: Any, instance: Any, owner: type | None = None) -> Any:
    if instance is None:
        return descriptor
    if descriptor.attrname not in instance.__dict__:
        instance.__dict__[descriptor.attrname] = descriptor.func(instance)
    return instance.__dict__[descriptor.attrname]


def associative_scan(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "") -> Any:
    def step(carry: Any, x: Any) -> Any:
        combined = combine_fn(carry, x)
        return combined, combined

    rows = pytree.tree_map(lambda x: (x.flip(dim) if reverse else x).movedim(dim, 0), xs)
    if pytree.tree_leaves(rows)[0].shape[0] > 1:
        _, rest = scan(step, pytree.tree_map(lambda x: x[0], rows), pytree.tree_map(lambda x: x[1:], rows))
        rows = pytree.tree_map(lambda x, later: torch.cat([x[:1], later]), rows, rest)
    return pytree.tree_map(lambda x: x.movedim(0, dim).flip(dim) if reverse else x.movedim(0, dim), rows)
