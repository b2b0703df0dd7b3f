"""Quantizes activations, a group at a time and in registers. `ops.quantized.rounded` is its meaning."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from torchwick.ir.index import Var, volume
from torchwick.kernels import nests
from torchwick.kernels.arithmetic import apply, fold_lanes, reinterpreted
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.microkernels import packed_microkernel
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import Type, Value
from torchwick.ops.quantized import LARGEST_CODE, LEAST_RANGE, UNSIGNED_STEPS
from torchwick.schedule.kernels import Quantize

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_SIGN = -(2**31)


def emit_quantize(emitter: Emitter, kernel: Quantize) -> None:
    k = emitter.builder
    *outer, member = kernel.variables
    size = member.extent
    with _groups(emitter, outer), emitter.loop(member, (0, size), size):
        values = emitter.value(kernel.value, size)
        bits = reinterpreted(values, torch.int32)
        above = _largest(k, bits, LEAST_RANGE)
        below = _largest(k, bits ^ _SIGN, 0.0)
        if kernel.bits == 8:
            scale = above * (1 / UNSIGNED_STEPS) + below * (1 / UNSIGNED_STEPS)
        else:
            scale = apply(k, "max", above, below) * (1 / LARGEST_CODE)
        inverse = k.constant(1, scale.type).apply("div", scale)
        scale += scale - scale  # infinity becomes NaN
        codes = _nearest(values * inverse.splat(size))
        record = emitter.address_of(kernel.place)
        record[size // 4] = reinterpreted(scale, torch.int32)
        if kernel.bits == 4:
            total = fold_lanes(k, "add", codes).to(torch.float32) * scale
            record[size // 4 + 1] = reinterpreted(total, torch.int32)
        elif (zero := packed_microkernel(emitter.target, kernel.bits, torch.int32).code_of_zero) is not None:
            codes += zero
        else:
            record[size // 4 + 1] = own_zero = _nearest(below * inverse) & LARGEST_CODE
            codes += own_zero.splat(size)
        record.pointing_to(torch.int8).store(codes.to(torch.int8))


@contextlib.contextmanager
def _groups(emitter: Emitter, variables: list[Var]) -> Iterator[None]:
    """Each thread gets a run of rows, as it has in the products before and after. It then reads what it wrote."""
    row = Var("row", volume(variables[:-1]))
    order = [row, *variables[-1:]]
    ranges = nests.shared_ranges(emitter, order, {})
    with emitter.loop(row, nests.range_of(row, ranges)) as number:
        emitter.bind_flat(variables[:-1], number)
        with nests.loops(emitter, nests.Nest(order[1:]), ranges):
            yield


def _largest(k: Builder, bits: Value, least: float) -> Value:
    """As integers, positive floats keep their order, and NaN is the largest."""
    floor = reinterpreted(k.constant(least, Type(torch.float32)), torch.int32)
    return reinterpreted(fold_lanes(k, "max", bits).apply("max", floor), torch.float32)


def _nearest(numbers: Value) -> Value:
    return reinterpreted(numbers + _ROUNDER, torch.int32) - _ROUNDER_BITS
