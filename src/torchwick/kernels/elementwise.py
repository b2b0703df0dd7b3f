"""The kernels that are one loop nest: element-wise ops with the reductions inside them, and running sums."""

from __future__ import annotations

from torchwick.ir.index import volume
from torchwick.ir.scalar import const
from torchwick.ir.sizes import typical
from torchwick.kernels import arithmetic, costs, nests
from torchwick.kernels.emitter import Emitter, lanes_for
from torchwick.kernels.nests import Nest
from torchwick.kernels.row_cache import with_row_kept
from torchwick.schedule.kernels import Loops, ScanKernel

_LEAST_PASSES = 8
_FEW_OPS = 32


def emit_loops(emitter: Emitter, kernel: Loops) -> None:
    nest = _widened(nests.plan_nest(kernel.variables, kernel.place, kernel.value, emitter.target.lanes()), kernel)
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
    parts = emitter.peeled(along, nests.range_of(along, ranges), nest.lanes)
    with nests.loops(emitter, Nest(nest.order[:-1]), ranges):
        for within, is_whole in parts:
            with emitter.loop(along, within, nest.lanes, is_whole=is_whole):
                emitter.store(kernel.place, kernel.value)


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
    while lanes > nest.lanes and (along.extent % lanes or passes < _LEAST_PASSES * lanes):
        lanes //= 2
    return nest._replace(lanes=lanes)


def emit_scan(emitter: Emitter, kernel: ScanKernel) -> None:
    k = emitter.builder
    *outer, along = kernel.variables
    across = next((var for var in outer if var.extent > 1 and kernel.place.indices[0].stride(var) == 1), None)
    lanes = lanes_for(across, emitter.target.lanes()) if across else 0
    nest = Nest(sorted(outer, key=lambda var: var is across), across, lanes)
    with nests.loops(emitter, nest, nests.shared_ranges(emitter, nest.order, {across: lanes})):
        total = [emitter.value(const(0, kernel.value.dtype), lanes)]
        with emitter.loop(along, (0, along.extent), carry=total):
            total[0] = arithmetic.apply(k, "add", total[0], emitter.value(kernel.value, lanes))
            emitter.store(kernel.place, arithmetic.cast(k, total[0], kernel.place.dtype))
