"""The native code of the guards' fast path: it compares words of memory, and counts the changes to dicts."""

from __future__ import annotations

import functools
from collections.abc import Callable

import llvmlite.binding as llvm
import torch

from torchwick.host import dict_versions
from torchwick.host.compatibility import using_llvmlite
from torchwick.host.memory import WORD
from torchwick.host.target import host
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import BYTES, INT, INT32, pointer
from torchwick.llvm.builtins import OBJECT, as_builtin, start_builtin
from torchwick.llvm.jit import jit_for
from torchwick.llvm.renderer import render
from torchwick.llvm.status import NEVER

_WORDS = pointer(torch.int64)
_PAIRS_AHEAD = 128
_VERSIONS = "torchwick_dict_versions"


@functools.cache
def words_unchanged(pointer_at: int | None = None) -> Callable[..., bool]:
    """It takes the bytes of (address, word) pairs, which end with a null one, and stops at the first difference.

    With `pointer_at` it also takes an object. The addresses then count from the pointer so many bytes into that.
    """
    k, arguments = start_builtin("compare")
    base = 0 if pointer_at is None else (arguments[1].bits_as(BYTES) + pointer_at).pointing_to(torch.int64).load()
    pairs = k.call_c("PyBytes_AsString", _WORDS, arguments[0])
    last = k.call_c("PyBytes_Size", INT, arguments[0]) // WORD - 1 if pointer_at is None else None
    with k.loop(0, NEVER, 2) as i:
        if last is not None:  # a large model's call leaves none of its objects in cache
            pairs[k.min(i + 2 * _PAIRS_AHEAD, last)].bits_as(BYTES).prefetch()
        address = pairs[i]
        with k.when(address.eq(0)):
            k.leave(k.call_c("PyBool_FromLong", OBJECT, 1))
        with k.when((address + base).bits_as(_WORDS).load().ne(pairs[i + 1])):
            k.leave(k.call_c("PyBool_FromLong", OBJECT, 0))
    return as_builtin(k.finish(k.constant(0, OBJECT)))


@using_llvmlite()
def change_counter(table: int) -> int:
    """The address of a `PyDict_WatchCallback` that adds one to the dict's word in the table."""
    llvm.add_symbol(_VERSIONS, table)  # by name, so that the code is the same in every process
    k = Builder("count_change")
    k.parameter("event", INT32)
    mapping, _, _ = k.parameters("dict", "key", "value", type=OBJECT)
    versions = k.c_variable(_VERSIONS, torch.int64)
    versions[dict_versions.slot_of(mapping)] += 1
    jit = jit_for(host())
    jit.add(rendered := render(k.finish(k.constant(0, INT32))))
    return jit.address(rendered.name)
