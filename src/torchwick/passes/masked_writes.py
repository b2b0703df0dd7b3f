"""Turns `x[mask] = number` into `masked_fill`, which needs no list of the places, and so no size from data."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.ir.types import CPU
from torchwick.ops.table import aten


class MaskedWrites:
    def __init__(self, below: Handler) -> None:
        self.below = below

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op is not aten.index_put_.default or any(args[3:]) or not args[1]:
            return self.below.handle(op, args, kwargs)
        target, (*skipped, mask), value = args[:3]
        if mask is None or any(index is not None for index in skipped):
            return self.below.handle(op, args, kwargs)
        whole, of_mask, of_value = (tensor.tensor_type for tensor in (target, mask, value))
        is_one_value = of_value.ndim == 0 and of_value.dtype == whole.dtype and value.memory is not target.memory
        is_mask = of_mask.dtype == torch.bool and of_mask.ndim and mask.memory is not target.memory
        if not (is_one_value and is_mask and whole.device == CPU):
            return self.below.handle(op, args, kwargs)
        if of_mask.shape != whole.shape[len(skipped) :][: of_mask.ndim]:
            return self.below.handle(op, args, kwargs)
        for _ in range(whole.ndim - len(skipped) - of_mask.ndim):
            mask = self.below.handle(aten.unsqueeze.default, (mask, -1), {})
        return self.below.handle(aten.masked_fill_.Tensor, (target, mask, value), {})
