"""Loop nests that store an expression: whole kernels, and the packing and tails of the matrix kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchwick.ir.index import Var, volume
from torchwick.ir.scalar import Scalar
from torchwick.ir.sizes import typical
from torchwick.native.codegen import costs, tiles
from torchwick.native.codegen.builder import Integer, vector
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.codegen.instructions import Instructions, literal, register_type
from torchwick.native.codegen.rows import with_row_kept
from torchwick.native.kernels import Loops, Scan

Ranges = Mapping[Var, tuple[Integer, Integer]]

_ENOUGH_PASSES_TO_SHARE, _LEAST_PASSES = 16, 8
_FEW_OPS = 32


class Nest(NamedTuple):
    order: list[Var]  # outermost first
    along: Var | None = None  # the vectorised loop
    lanes: int = 0
    across: Var | None = None  # when the result is contiguous along this loop instead, it is stored through a transpose


def bind_flat(emitter: Emitter, variables: Sequence[Var], position: Integer) -> None:
    """Binds nested loops' variables from one counter."""
    for var in reversed(variables[1:]):
        emitter.bind(var, emitter.builder.integer("srem", position, var.extent))
        position = emitter.builder.integer("sdiv", position, var.extent)
    if variables:
        emitter.bind(variables[0], position)


def plan_nest(emitter: Emitter, variables: Sequence[Var], place: Scalar, value: Scalar, lanes: int) -> Nest:
    """Loops that alone determine a reduction go outermost, so that it is computed once for all the inner passes."""
    reductions = [scalar.vars.intersection(variables) for scalar in value.walk() if scalar.bound]
    rows = min((outer for outer in reductions if outer), key=len, default=frozenset())
    rows = rows if len(rows) < len(variables) else frozenset()
    contiguous = next((var for var in variables if place.indices[0].stride(var) == 1), None)
    transposable = (
        contiguous and contiguous not in rows and typical(contiguous.extent) >= 4 and value.dtype.is_floating_point
    )
    passes = typical(volume(variables))

    def across(along: Var | None) -> Var | None:
        return contiguous if transposable and along not in (None, contiguous) and typical(along.extent) >= 4 else None

    def cost(along: Var | None) -> float:
        stores = costs.store_cost(place, passes, along, across(along) is not None)
        return stores + costs.evaluation_cost([value], passes, along, lanes)

    order = costs.by_locality(variables, [place, value])
    along = min([*(var for var in reversed(order) if var.extent > 1 and var in place.vars), None], key=cost)
    order.sort(key=lambda var: (var not in rows, var is across(along), var is along))
    if along is None:
        return Nest(order)
    return Nest(order, along, lanes if across(along) else emitter.lanes_for(along, lanes), across(along))


def emit_nest(emitter: Emitter, nest: Nest, place: Scalar, value: Scalar, ranges: Ranges) -> None:
    """A variable without a range runs over its whole extent."""
    bounds = {var: ranges.get(var, (0, var.extent)) for var in nest.order}
    with contextlib.ExitStack() as loops:
        counters = {
            var: loops.enter_context(emitter.loop(var, *bounds[var], nest.lanes if var is nest.along else 0)).counter
            for var in nest.order
            if var is not nest.across
        }
        if nest.along is None or nest.across is None:
            emitter.store(place, value)
        else:
            stop = emitter.builder.integer("add", counters[nest.along], nest.lanes)
            lane_range = counters[nest.along], emitter.builder.integer("min", stop, bounds[nest.along][1])
            _store_transposed(emitter, nest, place, value, lane_range, bounds[nest.across])


def store_all(emitter: Emitter, ranges: Ranges, place: Scalar, value: Scalar, lanes: int) -> None:
    emit_nest(emitter, plan_nest(emitter, list(ranges), place, value, lanes), place, value, ranges)


def _store_transposed(
    emitter: Emitter,
    nest: Nest,
    place: Scalar,
    value: Scalar,
    lane_range: tuple[Integer, Integer],
    bounds: tuple[Integer, Integer],
) -> None:
    """Fills a square with one vector per pass of the last loop, transposes it, and stores its rows."""
    assert nest.along is not None and nest.across is not None
    builder, lanes, element = emitter.builder, nest.lanes, register_type(value.dtype)
    type, square = vector(element, lanes), builder.stack(lanes * lanes * max(value.dtype.itemsize, 4))
    with builder.loop(*bounds, lanes) as block:
        stop = builder.integer("min", builder.integer("add", block.counter, lanes), bounds[1])
        with emitter.loop(nest.across, block.counter, stop) as line:
            row = builder.offset(type, square, builder.integer("sub", line.counter, block.counter))
            builder.do(f"store {type} {emitter.value(value, lanes)}, ptr {row}, align 1")
        builder.invoke(builder.refer(tiles.transposer(element, lanes)), (), [square])
        with emitter.loop(nest.across, block.counter, stop, lanes), emitter.loop(nest.along, *lane_range) as line:
            row = builder.offset(type, square, builder.integer("sub", line.counter, lane_range[0]))
            emitter.store_register(place, builder.emit(f"load {type}, ptr {row}, align 1"))


def shared_ranges(emitter: Emitter, candidates: Sequence[Var], steps: Mapping[Var | None, int]) -> Ranges:
    """Splits one loop between the threads: the outermost that is long enough, or else the longest."""
    builder = emitter.builder
    passes = {var: builder.divide_up(var.extent, steps.get(var, 1)) for var in candidates}
    merits = {var: builder.integer("min", passes[var], _ENOUGH_PASSES_TO_SHARE) for var in candidates}

    def share(var: Var) -> tuple[Integer, Integer]:
        start, stop = (builder.integer("mul", end, steps.get(var, 1)) for end in builder.share(passes[var]))
        return start, builder.integer("min", stop, var.extent)

    best = builder.fold("max", list(merits.values()))
    if type(best) is int or merits[candidates[0]] == _ENOUGH_PASSES_TO_SHARE:
        var = next(var for var in candidates if merits[var] in (best, _ENOUGH_PASSES_TO_SHARE))
        return {var: share(var)}
    ranges = {}
    for var in candidates:  # the sizes decide, when they are known
        is_chosen, (start, stop) = builder.compare("eq", merits[var], best), share(var)
        ranges[var] = builder.choose(is_chosen, start, 0), builder.choose(is_chosen, stop, var.extent)
        best = builder.choose(is_chosen, -1, best)
    return ranges


def _widened(emitter: Emitter, nest: Nest, kernel: Loops) -> Nest:
    """Where each lane has a total of its own, one vector waits on its last sum, and uses only part of a cache line."""
    along = nest.along
    reductions = [scalar for scalar in kernel.walk() if scalar.bound and along in scalar.vars]
    if along is None or nest.across is not None or not reductions or type(along.extent) is not int:
        return nest
    if not all(scalar.indices[0].is_contiguous(along) for scalar in kernel.walk() if scalar.op == "load"):
        return nest
    passes = typical(volume(min((scalar.vars for scalar in reductions), key=len)))
    lanes = nest.lanes * (4 if sum(1 for _ in kernel.walk()) <= _FEW_OPS else 2)
    while lanes > nest.lanes and (along.extent % lanes or passes < _LEAST_PASSES * lanes):
        lanes //= 2
    return nest._replace(lanes=lanes)


def emit_loops(emitter: Emitter, kernel: Loops, parallel: bool) -> None:
    nest = plan_nest(emitter, kernel.variables, kernel.place, kernel.value, emitter.target.lanes())
    nest = _widened(emitter, nest, kernel)
    ranges: Ranges = {}
    if parallel:
        # Splitting a loop inside a reduction's would have every thread repeat the reduction.
        reductions = [scalar.vars for scalar in costs.shallow([kernel.value]) if scalar.bound and scalar.vars]
        candidates = [var for var in nest.order if all(var in outer for outer in reductions)]
        ranges = shared_ranges(emitter, candidates or nest.order, dict.fromkeys((nest.along, nest.across), nest.lanes))
    if nest.along is None or nest.along is not nest.order[-1] or nest.across is not None:
        emit_nest(emitter, nest, kernel.place, kernel.value, ranges)
        return
    if nest.along not in ranges:
        kernel = with_row_kept(emitter, kernel, nest.along)
    pieces = emitter.pieces(nest.along, *ranges.get(nest.along, (0, nest.along.extent)), nest.lanes)
    with contextlib.ExitStack() as loops:
        for var in nest.order[:-1]:
            loops.enter_context(emitter.loop(var, *ranges.get(var, (0, var.extent))))
        for start, stop, is_whole in pieces:
            with emitter.loop(nest.along, start, stop, nest.lanes, is_whole=is_whole):
                emitter.store(kernel.place, kernel.value)


def emit_scan(emitter: Emitter, kernel: Scan, parallel: bool) -> None:
    *outer, along = kernel.variables
    ranges = shared_ranges(emitter, outer, {}) if parallel else {}
    instructions, dtype = Instructions(emitter.builder, 0), kernel.value.dtype
    with contextlib.ExitStack() as loops:
        for var in outer:
            loops.enter_context(emitter.loop(var, *ranges.get(var, (0, var.extent))))
        with emitter.loop(along, 0, along.extent, carried=[(register_type(dtype), literal("0", dtype, 0))]) as loop:
            loop.carried[0] = instructions.apply("add", dtype, loop.carried[0], emitter.value(kernel.value, 0))
            emitter.store_register(kernel.place, instructions.cast(loop.carried[0], dtype, kernel.place.dtype))
