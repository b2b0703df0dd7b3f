"""The few columns that are left after a product's whole vectors: the 49th pixel of an image, or a small batch.

A tile would spend a vector on them at every step of K. So each is packed as one run, and the vectors go along K.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torchwick.ir.types import Size
from torchwick.kernels.arithmetic import fold_lanes, from_memory, memory_dtype
from torchwick.kernels.gemm.microkernels import Microkernel, dot_products, in_dot_form, prefetcher, zeros
from torchwick.kernels.gemm.tiles import OFFSETS, Tile, operand_parameters, strided_rows
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import Condition, Integer, Value, pointer

_LEAST_VECTORS = 8  # in K, to repay summing the lanes


class Remainder(NamedTuple):
    tile: Tile  # that of the other columns
    micro: Microkernel
    columns: int  # or the most that it takes, if N is symbolic
    is_symbolic: bool


def remainder_of(tile: Tile, N: Size, K: Size) -> Remainder | None:
    """None where they are left to the tiles. The rows of A must be runs of memory."""
    micro = in_dot_form(tile.micro)
    if not micro or type(K) is not int or K % tile.lanes or K // tile.lanes < _LEAST_VECTORS:
        return None
    if type(N) is not int:
        return Remainder(tile, micro, tile.lanes // 2, True)
    return Remainder(tile, micro, N % tile.lanes, False) if 0 < N % tile.lanes <= tile.lanes * 5 // 8 else None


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
    N, K = k.parameters("N", "K")
    with k.loop(0, N, is_entered=True, name="n") as n, k.loop(0, K, is_entered=True, name="k") as i:
        runs[n * K + i] = strip[i * remainder.tile.columns + n]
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
        _multiply(k, remainder, a_rows, b, [c + row * pitch for row in rows], remainder.columns, K, adds.ne(0))
    return k.finish()


@functools.cache
def strided_multiplier(remainder: Remainder) -> Function:
    """Takes the place of `strided_tile` for a strip that holds nothing else."""
    k = Builder("remainder")
    a, b, c = operand_parameters(k, remainder.micro)
    rows, N, K, row_stride = k.parameters("rows", "N", "K", "row_stride")
    tile = remainder.tile
    c_rows = [c + row * tile.columns for row in range(tile.rows)]
    prefetch = prefetcher(remainder.micro, a + row_stride * tile.rows, tile.rows)
    a_rows = strided_rows(k, tile, a, rows, row_stride)
    _multiply(k, remainder, a_rows, b, c_rows, N if remainder.is_symbolic else remainder.columns, K, False, prefetch)
    return k.finish()


def _multiply(
    k: Builder,
    remainder: Remainder,
    a_rows: Sequence[Value],
    runs: Value,
    c_rows: Sequence[Value],
    N: Integer,
    K: Integer,
    adds: Condition,
    prefetch: Callable[[Value], None] = lambda i: None,
) -> None:
    """Two columns at a time, and then the odd one."""
    paired = N & -2
    for start, stop, width in ((0, paired, 2), (paired, N, 1)):
        if k.equal(start, stop) is True:
            continue
        with k.loop(start, stop, width, name="n") as n:
            totals = zeros(k, remainder.micro, len(a_rows) * width)
            columns = [runs + (n + j) * K for j in range(width)]
            dot_products(k, remainder.micro, a_rows, columns, (0, K), totals, None, prefetch)
            for cell, total in zip((row + n + j for row in c_rows for j in range(width)), totals):
                cell.store(fold_lanes(k, "add", total) + k.select(adds, cell.load(), 0.0))
