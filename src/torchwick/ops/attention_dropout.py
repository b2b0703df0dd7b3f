"""Attention with a dropout mask that is given, which ATen has only as a score-storing composite.

The operands are float32 or float64, as they are inside that composite. A row's maximum and the inverse of its sum stay
apart: their usual sum of logs forgets the total when a mask has pushed the whole row to a huge magnitude.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick.host import torch_private
from torchwick.ir.types import TensorType
from torchwick.ops.attention import Attending, AttentionVJP, Reading, Scoring, require_operands
from torchwick.ops.primitives import opaque_op
from torchwick.ops.table import At, Call, Kind, Operand, aten, primitive, require


class _Weights(NamedTuple):
    """Eager's steps up to the softmax, in its order, so that the results round as its own do."""

    queries: Tensor  # times `root`, the signed root of the scale
    keys: Tensor  # transposed, and times its magnitude
    root: float
    scores: Tensor
    weights: Tensor


def _weigh(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> _Weights:
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    root = math.copysign(math.sqrt(abs(scale)), scale)
    queries, keys = query * root, _for_each_head(key, query).mT * abs(root)
    scores = queries @ keys
    if causal:
        scores = scores + scores.new_full(scores.shape[2:], -math.inf).triu(1)
    if mask is not None:
        scores = scores + mask
    return _Weights(queries, keys, root, scores, aten._safe_softmax(scores, -1))


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // shared.shape[1]
    return shared if group == 1 else shared.repeat_interleave(group, 1)


def _dropped(weights: Tensor, keep: Tensor, dropout: float) -> Tensor:
    return weights * keep.to(weights.dtype).div_(1 - dropout)


@opaque_op
def dropout_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keep: Tensor, dropout: float, *scoring: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`scoring` is whether it is causal, and the scale. Gives the result, and each row's row_max and inverse_sum."""
    with torch_private.autocast_disabled():
        *_, scores, weights = _weigh(query, key, mask, *scoring)
        out = _dropped(weights, keep, dropout) @ _for_each_head(value, query)
    row_max, inverse_sum = scores.detach().amax(-1), weights.detach().amax(-1)
    is_blind = row_max == -math.inf
    return (
        out.contiguous(),
        row_max.masked_fill(is_blind, 0).contiguous(),
        inverse_sum.masked_fill(is_blind, 1).contiguous(),
    )


@opaque_op
def dropout_attention_backward(
    grad: Tensor, out: Tensor, row_max: Tensor, inverse_sum: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the forward op's results, and then its arguments. It can be differentiated, as it reads only the latter."""
    query, key, value, mask, keep, dropout, causal, scale = arguments
    with torch_private.autocast_disabled():
        queries, keys, root, _, weights = _weigh(query, key, mask, causal, scale)
        weights_grad = _dropped(grad @ _for_each_head(value, query).mT, keep, dropout)
        scores_grad = weights * (weights_grad - (weights * weights_grad).sum(-1, True))
        query_grad = (scores_grad @ keys.mT * root).contiguous()
        key_grad = (queries.mT @ scores_grad * abs(root)).contiguous().mT
        value_grad = (_dropped(weights, keep, dropout).mT @ grad).contiguous()
    if key.shape[1] == query.shape[1]:
        return query_grad, key_grad, value_grad
    key_grad, value_grad = (
        part.unflatten(1, (key.shape[1], -1)).sum(2).contiguous() for part in (key_grad, value_grad)
    )
    return query_grad, key_grad, value_grad


def _scoring(
    read: Reading, mask: Operand | None, keep: Operand, dropout: float, causal: bool, scale: float | None
) -> Scoring:
    return read.scoring(mask, causal, scale)._replace(keep=keep[read.score], dropout_scale=1 / (1 - dropout))


@primitive(dropout_attention, kind=Kind.ATTENTION)
class DropoutAttention:
    @staticmethod
    def rule(
        call: Call,
        query: TensorType,
        key: TensorType,
        value: TensorType,
        mask: TensorType | None,
        keep: TensorType,
        *settings: Any,
    ) -> tuple[TensorType, ...]:
        require_operands(query, key, value, mask)
        require(
            query.dtype.itemsize > 2 and keep.dtype == torch.bool and keep.shape == (*query.shape[:3], key.shape[2])
        )
        rows = TensorType.dense(query.dtype, query.shape[:3])
        return query.contiguous(), rows, rows

    @staticmethod
    def element(at: At, query: Operand, key: Operand, value: Operand, *settings: Any) -> Attending:
        read = Reading(at, query, key)
        return Attending(_scoring(read, *settings), read.shared(value), {"row_max": read.row, "inverse_sum": read.row})


@primitive(dropout_attention_backward, kind=Kind.ATTENTION)
class DropoutAttentionBackward:
    @staticmethod
    def rule(
        call: Call, grad: TensorType, out: TensorType, row_max: TensorType, inverse_sum: TensorType, *arguments: Any
    ) -> tuple[TensorType, ...]:
        results = DropoutAttention.rule(call, *arguments)
        for given, wanted in zip((grad, out, row_max, inverse_sum), (results[0], *results)):
            require(given.dtype == wanted.dtype and given.shape == wanted.shape)
        query, key, value = arguments[:3]
        order = [0, 1, 3, 2] if key.shape[1] == query.shape[1] else None
        return query.contiguous(), TensorType.dense(key.dtype, key.shape, order), value.contiguous()

    @staticmethod
    def element(
        at: At, grad: Operand, out: Operand, row_max: Operand, inverse_sum: Operand, *arguments: Any
    ) -> AttentionVJP:
        query, key, value, *settings = arguments
        read = Reading(at, query, key)
        return read.vjp(_scoring(read, *settings), value, grad, out, row_max, inverse_sum)
