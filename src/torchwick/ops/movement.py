"""Ops that copy elements to places known at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchwick.ir.scalar import Number, Scalar, both, const, masked, nonneg, where, within
from torchwick.ir.symint import for_torch
from torchwick.ir.types import Size, TensorType
from torchwick.ops import strides
from torchwick.ops.factories import require_plain
from torchwick.ops.table import (
    At,
    Call,
    Kind,
    Operand,
    aten,
    composite,
    none_negative,
    primitive,
    replaced,
    require,
    wrap_dim,
)


@primitive(aten._to_copy.default, aten.clone.default, aten.lift_fresh_copy.default, kind=Kind.POINTWISE)
class Convert:
    @staticmethod
    def rule(
        call: Call,
        x: TensorType,
        *,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
        non_blocking: bool = False,
        **place: Any,
    ) -> TensorType:
        require_plain(**place)
        return strides.like(x, dtype, memory_format)

    @staticmethod
    def element(at: At, x: Operand, **options: Any) -> Scalar:
        return x[at.point].to(at.type.dtype)


@primitive(aten.copy.default, kind=Kind.POINTWISE)
class Copy:
    """`source`, with the shape, strides and dtype of `target`."""

    @staticmethod
    def rule(call: Call, target: TensorType, source: TensorType, non_blocking: bool = False) -> TensorType:
        require(isinstance(source, TensorType) and not target.may_overlap)
        require(strides.broadcast_shapes([target.shape, source.shape]) == target.shape)
        return target._replace(offset=0)

    @staticmethod
    def element(at: At, target: Operand, source: Operand, non_blocking: bool = False) -> Scalar:
        return source[at.point].to(at.type.dtype)


def shaped_like(model: torch.Tensor, values: torch.Tensor, format: torch.memory_format | None = None) -> torch.Tensor:
    """`values` with the dtype and strides of `torch.empty_like(model)`."""
    result: torch.Tensor = aten.copy.default(torch.empty_like(model, memory_format=format), values)
    return result


def contiguous_as(model: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of `values` in the dtype of `model`."""
    return values.to(model.dtype, memory_format=torch.contiguous_format, copy=True)


def copied_as(x: torch.Tensor, type: TensorType) -> Any:
    """A copy of `x`, broadcast to a dense type's shape, in its dtype and order. Gradients flow through it."""
    order = list(range(type.ndim)) if type.is_contiguous else type.order
    x = x.expand([for_torch(size) for size in type.shape])
    if order == sorted(order):
        return _contiguous_copy(x, type.dtype)
    return _contiguous_copy(x.permute(order), type.dtype).permute([order.index(dim) for dim in sorted(order)])


def _contiguous_copy(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    format = torch.contiguous_format
    return x.clone(memory_format=format) if x.dtype == dtype else x.to(dtype, memory_format=format)


def _is_skipped(part: TensorType | Operand) -> bool:
    """For historical reasons `cat` accepts an empty vector beside tensors of any rank."""
    return part.shape == (0,)


@primitive(aten.cat.default, kind=Kind.GATHER)
class Concatenate:
    @staticmethod
    def rule(call: Call, parts: Sequence[TensorType], dim: int = 0) -> TensorType:
        kept = [part for part in parts if not _is_skipped(part)]
        require(kept and kept[0].ndim)
        dim = wrap_dim(dim, kept[0].ndim)
        require(
            all((part.ndim, replaced(part.shape, dim)) == (kept[0].ndim, replaced(kept[0].shape, dim)) for part in kept)
        )
        shape = replaced(kept[0].shape, dim, sum(part.shape[dim] for part in kept))
        return strides.formatted(call.probe(), shape, all(part.looks_channels_last for part in parts))

    @staticmethod
    def element(at: At, parts: Sequence[Operand], dim: int = 0) -> Scalar:
        dim %= at.type.ndim
        result = const(0, at.type.dtype)
        start = 0
        for part in parts:
            if part.type.numel:
                position = at.point[dim] - start
                piece = part[replaced(at.point, dim, position)].to(at.type.dtype)
                result = where(nonneg(position), masked(within(position, part.shape[dim]), piece, 0), result)
                start += part.shape[dim]
        return result


@composite(aten.stack.default)
def stack(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    require(parts and all(part.shape == parts[0].shape for part in parts))
    dim = wrap_dim(dim, parts[0].ndim + 1)
    if dim == parts[0].ndim:
        return torch.cat([part.unsqueeze(dim) for part in parts], dim)
    return torch.cat(list(parts), dim).view(*parts[0].shape[:dim], len(parts), *parts[0].shape[dim:])


@primitive(aten.constant_pad_nd.default, kind=Kind.GATHER)
class Pad:
    @staticmethod
    def rule(call: Call, x: TensorType, pad: Sequence[Size], value: Number = 0) -> TensorType:
        require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim)
        require(any(amount > 0 for amount in pad) or (x.is_contiguous and not x.looks_channels_last))
        Call(aten.full.default, ([2], value), {"dtype": x.dtype}).probe()
        shape = list(x.shape)
        for dim, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2]):
            require(shape[dim] + min(before, 0) + min(after, 0) > 0)
            shape[dim] += before + after
        return strides.formatted(x.dtype, shape, x.looks_channels_last)

    @staticmethod
    def element(at: At, x: Operand, pad: Sequence[Size], value: Number = 0) -> Scalar:
        point = list(at.point)
        inside = const(True, torch.bool)
        for dim, before in zip(reversed(range(len(point))), pad[::2]):
            point[dim] -= before
            inside = both(inside, within(point[dim], x.shape[dim]))
        return masked(inside, x[point], value)


@primitive(aten.flip.default, kind=Kind.GATHER)
class Flip:
    @staticmethod
    def rule(call: Call, x: TensorType, dims: Sequence[int]) -> TensorType:
        return strides.like(x, call.probe())

    @staticmethod
    def element(at: At, x: Operand, dims: Sequence[int]) -> Scalar:
        flipped = {wrap_dim(dim, at.type.ndim) for dim in dims}
        return x[[x.shape[dim] - 1 - index if dim in flipped else index for dim, index in enumerate(at.point)]]


@primitive(aten.repeat.default, kind=Kind.GATHER)
class Repeat:
    @staticmethod
    def rule(call: Call, x: TensorType, repeats: Sequence[Size]) -> TensorType:
        require(len(repeats) >= x.ndim and none_negative(*repeats))
        padded = (1,) * (len(repeats) - x.ndim) + x.shape
        return TensorType.dense(x.dtype, [size * count for size, count in zip(padded, repeats)])

    @staticmethod
    def element(at: At, x: Operand, repeats: Sequence[Size]) -> Scalar:
        return x[[index % size for index, size in zip(at.point[len(repeats) - x.type.ndim :], x.shape)]]


@primitive(aten.tril.default, kind=Kind.POINTWISE)
class Lower:
    @staticmethod
    def rule(call: Call, x: TensorType, diagonal: int = 0) -> TensorType:
        require(x.ndim >= 2 and abs(diagonal) < 2**30)
        return TensorType.dense(x.dtype, x.shape)

    @staticmethod
    def element(at: At, x: Operand, diagonal: int = 0) -> Scalar:
        return where(nonneg(at.point[-2] - at.point[-1] + diagonal), x[at.point], 0)


@primitive(aten.triu.default, kind=Kind.POINTWISE)
class Upper(Lower):
    @staticmethod
    def element(at: At, x: Operand, diagonal: int = 0) -> Scalar:
        return where(nonneg(at.point[-1] - at.point[-2] - diagonal), x[at.point], 0)
