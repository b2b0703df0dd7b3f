"""Which keys a strip of queries has to look at."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from torchwick.kernels.attention.products import visible_keys
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.strips import Strip
from torchwick.kernels.ir.values import INT, Range, Type, Value
from torchwick.schedule.kernels import Attention

_BLOCK = 16  # keys


class VisibleKeys:
    """Without a mask they are one run, from the first key. With one, each run is of the blocks that it leaves open."""

    def __init__(self, emitter: Emitter, kernel: Attention, strip: Strip) -> None:
        self._k = k = emitter.builder
        self._stop = visible_keys(k, kernel, strip.range[1])
        self._edges: Value | None = None
        if kernel.is_seen is None:
            return
        self._edges = edges = emitter.scratch(kernel.key.extent // _BLOCK + 3, torch.int64)
        lanes = strip.tile.lanes
        count = [k.constant(0, INT)]  # of the edges so far, which is odd inside a run
        with k.loop(0, self._stop, _BLOCK, carry=count, name="block") as start:
            seen = [k.constant(False, Type(torch.bool, lanes))]
            with emitter.loop(kernel.variables[2], strip.range, lanes, seen):  # noqa: SIM117
                with emitter.loop(kernel.key, (start, k.min(start + _BLOCK, self._stop)), carry=seen):
                    seen[0] |= emitter.value(kernel.is_seen, lanes)
            edges[count[0]] = start
            count[0] += (count[0] ^ (~(~seen[0]).all()).to(torch.int64)) & 1
        edges[count[0]] = self._stop
        self._count = count[0]

    @contextlib.contextmanager
    def runs(self, carry: list[Value] | None = None) -> Iterator[Range]:
        if self._edges is None:
            yield 0, self._stop
            return
        with self._k.loop(0, self._count, 2, carry=carry, name="edge") as edge:
            yield self._edges[edge], self._edges[edge + 1]
