"""Sums a large tensor in parts. One total could have only one thread."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.ops.table import aten

_SUM_OVER = aten.sum.dim_IntList
_SHORTEST_PART = 4096
_SHORTEST_ROW = 512
_FEWEST_PARTS = 16
_MOST_PARTS = 1024


class SumsInParts:
    def __init__(self, below: Handler) -> None:
        self.below = below

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op not in (aten.sum.default, _SUM_OVER) or kwargs.get("dtype") or any(args[1:]):
            return self.below.handle(op, args, kwargs)
        x = args[0]
        type = args[0].tensor_type
        if type.is_symbolic or not type.is_dense or not type.dtype.is_floating_point or type.dtype.itemsize < 4:
            return self.below.handle(op, args, kwargs)
        parts = math.gcd(type.numel, _MOST_PARTS, 1 << (type.numel // _SHORTEST_PART // 2).bit_length())
        if parts < _FEWEST_PARTS:
            return self.below.handle(op, args, kwargs)
        x = self.below.handle(aten.permute.default, (x, type.order), {})
        # Whole dimensions are kept where they can be, or an operand that is broadcast would be read by remainders.
        shape = x.tensor_type.shape
        outer = next(count for count in range(len(shape) + 1) if math.prod(shape[:count]) >= _FEWEST_PARTS)
        if math.prod(shape[outer:]) < _SHORTEST_ROW:
            x, outer = self.below.handle(aten.view.default, (x, [parts, -1]), {}), 1
        x = self.below.handle(_SUM_OVER, (x, list(range(outer, x.tensor_type.ndim))), {"dtype": torch.float64})
        total = self.below.handle(op, (x, *args[1:]), kwargs)
        return self.below.handle(aten._to_copy.default, (total,), {"dtype": type.dtype})
