"""`flex_attention`. Where its `score_mod` only adds to a score or masks it, that is a bias for the attention kernel.

Any other gets the scores as a tensor.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchwick.dispatch.schema import behaviour
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.ir.graph import Node, Value
from torchwick.ir.symint import type_of
from torchwick.ops.table import aten


def _is_sum_with(modified: Tensor, scores: Tensor) -> bool:
    raise AssertionError("only the interpreter can answer this")


@handles(_is_sum_with)
def is_sum_with(vm: CallContext, modified: Tensor, scores: Tensor) -> bool:
    """Whether `modified` is `scores`, just as they lie, plus something that does not depend on them."""
    tracing = vm.dispatcher.route.tracing
    assert tracing is not None
    start = tracing.value_of(scores)
    sums = {start: True}  # for all that depends on them
    for node in tracing.graph.nodes:
        if dependent := [value for value in node.inputs if value in sums]:
            is_sum = len(dependent) == 1 and sums[dependent[0]] and _keeps_a_sum(node, dependent[0])
            sums.update(dict.fromkeys(node.outputs, is_sum))
    return sums.get(tracing.value_of(modified), False)


def _keeps_a_sum(node: Node, operand: Value) -> bool:
    if len(node.outputs) != 1 or node.kwargs or node.result.type.dtype != operand.type.dtype:
        return False
    if node.op is aten.where.self:
        (other,) = (side.node for side in node.args[1:] if side is not operand)
        while other is not None and behaviour(other.op).is_view:
            other = other.args[0].node
        return other is not None and other.op is aten.scalar_tensor.default and other.args[0] == -math.inf
    is_first = node.args[0] is operand
    return behaviour(node.op).is_view or node.op is aten.add.Tensor or (node.op is aten.sub.Tensor and is_first)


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
        of_scores = tuple(0 if score.ndim else None for score in scores)
        function = torch.vmap(function, (*of_scores, *(0 if other == dim else None for other in range(4))))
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
        wide = torch.promote_types(query.dtype, torch.float32)
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
        keys, values = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
        scores = query.to(wide) @ keys.to(wide).mT * scale
        is_seen = _unexpanded(_at_every_score(blocks[-1], query, key))
        modified = _at_every_score(score_mod, query, key, (scores,))
        is_plain = key.shape == value.shape and query.dtype == key.dtype == value.dtype == wide
        if is_plain and _is_sum_with(modified, scores):
            bias = _unexpanded(_at_every_score(score_mod, query, key, (scores.new_zeros(()),)))
            bias = torch.where(is_seen, bias, -math.inf)
            out = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, bias, scale=scale, enable_gqa=True
            )
            modified = scores + bias
        else:
            modified = torch.where(is_seen, modified, -math.inf)
            is_blind = modified.amax(-1, True) == -math.inf
            out = torch.where(is_blind, 0, modified.softmax(-1)).to(query.dtype) @ values.to(query.dtype)
        return _in_order_of(out, query), modified.logsumexp(-1) / math.log(2), modified.amax(-1) / math.log(2)
