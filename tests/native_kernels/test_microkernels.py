"""A new number format is a row of the table and a function, as docs/architecture.md shows."""

import pytest
import torch
from oracle import check_native

from torchwick.host.target import BASELINES, host
from torchwick.kernels.arithmetic import from_memory
from torchwick.kernels.gemm import microkernels
from torchwick.kernels.gemm.microkernels import Form, Microkernel


@pytest.mark.parametrize("target", BASELINES.values(), ids=BASELINES)
def test_each_tile_fits_the_registers(target):
    rows = [micro for micro in microkernels.MICROKERNELS if micro.features == target.features]
    assert {micro.lanes * max(micro.accumulator.itemsize, 4) for micro in rows} == {target.vector_bytes}
    assert all((m + 1) * n + 1 <= target.registers for micro in rows for m, n in micro.tiles)


@pytest.mark.parametrize(("M", "N", "K"), [(50, 70, 64), (17, 33, 6), (50, 70, 63)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_row_with_a_k_group(M, N, K, is_transposed, monkeypatch, uncached):
    def pairs(micro, total, a, b):
        uses.append(micro)
        for first in (0, 1):
            picks = range(first, 2 * micro.lanes, 2)
            left, right = (from_memory(side.shuffle(picks), torch.bfloat16) for side in (a, b))
            total = left.apply("fma", right, total)
        return total

    uses, bfloat16 = [], torch.bfloat16
    row = Microkernel(frozenset(), Form.OUTER, bfloat16, bfloat16, torch.float32, host().lanes(), ((4, 1),), pairs, 2)
    monkeypatch.setattr(microkernels, "MICROKERNELS", [row, *microkernels.MICROKERNELS])
    a, b = (torch.randint(-3, 4, shape).to(bfloat16) for shape in ((M, K), (K, N)))
    check_native(lambda a, b: (a @ b).relu(), a.t().contiguous().t() if is_transposed else a, b, atol=0, rtol=0)
    assert uses
