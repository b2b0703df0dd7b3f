"""Tries a processor's dot-product instructions before their first use, as our tests can run few of them."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import logging

import torch

from torchwick.host import torch_private
from torchwick.host.target import BASELINES, NEON_DOT, Target
from torchwick.kernels.arithmetic import UINT4, memory_dtype
from torchwick.kernels.gemm.microkernels import MICROKERNELS, Microkernel
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import pointer
from torchwick.llvm.jit import jit_for
from torchwick.llvm.renderer import render

logger = logging.getLogger("torchwick")

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
_RANGES = {UINT4: (0, 15), torch.uint8: (0, 255)}  # the rest take every int8 code


@functools.cache
def trusted(target: Target) -> Target:
    """Without the features of any microkernel that gives wrong sums."""
    common = frozenset().union(*(baseline.features for baseline in BASELINES.values()))
    for micro in MICROKERNELS:
        own = micro.features - common - (NEON_DOT if micro.square else frozenset())  # which has rows of its own
        if own and micro.features <= target.features and not gives_right_sums(micro, target):
            logger.warning("the instructions of %s give wrong sums, and will not be used", ", ".join(own))
            target = dataclasses.replace(target, features=target.features - own)
    return target


def gives_right_sums(micro: Microkernel, target: Target) -> bool:
    """For one step, on whole numbers, which every format adds exactly."""
    jit = jit_for(target)
    jit.add(step := render(one_step(micro)))
    with torch_private.modes_set_aside(), torch_private.functions_disabled():
        count = micro.lanes * micro.k_group
        a, b = (_codes(dtype, count, stride) for dtype, stride in ((micro.a, 37), (micro.b, 91)))
        totals = torch.ones(micro.lanes * 4 // micro.accumulator.itemsize, dtype=micro.accumulator, device="cpu")
        _SIGNATURE(jit.address(step.name))(a.data_ptr(), b.data_ptr(), totals.data_ptr())
        a, b = a.long(), b.long()
        products = a.view(2, 1, -1) * b.view(2, -1) if micro.square else a * b
        return totals.long().equal(products.view(len(totals), -1).sum(1) + 1)


def _codes(dtype: torch.dtype, count: int, stride: int) -> torch.Tensor:
    low, high = _RANGES.get(dtype, (-127, 127))
    codes = [high] * 4 + [low] * 4 + [low + place * stride % (high - low + 1) for place in range(8, count)]
    return torch.tensor(codes, dtype=torch.uint8 if dtype == UINT4 else dtype, device="cpu")


def one_step(micro: Microkernel) -> Function:
    k = Builder("one_step")
    a, b = (k.parameter(name, pointer(memory_dtype(dtype))) for name, dtype in (("a", micro.a), ("b", micro.b)))
    c = k.parameter("c", pointer(micro.accumulator))
    count = micro.lanes * micro.k_group
    operands = c.load(micro.lanes * 4 // micro.accumulator.itemsize), a.load(count), b.load(count)
    c.store(micro.square(*operands) if micro.square else micro.multiply_add(micro, *operands))
    return k.finish()
