"""Ops that read at positions taken from data.

Each states a precondition, which fails the graph when an index is out of range, even if the result goes unused.
The read itself clamps the index, so it is safe whether or not that check has run yet.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchwick.ir.index import Computed, Index
from torchwick.ir.scalar import Scalar, apply, where
from torchwick.ir.types import Shape, Size, TensorType
from torchwick.ops import primitives, strides
from torchwick.ops.table import At, Call, Kind, Operand, aten, composite, primitive, replaced, require, wrap_dim

INDEX_DTYPES = (torch.int32, torch.int64)


def clamped_position(value: Scalar, size: Size) -> Index:
    return Computed(apply("min", apply("max", value.to(torch.int64), 0), size - 1), size).index


def in_range(indices: torch.Tensor, low: Size, stop: Size) -> torch.Tensor:
    indices = indices.long()
    return ((indices >= low) & (indices < stop)).all()


@composite(aten.one_hot.default)
def one_hot(labels: torch.Tensor, classes: Size = -1) -> torch.Tensor:
    require(labels.dtype == torch.int64 and classes > 0)
    primitives.check(in_range(labels, 0, classes))
    return (labels.unsqueeze(-1) == torch.arange(classes)).to(torch.int64, memory_format=torch.contiguous_format)


@primitive(aten.index_select.default, kind=Kind.GATHER)
class IndexSelect:
    @staticmethod
    def rule(call: Call, x: TensorType, dim: int, indices: TensorType) -> TensorType:
        require(x.ndim and x.numel and indices.ndim <= 1 and indices.dtype in INDEX_DTYPES)
        return TensorType.dense(x.dtype, replaced(x.shape, wrap_dim(dim, x.ndim), indices.numel))

    @staticmethod
    def precondition(x: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
        return in_range(indices, 0, x.shape[dim])

    @staticmethod
    def element(at: At, x: Operand, dim: int, indices: Operand) -> Scalar:
        dim %= at.type.ndim
        return x[replaced(at.point, dim, clamped_position(indices[[at.point[dim]]], x.shape[dim]))]


@primitive(aten.embedding.default, kind=Kind.GATHER)
class Embedding:
    @staticmethod
    def rule(call: Call, table: TensorType, indices: TensorType, *for_backward: Any) -> TensorType:
        require(table.ndim == 2 and table.numel and indices.dtype in INDEX_DTYPES)
        return TensorType.dense(table.dtype, (*indices.shape, table.shape[1]))

    @staticmethod
    def precondition(table: torch.Tensor, indices: torch.Tensor, *for_backward: Any) -> torch.Tensor:
        return in_range(indices, 0, table.shape[0])

    @staticmethod
    def element(at: At, table: Operand, indices: Operand, *for_backward: Any) -> Scalar:
        return table[clamped_position(indices[at.point[:-1]], table.shape[0]), at.point[-1]]


@primitive(aten.gather.default, kind=Kind.GATHER)
class Gather:
    @staticmethod
    def rule(call: Call, x: TensorType, dim: int, indices: TensorType, *, sparse_grad: bool = False) -> TensorType:
        dim = wrap_dim(dim, x.ndim)
        require(x.ndim and x.numel and indices.ndim == x.ndim and indices.dtype in INDEX_DTYPES)
        require(all(taken <= size for taken, size in zip(replaced(indices.shape, dim), replaced(x.shape, dim))))
        return TensorType.dense(x.dtype, indices.shape)

    @staticmethod
    def precondition(x: torch.Tensor, dim: int, indices: torch.Tensor, *, sparse_grad: bool = False) -> torch.Tensor:
        return in_range(indices, 0, x.shape[dim])

    @staticmethod
    def element(at: At, x: Operand, dim: int, indices: Operand, *, sparse_grad: bool = False) -> Scalar:
        dim %= at.type.ndim
        return x[replaced(at.point, dim, clamped_position(indices[at.point], x.shape[dim]))]


def arrangement(ndim: int, indices: Sequence[Any]) -> tuple[list[int], list[int], Shape]:
    """The plain dimensions that come before and after the block of indexed ones, and that block's shape."""
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    plain = [dim for dim in range(ndim) if dim not in indexed]
    before = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    return plain[:before], plain[before:], strides.broadcast_shapes([indices[dim].shape for dim in indexed])


@primitive(aten.index.Tensor, kind=Kind.GATHER)
class AdvancedIndex:
    @staticmethod
    def rule(call: Call, x: TensorType, indices: Sequence[TensorType | None]) -> TensorType:
        given = [index for index in indices if index is not None]
        require(given and x.numel and len(indices) <= x.ndim and all(index.dtype in INDEX_DTYPES for index in given))
        before, after, block = arrangement(x.ndim, indices)

        def spread(source: Shape, middle: Shape) -> Shape:
            return (*(source[dim] for dim in before), *middle, *(source[dim] for dim in after))

        # Eager lays the result out like an element-wise op on `x` and the indices, all brought to its rank.
        operands = [x.viewed(spread(x.shape, block), spread(x.strides, (0,) * len(block)))]
        for index in given:
            steps = strides.broadcast_strides(index, block)
            operands.append(index.viewed(spread((1,) * x.ndim, block), spread((0,) * x.ndim, steps)))
        return strides.elementwise(x.dtype, operands)

    @staticmethod
    def precondition(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
        checks = [in_range(index, -size, size) for index, size in zip(indices, x.shape) if index is not None]
        return functools.reduce(torch.logical_and, checks)

    @staticmethod
    def element(at: At, x: Operand, indices: Sequence[Operand | None]) -> Scalar:
        before, after, block = arrangement(x.type.ndim, indices)
        end = len(before) + len(block)
        point = dict(zip(before + after, at.point[: len(before)] + at.point[end:]))
        for dim, index in enumerate(indices):
            if index is not None:
                value = index[at.point[len(before) : end]].to(torch.int64)
                point[dim] = clamped_position(where(value < 0, value + x.shape[dim], value), x.shape[dim])
        return x[[point[dim] for dim in range(x.type.ndim)]]
