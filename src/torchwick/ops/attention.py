"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from torchwick.ir.index import Var
from torchwick.ir.scalar import FLOATS, Scalar, working_dtype
from torchwick.ir.symbolic import apply
from torchwick.ir.types import TensorType
from torchwick.ops import strides
from torchwick.ops.table import At, Call, Kind, Operand, aten, primitive, require


class Attending(NamedTuple):
    """softmax over `key` of (scale * dot over `depth` of `queries` and `keys`, plus `bias`), times `values`."""

    key: Var
    depth: Var
    queries: Scalar
    keys: Scalar
    values: Scalar
    bias: Scalar | None
    scale: float
    causal: bool


@primitive(aten._scaled_dot_product_flash_attention_for_cpu.default, kind=Kind.ATTENTION)
class Attention:
    """The second result, the log of each row's total, serves only the backward pass and has no native code."""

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
        require(query.ndim == key.ndim == 4 and key.shape == value.shape and query.numel and key.numel)
        require(query.dtype in FLOATS and query.dtype == key.dtype == value.dtype and dropout == 0)
        batch, heads, length, depth = query.shape
        require(key.shape[0] == batch and heads % key.shape[1] == 0 and key.shape[3] == depth)
        if attn_mask is not None:
            scores = (batch, heads, length, key.shape[2])
            require(attn_mask.ndim in (2, 4) and attn_mask.dtype in (query.dtype, torch.float32))
            require(strides.broadcast_shapes([attn_mask.shape, scores]) == scores)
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
        batch, head, position, feature = at.point
        other, depth = at.new_var(key.shape[2]), at.new_var(key.shape[3])
        shared_head, dtype = head // (query.shape[1] // key.shape[1]), working_dtype(query.dtype)
        root = math.sqrt(depth.extent) if type(depth.extent) is int else apply("pow", depth.extent, 0.5)
        return Attending(
            other,
            depth,
            query[batch, head, position, depth.index].to(dtype),
            key[batch, shared_head, other.index, depth.index].to(dtype),
            value[batch, shared_head, other.index, feature].to(dtype),
            None if attn_mask is None else attn_mask[batch, head, position, other.index].to(dtype),
            1 / root if scale is None else scale,
            causal,
        )
