"""Attention whose logits are any function of the scores, and of which a mask may hide whole blocks."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchwick.ir.scalar import Scalar, dot, working_dtype
from torchwick.ir.types import TensorType
from torchwick.ops.attention import Attending, Reading
from torchwick.ops.primitives import opaque_op
from torchwick.ops.table import At, Call, Kind, Operand, primitive


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x.repeat_interleave(query.shape[1] // x.shape[1], 1)


@opaque_op
def attention_scores(query: Tensor, key: Tensor) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.to(wide) @ _for_each_head(key, query).to(wide).mT


@opaque_op
def masked_attention(query: Tensor, key: Tensor, value: Tensor, logits: Tensor, is_seen: Tensor) -> Any:
    """Also gives the log of each row's total, and its highest logit. The logits are made from `attention_scores`."""
    logits = torch.where(is_seen, logits, -math.inf)
    highest = logits.amax(-1)
    weights = torch.where(highest.unsqueeze(-1) == -math.inf, 0, logits.softmax(-1))
    return weights.to(query.dtype) @ _for_each_head(value, query).to(query.dtype), logits.logsumexp(-1), highest


@primitive(attention_scores, kind=Kind.REDUCTION)
class AttentionScores:
    @staticmethod
    def rule(call: Call, query: TensorType, key: TensorType) -> TensorType:
        return TensorType.dense(working_dtype(query.dtype), (*query.shape[:3], key.shape[2]))

    @staticmethod
    def element(at: At, query: Operand, key: Operand) -> Scalar:
        batch, head, position, other = at.point
        feature = at.new_var(query.shape[3])
        shared = key[batch, head // (query.shape[1] // key.shape[1]), other, feature.index]
        return dot([feature], query[batch, head, position, feature.index].to(at.type.dtype), shared.to(at.type.dtype))


@primitive(masked_attention, kind=Kind.ATTENTION)
class MaskedAttention:
    @staticmethod
    def rule(call: Call, query: TensorType, *others: TensorType) -> tuple[TensorType, ...]:
        of_rows = TensorType.dense(working_dtype(query.dtype), query.shape[:3])
        return TensorType.dense(query.dtype, query.shape), of_rows, of_rows

    @staticmethod
    def element(at: At, query: Operand, key: Operand, value: Operand, logits: Operand, is_seen: Operand) -> Attending:
        read = Reading(at, query, key)
        scoring = read.scoring(logits, False, 1.0)._replace(is_seen=is_seen[read.score])
        return Attending(scoring, read.shared(value), {"log_total": read.row, "row_max": read.row})
