"""Finds the name under which another process will have the same object."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

Name = tuple[str, ...]  # a module, and a path from there


def named(module: str, *path: str) -> Any:
    """A module of the program's is never imported, as that could do anything."""
    package = module.partition(".")[0]
    is_ours = package in ("torchwick", "torch", "numpy") or package in sys.stdlib_module_names
    found = sys.modules.get(module) or (importlib.import_module(module) if is_ours else sys.modules[module])
    for part in path:
        found = vars(found)[part] if part in vars(found) else getattr(found, part)
    return found


def own_name_of(value: Any) -> Name | None:
    """For what one of torchwick's modules holds. The name may be out of date."""
    return _own_names(len(sys.modules)).get(id(value))


@functools.lru_cache(1)
def _own_names(imported: int) -> dict[int, Name]:
    """Of several modules that hold an object, its home is the one whose import ended first."""
    modules = [name for name in reversed(sys.modules.copy()) if name.startswith("torchwick.")]
    return {id(member): (module, name) for module in modules for name, member in vars(sys.modules[module]).items()}


def name_of(value: Any) -> Name | None:
    for name in _candidates(value):
        try:
            if name[0] in sys.modules and named(*name) is value:
                return name
        except (AttributeError, TypeError):
            pass
    return None


def _candidates(value: Any) -> Iterator[Name]:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        yield (object.__getattribute__(value, "__dict__").get("__name__"),)
    elif kind is dict and type(module := value.get("__name__")) is str:
        yield module, "__dict__"
    elif value is sys.modules:
        yield "sys", "modules"
    elif issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        for module in (value.__module__, "builtins", "torch._C"):
            if type(module) is str:
                yield from ((module, *value.__qualname__.split(".")), (module, value.__name__))
        yield from (("types", name) for name, member in vars(types).items() if member is value)
    if name := own_name_of(value):
        yield name
