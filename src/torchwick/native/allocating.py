"""Makes a result through PyTorch's C interface, which takes a quarter of the time of `torch.empty_strided`."""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable

import llvmlite.binding as llvm
import torch

from torchwick import torch_private
from torchwick.ir.types import TensorType
from torchwick.native.codegen.builder import Builder
from torchwick.native.jit import jit_for
from torchwick.native.target import host

_CPU, _ANY_INDEX = 0, -1


@functools.cache
def _allocate() -> Callable[[int], torch.Tensor] | None:
    """It takes the address of some words: the dtype's code, the number of dimensions, the sizes, and the strides."""
    library = ctypes.CDLL(torch_private.EXTENSION_PATH)
    names = make, wrap, release = torch_private.C_EMPTY_STRIDED, torch_private.C_WRAP, torch_private.C_RELEASE
    if not all(hasattr(library, name) for name in names):
        return None
    for source, name in (*((library, name) for name in names), (ctypes.pythonapi, "PyErr_NoMemory")):
        llvm.add_symbol(name, ctypes.cast(getattr(source, name), ctypes.c_void_p).value)
    builder = Builder(["ptr %self", "ptr %args", "i64 %count"], returns="ptr")
    slot = builder.stack(8)
    words = builder.call("ptr", "PyLong_AsVoidPtr", ("ptr", builder.emit("load ptr, ptr %args")))
    ndim, sizes = builder.emit(f"load i64, ptr {builder.offset('i64', words, 1)}"), builder.offset("i64", words, 2)
    layout = ("i64", ndim), ("ptr", sizes), ("ptr", builder.offset("i64", sizes, ndim))
    kind = ("i32", builder.emit(f"load i32, ptr {words}")), ("i32", _CPU), ("i32", _ANY_INDEX)
    status = builder.call("i32", make, *layout, *kind, ("ptr", slot))
    with builder.when(builder.emit(f"icmp eq i32 {status}, 0")):
        handle = "ptr", builder.emit(f"load ptr, ptr {slot}")
        builder.do(f"store ptr {builder.call('ptr', wrap, handle)}, ptr {slot}")
        builder.call("i32", release, handle)
    with builder.when(builder.emit(f"icmp ne i32 {status}, 0")):
        builder.do(f"store ptr {builder.call('ptr', 'PyErr_NoMemory')}, ptr {slot}")
    function = builder.finish("allocate", builder.emit(f"load ptr, ptr {slot}"))
    jit_for(host()).add(function)
    return jit_for(host()).builtin(function.name)


def maker_of(type: TensorType) -> Callable[[], torch.Tensor] | None:
    """None where the ordinary way must do."""
    code = None if type.is_symbolic else torch_private.c_dtype(type.dtype)
    if code is None or (allocate := _allocate()) is None:
        return None
    words = array.array("q", [code, type.ndim, *type.shape, *type.strides])
    maker = functools.partial(allocate, words.buffer_info()[0])
    vars(maker)["words"] = words
    return maker
