"""Loop nests that store an expression: the order of the loops, which is vectorised, and which the threads split."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from torchwick.ir.index import Var, volume
from torchwick.ir.scalar import Scalar, working_dtype
from torchwick.ir.sizes import known_equal, typical
from torchwick.kernels import costs
from torchwick.kernels.emitter import Emitter, lanes_for
from torchwick.kernels.ir.values import Range, Value
from torchwick.kernels.transposes import square_transposer

Ranges = Mapping[Var, Range]  # a variable without one runs over its whole extent

_ENOUGH_PASSES_TO_SHARE = 16


class Nest(NamedTuple):
    order: list[Var]  # outermost first
    along: Var | None = None  # the vectorised loop
    lanes: int = 0
    across: Var | None = None  # when the result is contiguous along this loop instead, it is stored through a transpose


def range_of(var: Var, ranges: Ranges) -> Range:
    return ranges.get(var, (0, var.extent))


def plan_nest(variables: Sequence[Var], place: Scalar, value: Scalar, lanes: int) -> Nest:
    """Loops that alone determine a reduction go outermost, so that it is computed once for all the inner passes."""
    reductions = [scalar.vars.intersection(variables) for scalar in value.walk() if scalar.bound]
    rows = min((outer for outer in reductions if outer), key=len, default=frozenset())
    rows = rows if len(rows) < len(variables) else frozenset()
    contiguous = next((var for var in variables if place.indices[0].stride(var) == 1), None)
    transposable = contiguous and contiguous not in rows and typical(contiguous.extent) >= 4
    passes = typical(volume(variables))

    def across(along: Var | None) -> Var | None:
        return contiguous if transposable and along not in (None, contiguous) and typical(along.extent) >= 4 else None

    def cost(along: Var | None) -> float:
        stores = costs.store_cost(place, value, passes, along, across(along) is not None)
        return stores + costs.evaluation_cost([value], passes, along, lanes)

    order = costs.by_locality(variables, [place, value])
    along = min([*(var for var in reversed(order) if var.extent > 1 and var in place.vars), None], key=cost)
    order.sort(key=lambda var: (var not in rows, var is across(along), var is along))
    if along is None:
        return Nest(order)
    return Nest(order, along, lanes if across(along) else lanes_for(along, lanes), across(along))


@contextlib.contextmanager
def loops(emitter: Emitter, nest: Nest, ranges: Ranges) -> Iterator[dict[Var, Value]]:
    """Opens all but the loop `across`, and gives their counters."""
    with contextlib.ExitStack() as opened:
        yield {
            var: opened.enter_context(emitter.loop(var, range_of(var, ranges), nest.lanes if var is nest.along else 0))
            for var in nest.order
            if var is not nest.across
        }


def emit_nest(emitter: Emitter, nest: Nest, place: Scalar, value: Scalar, ranges: Ranges) -> None:
    with loops(emitter, nest, ranges) as counters:
        if nest.along is None or nest.across is None:
            emitter.store(place, value)
        else:
            first = counters[nest.along]
            stop = emitter.builder.min(first + nest.lanes, range_of(nest.along, ranges)[1])
            _store_transposed(emitter, nest, place, value, (first, stop), range_of(nest.across, ranges))


def store_all(emitter: Emitter, ranges: Ranges, place: Scalar, value: Scalar, lanes: int) -> None:
    emit_nest(emitter, plan_nest(list(ranges), place, value, lanes), place, value, ranges)


def _store_transposed(emitter: Emitter, nest: Nest, place: Scalar, value: Scalar, along: Range, across: Range) -> None:
    """Fills a square with one vector per pass of the last loop, transposes it, and stores its rows."""
    assert nest.along is not None and nest.across is not None
    k = emitter.builder
    lanes = nest.lanes
    value = value.to(torch.int32) if value.dtype == torch.bool else value
    square = k.stack(lanes * lanes, working_dtype(value.dtype))
    # The processor does not foresee these walks, so each fetches what the next pass of the outer loop will need.
    reads = [read for read in costs.shallow([value]) if read.op == "load" and read.vars == place.vars]
    read = next((read for read in reads if known_equal(read.indices[0].stride(nest.along), 1)), None)
    pitch = place.indices[0].stride(nest.along)
    with k.loop(*across, lanes) as start:
        block = start, k.min(start + lanes, across[1])
        with emitter.loop(nest.across, block) as line:
            square[(line - start) * lanes] = emitter.value(value, lanes)
            if read is not None:
                (emitter.address_of(read) + lanes).prefetch()
        k.call(square_transposer(square.type.dtype, lanes), square)
        with emitter.loop(nest.across, block, lanes), emitter.loop(nest.along, along) as line:
            row = (square + (line - along[0]) * lanes).load(lanes)
            emitter.store(place, row.ne(0) if place.dtype == torch.bool else row)
            if pitch is not None:
                (emitter.address_of(place) + k.size(pitch * lanes)).prefetch()


def shared_ranges(emitter: Emitter, candidates: Sequence[Var], steps: Mapping[Var | None, int]) -> Ranges:
    """Splits one loop between the threads: the outermost that is long enough, or else the longest."""
    if not emitter.is_parallel:
        return {}
    k = emitter.builder
    passes = {var: k.ceil_div(var.extent, steps.get(var, 1)) for var in candidates}
    merits = {var: k.min(passes[var], _ENOUGH_PASSES_TO_SHARE) for var in candidates}

    def own_part(var: Var) -> Range:
        before = emitter.team.thread * passes[var]
        start = before // emitter.team.size * steps.get(var, 1)
        stop = (before + passes[var]) // emitter.team.size * steps.get(var, 1)
        return start, k.min(stop, var.extent)

    best = merits[candidates[0]]
    for merit in merits.values() if best != _ENOUGH_PASSES_TO_SHARE else ():
        best = k.max(best, merit)
    if type(best) is int:
        chosen = next(var for var in candidates if merits[var] == best)
        return {chosen: own_part(chosen)}
    ranges = {}
    for var in candidates:  # the sizes decide, when they are known
        is_chosen = k.equal(merits[var], best)
        start, stop = own_part(var)
        ranges[var] = k.select(is_chosen, start, 0), k.select(is_chosen, stop, var.extent)
        best = k.select(is_chosen, -1, best)
    return ranges
