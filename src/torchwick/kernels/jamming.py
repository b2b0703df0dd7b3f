"""Unroll and jam, for a product that is too thin for tiles: a depthwise convolution, or a matrix times a vector.

One total would wait on its last sum. Those of several rows are made in one loop instead, and so share their loads.
"""

from __future__ import annotations

from typing import NamedTuple

from torchwick.ir.index import ZERO, Index, Var, volume
from torchwick.ir.scalar import Scalar
from torchwick.ir.sizes import typical
from torchwick.kernels import nests
from torchwick.kernels.emitter import Emitter, Term
from torchwick.kernels.nests import Nest
from torchwick.schedule.binding import rewriter
from torchwick.schedule.kernels import Loops

_FEWEST_ROWS, _MOST_ROWS = 4, 8
_MOST_TAPS = 7  # that are unrolled
_LEAST_PRODUCTS = 20_000  # which repay the longer code


class Jam(NamedTuple):
    product: Scalar
    row: Var
    rows: int


def plan_jam(kernel: Loops, nest: Nest) -> Jam | None:
    reductions = [scalar for scalar in kernel.walk() if scalar.bound]
    if len(reductions) != 1 or reductions[0].op != "dot" or nest.across is not None:
        return None
    (product,) = reductions
    rows = [var for var in nest.order if var is not nest.along and typical(var.extent) > 1]
    if not rows or not product.vars.issuperset(kernel.variables):
        return None
    if typical(volume((*kernel.variables, *product.bound))) < _LEAST_PRODUCTS:
        return None
    return Jam(product, rows[-1], _rows_at_once(rows[-1]))


def _rows_at_once(row: Var) -> int:
    if type(row.extent) is not int:
        return _FEWEST_ROWS
    if row.extent <= _MOST_ROWS:
        return row.extent
    return min(range(_MOST_ROWS, _FEWEST_ROWS - 1, -1), key=lambda rows: -(-row.extent // rows) * (rows + 1))


def emit_jammed(emitter: Emitter, kernel: Loops, nest: Nest, jam: Jam) -> None:
    k = emitter.builder
    product, row, rows = jam
    ranges = nests.shared_ranges(emitter, nest.order, {nest.along: nest.lanes, row: rows})
    first, stop = nests.range_of(row, ranges)
    outer = [var for var in nest.order if var is not row and var is not nest.along]
    width = nest.lanes or 1
    totals = k.stack(rows * width, product.dtype)
    with nests.loops(emitter, Nest(outer), ranges), k.loop(first, stop, rows, name=row.text) as block:
        # The last block goes back over rows that are done. Where there may be too few for that, it repeats its last.
        if type(row.extent) is int:
            start = k.min(block, row.extent - rows)
            origin = emitter.index_of(start, row.extent - rows + 1)
            places = [origin + offset for offset in range(rows)]
        else:
            start = block
            last = k.size(row.extent) - 1
            places = [emitter.index_of(k.min(block + offset, last), row.extent) for offset in range(rows)]
        with nests.loops(emitter, nest._replace(order=[nest.along] if nest.along else []), ranges):
            for offset, total in enumerate(emitter.reduce_together(product, *_terms(jam, places), nest.lanes)):
                totals[offset * width] = total
            with emitter.loop(row, (block, k.min(block + rows, stop))) as position:
                emitter.define(product, (totals + (position - start) * width).load(nest.lanes))
                emitter.store(kernel.place, kernel.value)


def _terms(jam: Jam, places: list[Index]) -> tuple[list[Term], list[Var]]:
    """What each pass adds to the totals, and the loops that are left. Terms that share a load come together."""
    product, row, _ = jam
    tap, steps = _sliding_tap(product, row) if type(row.extent) is int else (None, 0)
    passes = [(offset, turn) for offset in range(len(places)) for turn in range(tap.extent if tap else 1)]
    terms = []
    for offset, turn in sorted(passes, key=lambda each: each[0] * steps + each[1]):
        at = rewriter(lambda scalar: scalar, {row: places[offset]} | ({tap: ZERO + turn} if tap else {}))
        terms.append(Term(offset, tuple(map(at, product.args))))
    return terms, [var for var in product.bound if var is not tap]


def _sliding_tap(product: Scalar, row: Var) -> tuple[Var | None, int]:
    """A short loop of the sum that walks over the memory of the next rows, and its steps from one row to the next."""
    for address in (read.indices[0] for read in product.walk() if read.op == "load"):
        for tap in product.bound:
            apart, step = address.stride(row), address.stride(tap)
            is_known = type(apart) is type(step) is type(tap.extent) is int and len(product.bound) > 1
            if is_known and apart and step and apart % step == 0 and abs(apart // step) < tap.extent <= _MOST_TAPS:
                return tap, apart // step
    return None, 0
