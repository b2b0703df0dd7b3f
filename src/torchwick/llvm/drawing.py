"""Draws dropout masks from PyTorch's own stream, in native code. PyTorch's kernel takes one number at a time.

It rests on how PyTorch stores its generator and makes a fraction, so it is first tried against that kernel.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable

import numpy
import torch

from torchwick.host import pyruntime, remaking
from torchwick.host.target import Target
from torchwick.kernels.mt19937 import BATCH, DRAWS_PER_BIT, STATE_WORDS, mask_drawer
from torchwick.llvm.jit import jit_for
from torchwick.llvm.renderer import render
from torchwick.ops.bits import bits_type, draw_bits
from torchwick.ops.primitives import PrimitiveOp

_STATE = numpy.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", STATE_WORDS)])
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5, *[ctypes.c_void_p] * 3)
_SMALLEST = 2048  # below this, fetching the state costs more than is saved
_drawing = pyruntime.brief_lock()  # two threads must not start from one state


class NativeDraw(PrimitiveOp):
    is_native, kernel_count = True, 1

    def __init__(self, kernel: Callable[..., None]) -> None:
        super().__init__(self._run, "torchwick.native_draw")
        self._kernel = kernel

    def _run(self, rows: int, columns: int, probability: float) -> torch.Tensor:
        if rows * columns < _SMALLEST or not 0 <= probability <= 1:
            return draw_bits(rows, columns, probability)
        with _drawing:
            return self.draw(rows, columns, probability, torch.default_generator)

    def draw(self, rows: int, columns: int, probability: float, generator: torch.Generator) -> torch.Tensor:
        saved = generator.get_state()
        type = bits_type(rows, columns)
        state = saved.numpy()[: _STATE.itemsize].view(_STATE)[0]
        earlier, last = divmod(rows * columns * DRAWS_PER_BIT - 1, BATCH)
        buffer = numpy.empty(STATE_WORDS + BATCH, numpy.uint32)
        flat = numpy.empty((earlier + 1) * BATCH // DRAWS_PER_BIT // 8 + 8, numpy.uint8)
        mask = torch.empty_strided(type.shape, type.strides, dtype=type.dtype)
        buffer[:STATE_WORDS] = state["words"]
        position = STATE_WORDS + 1 - int(state["left"])
        integers = rows, columns, math.ceil(probability * 2**53), position, earlier + 1
        self._kernel(*integers, buffer.ctypes.data, flat.ctypes.data, mask.data_ptr())
        block, used = divmod(position + last, STATE_WORDS)
        state["words"] = buffer[block * STATE_WORDS : (block + 1) * STATE_WORDS]
        state["next"] = used + 1
        state["left"] = STATE_WORDS - used
        generator.set_state(saved)
        return mask


@functools.cache
def native_draw(target: Target) -> NativeDraw | None:
    """None where this build of PyTorch draws in another way."""
    jit_for(target).add(drawer := render(mask_drawer()))
    op = NativeDraw(_SIGNATURE(jit_for(target).address(drawer.name)))
    mine, theirs = torch.Generator(), torch.Generator()
    if mine.get_state().numel() < _STATE.itemsize:
        return None
    for rows in (3, 100):
        wanted = draw_bits(rows, 64, 0.7, theirs)
        if not (op.draw(rows, 64, 0.7, mine).equal(wanted) and mine.get_state().equal(theirs.get_state())):
            return None
    return remaking.made_by(op, native_draw, target)
