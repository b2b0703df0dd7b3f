"""The words of memory that change whenever an object does, not counting the objects that it holds.

None of this is promised by CPython or PyTorch. So the places are found by experiment, and `is_usable` tries each kind
of change once. Where one goes unnoticed, as dicts' do from Python 3.13 on, nothing here is used.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torchwick import torch_private
from torchwick.frontend.values import is_atom, is_frozen_class, is_permanent

WORD = ctypes.sizeof(ctypes.c_void_p)
_TYPE, _SIZE, _VERSION = WORD, 2 * WORD, 3 * WORD  # a list has the address of its items where a dict has its version
_MANAGED_DICT_FLAG, _MANAGED_WORDS = 1 << 4, (-4 * WORD, -3 * WORD)
_INLINE_DIMENSIONS = 5
_SEARCHED_BYTES = 256
# All of their state is in the object itself.
SELF_CONTAINED = (
    *(types.FunctionType, types.CellType, types.ModuleType, types.SimpleNamespace),
    *(property, staticmethod, classmethod, functools.partial, collections.OrderedDict, collections.defaultdict),
)


def word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _words(start: int, stop: int) -> range:
    return range(start, stop - WORD + 1, WORD)


def footprint(value: Any) -> Iterable[int] | None:
    """Addresses, each of which is valid while those before it are unchanged. None if the object cannot be watched."""
    kind, start = type(value), id(value)
    if kind is dict:
        return [start + _VERSION]
    if kind is collections.OrderedDict and not value:
        return [start + _SIZE]
    if kind is types.MappingProxyType:
        return footprint(mapping) if type(mapping := gc.get_referents(value)[0]) is dict else None
    if issubclass(kind, type):
        return [start + _TYPE, start + _offset_of(id(object.__mro__), id(object), type.__basicsize__)]
    if issubclass(kind, list):
        items = word_at(start + _VERSION)
        return [*_own_words(value), *_words(items, items + WORD * list.__len__(value))]
    if issubclass(kind, torch.Tensor):
        return _tensor_words(value)
    if kind in SELF_CONTAINED or not is_frozen_class(kind):
        return _own_words(value)
    return () if kind in (tuple, frozenset, types.MethodType) or is_atom(value) or is_permanent(value) else None


def _own_words(value: Any) -> list[int]:
    kind, start = type(value), id(value)
    managed = _MANAGED_WORDS if kind.__flags__ & _MANAGED_DICT_FLAG else ()
    return [*(start + offset for offset in managed), *_words(start + _TYPE, start + kind.__basicsize__)]


def _offset_of(word: int, start: int, size: int = _SEARCHED_BYTES) -> int:
    return next(address - start for address in _words(start, start + size) if word_at(address) == word)


class TensorLayout(NamedTuple):
    pointer: int  # the offset of a tensor's pointer to its C++ object
    sizes: int  # in that object. Their number comes before them, and the strides after.
    keys: int  # its last field
    autograd: int  # of its pointer to autograd's own record
    requires_grad: int  # in that record


def _changed_by(change: Callable[[], Any], start: int, size: int) -> list[int]:
    before = {address: word_at(address) for address in _words(start, start + size)}
    change()
    return [address - start for address, word in before.items() if word_at(address) != word]


@functools.cache
def tensor_layout() -> TensorLayout:
    tensor = torch.empty(1234, 2)
    start = torch_private.address_of(tensor)
    pointer, sizes = _offset_of(start, id(tensor)), _offset_of(1234, start)
    if [word_at(start + sizes + WORD * place) for place in (-1, 1, _INLINE_DIMENSIONS)] != [2, 2, 2]:
        raise ValueError("the sizes of a tensor are not stored as expected")
    keys = _offset_of(torch_private.dispatch_keys(tensor).raw_repr(), start)
    (autograd,) = _changed_by(tensor.requires_grad_, start, keys)
    flags = _changed_by(lambda: tensor.requires_grad_(False), word_at(start + autograd), keys)
    return TensorLayout(pointer, sizes, keys, autograd, flags[0])


def _tensor_words(tensor: torch.Tensor) -> list[int] | None:
    if tensor.ndim > _INLINE_DIMENSIONS or not tensor.is_leaf or torch_private.base_of(tensor) is not None:
        return None
    layout, start = tensor_layout(), torch_private.address_of(tensor)
    record = word_at(start + layout.autograd)
    fields = _words(start + 2 * WORD, start + layout.keys + WORD)  # after the virtual table and the reference counts
    return [*_own_words(tensor), *fields, *([record + layout.requires_grad] if record else [])]


def type_words(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Offsets into its C++ object, and the words there, that decide its sizes, strides, dtype and dispatch keys."""
    layout, dims = tensor_layout(), range(tensor.ndim)
    slots = [-1, *dims, *(_INLINE_DIMENSIONS + dim for dim in dims)] if len(dims) <= _INLINE_DIMENSIONS else None
    offsets = [*(layout.sizes + WORD * slot for slot in slots), layout.keys - WORD, layout.keys] if slots else []
    return [(offset, word_at(torch_private.address_of(tensor) + offset)) for offset in offsets]


class _Sample:
    pass


def _assign_often(sample: Any, count: int) -> None:
    """Often enough for CPython to specialise the store."""
    for number in range(count):
        sample.field = number + count


@functools.cache
def is_usable() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13):
        return False
    sample, items, tensor, cls = _Sample(), [1], torch.empty(2, 3), type("Derived", (_Sample,), {})
    ordered, namespace, function = collections.OrderedDict(a=1, b=2), vars(sample), lambda: None
    _assign_often(sample, 100)
    changes: list[tuple[Any, Callable[[], Any]]] = [
        (namespace, lambda: _assign_often(sample, 1)),
        (sample, lambda: setattr(sample, "__dict__", {})),
        (sample, lambda: setattr(sample, "__class__", cls)),
        (vars(cls), lambda: setattr(cls, "field", 1)),
        (cls, lambda: setattr(cls, "__bases__", (type("Other", (_Sample,), {}),))),
        (items, lambda: items.__setitem__(0, 2)),
        (ordered, lambda: ordered.move_to_end("a")),
        (function, lambda: setattr(function, "__defaults__", (1,))),
        (tensor, tensor.t_),
        (tensor, lambda: setattr(tensor, "data", tensor.double())),
        (tensor, tensor.requires_grad_),
        (tensor, lambda: tensor.requires_grad_(False)),
    ]
    try:
        before = type_words(tensor)
        tensor.data = tensor.int()
        tells_dtypes = type_words(tensor) != before
        tensor.data = tensor.float()
        return tells_dtypes and all(_is_noticed(*change) for change in changes)
    except (StopIteration, ValueError, IndexError):  # a place was not found
        return False


def _is_noticed(value: Any, change: Callable[[], Any]) -> bool:
    before = [(address, word_at(address)) for address in footprint(value) or ()]
    change()
    return any(word_at(address) != word for address, word in before)
