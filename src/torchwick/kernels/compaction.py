"""The kernel that lists the positions at which a condition holds."""

from __future__ import annotations

import torch

from torchwick.ir.index import ZERO
from torchwick.kernels.emitter import Emitter, lanes_for
from torchwick.kernels.ir.values import INT
from torchwick.schedule.kernels import Compaction


def emit_compaction(emitter: Emitter, kernel: Compaction) -> None:
    """Every position is stored, and only one that counts moves the end on. A branch would be mispredicted."""
    k = emitter.builder
    (along,) = kernel.variables
    lanes = lanes_for(along, emitter.target.lanes()) or 2
    length = k.size(along.extent)
    found = emitter.pointer(kernel.place.detail[0], kernel.place.indices[0].substitute({along: ZERO}), torch.int64)
    steps = k.stack(lanes, torch.int32)
    count = k.stack(1, torch.int64)
    count.store(k.constant(0, INT))
    with emitter.loop(along, (0, along.extent), lanes) as start:
        holds = emitter.value(kernel.value, lanes) & k.first_lanes(k.min(length - start, lanes), lanes)
        with k.when(~(~holds).all()):
            steps.store(holds.to(torch.int32))
            end = count.load()
            for lane in range(lanes):
                found[end] = start + lane
                end += steps[lane].to(torch.int64)
            count.store(end)
    found[length] = count.load()
