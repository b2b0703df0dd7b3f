"""Ops that write at positions taken from data. Each result is a copy of the first operand, with those writes made.

As in `indexing`, a precondition reports a bad index, and the write clamps it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchwick.ir.index import Point, Var
from torchwick.ir.scalar import FLOATS, Number, Scalar, const, where
from torchwick.ir.types import Shape, Size, TensorType
from torchwick.ops import strides
from torchwick.ops.indexing import INDEX_DTYPES, AdvancedIndex, arrangement, clamped_position, in_range
from torchwick.ops.reductions import widened
from torchwick.ops.table import (
    At,
    Call,
    Kind,
    Operand,
    aten,
    composite,
    primitive,
    replaced,
    require,
    require_accepted,
    wrap_dim,
)


class Scattering(NamedTuple):
    """At each value of the variables, `value` is stored at `point`, or added to what is there."""

    ordered: tuple[Var, ...]  # these may reach one place twice, so they run one at a time
    independent: tuple[Var, ...]
    point: Point
    value: Scalar
    adds: bool


def _span(at: At, shape: Shape) -> tuple[tuple[Var, ...], Point]:
    variables = tuple(map(at.new_var, shape))
    return variables, tuple(var.index for var in variables)


def _require_plain(x: TensorType, source: Any, adds: bool) -> None:
    """Eager rounds a 16-bit sum in an order of its own."""
    require(x.ndim and x.numel and x.is_dense and not (adds and x.dtype in (*FLOATS[2:], torch.bool)))
    require(not isinstance(source, TensorType) or (source.dtype == x.dtype and source.numel))


@primitive(aten.index_put.default, kind=Kind.SCATTER)
class IndexPut:
    @staticmethod
    def rule(call: Call, x: TensorType, indices: Sequence[Any], values: TensorType, adds: bool = False) -> TensorType:
        _require_plain(x, values, adds)
        shape = AdvancedIndex.rule(call, x, indices).shape
        require(all(shape) and strides.broadcast_shapes([shape, values.shape]) == shape)
        return strides.like(x)

    @staticmethod
    def precondition(x: torch.Tensor, indices: Sequence[Any], *rest: Any) -> torch.Tensor:
        return AdvancedIndex.precondition(x, indices)

    @staticmethod
    def element(at: At, x: Operand, indices: Sequence[Any], values: Operand, adds: bool = False) -> Scattering:
        before, after, block = arrangement(x.type.ndim, indices)
        independent, plain = _span(at, tuple(x.shape[dim] for dim in before + after))
        ordered, picked = _span(at, block)
        point = dict(zip(before + after, plain))
        for dim, index in enumerate(indices):
            if index is not None:
                position = index[picked].to(torch.int64)
                point[dim] = clamped_position(where(position < 0, position + x.shape[dim], position), x.shape[dim])
        value = values[(*plain[: len(before)], *picked, *plain[len(before) :])]
        return Scattering(ordered, independent, tuple(point[dim] for dim in sorted(point)), value, adds)


def _along_dimension(adds: bool, *ops: Any) -> None:
    @primitive(*ops, kind=Kind.SCATTER)
    class ScatterAlong:
        @staticmethod
        def rule(call: Call, x: TensorType, dim: int, indices: TensorType, source: Any) -> TensorType:
            _require_plain(x, source, adds)
            dim = wrap_dim(dim, x.ndim)
            require(indices.ndim == x.ndim and indices.numel and indices.dtype in INDEX_DTYPES)
            require(all(taken <= size for taken, size in zip(replaced(indices.shape, dim), replaced(x.shape, dim))))
            if isinstance(source, TensorType):
                require(source.ndim == x.ndim and all(a <= b for a, b in zip(indices.shape, source.shape)))
            else:
                Call(aten.full.default, ([2], source), {"dtype": x.dtype}).probe()
                require(not isinstance(source, complex))
            return x.contiguous()

        @staticmethod
        def precondition(x: torch.Tensor, dim: int, indices: torch.Tensor, source: Any) -> torch.Tensor:
            return in_range(indices, 0, x.shape[dim])

        @staticmethod
        def element(at: At, x: Operand, dim: int, indices: Operand, source: Operand | Number) -> Scattering:
            dim %= x.type.ndim
            variables, point = _span(at, indices.shape)
            value = source[point] if isinstance(source, Operand) else const(source, x.dtype)
            target = replaced(point, dim, clamped_position(indices[point], x.shape[dim]))
            return Scattering((variables[dim],), replaced(variables, dim), target, value, adds)


_along_dimension(False, aten.scatter.src, aten.scatter.value)
_along_dimension(True, aten.scatter_add.default)


def _by_slices(x: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor, adds: bool) -> Any:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and indices.ndim == 1 and source.shape == replaced(x.shape, dim, indices.shape[0]))
    beyond = torch.where(indices < 0, x.shape[dim], indices)  # these ops do not count from the end
    return aten.index_put.default(x.contiguous(), [*[None] * dim, beyond], source, adds)


@composite(aten.index_add.default)
def index_add(x: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor, *, alpha: Number = 1) -> Any:
    require(indices.dtype in INDEX_DTYPES)
    require_accepted(aten.add.Tensor, source, source, alpha=alpha)
    return _by_slices(x, dim, indices, source if alpha == 1 else source * alpha, adds=True)


@composite(aten.index_copy.default)
def index_copy(x: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor) -> Any:
    require(indices.dtype == torch.int64)
    return _by_slices(x, dim, indices, source, adds=False)


@composite(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: torch.Tensor, indices: torch.Tensor, count: Size, padding: Size, by_frequency: bool
) -> Any:
    require(not by_frequency and grad.shape[:-1] == indices.shape)
    rows = widened(grad) if padding < 0 else torch.where((indices == padding).unsqueeze(-1), 0, widened(grad))
    return aten.index_put.default(rows.new_zeros(count, grad.shape[-1]), [indices], rows, True).to(grad.dtype)
