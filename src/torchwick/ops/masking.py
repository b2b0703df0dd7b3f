"""Ops whose result has a size that comes from data: `nonzero`, reads through a mask, and `bincount`.

Each is native code that counts, a read of that count, and native code that is given it as a size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchwick.ir.scalar import DTYPES, FLOATS, INTEGERS, Scalar
from torchwick.ir.types import CPU, TensorType
from torchwick.ops import primitives
from torchwick.ops.table import At, Call, Kind, Operand, aten, primitive

Count = Callable[[Tensor], Any]  # gives the size that a tensor of one element holds


@primitives.PrimitiveOp
def true_positions(flags: Tensor) -> Tensor:
    """Of a vector. The result is one longer, and ends with their count. What lies between means nothing."""
    found = flags.nonzero().view(-1)
    return torch.cat([found, found.new_full((len(flags) + 1 - len(found),), len(found))])


@primitive(true_positions, kind=Kind.COMPACTION)
class TruePositions:
    @staticmethod
    def rule(call: Call, flags: TensorType) -> TensorType:
        return TensorType.dense(torch.int64, (flags.shape[0] + 1,))

    @staticmethod
    def element(at: At, flags: Operand) -> Scalar:
        return flags[at.point]


def coordinates(mask: Tensor, count: Count) -> list[Tensor]:
    """One vector for each dimension of the mask."""
    found = true_positions(mask.reshape(-1))
    flat = primitives.window(found, [count(found[-1])], [1], 0)
    if mask.ndim > 1 and type(mask.numel()) is int and mask.numel() < 2**31:
        flat = flat.int()  # which vectors can divide
    parts = []
    for size in mask.shape[:0:-1]:
        outer = flat.div(size, rounding_mode="trunc")
        parts.append(flat - outer * size)
        flat = outer
    return [flat, *reversed(parts)]


def masked_dimension(x: TensorType, indices: Sequence[TensorType | None]) -> int | None:
    """Where the mask starts, if one is the only index."""
    *skipped, mask = indices or [None]
    if mask is None or mask.dtype != torch.bool or not mask.ndim or any(index is not None for index in skipped):
        return None
    return len(skipped) if mask.shape == x.shape[len(skipped) :][: mask.ndim] else None


def shape_around_count(call: Call) -> tuple[Any, ...] | None:
    """The result's shape, with None for the size that the data decides. None for a call that is not one of these."""
    op, args, _ = call
    if op is aten.nonzero.default:
        return None, args[0].ndim
    if op is aten.masked_select.default or op is aten.bincount.default:
        return (None,)
    if op is aten.index.Tensor and (dim := masked_dimension(*args)) is not None:
        return *args[0].shape[:dim], None, *args[0].shape[dim + args[1][-1].ndim :]
    return None


def has_native_form(call: Call, operands: Sequence[TensorType]) -> bool:
    op, (x, *others), kwargs = call
    if not all(each.dtype in DTYPES and each.device == CPU and each.layout is torch.strided for each in operands):
        return False
    if any(each.neg or not each.numel for each in operands) or not x.ndim or kwargs:
        return False
    if op is aten.bincount.default:
        return x.dtype in INTEGERS and all(
            weights.dtype in FLOATS[:2] and weights.shape == x.shape for weights in operands[1:]
        )
    return op is not aten.masked_select.default or others[0].dtype == torch.bool


def _nonzero(count: Count, x: Tensor) -> Tensor:
    return torch.stack([part.long() for part in coordinates(x != 0, count)]).T


def _masked_select(count: Count, x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index(count, x, [mask])


def _index(count: Count, x: Tensor, indices: Sequence[Any]) -> Any:
    *skipped, mask = indices
    (positions,) = coordinates(mask.reshape(-1), count)
    return x.flatten(len(skipped), len(skipped) + mask.ndim - 1).index_select(len(skipped), positions)


def _bincount(count: Count, x: Tensor, weights: Tensor | None = None, least: int = 0) -> Tensor:
    x = x.long()
    terms = x.new_ones(()).expand_as(x) if weights is None else weights
    return terms.new_zeros(count((x.amax() + 1).clamp(min=least))).scatter_add(0, x, terms)


NATIVE_FORMS: dict[Any, Callable[..., Tensor]] = {
    aten.nonzero.default: _nonzero,
    aten.masked_select.default: _masked_select,
    aten.index.Tensor: _index,
    aten.bincount.default: _bincount,
}
