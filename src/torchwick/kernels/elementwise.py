"""The kernels that are one loop nest: element-wise ops with the reductions inside them, and running sums."""

from __future__ import annotations

import torch

from torchwick.ir.index import Var, volume
from torchwick.ir.scalar import const
from torchwick.ir.sizes import typical
from torchwick.kernels import arithmetic, costs, nests
from torchwick.kernels.emitter import Emitter, lanes_for
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import Value
from torchwick.kernels.jamming import emit_jammed, plan_jam
from torchwick.kernels.nests import Nest
from torchwick.kernels.row_cache import with_row_kept
from torchwick.kernels.splitting import MOST_SCALARS, pieces_of
from torchwick.schedule.kernels import Loops, ScanKernel

_LEAST_PASSES = 8
_MANY_ELEMENTS = 400_000
_FEW_OPS = 32
_MOST_IDLE = 1 / 8  # of the lanes


def emit_loops(emitter: Emitter, kernel: Loops) -> None:
    nest = nests.plan_nest(kernel.variables, kernel.place, kernel.value, emitter.target.lanes())
    if jam := plan_jam(kernel, nest):
        emit_jammed(emitter, kernel, nest, jam)
        return
    nest = _widened(nest, kernel)
    largest_read = max(typical(volume(scalar.vars)) for scalar in kernel.walk() if scalar.op == "load")
    if largest_read >= _MANY_ELEMENTS:  # a masked access takes up to twice as long
        emitter.short_loop = 3
    # Splitting a loop inside a reduction's would have every thread repeat the reduction.
    reductions = [scalar.vars for scalar in costs.shallow([kernel.value]) if scalar.bound and scalar.vars]
    candidates = [var for var in nest.order if all(var in outer for outer in reductions)]
    ranges = nests.shared_ranges(emitter, candidates or nest.order, {nest.along: nest.lanes, nest.across: nest.lanes})
    along = nest.along
    if along is None or along is not nest.order[-1] or nest.across is not None:
        nests.emit_nest(emitter, nest, kernel.place, kernel.value, ranges)
        return
    if along not in ranges:
        kernel = with_row_kept(emitter, kernel, along)
    budget = MOST_SCALARS if typical(volume(nest.order)) >= _MANY_ELEMENTS else 0
    _emit_rows(emitter, kernel, nest.order, nest.lanes, ranges, budget)


def _emit_rows(
    emitter: Emitter, kernel: Loops, order: list[Var], lanes: int, ranges: nests.Ranges, budget: int
) -> None:
    """The last loop is the vectorised one."""
    k = emitter.builder
    var, *inner = order
    may_split = inner or var not in ranges  # a thread's vectors must start at a multiple of their lanes
    for start, own, piece, share in pieces_of(kernel, var, budget if may_split else 0):
        within = nests.range_of(own, ranges)
        if own is not var and var in ranges:
            within = k.max(ranges[var][0] - start, 0), k.min(ranges[var][1] - start, own.extent)
        if inner:
            with emitter.loop(own, within):
                _emit_rows(emitter, piece, inner, lanes, ranges, share)
            continue
        width = lanes if own is var else lanes_for(own, lanes)
        for part, is_whole in emitter.peeled(own, within, width):
            with emitter.loop(own, part, width, is_whole=is_whole):
                emitter.store(piece.place, piece.value)


def _widened(nest: Nest, kernel: Loops) -> Nest:
    """Where each lane has a total of its own, one vector waits on its last sum, and uses only part of a cache line."""
    along = nest.along
    reductions = [scalar for scalar in kernel.walk() if scalar.bound and along in scalar.vars]
    if along is None or nest.across is not None or not reductions or type(along.extent) is not int:
        return nest
    if not all(scalar.indices[0].is_contiguous(along) for scalar in kernel.walk() if scalar.op == "load"):
        return nest
    passes = typical(volume(min(reductions, key=lambda scalar: len(scalar.vars)).vars))
    lanes = nest.lanes * (4 if sum(1 for _ in kernel.walk()) <= _FEW_OPS else 2)
    while lanes > nest.lanes and (-along.extent % lanes > along.extent * _MOST_IDLE or passes < _LEAST_PASSES * lanes):
        lanes //= 2
    return nest._replace(lanes=lanes)


def emit_scan(emitter: Emitter, kernel: ScanKernel) -> None:
    k = emitter.builder
    *outer, along = kernel.variables
    across = next((var for var in outer if var.extent > 1 and kernel.place.indices[0].stride(var) == 1), None)
    lanes = lanes_for(across, emitter.target.lanes()) if across else 0
    nest = Nest(sorted(outer, key=lambda var: var is across), across, lanes)
    # In float64 another order of the sums would show, and could make a sum of positive terms fall.
    is_run = not across and kernel.place.indices[0].stride(along) == 1 and kernel.place.dtype != torch.float64
    run = lanes_for(along, emitter.target.lanes()) if is_run else 0
    with nests.loops(emitter, nest, nests.shared_ranges(emitter, nest.order, {across: lanes})):
        total = [emitter.value(const(0, kernel.value.dtype), lanes or run)]
        with emitter.loop(along, (0, along.extent), run, total):
            terms = _running_sums(k, emitter.value(kernel.value, lanes or run), run)
            sums = arithmetic.apply(k, "add", total[0], terms)
            emitter.store(kernel.place, arithmetic.cast(k, sums, kernel.place.dtype))
            total[0] = sums.shuffle([run - 1] * run) if run else sums


def _running_sums(k: Builder, terms: Value, lanes: int) -> Value:
    """Within one vector, by adding it to itself at shifts that double."""
    zeros = k.constant(0, terms.type)
    for shift in (1 << power for power in range(lanes.bit_length() - 1)):
        terms = arithmetic.apply(k, "add", terms, zeros.shuffle(range(lanes - shift, 2 * lanes - shift), terms))
    return terms
