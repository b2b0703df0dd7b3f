"""The tensors, generators and functions that a call can reach, found without running any of its code."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchwick.errors import is_library

_MOST_OBJECTS = 100_000  # the nearest are visited first
_MOST_ITEMS = 4096  # of one container, which may be a whole data set
_TABLES = frozenset([dict, collections.OrderedDict, set])
_PLAIN = frozenset([int, bool, float, str, bytes, type(None)])


def reachable_from(*roots: Any) -> dict[int, Any]:
    """By id. It follows containers, attributes, closures, and the globals that the user's own functions name."""
    seen = {id(root): root for root in roots}
    pending = collections.deque(roots)
    while pending and len(seen) < _MOST_OBJECTS:
        for part in itertools.islice(_parts_of(pending.popleft()), _MOST_ITEMS):
            is_empty = type(part) in _TABLES and not part  # as a module's dozen tables of hooks are
            if type(part) not in _PLAIN and not is_empty and id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)
    kinds = torch.Tensor, torch.Generator, types.FunctionType
    return {key: found for key, found in seen.items() if issubclass(type(found), kinds)}


def users_code(found: Iterable[Any]) -> Iterator[types.CodeType]:
    """Of the functions among these that belong to no installed package, with the code nested in them."""
    for function in found:
        if type(function) is types.FunctionType and not _is_installed(function.__code__.co_filename):
            yield from _with_nested(function.__code__)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for part in code.co_consts:
        yield from _with_nested(part) if type(part) is types.CodeType else ()


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return _parts_of_function(value)
    if issubclass(kind, type):
        return [*value.__bases__, *vars(value).values()] if not _is_installed_class(value) else ()
    if issubclass(kind, torch.Tensor | types.ModuleType | types.FrameType | types.CodeType):
        return ()
    return gc.get_referents(value)


def _parts_of_function(function: types.FunctionType) -> Iterator[Any]:
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
    if _is_installed(function.__code__.co_filename):
        return
    names = {name for code in _with_nested(function.__code__) for name in code.co_names}
    for found in [function.__globals__.get(name) for name in names]:
        yield found
        if type(found) is types.ModuleType:
            yield from map(vars(found).get, names)


def _is_installed_class(cls: type) -> bool:
    """Judged by its methods. One without any, such as a holder of settings, is looked into."""
    method = next((part for part in vars(cls).values() if type(part) is types.FunctionType), None)
    return method is not None and _is_installed(method.__code__.co_filename)


@functools.cache
def _is_installed(file: str) -> bool:
    return is_library(file) or "site-packages" in file
