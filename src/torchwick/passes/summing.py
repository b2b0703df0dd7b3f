"""Sums a large tensor in parts. One total could have only one thread, and would need float64 to stay accurate."""

from __future__ import annotations

import math
from typing import Any

from torchwick.dispatch.dispatcher import Args, Handler, Kwargs
from torchwick.ops.table import aten

_SUM_OVER = aten.sum.dim_IntList
_SHORTEST_PART, _FEWEST_PARTS, _MOST_PARTS = 4096, 16, 1024


class SumsInParts:
    def __init__(self, below: Handler) -> None:
        self.below = below

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op not in (aten.sum.default, _SUM_OVER) or kwargs.get("dtype") or any(args[1:]):
            return self.below.handle(op, args, kwargs)
        x, type = args[0], args[0].tensor_type
        if type.is_symbolic or not type.is_dense or not type.dtype.is_floating_point or type.dtype.itemsize < 4:
            return self.below.handle(op, args, kwargs)
        parts = math.gcd(type.numel, _MOST_PARTS, 1 << (type.numel // _SHORTEST_PART // 2).bit_length())
        if parts >= _FEWEST_PARTS:
            steps = (aten.permute.default, type.order), (aten.view.default, [parts, -1]), (_SUM_OVER, [1])
            for step, setting in steps:
                x = self.below.handle(step, (x, setting), {})
        return self.below.handle(op, (x, *args[1:]), kwargs)
