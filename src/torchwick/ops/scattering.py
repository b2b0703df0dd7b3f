"""Ops that write at positions taken from data. Each result is a copy of the first operand, with those writes made.

As in `indexing`, a precondition reports a bad index, and the write clamps it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchwick.ir.index import Point, Var
from torchwick.ir.scalar import FLOATS, INTEGERS, Number, Scalar, const, identity, where
from torchwick.ir.types import Shape, Size, TensorType
from torchwick.ops import strides
from torchwick.ops.indexing import INDEX_DTYPES, AdvancedIndex, arrangement, clamped_position, in_range
from torchwick.ops.primitives import PrimitiveOp, only_native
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
    """At each value of the variables, `value` is stored at `point`, or combined with what is there."""

    ordered: tuple[Var, ...]  # these may reach one place twice, so they run one at a time
    independent: tuple[Var, ...]
    point: Point
    value: Scalar
    combines: str | None  # the op: add, mul, min or max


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
        return Scattering(
            ordered, independent, tuple(point[dim] for dim in sorted(point)), value, "add" if adds else None
        )


def _along_dimension(combines: str | None, *ops: Any) -> None:
    @primitive(*ops, kind=Kind.SCATTER)
    class ScatterAlong:
        @staticmethod
        def rule(call: Call, x: TensorType, dim: int, indices: TensorType, source: Any) -> TensorType:
            _require_plain(x, source, combines is not None)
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
            return Scattering((variables[dim],), replaced(variables, dim), target, value, combines)


_along_dimension(None, aten.scatter.src, aten.scatter.value)
_along_dimension("add", aten.scatter_add.default)
_SCATTER_BY = {kind: PrimitiveOp(only_native, f"torchwick.scatter_{kind}") for kind in ("mul", "min", "max")}
for _kind, _op in _SCATTER_BY.items():
    _along_dimension(_kind, _op)
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amin": "min", "amax": "max"}


@composite(aten.scatter_reduce.two, internal=True)
def scatter_reduce(
    x: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor, how: str, *, include_self: bool = True
) -> Any:
    require(how in _REDUCTIONS and x.dtype in (*FLOATS[:2], *INTEGERS))
    kind = _REDUCTIONS[how]
    if not include_self:
        neutral = identity(kind, x.dtype).detail
        x = x.scatter(dim, indices, float(neutral) if x.is_floating_point() else int(neutral))
    total = _SCATTER_BY.get(kind, torch.scatter_add)(x, dim, indices, source)
    if how != "mean":
        return total
    counts = torch.full_like(total, int(include_self)).scatter_add(dim, indices, torch.ones_like(source))
    return total.div(torch.where(counts == 0, 1, counts), rounding_mode=None if x.is_floating_point() else "floor")


class Put(NamedTuple):
    """The arguments of `index_put`, after the tensor."""

    indices: Sequence[torch.Tensor | None]
    values: torch.Tensor
    adds: bool = False


def _never_from_the_end(indices: torch.Tensor, size: Size) -> torch.Tensor:
    return torch.where(indices < 0, size, indices)


def _put_of_slices(x: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor, adds: bool = False) -> Put:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and indices.ndim == 1 and source.shape == replaced(x.shape, dim, indices.shape[0]))
    return Put([*[None] * dim, _never_from_the_end(indices, x.shape[dim])], source, adds)


def _put_of_sums(x: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor, *, alpha: Number = 1) -> Put:
    return _put_of_slices(x, dim, indices, source if alpha == 1 else source * alpha, adds=True)


def _put_of_elements(x: torch.Tensor, dim: int, indices: torch.Tensor, source: Any, adds: bool = False) -> Put:
    grid = [torch.arange(size).view(-1, *[1] * after) for after, size in enumerate(reversed(indices.shape))][::-1]
    is_tensor = isinstance(source, torch.Tensor)
    values = source[tuple(map(slice, indices.shape))] if is_tensor else x.new_full((), source)
    return Put(replaced(grid, dim % x.ndim, _never_from_the_end(indices, x.shape[dim])), values, adds)


# For the calls that the table covers.
AS_PUTS: dict[Any, Callable[..., Put]] = {
    aten.index_put_.default: lambda x, *put: Put(*put),
    aten.index_copy_.default: _put_of_slices,
    aten.index_add_.default: _put_of_sums,
    aten.scatter_.src: _put_of_elements,
    aten.scatter_.value: _put_of_elements,
    aten.scatter_add_.default: functools.partial(_put_of_elements, adds=True),
}


@composite(aten.index_add.default)
def index_add(x: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor, *, alpha: Number = 1) -> Any:
    require(indices.dtype in INDEX_DTYPES)
    require_accepted(aten.add.Tensor, source, source, alpha=alpha)
    return aten.index_put.default(x.contiguous(), *_put_of_sums(x, dim, indices, source, alpha=alpha))


@composite(aten.index_copy.default)
def index_copy(x: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor) -> Any:
    require(indices.dtype == torch.int64)
    return aten.index_put.default(x.contiguous(), *_put_of_slices(x, dim, indices, source))


@composite(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: torch.Tensor, indices: torch.Tensor, count: Size, padding: Size, by_frequency: bool
) -> Any:
    require(not by_frequency and grad.shape[:-1] == indices.shape)
    rows = widened(grad) if padding < 0 else torch.where((indices == padding).unsqueeze(-1), 0, widened(grad))
    return aten.index_put.default(rows.new_zeros(count, grad.shape[-1]), [indices], rows, True).to(grad.dtype)
