"""The loops around the microkernel, for every product and convolution."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.ir.index import volume
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.direct import DirectOperands
from torchwick.kernels.gemm.epilogue import emit_epilogue
from torchwick.kernels.gemm.gemv import GemvOperands
from torchwick.kernels.gemm.indirect import IndirectOperands
from torchwick.kernels.gemm.operands import Block, Operands
from torchwick.kernels.gemm.packed import PackedOperands
from torchwick.kernels.gemm.plan import Plan, Split, plan_gemm
from torchwick.kernels.gemm.winograd import WinogradOperands
from torchwick.kernels.ir.builder import Builder, either
from torchwick.kernels.ir.outlining import outlined
from torchwick.kernels.ir.values import Integer, Range, Value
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
        batch, panel_number, rows, columns = _share_of(k, task, plan)
        emitter.bind_flat(plan.batch, batch)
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


def _share_of(k: Builder, task: Value, plan: Plan) -> tuple[Integer, Integer, Range, Range]:
    """Its batch, the number of its panel, and its rows and columns."""
    numbers: Any = task, plan.m_run, *plan.m_split, *plan.n_split
    are_known = any(type(split.parts) is int or split.units is None for split in (plan.m_split, plan.n_split))
    batch, panel, top, bottom, left, right = _share(k, *numbers) if are_known else outlined(k, _share, *numbers)
    rows = (top, bottom)
    return batch, panel, k.limited(rows, plan.m_split.unit) if plan.m_split.units is None else rows, (left, right)


def _share(k: Builder, task: Value, m_run: Integer, *splits: Any) -> tuple[Integer, ...]:
    m, n = Split(*splits[:4]), Split(*splits[4:])
    m_runs = m.runs(m_run)
    panel = task // m_run
    layer, n_part = panel // n.parts, panel % n.parts
    batch, m_part = layer // m_runs, layer % m_runs * m_run + task % m_run
    return batch, batch * n.parts + n_part, *m.part(k, m_part), *n.part(k, n_part)
