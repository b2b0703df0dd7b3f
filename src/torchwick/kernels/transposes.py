"""Transposes squares of vectors."""

from __future__ import annotations

import functools

import torch

from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import Value, pointer

_GROUP_BYTES = 16  # shuffles that cross such groups of lanes are slow


def transposed(rows: list[Value]) -> list[Value]:
    """Interleaving the two halves of a square log2(size) times transposes it: first within groups, then of groups."""
    rows = list(rows)
    lanes = len(rows)
    group = min(lanes, _GROUP_BYTES // rows[0].type.dtype.itemsize)
    for unit, size, apart in ((1, group, 1), (group, lanes // group, group)):
        cells = [(lane // (unit * size) * unit * size + lane % unit, lane // unit % size) for lane in range(lanes)]
        zips = [[base + (start + at // 2) * unit + at % 2 * lanes for base, at in cells] for start in (0, size // 2)]
        for first in (row for row in range(lanes) if row // apart % size == 0):
            part = rows[first : first + size * apart : apart]
            for _ in range(size.bit_length() - 1):
                part = [low.shuffle(picks, high) for low, high in zip(part, part[size // 2 :]) for picks in zips]
            rows[first : first + size * apart : apart] = part
    return rows


def _copy_transposed(source: Value, source_pitch: int, out: Value, pitch: int, lanes: int) -> None:
    rows = [(source + row * source_pitch).load(lanes) for row in range(lanes)]
    for row, vector in enumerate(transposed(rows)):
        out[row * pitch] = vector


@functools.cache
def square_transposer(dtype: torch.dtype, lanes: int) -> Function:
    """In place."""
    k = Builder("transpose")
    square = k.parameter("square", pointer(dtype))
    _copy_transposed(square, lanes, square, lanes, lanes)
    return k.finish()


@functools.cache
def matrix_transposer(dtype: torch.dtype, lanes: int, source_pitch: int, pitch: int) -> Function:
    """out[j, i] = source[i, j], in whole squares."""
    k = Builder("transpose")
    rows, columns = k.parameters("rows", "columns")
    source, out = k.parameters("source", "out", type=pointer(dtype))
    with k.loop(0, rows, lanes) as i, k.loop(0, columns, lanes, name="j") as j:
        _copy_transposed(source + (i * source_pitch + j), source_pitch, out + (j * pitch + i), pitch, lanes)
    return k.finish()
