"""Scaled dot-product attention and its gradient, neither of which stores the scores."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from torchwick.ir.index import Point, Var
from torchwick.ir.scalar import FLOATS, Scalar, working_dtype
from torchwick.ir.symbolic import apply
from torchwick.ir.types import TensorType
from torchwick.ops import strides
from torchwick.ops.table import At, Call, Kind, Operand, aten, primitive, require


class Scoring(NamedTuple):
    """A query's weights are the softmax over `key` of (`scale` * dot of `queries` and `keys`, plus `bias`).

    Dropout zeroes the weights that it does not `keep`, and multiplies the others by `dropout_scale`.

    With `is_seen`, only the keys for which that holds count. `bias` is then the whole logit, and holds the `dot`.
    """

    key: Var
    queries: Scalar
    keys: Scalar
    bias: Scalar | None
    scale: float
    causal: bool
    keep: Scalar | None = None
    dropout_scale: float = 1.0
    is_seen: Scalar | None = None


class Attending(NamedTuple):
    """The weighted sum of `values`. `results` names the op's other results, each with the element that goes here."""

    scoring: Scoring
    values: Scalar
    results: dict[str, Point]


class AttentionVJP(NamedTuple):
    """The gradient of `Attending` for its queries, with those for its keys and values as the other `results`.

    A weight is recomputed as exp(score - `row_max`), times `inverse_sum` if there is one.
    """

    scoring: Scoring
    values: Scalar
    results: dict[str, Point]
    member: Var  # counts the heads of queries that share one head of keys
    grad: Scalar
    out: Scalar
    row_max: Scalar
    inverse_sum: Scalar | None


def require_operands(query: TensorType, key: TensorType, value: TensorType, mask: TensorType | None) -> None:
    require(query.ndim == key.ndim == 4 and key.shape == value.shape and query.numel and key.numel)
    require(query.dtype in FLOATS and query.dtype == key.dtype == value.dtype)
    batch, heads, length, depth = query.shape
    require(key.shape[0] == batch and heads % key.shape[1] == 0 and key.shape[3] == depth)
    if mask is not None:
        scores = (batch, heads, length, key.shape[2])
        require(mask.dtype in (query.dtype, torch.float32) and strides.broadcast_shapes([mask.shape, scores]) == scores)


class Reading:
    """An op's operands in the working dtype, as seen from one element of the queries."""

    def __init__(self, at: At, query: Operand, key: Operand) -> None:
        self._at = at
        self._query = query
        self._key = key
        self._dtype = working_dtype(query.dtype)
        batch, head, position, feature = at.point
        self._other = at.new_var(key.shape[2])
        self._group = query.shape[1] // key.shape[1]
        self.row: Point = batch, head, position
        self.score: Point = *self.row, self._other.index
        self._shared: Point = batch, head // self._group, self._other.index, feature

    def scoring(self, mask: Operand | None, causal: bool, scale: float | None) -> Scoring:
        depth = self._query.shape[3]
        root = math.sqrt(depth) if type(depth) is int else apply("pow", depth, 0.5)
        bias = None if mask is None else mask[self.score].to(self._dtype)
        queries = self._query[self._at.point].to(self._dtype)
        keys = self.shared(self._key)
        return Scoring(self._other, queries, keys, bias, 1 / root if scale is None else scale, causal)

    def shared(self, operand: Operand) -> Scalar:
        return operand[self._shared].to(self._dtype)

    def vjp(
        self,
        scoring: Scoring,
        value: Operand,
        grad: Operand,
        out: Operand,
        row_max: Operand,
        inverse_sum: Operand | None = None,
    ) -> AttentionVJP:
        return AttentionVJP(
            scoring,
            self.shared(value),
            {"key_grad": self._shared, "value_grad": self._shared},
            self._at.new_var(self._group),
            grad[self._at.point].to(self._dtype),
            out[self._at.point].to(self._dtype),
            row_max[self.row],
            None if inverse_sum is None else inverse_sum[self.row],
        )


@primitive(aten._scaled_dot_product_flash_attention_for_cpu.default, kind=Kind.ATTENTION)
class FlashAttention:
    """The second result is the log of each row's total, which the backward pass needs."""

    @staticmethod
    def rule(
        call: Call,
        query: TensorType,
        key: TensorType,
        value: TensorType,
        dropout: float = 0.0,
        causal: bool = False,
        *,
        attn_mask: TensorType | None = None,
        scale: float | None = None,
    ) -> tuple[TensorType, TensorType]:
        require(dropout == 0 and (attn_mask is None or attn_mask.ndim in (2, 4)))
        require_operands(query, key, value, attn_mask)
        return strides.like(query), TensorType.dense(working_dtype(query.dtype), query.shape[:3], [0, 2, 1])

    @staticmethod
    def element(
        at: At,
        query: Operand,
        key: Operand,
        value: Operand,
        dropout: float = 0.0,
        causal: bool = False,
        *,
        attn_mask: Operand | None = None,
        scale: float | None = None,
    ) -> Attending:
        read = Reading(at, query, key)
        return Attending(read.scoring(attn_mask, causal, scale), read.shared(value), {"log_total": read.row})


@primitive(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, kind=Kind.ATTENTION)
class FlashAttentionBackward:
    @staticmethod
    def rule(
        call: Call,
        grad: TensorType,
        query: TensorType,
        key: TensorType,
        value: TensorType,
        out: TensorType,
        log_total: TensorType,
        *settings: Any,
        **options: Any,
    ) -> tuple[TensorType, ...]:
        totals = FlashAttention.rule(call, query, key, value, *settings, **options)[1]
        for given, wanted in ((grad, query), (out, query), (log_total, totals)):
            require(given.dtype == wanted.dtype and given.shape == wanted.shape)
        return tuple(TensorType.dense(query.dtype, operand.shape, [0, 2, 1, 3]) for operand in (query, key, value))

    @staticmethod
    def element(
        at: At,
        grad: Operand,
        query: Operand,
        key: Operand,
        value: Operand,
        out: Operand,
        log_total: Operand,
        dropout: float,
        causal: bool,
        *,
        attn_mask: Operand | None = None,
        scale: float | None = None,
    ) -> AttentionVJP:
        read = Reading(at, query, key)
        return read.vjp(read.scoring(attn_mask, causal, scale), value, grad, out, log_total)
