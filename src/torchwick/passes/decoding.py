"""Attention for a single query, as when decoding. Its kernel's vectors run along the queries, and would be empty."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.inference import covers
from torchwick.ir.sizes import known_equal
from torchwick.ir.symint import for_torch
from torchwick.ops.movement import shaped_like
from torchwick.ops.reductions import widened
from torchwick.ops.table import aten


class SingleQueries:
    def __init__(self, below: Handler) -> None:
        self.below = below

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op is aten._scaled_dot_product_flash_attention_for_cpu.default and covers(op, args, kwargs):
            *_, length, depth = args[0].tensor_type.shape
            if known_equal(length, 1) and type(depth) is int and not any(args[4:]):
                scale = 1 / math.sqrt(depth) if kwargs.get("scale") is None else for_torch(kwargs["scale"])
                with Dispatcher(Route(self.below), takes_every_op=True):
                    return _by_reductions(*args[:3], mask=kwargs.get("attn_mask"), scale=scale)
        return self.below.handle(op, args, kwargs)


def _by_reductions(query: Any, key: Any, value: Any, *, mask: Any, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The heads that share a key and a value take the place of the queries."""
    grouped = widened(query).view(query.shape[0], key.shape[1], -1, 1, query.shape[3])
    scores = (grouped * widened(key).unsqueeze(2)).sum(-1).flatten(1, 2).unsqueeze(2) * scale
    scores = scores if mask is None else scores + widened(mask)
    row_max = scores.amax(-1, True)
    row_max = torch.where(row_max == -math.inf, 0, row_max)  # as in eager, a query that may see no key gets zeros
    weights = (scores - row_max).exp()
    total = weights.sum(-1, True)
    total = torch.where(total == 0, 1, total)
    mixed = (weights.view(*grouped.shape[:3], -1, 1) * widened(value).unsqueeze(2)).sum(3).view(query.shape)
    return shaped_like(query, mixed / total), (row_max + total.log()).view(query.shape[0], 1, -1).transpose(1, 2)
