"""For any dict, a word of memory that changes whenever the dict does.

In Python 3.11 a dict has such a word itself. Later we keep the words in a table, and CPython's dict watchers call
native code that counts each change there. Dicts may share a word, which can only make one seem to have changed.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from torchwick.host.memory import WORD

HAS_WATCHERS = sys.version_info >= (3, 12)
# An instance may hold the values of its `__dict__` in its own memory. Python 3.13 writes there and tells no watcher.
MISSES_INLINE_VALUES = sys.version_info[:2] == (3, 13)

_OWN_VERSION = 3 * WORD
_TABLE_WORDS = 1 << 16
_SPACING_BITS = 6  # dicts lie at least 64 bytes apart


def own_version(mapping: dict[Any, Any]) -> int:
    return id(mapping) + _OWN_VERSION


def slot_of(address: Any) -> Any:
    """The place of a dict's word in the table. The address is an int, or a value of the loop IR."""
    return (address >> _SPACING_BITS) & (_TABLE_WORDS - 1)


class Watcher:
    """Takes one of the few watchers that CPython has, for good. It raises RuntimeError if none is left."""

    def __init__(self, make_callback: Callable[[int], int]) -> None:
        """`make_callback` is given the table's address, and gives that of the native code."""
        table = (ctypes.c_size_t * _TABLE_WORDS)()
        self._table = ctypes.addressof(table)
        add = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("PyDict_AddWatcher", ctypes.pythonapi))
        self._watch = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.py_object)(
            ("PyDict_Watch", ctypes.pythonapi)
        )
        self._number = add(make_callback(self._table))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # watched dicts are still freed after this module is

    def version(self, mapping: dict[Any, Any]) -> int:
        """The word counts the changes from now on."""
        self._watch(self._number, mapping)
        return int(self._table + WORD * slot_of(id(mapping)))
