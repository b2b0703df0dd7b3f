"""Describes an object by all that a capture may have taken from it without a guard. That holds no path and no address.

Whatever else a capture read of it, such as a class's attributes or a function's defaults, the guards read again.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import operator
import types
from typing import Any

import numpy

from torchwick.errors import Location, is_library
from torchwick.frontend.objects import lru_caches
from torchwick.frontend.values import FIELD_TYPES, NATIVE_METHOD_TYPES, is_atom, is_frozen_class
from torchwick.host import torch_private

CACHED_FUNCTION: Any = type(functools.cache(len))
_TUPLE_FIELD = type(vars(Location)["line"])
_NAME, _MODULE = vars(type)["__qualname__"], vars(type)["__module__"]


def description_of(value: Any) -> str:
    """Of an object that has no `contents_of`, only its identity may have mattered."""
    return contents_of(value) or f"a {_class(type(value))}"


def contents_of(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, type):
        return f"class {_class(value)} of {_class(kind)} {is_frozen_class(value)}"
    if kind is types.CodeType:
        return f"code {digest_of(value, id(value))}"
    if kind is types.FunctionType:
        return f"function {digest_of(value.__code__, id(value.__code__))}"
    if kind is tuple:
        return f"{len(value)} parts"
    if issubclass(kind, types.ModuleType):
        return f"module {object.__getattribute__(value, '__dict__').get('__name__')}"
    if kind in (*NATIVE_METHOD_TYPES, *FIELD_TYPES):
        return f"{kind.__name__} {_class(value.__objclass__)}.{value.__name__}"
    if kind is types.BuiltinFunctionType:
        return f"builtin {value.__module__} {value.__qualname__}"
    if kind is CACHED_FUNCTION and lru_caches.can_be_read():
        return f"cached {description_of(lru_caches.Cache(value).body)} {value.cache_parameters()}"
    return _contents_of_instance(value, kind)


def _contents_of_instance(value: Any, kind: type) -> str | None:
    if issubclass(kind, enum.Enum):
        fields = vars(value)
        return f"{_class(kind)}.{fields['_name_']} {fields['_value_']!r}" if is_atom(fields["_value_"]) else None
    for base in (int, float, str):
        if issubclass(kind, base):
            return f"{_class(kind)} {base.__repr__(value)}"
    if kind in (torch_private.OpOverload, torch_private.OpOverloadPacket):  # any other op's Python is not guarded
        return f"{kind.__name__} {value}" if str(value).startswith("aten.") else None
    is_native_enum = type(kind).__name__ == "pybind11_type" and hasattr(kind, "__members__")
    if is_native_enum or kind in (types.UnionType, numpy.ufunc, operator.itemgetter, operator.attrgetter):
        return repr(value)
    return f"field {value.__reduce__()[1][0]}" if kind is _TUPLE_FIELD else None


def _class(cls: type) -> str:
    return f"{_MODULE.__get__(cls)}.{_NAME.__get__(cls)}"


@functools.lru_cache(maxsize=4096)
def digest_of(code: types.CodeType, identity: int) -> str:
    """Equal code objects may differ in their lines, so the identity is part of the key."""
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    place = is_library(code.co_filename), code.co_firstlineno
    text = repr((names, shape, place, _constant(code.co_consts), code.co_exceptiontable, code.co_linetable))
    return hashlib.sha256(text.encode() + code.co_code).hexdigest()[:32]


def _constant(value: Any) -> Any:
    if type(value) is types.CodeType:
        return [digest_of(value, id(value))]
    if type(value) is frozenset:  # whose order differs between processes
        return {"members": sorted(map(repr, value))}
    return tuple(map(_constant, value)) if type(value) is tuple else value
