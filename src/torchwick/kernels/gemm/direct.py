"""The direct method, which most products take: a panel of B is packed once, and A is broadcast from where it lies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torchwick.host.target import CACHE_LINE
from torchwick.ir.index import Var
from torchwick.ir.scalar import Scalar
from torchwick.ir.sizes import is_multiple, known_at_most, known_equal, typical
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm import remainder
from torchwick.kernels.gemm.operands import Block, Operands, Sums
from torchwick.kernels.gemm.plan import Plan
from torchwick.kernels.gemm.strips import Prefetch, Rows, Strip, copied, in_place, scratch_matrix, strides_in_place
from torchwick.kernels.gemm.words import Factor, factor_for
from torchwick.kernels.ir.builder import both, negated
from torchwick.kernels.ir.values import INT, Condition, Integer, Range, Value
from torchwick.schedule.kernels import Matmul

_ROWS_PACKED_TOGETHER = 8
_LEAST_WEIGHT_ROWS = 64  # of a product whose symbolic N is worth the code for a remainder


class DirectOperands(Operands):
    _rows: Rows  # of the band that is being multiplied

    def __init__(self, emitter: Emitter, kernel: Matmul, plan: Plan) -> None:
        super().__init__(emitter, kernel, plan)
        (self._m,) = plan.m
        (self._n,) = plan.n
        self._a, self._b = (factor_for(plan.tile.micro, side, plan.k) for side in kernel.factors())
        self._remainder = self._find_remainder()
        self._runs = emitter.scratch(
            self._remainder.columns * plan.packed_k if self._remainder else 0, self._b.value.dtype
        )
        self._panel = emitter.scratch(plan.panel_columns * plan.packed_k, self._b.value.dtype)

    def _find_remainder(self) -> remainder.Remainder | None:
        """Only where it has the last strip to itself."""
        N = self._n.extent
        found = remainder.remainder_of(self.plan.tile, N, self.plan.packed_k)
        strides = strides_in_place(self._a, self._m)
        is_run = strides is None or known_equal(strides[1], 1)
        if not found or not is_run:
            return None
        if found.is_symbolic:
            return found if type(self._m.extent) is int and self._m.extent >= _LEAST_WEIGHT_ROWS else None
        return found if N > found.columns == N % self.plan.tile.columns else None

    def _is_remainder(self, strip: Strip) -> Condition:
        return self._remainder is not None and strip.width <= self._remainder.columns

    def _strip_at(self, start: Integer, panel: Block) -> tuple[Strip, Value]:
        """With its packed matrix."""
        packed = self._panel + (start - panel.n[0]) * self.plan.packed_k if self.plan.n_step else self._panel
        return Strip(self.emitter, self.plan.tile, self._n, start), packed

    @contextlib.contextmanager
    def _strips(self, panel: Block) -> Iterator[tuple[Strip, Value]]:
        with self.builder.blocks(panel.n, self.plan.n_step, "n") as (start, _):
            yield self._strip_at(start, panel)

    def pack_b(self, panel: Block) -> None:
        """A few rows of every strip at a time, since the strips of a row lie together in the operand."""
        k = self.builder
        plan = self.plan
        if not is_multiple(self._n.extent, plan.tile.lanes):
            with self._strips(panel) as (strip, packed):
                strip.clear_spare_lanes(packed, plan.packed_k)
        longest = max(self._b.k, key=lambda var: typical(var.extent))
        in_parts = plan.n_step and len(self._b.k) == 1 and not known_at_most(longest.extent, _ROWS_PACKED_TOGETHER)
        with (
            k.blocks((0, longest.extent), _ROWS_PACKED_TOGETHER if in_parts else None, "k") as rows,
            self._strips(panel) as (strip, packed),
        ):
            strip.pack(self._b, packed, {longest: rows})
        if self._remainder:
            with self._strips(panel) as (strip, packed), k.when(self._is_remainder(strip)):
                k.call(remainder.strip_packer(self._remainder), packed, self._runs, strip.width, plan.packed_k)

    def pack_a(self, band: Block) -> None:
        emitter = self.emitter
        self._rows = in_place(emitter, self._a, self._m) or copied(
            emitter, self._a, self._m, band.m, self.plan.m_block or 0
        )

    def multiply(self, panel: Block, band: Block, part: Block) -> Sums:
        k = self.builder
        plan = self.plan
        strip, packed = self._strip_at(part.n[0], panel)
        c = scratch_matrix(self.emitter, plan.tile, plan.m_step or 0)
        is_remainder = self._is_remainder(strip)
        if self._remainder:
            with k.when(is_remainder):
                self._multiply_remainder(self._remainder, part.m, strip.width, c)
        with k.when(negated(is_remainder)):
            strip.multiply(self._rows, part.m, packed, c, prefetch=self._prefetch(panel, part))
        return Sums(c, plan.tile.columns)

    def _prefetch(self, panel: Block, part: Block) -> Prefetch:
        """Of what A is read or copied from. The strips of a panel take turns at it."""
        k = self.builder
        plan = self.plan
        turn = (part.n[0] - panel.n[0]) // plan.tile.columns if plan.n_step else 0
        a, b = self.kernel.factors()
        columns = self._source_of(b, self._n)
        if columns and known_equal(columns.row_stride, 1) and typical(self._m.extent) < typical(self._n.extent):
            return self._next_panel(
                columns, panel, part.m[0] // plan.tile.rows * (plan.panel_columns // plan.tile.columns) + turn
            )
        source = self._source_of(a, self._m)
        step_bytes = source.start.type.dtype.itemsize * plan.tile.micro.k_group if source else 0
        is_certain = self._remainder and not self._remainder.is_symbolic
        tiled_columns = k.size(self._n.extent) - (self._remainder.columns if self._remainder and is_certain else 0)
        strips = k.max(k.ceil_div(k.min(panel.n[1], tiled_columns) - panel.n[0], plan.tile.columns), 1)
        step = k.ceil_div(plan.tile.rows * step_bytes, strips)
        return Prefetch(source or self._rows, turn * k.size(plan.packed_k) * step, step)

    def _source_of(self, factor: Scalar, side: Var) -> Rows | None:
        reads = (scalar for scalar in factor.walk() if scalar.op == "load" and side in scalar.vars)
        return next(filter(None, (in_place(self.emitter, Factor(read, self.plan.k), side) for read in reads)), None)

    def _next_panel(self, columns: Rows, panel: Block, number: Integer) -> Prefetch:
        """For a large B whose rows are far apart. A tile can fetch one line of each row, and a few share the work."""
        k = self.builder
        tile = self.plan.tile
        itemsize = columns.start.type.dtype.itemsize
        lines = self.plan.panel_columns * itemsize // CACHE_LINE + 1
        turns = lines * tile.micro.k_group
        tiles = k.size(self._m.extent) // tile.rows * (self.plan.panel_columns // tile.columns)
        apart = k.max(tiles // turns, 1)
        turn = number // apart
        row_bytes = k.size(columns.k_stride * itemsize)
        offset = turn % lines * CACHE_LINE + turn // lines * row_bytes
        step = k.select(both(turn < turns, k.equal(number % apart, 0)), row_bytes * tile.micro.k_group, 0)
        return Prefetch(Rows(columns.row(k.operand(panel.n[1], INT)), 0, 0, 0), offset, step)

    def _multiply_remainder(self, columns: remainder.Remainder, rows: Range, width: Integer, c: Value) -> None:
        k = self.builder
        tile = self.plan.tile
        with k.loop(*rows, tile.rows, name="m") as top:
            operands = self._rows.row(top), self._runs, c + (top - rows[0]) * tile.columns
            sizes = rows[1] - top, width, self.plan.packed_k, self._rows.row_stride
            k.call(remainder.strided_multiplier(columns), *operands, *sizes)
