"""The loops around the microkernel, for every product and convolution."""

from __future__ import annotations

import torch

from torchwick.ir.index import volume
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.direct import DirectOperands
from torchwick.kernels.gemm.epilogue import emit_epilogue
from torchwick.kernels.gemm.gemv import GemvOperands
from torchwick.kernels.gemm.indirect import IndirectOperands
from torchwick.kernels.gemm.operands import Block, Operands
from torchwick.kernels.gemm.packed import PackedOperands
from torchwick.kernels.gemm.plan import Plan, plan_gemm
from torchwick.kernels.gemm.winograd import WinogradOperands
from torchwick.kernels.ir.builder import either
from torchwick.kernels.ir.values import Integer, Value
from torchwick.schedule.gemm import Direct, Gemv, Indirect, Packed, Winograd
from torchwick.schedule.kernels import Matmul

_OPERANDS: dict[type, type[Operands]] = {
    Direct: DirectOperands,
    Indirect: IndirectOperands,
    Gemv: GemvOperands,
    Packed: PackedOperands,
    Winograd: WinogradOperands,
}


def emit_gemm(emitter: Emitter, kernel: Matmul) -> None:
    k = emitter.builder
    plan = plan_gemm(emitter, kernel)
    operands = _OPERANDS[type(plan.method)](emitter, kernel, plan)
    K = k.size(volume(plan.k))
    last_packed = k.stack(1, torch.int64)
    last_packed[0] = -1
    with emitter.tasks(
        k.size(volume(plan.batch)) * plan.m_split.parts * plan.n_split.parts, plan.worth_stealing
    ) as task:
        batch, m_part, n_part = _parts_of(task, plan)
        emitter.bind_flat(plan.batch, batch)
        rows = plan.m_split.part(k, m_part)
        columns = plan.n_split.part(k, n_part)
        panel_number = batch * plan.n_split.parts + n_part
        with k.blocks((0, K), plan.k_block, "k") as k_block:
            panel = Block(rows, columns, k_block)
            with k.when(either(plan.k_block is not None, last_packed[0].ne(panel_number))):
                last_packed[0] = panel_number
                operands.pack_b(panel)
            with k.blocks(rows, plan.m_block, "band") as band_rows:
                band = Block(band_rows, columns, k_block)
                operands.pack_a(band)
                with k.blocks(band_rows, plan.m_step, "m") as m, k.blocks(columns, plan.n_step, "n") as n:
                    sums = operands.multiply(panel, band, Block(m, n, k_block))
                    with k.when(plan.k_block is None or k.equal(k_block[1], K)):
                        emit_epilogue(emitter, kernel, plan, sums, m, n)


def _parts_of(task: Value, plan: Plan) -> tuple[Integer, Integer, Integer]:
    """Its batch, and its parts of M and N."""
    n_parts, m_runs = plan.n_split.parts, plan.m_runs
    panel = task // plan.m_run
    layer = panel // n_parts
    return layer // m_runs, layer % m_runs * plan.m_run + task % plan.m_run, panel % n_parts
