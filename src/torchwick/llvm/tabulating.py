"""A long run of calls as a loop over a table. LLVM would take longer over the calls than over all that they call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import Integer, Value


class Row(NamedTuple):
    cells: Value  # pairs of a constant, and the place in `values` of what is added to it
    values: Value

    def number(self, place: Integer) -> Value:
        pair = self.cells + place * 2
        return pair[0] + self.values[pair[1]]


@contextlib.contextmanager
def each_row(k: Builder, rows: Sequence[Sequence[Integer]]) -> Iterator[tuple[Value, Row]]:
    """Gives its position too. The numbers that are not constant are stored once each, so there should be few."""
    places: dict[Value, int] = {}
    cells: list[int] = []
    for number in itertools.chain.from_iterable(rows):
        cells += (0, places.setdefault(number, len(places) + 1)) if isinstance(number, Value) else (int(number), 0)
    values = k.stack(len(places) + 1, torch.int64)
    values[0] = 0
    for value, place in places.items():
        values[place] = value.to(torch.int64)
    starts = k.data([0, *itertools.accumulate(2 * len(row) for row in rows)])
    table = k.data(cells)
    with k.loop(0, len(rows), name="row") as position:
        yield position, Row(table + starts[position], values)


def switch(k: Builder, number: Value, cases: range, emit: Callable[[int], None]) -> None:
    """By bisection."""
    if len(cases) == 1:
        emit(cases[0])
        return
    middle = len(cases) // 2
    with k.when(number < cases[middle]):
        switch(k, number, cases[:middle], emit)
    with k.when(number >= cases[middle]):
        switch(k, number, cases[middle:], emit)
