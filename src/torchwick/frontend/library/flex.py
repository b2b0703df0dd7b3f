"""`flex_attention`, with its `score_mod` and its mask as ordinary ops. The back end fuses them into its kernel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import tensors
from torchwick.ir.scalar import working_dtype
from torchwick.ir.symint import type_of
from torchwick.ir.types import CPU
from torchwick.ops.attention import require_operands
from torchwick.ops.flex_attention import attention_scores, masked_attention
from torchwick.ops.primitives import PrimitiveOp, needs_autograd
from torchwick.ops.table import Declined, require


def _scores(query: Tensor, key: Tensor) -> Any:
    raise AssertionError("only the interpreter can do this")


def _attend(query: Tensor, key: Tensor, value: Tensor, logits: Tensor, is_seen: Tensor) -> Any:
    raise AssertionError("only the interpreter can do this")


@handles(_scores)
def scores(vm: CallContext, query: Tensor, key: Tensor) -> Any:
    return tensors.recorded(vm, _form_for(vm, attention_scores, query, key, key), query, key)


@handles(_attend)
def attend(vm: CallContext, *operands: Tensor) -> Any:
    return tensors.recorded(vm, _form_for(vm, masked_attention, *operands), *operands)


def _form_for(vm: CallContext, op: PrimitiveOp, *operands: Tensor) -> Any:
    """Our own op, where it will be native code. Any other graph gets the ops of PyTorch's that it stands for."""
    query, key, value, *others = map(type_of, operands)
    try:
        require(vm.plan.is_native and not vm.plan.is_exported and not needs_autograd(operands) and query.device == CPU)
        require(all(logits.dtype == working_dtype(query.dtype) for logits in others[:1]))
        require_operands(query, key, value, None)
    except Declined:
        return op.run
    return op


def _in_order_of(result: Tensor, query: Tensor) -> Tensor:
    raise AssertionError("only the interpreter can do this")


@handles(_in_order_of)
def in_order_of(vm: CallContext, result: Tensor, query: Tensor) -> Any:
    order = [*(dim for dim in type_of(query).order if dim != 3), 3]
    return vm.call_polyfill(_laid_out, result, order, [order.index(dim) for dim in range(4)])


# These are interpreted.


def _laid_out(x: Tensor, order: list[int], back: list[int]) -> Tensor:
    return x.permute(order).contiguous().permute(back)


def _at_every_score(function: Any, query: Tensor, key: Tensor, scores: tuple[Tensor, ...] = ()) -> Any:
    """It takes any score, and then the batch, head, query and key."""
    for dim in (3, 2, 1, 0):
        function = torch.vmap(function, (*(0 for _ in scores), *(0 if other == dim else None for other in range(4))))
    return function(*scores, *(torch.arange(size) for size in (*query.shape[:3], key.shape[2])))


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def flex_attention(
    op: Any, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, blocks: Any, scale: float, options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the place of PyTorch's operator. Its last two results are logarithms to base 2."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
        logits = _at_every_score(score_mod, query, key, (_scores(query, key) * scale,))
        is_seen = _unexpanded(_at_every_score(blocks[-1], query, key))
        out, log_total, highest = _attend(query, key, value, logits, is_seen)
        return _in_order_of(out, query), log_total / math.log(2), highest / math.log(2)
