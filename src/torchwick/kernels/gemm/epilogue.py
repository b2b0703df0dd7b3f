"""Applies a product's element-wise ops to a block of sums while it is still in cache, and stores the result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwick.ir.index import Index, Var, volume
from torchwick.ir.scalar import Scalar
from torchwick.ir.sizes import is_multiple
from torchwick.kernels import nests
from torchwick.kernels.emitter import Emitter, cell, lanes_for
from torchwick.kernels.gemm.operands import Sums
from torchwick.kernels.gemm.plan import Plan
from torchwick.kernels.gemm.tiles import Tile
from torchwick.kernels.ir.values import Range
from torchwick.kernels.transposes import matrix_transposer
from torchwick.schedule.binding import rewrite
from torchwick.schedule.gemm import Indirect
from torchwick.schedule.kernels import Matmul

_LONG_EPILOGUE = 16  # operations


class _Side(NamedTuple):
    """The rows or the columns of a block, as one loop."""

    var: Var
    within: Range
    in_result: Index  # the kernel's own variable, in terms of this one
    in_sums: Index


def emit_epilogue(emitter: Emitter, kernel: Matmul, plan: Plan, sums: Sums, m: Range, n: Range) -> None:
    tile = plan.tile
    start = sums.start
    m_pitch = sums.pitch
    n_pitch = 1
    if isinstance(plan.method, Indirect) and plan.m_block and not plan.stores_along_n:
        # They are transposed first, so that what else the epilogue reads is a run of memory too.
        start = emitter.scratch(sums.pitch * plan.m_block, tile.dtype)
        m_pitch = 1
        n_pitch = plan.m_block
        transposer = matrix_transposer(tile.dtype, tile.lanes, sums.pitch, plan.m_block)
        emitter.builder.call(transposer, m[1] - m[0], n[1] - n[0], sums.start, start)
    with _side(emitter, plan.m, m) as rows, _side(emitter, plan.n, n) as columns:
        result = cell(start, rows.in_sums * m_pitch + columns.in_sums * n_pitch, kernel.product.dtype)
        values = {plan.m[-1]: rows.in_result, plan.n[-1]: columns.in_result}
        epilogue = rewrite(kernel, lambda part: result if part.op == "dot" else part, values)
        order = [rows.var, columns.var]
        if plan.stores_along_n:
            nest = nests.Nest(order, columns.var, _lanes(columns.var, epilogue.value, tile))
        else:
            nest = nests.plan_nest(order, epilogue.place, epilogue.value, tile.lanes)
        nests.emit_nest(
            emitter, nest, epilogue.place, epilogue.value, {side.var: side.within for side in (rows, columns)}
        )


def streamed_accesses(kernel: Matmul, plan: Plan) -> list[Scalar]:
    """What the epilogue writes and reads a row at a time, and is worth fetching while a tile is multiplied."""
    accesses = (each for each in (kernel.place, *kernel.value.walk({kernel.product})) if each.op == "load")
    rows = (each for each in accesses if plan.m[-1] in each.vars and not each.indices[0].data())
    return [each for each in rows if each.indices[0].stride(plan.n[-1]) == 1]


@contextlib.contextmanager
def _side(emitter: Emitter, variables: Sequence[Var], within: Range) -> Iterator[_Side]:
    """Loops over the images that were joined, since only within one is the result a run of memory."""
    k = emitter.builder
    *joined, var = variables
    start, stop = within
    if not joined:
        yield _Side(var, within, var.index, var.index - emitter.index_of(start, var.extent))
        return
    extent = k.size(var.extent)
    with emitter.loop(joined[0], (start // extent, k.ceil_div(stop, extent))) as image:
        origin = image * extent
        first = k.max(start - origin, 0)
        skipped = k.max(origin - start, 0)
        # It counts from zero, because a vectorised loop must start at a multiple of its lanes.
        step = Var(f"{var.text}_step", var.extent)
        in_result = step.index + emitter.index_of(first, var.extent)
        in_sums = step.index + emitter.index_of(skipped, volume(variables))
        yield _Side(step, (0, k.min(stop - origin, extent) - first), in_result, in_sums)


def _lanes(along: Var, value: Scalar, tile: Tile) -> int:
    """A long formula waits on its own chain of results, unless it works on two vectors at a time."""
    is_long = sum(along in scalar.vars for scalar in value.walk()) > _LONG_EPILOGUE
    is_even = tile.vectors % 2 == 0 and is_multiple(along.extent, 2 * tile.lanes)
    return 2 * tile.lanes if is_long and is_even else lanes_for(along, tile.lanes)
