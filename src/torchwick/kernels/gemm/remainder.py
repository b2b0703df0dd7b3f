"""The few columns that are left after a product's whole vectors, such as the 49th pixel of a 7 by 7 image.

A tile would spend a vector on them at every step of K. So each is packed as one run, and the vectors go along K.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchwick.ir.types import Size
from torchwick.kernels.arithmetic import fold_lanes, from_memory, memory_dtype
from torchwick.kernels.gemm.microkernels import Microkernel, dot_products, in_dot_form, zeros
from torchwick.kernels.gemm.tiles import OFFSETS, Tile, operand_parameters, strided_rows
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import Condition, Integer, Value, pointer

_LEAST_VECTORS = 8  # in K, to repay summing the lanes


class Remainder(NamedTuple):
    tile: Tile  # that of the other columns
    micro: Microkernel
    columns: int


def remainder_of(tile: Tile, N: Size, K: Size) -> Remainder | None:
    """None where they are left to the tiles. The rows of A must be runs of memory."""
    if type(N) is not int or type(K) is not int or not (micro := in_dot_form(tile.micro)):
        return None
    if K % tile.lanes or K // tile.lanes < _LEAST_VECTORS or not 0 < N % tile.lanes <= tile.lanes * 5 // 8:
        return None
    return Remainder(tile, micro, N % tile.lanes)


@functools.cache
def indirect_packer(remainder: Remainder, dtype: torch.dtype) -> Function:
    """runs[n * K + k] = source[n_offsets[n] + k_offsets[k]]. Here K counts elements, and fills whole words."""
    k = Builder("pack")
    packed = remainder.micro.b
    source = k.parameter("source", pointer(memory_dtype(dtype)))
    runs = k.parameter("runs", pointer(remainder.micro.cells[1])).pointing_to(memory_dtype(packed))
    n_offsets, k_offsets = k.parameters("n_offsets", "k_offsets", type=OFFSETS)
    K = k.parameter("K")
    with k.loop(0, remainder.columns, name="n") as n:
        column = source + n_offsets[n]
        run = runs + n * K
        with k.loop(0, K, is_entered=True, name="k") as i:
            element = column[k_offsets[i]]
            run[i] = element if dtype == packed else from_memory(element, dtype)
    return k.finish()


@functools.cache
def strip_packer(remainder: Remainder) -> Function:
    """runs[n * K + k] = strip[k, n]"""
    k = Builder("pack")
    strip, runs = k.parameters("strip", "runs", type=pointer(remainder.micro.cells[1]))
    K = k.parameter("K")
    with k.loop(0, K, is_entered=True, name="k") as i:
        row = strip + i * remainder.tile.columns
        for n in range(remainder.columns):
            runs[n * K + i] = row[n]
    return k.finish()


@functools.cache
def indirect_multiplier(remainder: Remainder, pitch: int) -> Function:
    """c[m, n] gets the sum over k of a[m_offsets[m] + k] * b[n * K + k], added to it if `adds`."""
    k = Builder("remainder")
    a, b, c = operand_parameters(k, remainder.micro)
    m_offsets = k.parameter("m_offsets", OFFSETS)
    M, K, adds = k.parameters("M", "K", "adds")
    with k.loop(0, M, remainder.tile.rows, name="m") as m:
        rows = [m + row for row in range(remainder.tile.rows)]
        a_rows = [a + m_offsets[row] for row in rows]
        _multiply(k, remainder, a_rows, b, [c + row * pitch for row in rows], K, adds.ne(0))
    return k.finish()


@functools.cache
def strided_multiplier(remainder: Remainder) -> Function:
    """Takes the place of `strided_tile` for a strip that holds nothing else."""
    k = Builder("remainder")
    a, b, c = operand_parameters(k, remainder.micro)
    rows, K, row_stride = k.parameters("rows", "K", "row_stride")
    tile = remainder.tile
    c_rows = [c + row * tile.columns for row in range(tile.rows)]
    _multiply(k, remainder, strided_rows(k, tile, a, rows, row_stride), b, c_rows, K, False)
    return k.finish()


def _multiply(
    k: Builder,
    remainder: Remainder,
    a_rows: Sequence[Value],
    runs: Value,
    c_rows: Sequence[Value],
    K: Integer,
    adds: Condition,
) -> None:
    """Two columns at a time, and then the odd one."""
    paired = remainder.columns - remainder.columns % 2
    for start, stop, width in ((0, paired, 2), (paired, remainder.columns, 1)):
        if start == stop:
            continue
        with k.loop(start, stop, width, name="n") as n:
            totals = zeros(k, remainder.micro, len(a_rows) * width)
            dot_products(k, remainder.micro, a_rows, [runs + (n + j) * K for j in range(width)], (0, K), totals)
            for cell, total in zip((row + n + j for row in c_rows for j in range(width)), totals):
                cell.store(fold_lanes(k, "add", total) + k.select(adds, cell.load(), 0.0))
