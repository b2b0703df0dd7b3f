"""Makes a result through PyTorch's C interface, which takes a quarter of the time of `torch.empty_strided`."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable

import torch

from torchwick.host import libraries, torch_private
from torchwick.ir.types import TensorType
from torchwick.kernels.ir.values import INT32, pointer
from torchwick.llvm.builtins import OBJECT, as_builtin, start_builtin

_CPU, _ANY_INDEX = 0, -1


@functools.cache
def _allocate() -> Callable[[bytes], torch.Tensor] | None:
    """It takes some words, as bytes: the dtype's code, the number of dimensions, the sizes, and the strides."""
    if not all(hasattr(libraries.pytorch(), name) for name in torch_private.C_ALLOCATION):
        return None
    make, wrap, release = torch_private.C_ALLOCATION
    k, arguments = start_builtin("allocate")
    words = k.call_c("PyBytes_AsString", pointer(torch.int64), arguments[0])
    ndim = words[1]
    sizes = words + 2
    kind = words[0].to(torch.int32), k.constant(_CPU, INT32), k.constant(_ANY_INDEX, INT32)
    handle = k.stack(1, torch.int64)
    with k.when(k.call_c(make, INT32, ndim, sizes, sizes + ndim, *kind, handle).ne(0)):
        k.leave(k.call_c("PyErr_NoMemory", OBJECT))
    tensor = k.call_c(wrap, OBJECT, handle[0])
    k.call_c(release, INT32, handle[0])
    return as_builtin(k.finish(tensor))


def maker_of(type: TensorType) -> Callable[[], torch.Tensor] | None:
    """None where the ordinary way must do."""
    code = None if type.is_symbolic else torch_private.c_dtype(type.dtype)
    if code is None or (allocate := _allocate()) is None:
        return None
    words = array.array("q", [code, type.ndim, *type.shape, *type.strides])
    return functools.partial(allocate, words.tobytes())
