"""Where CPython and PyTorch keep the state of an object, as addresses of words.

None of this is promised by either. So places are found by experiment where that can be done, and whoever relies on
one tests it first. In a list of addresses, each is valid while the words before it are unchanged.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchwick.host import torch_private

WORD = ctypes.sizeof(ctypes.c_void_p)
# A reference count, then the type. The free-threaded build has more.
HAS_KNOWN_HEADER = sys.implementation.name == "cpython" and object.__basicsize__ == 2 * WORD

_TYPE = WORD
_SIZE = 2 * WORD
_LIST_ITEMS = 3 * WORD
_DICT_VALUES = 5 * WORD
_MANAGED_DICT_FLAG = 1 << 4
_MANAGED_WORDS = (-4 * WORD, -3 * WORD)
_INLINE_DIMENSIONS = 5
_SEARCHED_BYTES = 256


def word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _words(start: int, stop: int) -> range:
    return range(start, stop - WORD + 1, WORD)


def size_word(container: Any) -> int:
    return id(container) + _SIZE


def has_attributes(value: Any) -> bool:
    """Whether an instance of a native class has made its `__dict__` yet."""
    return bool(word_at(id(value) + type(value).__dictoffset__))


def class_words(cls: type) -> list[int]:
    """Its metaclass and its method resolution order."""
    return [id(cls) + _TYPE, id(cls) + _offset_of(id(object.__mro__), id(object), type.__basicsize__)]


def list_words(items: list[Any]) -> list[int]:
    first = word_at(id(items) + _LIST_ITEMS)
    return [*own_words(items), *_words(first, first + WORD * list.__len__(items))]


def inline_value_words(mapping: dict[Any, Any]) -> list[int]:
    """From Python 3.13. A dict that shares its keys points to a header, its values, and a byte for each one's place."""
    pointer = id(mapping) + _DICT_VALUES
    if not (start := word_at(pointer)):
        return []
    capacity = ctypes.c_uint8.from_address(start).value
    return [pointer, *range(start, start + WORD + capacity * (WORD + 1), WORD)]


def own_words(value: Any) -> list[int]:
    kind = type(value)
    start = id(value)
    words = list(_words(start + _TYPE, start + kind.__basicsize__))
    if kind.__flags__ & _MANAGED_DICT_FLAG:
        words += [start + offset for offset in _MANAGED_WORDS]
    elif kind.__dictoffset__ < 0:  # the pointer to its `__dict__` follows its items, as in a subclass of tuple or int
        locate = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))
        words.append(locate(value))
    return words


def _offset_of(word: int, start: int, size: int = _SEARCHED_BYTES) -> int:
    return next(address - start for address in _words(start, start + size) if word_at(address) == word)


class TensorLayout(NamedTuple):
    pointer: int  # the offset of a tensor's pointer to its C++ object
    sizes: int  # in that object. Their number comes before them, and the strides after.
    keys: int  # its last field
    autograd: int  # of its pointer to autograd's own record
    requires_grad: int  # in that record
    grad_fn: int  # there too. A tensor that has one takes gradients, whatever its own flag says.


def _changed_by(change: Callable[[], Any], start: int, size: int) -> list[int]:
    before = {address: word_at(address) for address in _words(start, start + size)}
    change()
    return [address - start for address, word in before.items() if word_at(address) != word]


@functools.cache
@torch.inference_mode(False)
def tensor_layout() -> TensorLayout:
    tensor = torch.empty(1234, 2)
    start = torch_private.address_of(tensor)
    pointer, sizes = _offset_of(start, id(tensor)), _offset_of(1234, start)
    if [word_at(start + sizes + WORD * place) for place in (-1, 1, _INLINE_DIMENSIONS)] != [2, 2, 2]:
        raise ValueError("the sizes of a tensor are not stored as expected")
    keys = _offset_of(torch_private.dispatch_keys(tensor).raw_repr(), start)
    (autograd,) = _changed_by(tensor.requires_grad_, start, keys)
    flags = _changed_by(lambda: tensor.requires_grad_(False), word_at(start + autograd), keys)
    links = _changed_by(lambda: give_grad_fn(tensor), word_at(start + autograd), flags[0])
    return TensorLayout(pointer, sizes, keys, autograd, flags[0], links[0])


def give_grad_fn(tensor: torch.Tensor) -> None:
    with torch.enable_grad():
        tensor.add_(torch.ones((), requires_grad=True))


def tensor_words(tensor: torch.Tensor) -> list[int] | None:
    if tensor.ndim > _INLINE_DIMENSIONS or not tensor.is_leaf or torch_private.base_of(tensor) is not None:
        return None
    layout = tensor_layout()
    start = torch_private.address_of(tensor)
    record = word_at(start + layout.autograd)
    fields = _words(start + 2 * WORD, start + layout.keys + WORD)  # after the virtual table and the reference counts
    autograd = [record + layout.requires_grad, record + layout.grad_fn] if record else []
    return [*own_words(tensor), *fields, *autograd]


def type_words(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Offsets into its C++ object, and the words there, that decide its sizes, strides, dtype and dispatch keys."""
    layout = tensor_layout()
    dims = range(tensor.ndim)
    slots = [-1, *dims, *(_INLINE_DIMENSIONS + dim for dim in dims)] if len(dims) <= _INLINE_DIMENSIONS else None
    offsets = [*(layout.sizes + WORD * slot for slot in slots), layout.keys - WORD, layout.keys] if slots else []
    return [(offset, word_at(torch_private.address_of(tensor) + offset)) for offset in offsets]


def key_words(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Likewise for its dispatch keys alone."""
    return [(offset := tensor_layout().keys, word_at(torch_private.address_of(tensor) + offset))]
