"""Tells whether a stretch of the program has left the objects from before the call as it found them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torchwick.errors import Location
from torchwick.frontend.values import is_atom, same_atom

Reader = Callable[[], Sequence[Any]]


def is_same_value(first: Any, second: Any) -> bool:
    return first is second or (is_atom(first) and same_atom(first, second))


class Changes:
    def __init__(self, first_effect: int) -> None:
        self.first_effect = first_effect
        self.locations: dict[int, Location | None] = {}  # by the id of any object, of the latest write to it
        self._before: dict[int, dict[Hashable, tuple[Reader, Sequence[Any]]]] = {}

    def note_before(self, owner: Any, part: Hashable, read: Reader) -> None:
        """For a part of an object that may be about to change."""
        parts = self._before.setdefault(id(owner), {})
        if part not in parts:
            parts[part] = read, read()

    def has_noted(self, owner: Any, part: Hashable, values: Sequence[Any]) -> bool:
        noted = self._before.get(id(owner), {}).get(part)
        return noted is not None and _are_same(noted[1], values)

    def is_restored(self, owner: Any) -> bool:
        if id(owner) not in self._before:
            return False
        return all(_are_same(read(), before) for read, before in list(self._before[id(owner)].values()))


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_same_value, first, second))
