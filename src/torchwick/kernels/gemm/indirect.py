"""The indirect method, for convolutions and for products whose K is long or strided.

Every address comes from a table of offsets. A task goes through K in blocks whose packed panel stays in cache, and
keeps its sums in scratch memory meanwhile.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchwick.ir.index import Var, volume
from torchwick.ir.symbolic import apply
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm import packing, remainder
from torchwick.kernels.gemm.epilogue import streamed_accesses
from torchwick.kernels.gemm.operands import Block, Operands, Sums, fill_offsets
from torchwick.kernels.gemm.plan import LEAST_PACKED_WIDTH, MOST_TASK_ROWS, Plan
from torchwick.kernels.gemm.strips import flattened
from torchwick.kernels.gemm.tiles import PREFETCHED_MATRICES, indirect_tiles
from torchwick.kernels.ir.values import Integer, Range, Value
from torchwick.schedule.gemm import Indirect, Matrix
from torchwick.schedule.kernels import Matmul

_PAGE_BYTES = 4096


class IndirectOperands(Operands):
    def __init__(self, emitter: Emitter, kernel: Matmul, plan: Plan) -> None:
        super().__init__(emitter, kernel, plan)
        assert isinstance(plan.method, Indirect) and plan.m_block
        self._method = method = plan.method
        self._band = plan.m_block
        self._pitch = method.panel_columns
        self._a_width = max(plan.tile.lanes, LEAST_PACKED_WIDTH)
        self._group = plan.tile.micro.k_group
        self._steps = plan.packed_k * self._group + packing.LOOK_AHEAD
        M, N, K = map(volume, (plan.m, plan.n, plan.k))
        # Rows that are whole pages apart share their cache sets, which fetching more of them would only crowd.
        is_run = method.a.along_k is flattened([var for var in plan.k if var.extent > 1])
        is_crowded = is_run and (type(K) is not int or K * method.a.dtype.itemsize % _PAGE_BYTES == 0)
        self._ahead = 0 if is_crowded or plan.packs_a else plan.tile.rows
        has_runs = is_run and not plan.packs_a
        self._remainder = (
            remainder.remainder_of(plan.tile, N, K // self._group) if has_runs and type(N) is int else None
        )

        self._runs = emitter.scratch(self._remainder.columns * plan.packed_k if self._remainder else 0, method.dtype)
        self._panel = emitter.scratch(plan.packed_k * plan.panel_columns, method.dtype)
        kept_rows = self._band if plan.k_block is None else apply("min", M + self._band, MOST_TASK_ROWS + self._band)
        self._sums = emitter.scratch(kept_rows * self._pitch, method.dtype)
        self._m_entries = self._band + 2 * plan.tile.rows
        self._m_offsets = emitter.scratch(self._m_entries, torch.int64)
        self._n_offsets = emitter.scratch(self._pitch, torch.int64)
        self._a_steps = emitter.scratch(self._steps, torch.int64)
        self._b_steps = emitter.scratch(self._steps, torch.int64)
        if plan.k_block is None:
            self._fill_steps(0)
        self._packed_a = self._prepare_packed_a() if plan.packs_a else None

    def _fill_steps(self, start: Integer) -> None:
        tables = {self._a_steps: self._method.a.along_k, self._b_steps: self._method.b.along_k}
        fill_offsets(self.emitter, tables, self.plan.k, (start, volume(self.plan.k)), self._steps)
        if self._group > 1 and not self.plan.packs_a:  # the tiles count in words
            with self.builder.loop(0, self.plan.packed_k) as i:
                self._a_steps[i] = self._a_steps[i * self._group] // self._group

    def _prepare_packed_a(self) -> tuple[Value, Value, Value]:
        """A band is packed as strips of one vector, and read through tables of M and K that never change."""
        width = self._a_width
        K = self.plan.packed_k
        packed = self.emitter.scratch(self._band * K, self._method.dtype)
        m_offsets = self.emitter.scratch(self._m_entries, torch.int64)
        k_offsets = self.emitter.scratch(K, torch.int64)
        m = Var("packed_m", self._band)
        step = Var("packed_k", K)
        fill_offsets(
            self.emitter,
            {m_offsets: m.index // width * (width * K) + m.index % width},
            [m],
            (0, self._band),
            self._m_entries,
        )
        fill_offsets(self.emitter, {k_offsets: step.index * width}, [step], (0, K), K)
        return packed, m_offsets, k_offsets

    def _start_of(self, operand: Matrix) -> Value:
        return self.emitter.pointer(operand.source, operand.base, operand.dtype)

    def _pack(
        self, operand: Matrix, side: Var, out: Value, tables: Sequence[Value], sizes: Range, lanes: int, pitch: int
    ) -> None:
        k_step = lanes if operand.across.stride(side) == 1 else self.plan.packed_k * self._group
        function = packing.packer(operand.dtype, self._group, lanes, pitch)
        self.builder.call(function, self._start_of(operand), out, *tables, *sizes, k_step, self.plan.packed_k * pitch)

    def _tiled_columns(self, block: Block) -> Integer:
        """Those of a task that are not the remainder."""
        start, stop = block.n
        return (
            self.builder.min(stop, volume(self.plan.n) - self._remainder.columns) - start
            if self._remainder
            else stop - start
        )

    def pack_b(self, panel: Block) -> None:
        k = self.builder
        plan = self.plan
        b = self._method.b
        with k.when(k.equal(panel.k[0], 0)):
            fill_offsets(self.emitter, {self._n_offsets: b.across}, plan.n, panel.n, self._pitch)
        if plan.k_block is not None:
            self._fill_steps(panel.k[0])
        N = self._tiled_columns(panel)
        K = panel.k[1] - panel.k[0]
        if self._remainder:
            with k.when(k.equal(panel.n[1], volume(plan.n))):
                packer = remainder.indirect_packer(self._remainder, b.dtype)
                k.call(packer, self._start_of(b), self._runs, self._n_offsets + N, self._b_steps, K)
        tables = self._n_offsets, self._b_steps
        self._pack(b, plan.n[-1], self._panel, tables, (N, K), plan.tile.lanes, plan.tile.columns)

    def pack_a(self, band: Block) -> None:
        plan = self.plan
        a = self._method.a
        start, stop = band.m
        offset = a.across if self._packed_a else a.across // self._group
        fill_offsets(self.emitter, {self._m_offsets: offset}, plan.m, (start, volume(plan.m)), self._m_entries)
        if self._packed_a:
            sizes = stop - start, band.k[1] - band.k[0]
            tables = self._m_offsets, self._a_steps
            self._pack(a, plan.m[-1], self._packed_a[0], tables, sizes, self._a_width, self._a_width)

    def multiply(self, panel: Block, band: Block, part: Block) -> Sums:
        k = self.builder
        plan = self.plan
        in_place = self._start_of(self._method.a).pointing_to(self._method.dtype), self._m_offsets, self._a_steps
        a, m_offsets, k_offsets = self._packed_a or in_place
        if plan.m_step:
            m_offsets += part.m[0] - band.m[0]
        c = self._sums if plan.k_block is None else self._sums + (part.m[0] - panel.m[0]) * self._pitch
        M = part.m[1] - part.m[0]
        N = self._tiled_columns(part)
        K = k.ceil_div(part.k[1] - part.k[0], self._group)
        adds = part.k[0]
        strip_size = plan.packed_k * plan.tile.columns
        arguments = a, self._panel, c, m_offsets, k_offsets, M, N, K, adds, strip_size, self._ahead
        k.call(indirect_tiles(plan.tile, self._pitch), *arguments, *self._epilogue_memory(part, c))
        if self._remainder:
            with k.when(k.equal(part.n[1], volume(plan.n))):
                function = remainder.indirect_multiplier(self._remainder, self._pitch)
                k.call(function, a + k_offsets[0], self._runs, c + N, m_offsets, M, K, adds)
        return Sums(c, self._pitch)

    def _epilogue_memory(self, part: Block, c: Value) -> list[Integer]:
        """The corner and strides, in bytes, of what the epilogue writes and reads, to be fetched. `c` fills gaps."""
        emitter = self.emitter
        found: list[Integer] = []
        if len(self.plan.m) == len(self.plan.n) == 1:
            (m,) = self.plan.m
            (n,) = self.plan.n
            corner = {m: emitter.index_of(part.m[0], m.extent), n: emitter.index_of(part.n[0], n.extent)}
            for access in streamed_accesses(self.kernel, self.plan):
                source, (address,) = access.detail
                if (pitch := address.stride(m)) is not None:
                    start = emitter.pointer(source, address.substitute(corner), access.dtype)
                    found += start.pointing_to(torch.uint8), pitch * access.dtype.itemsize, access.dtype.itemsize
        found += [c.pointing_to(torch.uint8), 0, 0] * PREFETCHED_MATRICES
        return found[: 3 * PREFETCHED_MATRICES]
