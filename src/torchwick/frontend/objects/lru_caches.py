"""Looks into the cache of a `functools.lru_cache` function. A call would run the body on a miss, and count as a use."""

from __future__ import annotations

import ctypes
import functools
import gc
from typing import Any

from torchwick.frontend.values import MISSING


class Cache:
    """The garbage collector is told of the wrapper's parts, last of all these six."""

    def __init__(self, wrapper: Any) -> None:
        self.entries, self.body, self.keywords_mark, _, _, _ = gc.get_referents(wrapper)[-6:]
        self.limit: int | None = type(wrapper).cache_info(wrapper).maxsize
        self._is_typed: bool = wrapper.cache_parameters()["typed"]
        self.lookup: Any = dict.get if self.limit is None else _linked_result  # takes `entries`, a key and a default

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) == 1 and type(args[0]) in (int, str) and not kwargs and not self._is_typed:
            return args[0]
        named = [self.keywords_mark, *(part for item in kwargs.items() for part in item)] if kwargs else []
        kinds = map(type, (*args, *kwargs.values())) if self._is_typed else ()
        return *args, *named, *kinds

    @property
    def is_full(self) -> bool:
        return self.limit is not None and len(self.entries) >= self.limit


def _linked_result(entries: dict[Any, Any], key: Any, default: Any) -> Any:
    """A bounded cache keeps each result in the last word of a link, which is used again after an eviction."""
    if (link := entries.get(key)) is None:
        return default
    result = ctypes.py_object.from_address(_last_word(link)).value
    return result if entries.get(key) is link else default


def _last_word(link: Any) -> int:
    return id(link) + type(link).__basicsize__ - ctypes.sizeof(ctypes.py_object)


@functools.cache
def can_be_read() -> bool:
    """Tries all of the above on this Python."""
    try:
        return all(_is_understood(limit, typed) for limit in (None, 4) for typed in (False, True))
    except (TypeError, ValueError, AttributeError):
        return False


def _is_understood(limit: int | None, typed: bool) -> bool:
    def body(*args: Any, **kwargs: Any) -> object:
        return object()

    wrapper = functools.lru_cache(limit, typed)(body)
    cache = Cache(wrapper)
    calls: list[tuple[Any, Any]] = [((), {}), ((1,), {}), ((0.5,), {}), ((1, "a"), {"b": 2})]
    for args, kwargs in calls:
        result = wrapper(*args, **kwargs)
        key = cache.key(args, kwargs)
        if cache.body is not body or key not in cache.entries:
            return False
        # Addresses are compared first, since following a word that is no pointer would crash.
        if limit is not None and ctypes.c_size_t.from_address(_last_word(cache.entries[key])).value != id(result):
            return False
        if cache.lookup(cache.entries, key, MISSING) is not result:
            return False
    return True
