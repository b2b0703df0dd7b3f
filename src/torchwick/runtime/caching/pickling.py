"""Pickles what runs a variant: generated functions, closures, graphs and the names of machine code.

Only torchwick's own objects and plain values are copied. Anything else is a reference, or else it is refused.
"""

from __future__ import annotations

import collections
import enum
import functools
import io
import marshal
import pickle
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torchwick.errors import Location
from torchwick.frontend.bytecode import decoder
from torchwick.frontend.execution import callers
from torchwick.frontend.values import ATOM_TYPES, is_permanent
from torchwick.host import remaking, torch_private
from torchwick.ir.graph import Node, Value
from torchwick.ir.symbolic import Scope, Symbolic
from torchwick.ir.types import TensorType
from torchwick.ops.primitives import PrimitiveOp
from torchwick.ops.table import PRIMITIVES
from torchwick.runtime.caching import names
from torchwick.runtime.caching.descriptions import CACHED_FUNCTION, contents_of
from torchwick.runtime.caching.references import ReferenceReader, ReferenceWriter, Unstorable, is_order_of_bases

_PLAIN = frozenset([int, str, bool, float, bytes, types.NoneType, Node, Value, TensorType])  # never a reference
_CONTAINERS = frozenset([tuple, list, dict, set, frozenset])
_COPIED = ATOM_TYPES | {slice, functools.partial, collections.defaultdict, collections.Counter, types.MethodType}
_NEVER_COPIED = ("torchwick.frontend.vm", "torchwick.frontend.objects", "torchwick.dispatch.fake", "torchwick.runtime")
_KEY_SET = type(torch_private.dispatch_keys(torch.empty(0)))


def _is_own(module: Any) -> bool:
    return type(module) is str and module.startswith("torchwick.")


class Writer:
    def __init__(self, references: ReferenceWriter, codes: Collection[types.CodeType] = ()) -> None:
        """`codes` are those that the program ran."""
        self.references = references
        self._tracked = references.provenance.tracked
        self._codes = codes

    def is_reference(self, value: Any) -> bool:
        kind = type(value)
        if kind in ATOM_TYPES or kind is slice or kind is tuple:
            return is_order_of_bases(value)
        if id(value) in self._tracked or self.references.is_part(value):
            return True
        if kind in _CONTAINERS or kind in (types.CodeType, CACHED_FUNCTION) or remaking.recipe_for(value):
            return False
        if kind is types.FunctionType or issubclass(kind, type):
            return not _is_own(value.__module__) and not remaking.is_generated(value)
        return not _is_own(kind.__module__) and (is_permanent(value) or contents_of(value) is not None)

    def dumps(self, value: Any, lent: Mapping[int, str] = {}) -> bytes:
        """The reader supplies the objects that are `lent`, by these names."""
        pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.writer, pickler.lent = self, lent
        pickler.dump(value)
        return file.getvalue()

    def code_behind(self, bytecode: decoder.Bytecode) -> types.CodeType:
        for code in self._codes:
            if decoder.decode(code) == bytecode:
                return code
        raise Unstorable("it holds instructions of its own making")


class _Pickler(pickle.Pickler):
    writer: Writer
    lent: Mapping[int, str]

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return None
        if type(value) is Location:
            return tuple(value)
        if id(value) in self.lent:
            return self.lent[id(value)]
        if type(value) is types.CodeType and callers.is_stand_in(value):
            return value.co_filename, value.co_firstlineno, value.co_name
        return self.writer.references.place_of(value) if self.writer.is_reference(value) else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if recipe := remaking.recipe_for(value):
            return recipe
        if kind in _BY_TYPE:
            return _BY_TYPE[kind](value)
        if issubclass(kind, type | enum.Enum) or kind in _COPIED:
            return NotImplemented
        if kind is decoder.Bytecode:
            return decoder.decode, (self.writer.code_behind(value),)
        if kind in (types.FunctionType, CACHED_FUNCTION):
            return _function(value)
        if (name := names.own_name_of(value)) and names.named(*name) is value:
            return names.named, name
        if kind is PrimitiveOp and value in PRIMITIVES:
            return _primitive, (value.name,)
        if _is_own(kind.__module__) and (not kind.__module__.startswith(_NEVER_COPIED) or kind.__name__ == "Tally"):
            return NotImplemented
        raise Unstorable(f"it holds a {kind.__name__}")


class _Unpickler(pickle.Unpickler):
    references: ReferenceReader
    lent: Mapping[str, Any]

    def persistent_load(self, key: Any) -> Any:
        if type(key) is not tuple:
            return self.references[key] if type(key) is int else self.lent[key]
        location = self.references.location(*key[:2])
        return callers.stand_in(location, key[2]) if key[2:] else location


def loads(data: bytes, references: ReferenceReader, lent: Mapping[str, Any] = {}) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.references, unpickler.lent = references, lent
    return unpickler.load()


# Functions


def _function(function: Any) -> Any:
    if "<locals>" not in getattr(function, "__qualname__", "<locals>") and not remaking.is_generated(function):
        if function is names.named or ((name := names.name_of(function)) and name[1:] == (function.__qualname__,)):
            return NotImplemented
        if name:
            return names.named, name
    if type(function) is CACHED_FUNCTION:
        return _cached, (function.__wrapped__, function.cache_parameters())
    code = marshal.dumps(function.__code__)
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    own_globals = {}
    if is_generated := remaking.is_generated(function):
        own_globals = {name: value for name, value in function.__globals__.items() if name != "__builtins__"}
    state = own_globals, cells, function.__defaults__, function.__kwdefaults__
    return _empty_function, (code, None if is_generated else function.__globals__["__name__"]), state, None, None, _fill


def _empty_function(marshalled: bytes, module: str | None) -> types.FunctionType:
    code = marshal.loads(marshalled)
    namespace = vars(names.named(module)) if module else {"__builtins__": vars(sys.modules["builtins"])}
    return types.FunctionType(code, namespace, None, None, tuple(types.CellType() for _ in code.co_freevars))


def _fill(function: types.FunctionType, state: Any) -> None:
    own_globals, cells, function.__defaults__, function.__kwdefaults__ = state
    function.__globals__.update(own_globals)
    for cell, contents in zip(function.__closure__ or (), cells):
        cell.cell_contents = contents


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


# Values


def _primitive(name: str) -> Any:
    return next(op for op in PRIMITIVES if type(op) is PrimitiveOp and op.name == name)


def _tensor(data: bytes, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        memory = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
        return memory.clone().as_strided(shape, strides).detach()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not tensor.is_cpu or tensor.requires_grad or tensor.layout is not torch.strided or not tensor.is_contiguous():
        raise Unstorable("it holds a tensor that is no plain constant")
    data = tensor.resolve_conj().resolve_neg().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
    return _tensor, (data, tensor.dtype, tuple(tensor.shape), tensor.stride())


def _key_set(bits: int) -> Any:
    return _KEY_SET.from_raw_repr(bits)


def _limits(kind: Any, name: str) -> Any:
    return kind(getattr(torch, name))


def _symbolic(scope: Scope, text: str, example: Any, bounds: Any) -> Symbolic:
    return Symbolic(scope, text, example, (), bounds)


def _reduce_symbolic(number: Symbolic) -> Any:
    """Its hash must be known before its parts are, as it may be among them."""
    parts = {name: getattr(number, name) for name in ("symbols", "terms", "comparison", "operation")}
    return _symbolic, (number.scope, number.text, number.example, number.bounds), (None, parts)


def _scope() -> Scope:
    return Scope(lambda condition: None)


def _reduce_scope(scope: Scope) -> Any:
    return _scope, (), {name: part for name, part in vars(scope).items() if name not in ("on_guard", "results")}


def _reduce_bound(method: Any) -> Any:
    return getattr, (method.__self__, method.__name__)


def _reduce_by_name(value: Any) -> Any:
    return names.named, ("torch", str(value).removeprefix("torch."))


SYMBOLIC_TYPES: dict[type, Any] = {Symbolic: _reduce_symbolic, Scope: _reduce_scope}
_BY_TYPE: dict[type, Any] = {
    **SYMBOLIC_TYPES,
    **dict.fromkeys([types.MethodWrapperType, types.BuiltinMethodType], _reduce_bound),
    **dict.fromkeys([torch.dtype, torch.layout, torch.memory_format], _reduce_by_name),
    **dict.fromkeys([torch.finfo, torch.iinfo], lambda limits: (_limits, (type(limits), limits.dtype))),
    torch.Tensor: _reduce_tensor,
    _KEY_SET: lambda keys: (_key_set, (keys.raw_repr(),)),
}
