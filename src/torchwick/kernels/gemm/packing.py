"""Packs a block of an operand, with every address taken from tables of offsets.

The tables hold all that is known of shapes, strides and windows, so these functions are compiled once for any product.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import torch

from torchwick.ir.scalar import working_dtype
from torchwick.kernels.arithmetic import from_memory, memory_dtype
from torchwick.kernels.gemm.microkernels import WORD
from torchwick.kernels.gemm.tiles import OFFSETS
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.dots import as_lanes_of
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import Integer, Value, pointer
from torchwick.kernels.transposes import transposed

LOOK_AHEAD = 24  # steps of K


@functools.cache
def packer(dtype: torch.dtype, k_group: int, lanes: int, pitch: int) -> Function:
    """Copies source[n_offsets[n] + k_offsets[k]] to row k of strips that are `pitch` wide.

    16-bit numbers are widened, or with a `k_group` of two each pair of rows becomes one row of words.
    It works in whole squares, so both tables must go on to a multiple of `lanes`, and K's for `LOOK_AHEAD` more.
    """
    k = Builder("pack")
    source = k.parameter("source", pointer(memory_dtype(dtype)))
    panel = k.parameter("panel", pointer(working_dtype(dtype)))
    n_offsets, k_offsets = k.parameters("n_offsets", "k_offsets", type=OFFSETS)
    N, K, k_step, strip_size = k.parameters("N", "K", "k_step", "strip_size")
    # The loops follow the source: a few steps of K at a time if its columns lie together, or else all of K.
    with k.blocks((0, K), k_step, "band") as band, k.loop(0, N, lanes, name="n") as n:
        columns = n_offsets + n
        top = n // pitch * strip_size + n % pitch
        is_run = _follows(columns, lanes, 1).all()
        ways = [(step, *_runs(columns, lanes, step, count)) for step, count in ((1, 2), (1, 3), (2, 3))]
        with k.loop(*band, lanes, name="k") as i:
            out = panel + (top + i // k_group * pitch)
            square = _Square(k, dtype, k_group, lanes, source, columns, k_offsets + i, out, pitch)
            with ExitStack() as otherwise:
                otherwise.enter_context(_unless(k, is_run, square.copy))
                for step, is_covered, runs in ways:
                    otherwise.enter_context(_unless(k, is_covered, functools.partial(square.blend, step, runs)))
                otherwise.enter_context(_unless(k, _follows(square.steps, lanes, 1).all(), square.transpose))
                square.gather()
    if k_group > 1:
        with k.when((K % k_group).ne(0)), k.loop(0, N, lanes, name="n") as n:
            last = (panel + (n // pitch * strip_size + n % pitch + K // k_group * pitch)).pointing_to(torch.int32)
            last.store(last.load(lanes) & 0xFFFF)
    return k.finish()


def _follows(table: Value, lanes: int, step: int, anchor: int = 0) -> Value:
    """Which of a table's next entries lie on the run, in steps of `step`, that passes through entry `anchor`."""
    distances = table.load(lanes) - table[anchor].splat(lanes)
    return distances.eq([(lane - anchor) * step for lane in range(lanes)])


def _runs(table: Value, lanes: int, step: int, count: int) -> tuple[Value, list[tuple[Value, Value]]]:
    """Whether the entries make so many runs, as pixels do where rows of an image end, and each run's start and lanes.

    They can then be read as whole vectors without going outside the first and last entry.
    """
    anchors = [0, *[lanes // 2] * (count - 2), lanes - 1]
    runs = [(table[anchor] - anchor * step, _follows(table, lanes, step, anchor)) for anchor in anchors]
    is_covered = functools.reduce(operator.or_, (members for _, members in runs)).all()
    for (start, _), (following, _) in itertools.pairwise(runs):
        is_covered &= start <= following
    return is_covered, runs


def _unless(k: Builder, condition: Value, then: Callable[[], None]) -> AbstractContextManager[None]:
    with k.when(condition):
        then()
    return k.when(~condition)


class _Square(NamedTuple):
    """The ways to copy `lanes` steps of K of `lanes` columns, from the fastest to the most general."""

    k: Builder
    dtype: torch.dtype
    k_group: int
    lanes: int
    source: Value
    columns: Value  # their offsets
    steps: Value  # and those of K
    out: Value
    pitch: int

    def copy(self) -> None:
        start = self.source + self.columns[0]
        for i in range(self.lanes):  # the processor does not foresee long strides
            (start + self.steps[i + LOOK_AHEAD]).prefetch()
        self._store([(start + self.steps[i]).load(self.lanes) for i in range(self.lanes)])

    def blend(self, step: int, runs: Sequence[tuple[Value, Value]]) -> None:
        def row_at(offset: Value) -> Value:
            (first, _), *others = runs
            row = self._run(self.source + first + offset, step)
            for start, members in others:
                row = self.k.select(members, self._run(self.source + start + offset, step), row)
            return row

        self._store_each(row_at)

    def transpose(self) -> None:
        start = self.source + self.steps[0]
        self._store(transposed([(start + self.columns[j]).load(self.lanes) for j in range(self.lanes)]))

    def gather(self) -> None:
        starts = [self.source + self.columns[j] for j in range(self.lanes)]
        self._store_each(lambda offset: self.k.vector_of([start[offset] for start in starts]))

    def _run(self, first: Value, step: int) -> Value:
        """With a step of two, the second vector overlaps the first, so that nothing past the last cell is read."""
        lanes = self.lanes
        low = first.load(lanes)
        if step == 1:
            return low
        return low.shuffle([2 * lane + (2 * lane >= lanes) for lane in range(lanes)], (first + (lanes - 1)).load(lanes))

    def _store_each(self, row_at: Callable[[Value], Value]) -> None:
        with self.k.loop(0, self.lanes // self.k_group) as i:
            self._store([row_at(self.steps[i * self.k_group + member]) for member in range(self.k_group)], i)

    def _store(self, rows: Sequence[Value], first: Integer = 0) -> None:
        if self.k_group == 1:
            rows = [from_memory(row, self.dtype) for row in rows]
        else:
            picks = [lane + side for lane in range(self.lanes) for side in (0, self.lanes)]
            rows = [as_lanes_of(low.shuffle(picks, high), WORD) for low, high in zip(rows[::2], rows[1::2])]
        top = self.out + first * self.pitch
        for i, row in enumerate(rows):
            top[i * self.pitch] = row
