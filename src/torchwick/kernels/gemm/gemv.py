"""The method for a product with only a few rows, such as a small batch being decoded.

Vectors run along K, where the weights are contiguous, so no lane is idle. Their lanes are summed at the end.
"""

from __future__ import annotations

import functools
import math

from torchwick.ir.index import ZERO
from torchwick.kernels import nests
from torchwick.kernels.emitter import Emitter, cell
from torchwick.kernels.gemm.microkernels import Microkernel, dot_products, prefetcher, zeros
from torchwick.kernels.gemm.operands import Block, Operands, Sums
from torchwick.kernels.gemm.plan import GEMV_COLUMNS, Plan
from torchwick.kernels.gemm.tiles import operand_parameters
from torchwick.kernels.gemm.words import factor_for
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import Value
from torchwick.schedule.gemm import Gemv
from torchwick.schedule.kernels import Matmul


class GemvOperands(Operands):
    def __init__(self, emitter: Emitter, kernel: Matmul, plan: Plan) -> None:
        """All of A is packed here, as rows of whole vectors."""
        super().__init__(emitter, kernel, plan)
        (m,) = plan.m
        assert isinstance(plan.method, Gemv)
        micro = plan.tile.micro
        a, (step,) = factor_for(micro, kernel.factors()[0], plan.k)
        self._b, (self._step,) = factor_for(micro, plan.method.b, plan.k)
        self._pitch = math.ceil(step.extent / micro.lanes) * micro.lanes
        self._a = emitter.scratch(m.extent * self._pitch, a.dtype)
        self._c = emitter.scratch(m.extent * GEMV_COLUMNS, micro.accumulator)
        self._unsummed = emitter.scratch(plan.tile.rows * GEMV_COLUMNS * micro.lanes, micro.accumulator)
        emitter.bind_flat(plan.batch, 0)
        if self._pitch != step.extent:
            self._a.clear(m.extent * self._pitch)
        place = cell(self._a, m.index * self._pitch + step.index, a.dtype)
        nests.store_all(emitter, {m: (0, m.extent), step: (0, step.extent)}, place, a, micro.lanes)

    def multiply(self, panel: Block, band: Block, part: Block) -> Sums:
        plan = self.plan
        (m,) = plan.m
        (n,) = plan.n
        step = self._step
        source, (address,) = self._b.detail
        corner = address.substitute({n: self.emitter.index_of(part.n[0], n.extent), step: ZERO})
        b = self.emitter.pointer(source, corner, self._b.dtype)
        sizes = part.n[1] - part.n[0], step.extent, self._pitch, address.stride(n) or 0
        for top in range(0, m.extent, plan.tile.rows):
            function = _multiplier(plan.tile.micro, min(m.extent - top, plan.tile.rows))
            self.builder.call(
                function, self._a + top * self._pitch, b, self._c + top * GEMV_COLUMNS, self._unsummed, *sizes
            )
        return Sums(self._c, GEMV_COLUMNS)


@functools.cache
def _multiplier(micro: Microkernel, rows: int) -> Function:
    """c[m, n] = the sum over k of a[m * a_pitch + k] * b[n * b_pitch + k]. Columns past the last one repeat it."""
    k = Builder("gemv")
    a, b, c = operand_parameters(k, micro)
    unsummed = k.parameter("unsummed", c.type)
    N, K, a_pitch, b_pitch = k.parameters("N", "K", "a_pitch", "b_pitch")
    lanes = micro.lanes
    columns = dict(micro.tiles)[rows]
    whole = K & -lanes
    mask = k.first_lanes(K - whole, lanes)
    a_rows = [a + a_pitch * row for row in range(rows)]
    last = N - 1
    with k.loop(0, k.ceil_div(N, lanes) * lanes, columns, name="n") as n:
        b_columns = [b + k.min(n + j, last) * b_pitch for j in range(columns)]
        prefetch = prefetcher(micro, b_columns[0] + b_pitch * (2 * columns), columns)
        totals = zeros(k, micro, rows * columns)
        dot_products(k, micro, a_rows, b_columns, (0, whole), totals, None, prefetch)
        dot_products(k, micro, a_rows, b_columns, (whole, K), totals, mask, prefetch)
        for slot, total in enumerate(totals):
            unsummed[(n + (slot // columns * GEMV_COLUMNS + slot % columns)) * lanes] = total
    with k.loop(0, rows * GEMV_COLUMNS, GEMV_COLUMNS, name="row") as row, k.loop(0, N, lanes, name="n") as n:
        square = unsummed + (row + n) * lanes
        c[row + n] = _lane_sums([(square + j * lanes).load(lanes) for j in range(lanes)])
    return k.finish()


def _lane_sums(vectors: list[Value]) -> Value:
    """Lane n of the result is the sum of the nth vector. Each step halves the vectors, and the lanes that each has."""
    lanes = len(vectors)
    gap = 1
    while len(vectors) > 1:
        straight = [lane + lanes * bool(lane & gap) for lane in range(lanes)]
        crossed = [place ^ gap for place in straight]
        vectors = [a.shuffle(straight, b) + a.shuffle(crossed, b) for a, b in zip(vectors[::2], vectors[1::2])]
        gap *= 2
    return vectors[0]
