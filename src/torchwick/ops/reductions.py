"""Reductions and running sums."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torchwick.ir.index import ZERO, Point, Var, combine
from torchwick.ir.scalar import FLOATS, INTEGERS, Number, Scalar, reduce, value_of, where, working_dtype
from torchwick.ir.sizes import known_equal
from torchwick.ir.symint import from_torch
from torchwick.ir.types import TensorType, dense_strides
from torchwick.ops.table import (
    PRIMITIVES,
    At,
    Call,
    Kind,
    Operand,
    Primitive,
    aten,
    composite,
    primitive,
    require,
    wrap_dim,
)

Dims = int | list[int] | None

_MOST_CANDIDATES = 8


def reduced_dims(ndim: int, dims: Dims) -> list[int]:
    """No dimensions, like none given, means all of them."""
    named = [dims] if isinstance(dims, int) else dims or range(ndim)
    return sorted(wrap_dim(dim, ndim) for dim in named) if ndim else []


def _sweep(at: At, x: Operand, dims: Dims, keepdim: bool) -> tuple[list[Var], Point]:
    """Fresh variables for the reduced dimensions, and the point of `x` that they pick."""
    reduced = reduced_dims(x.type.ndim, dims)
    variables = {dim: at.new_var(x.shape[dim]) for dim in reduced if x.shape[dim] != 1}
    kept = iter(index for dim, index in enumerate(at.point) if not (keepdim and dim in reduced))
    swept = {dim: variables[dim].index if dim in variables else ZERO for dim in reduced}
    return list(variables.values()), tuple(swept[dim] if dim in swept else next(kept) for dim in range(x.type.ndim))


def _rule(call: Call, x: TensorType, dims: Dims = None, keepdim: bool = False, **options: Any) -> TensorType:
    dtype = call.probe()
    require(dims != [] or call.op not in (aten.all.dims, aten.any.dims))
    reduced = reduced_dims(x.ndim, dims)
    shape = [1 if dim in reduced else size for dim, size in enumerate(x.shape) if keepdim or dim not in reduced]
    return TensorType.dense(dtype, shape)


def _fold(kind: str, *ops: Any, truth: bool = False) -> None:
    def element(at: At, x: Operand, dims: Dims = None, keepdim: bool = False, **options: Any) -> Scalar:
        variables, point = _sweep(at, x, dims, keepdim)
        term = x[point].to(torch.bool) if truth else x[point].to(at.type.dtype).to(working_dtype(at.type.dtype))
        total = reduce(kind, variables, term)
        # A sum starts from +0.0, even of a single -0.0.
        return (total + 0 if kind == "add" and not variables else total).to(at.type.dtype)

    PRIMITIVES.update(dict.fromkeys(ops, Primitive(Kind.REDUCTION, _rule, element)))


_fold("add", aten.sum.default, aten.sum.dim_IntList)
_fold("mul", aten.prod.default, aten.prod.dim_int)
_fold("max", aten.amax.default, aten.max.default)
_fold("min", aten.amin.default, aten.min.default)
_fold("max", aten.any.default, aten.any.dim, aten.any.dims, truth=True)
_fold("min", aten.all.default, aten.all.dim, aten.all.dims, truth=True)


def _arg_extreme(kind: str, op: Any) -> None:
    def element(at: At, x: Operand, dim: int | None = None, keepdim: bool = False) -> Scalar:
        variables, point = _sweep(at, x, dim, keepdim)
        best = reduce(kind, variables, x[point].to(working_dtype(x.dtype)))
        variables, point = _sweep(at, x, dim, keepdim)
        candidate = x[point].to(best.dtype)
        position = combine([var.index for var in variables], dense_strides([var.extent for var in variables]))
        wins = candidate.eq(best) | candidate.ne(candidate)
        return reduce("min", variables, where(wins, value_of(position), position.high))

    PRIMITIVES[op] = Primitive(Kind.REDUCTION, _rule, element)


_arg_extreme("max", aten.argmax.default)
_arg_extreme("min", aten.argmin.default)


def _with_positions(op: Any, values: Callable[..., torch.Tensor], positions: Callable[..., torch.Tensor]) -> None:
    composite(op)(lambda x, dim, keepdim=False: (values(x, dim, keepdim), positions(x, dim, keepdim)))


_with_positions(aten.max.dim, torch.amax, torch.argmax)
_with_positions(aten.min.dim, torch.amin, torch.argmin)


def widened(x: torch.Tensor) -> torch.Tensor:
    """A float tensor in the dtype that arithmetic on it uses."""
    require(x.dtype in FLOATS)
    return x.to(working_dtype(x.dtype))


def _count(x: torch.Tensor, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in reduced_dims(x.ndim, dims))


@composite(aten.mean.default, aten.mean.dim)
def mean(
    x: torch.Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    dtype = dtype or x.dtype
    require(dtype in FLOATS)
    return (x.to(working_dtype(dtype)).sum(dims, keepdim) / _count(x, dims)).to(dtype)


def _exact_mean(x: torch.Tensor, dims: Dims) -> torch.Tensor:
    """With the reduced dimensions kept. Equal values must give that very value, or a norm would magnify the error."""
    if x.dtype != torch.float64:
        return (x.sum(dims, True, dtype=torch.float64) / _count(x, dims)).to(x.dtype)
    rough = mean(x, dims, True)
    return torch.where(rough.abs() < math.inf, rough + mean(x - rough, dims, True), rough)


def _variance(x: torch.Tensor, centre: torch.Tensor, dims: Dims, correction: Number) -> torch.Tensor:
    """From a second pass, since the sums of one would cancel badly."""
    require(_count(x, dims) > correction and _count(x, dims) > 0)
    deviation = centre - x  # were it the norms' own `x - centre`, it would need a buffer whenever this result has one
    return (deviation * deviation).sum(dims, True) / (_count(x, dims) - correction)


def moments(x: torch.Tensor, dims: Dims) -> tuple[torch.Tensor, torch.Tensor]:
    """The variance and the mean that a norm needs, with the reduced dimensions kept."""
    centre = _exact_mean(x, dims)
    return _variance(x, centre, dims, 0), centre


def _spread(op: Any, *, root: bool, with_mean: bool) -> None:
    @composite(op)
    def spread(x: torch.Tensor, dims: Dims = None, *, correction: Number | None = None, keepdim: bool = False) -> Any:
        require(x.dtype in FLOATS)
        # Eager accumulates these in float64.
        centre = _exact_mean(x, dims) if x.dtype == torch.float64 else mean(x.double(), dims, True)
        variance = _variance(x.double(), centre, dims, 1 if correction is None else correction)
        shape = x.sum(dims, keepdim).shape
        results = [part.view(shape).to(x.dtype) for part in (variance.sqrt() if root else variance, centre)]
        return tuple(results) if with_mean else results[0]


_spread(aten.var.correction, root=False, with_mean=False)
_spread(aten.std.correction, root=True, with_mean=False)
_spread(aten.var_mean.correction, root=False, with_mean=True)
_spread(aten.std_mean.correction, root=True, with_mean=True)


@composite(aten.linalg_vector_norm.default)
def vector_norm(
    x: torch.Tensor, order: Number = 2, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    require(x.dtype in FLOATS and x.numel() and not isinstance(order, complex))
    require(dtype is None or torch.promote_types(x.dtype, dtype) == dtype)
    x = x.to(dtype or x.dtype)
    size = widened(x).abs()
    if order == 0:
        return (size != 0).sum(dims, keepdim).to(x.dtype)
    if abs(order) == math.inf or _count(x, dims) == 1:
        return (torch.amax if order > 0 else torch.amin)(size, dims or [], keepdim).to(x.dtype)
    return (size.sum(dims, keepdim) if order == 1 else size.pow(order).sum(dims, keepdim).pow(1 / order)).to(x.dtype)


@composite(aten.norm.ScalarOpt_dim)
def norm(x: torch.Tensor, order: Number | None, dims: list[int], keepdim: bool = False) -> torch.Tensor:
    return vector_norm(x, 2 if order is None else order, dims, keepdim)


@composite(aten.dist.default)
def distance(a: torch.Tensor, b: torch.Tensor, order: Number = 2) -> torch.Tensor:
    return vector_norm(a - b, order)


@composite(aten.aminmax.default)
def extremes(x: torch.Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@composite(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(x: torch.Tensor, dims: Dims = None) -> torch.Tensor:
    return (x != 0).sum(dims)


@composite(aten.nansum.default)
def nansum(
    x: torch.Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    require(x.dtype in FLOATS and dtype in (None, *FLOATS))
    return torch.where(x != x, 0, x).sum(dims, keepdim, dtype=dtype)


@composite(aten.logsumexp.default)
def logsumexp(x: torch.Tensor, dims: list[int], keepdim: bool = False) -> torch.Tensor:
    require(x.numel() and dims)
    peak = widened(x).amax(dims, True)
    peak = torch.where(peak.abs() == math.inf, 0, peak)
    total = (x - peak).exp().sum(dims, keepdim)
    return (total.log() + peak.view(total.shape)).to(x.dtype)


@primitive(aten.cumsum.default, kind=Kind.SCAN)
class RunningSum:
    @staticmethod
    def rule(call: Call, x: TensorType, dim: int, *, dtype: torch.dtype | None = None) -> TensorType:
        require(x.ndim)
        return TensorType.dense(call.probe(), x.shape)

    @staticmethod
    def element(at: At, x: Operand, dim: int, *, dtype: torch.dtype | None = None) -> Scalar:
        """The term to add here, in the dtype of the running total."""
        term = x[at.point].to(at.type.dtype)
        return term.to(torch.float64 if term.dtype == torch.float32 else working_dtype(term.dtype))


@composite(aten.sort.stable)
def sort_of_one(x: torch.Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    require(x.ndim and known_equal(from_torch(x.shape[wrap_dim(dim, x.ndim)]), 1) and x.is_contiguous())
    return x.clone(), torch.zeros_like(x, dtype=torch.int64)


@composite(aten._is_all_true.default)
def is_all_true(x: torch.Tensor) -> torch.Tensor:
    require(x.dtype == torch.bool)
    return x.all()


@composite(aten._is_any_true.default)
def is_any_true(x: torch.Tensor) -> torch.Tensor:
    require(x.dtype == torch.bool)
    return x.any()


@composite(aten.isin.Tensor_Tensor)
def is_among(elements: torch.Tensor, tests: torch.Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    """For a few candidates, such as the tokens that end a text."""
    count = tests.numel()
    require(elements.dtype == tests.dtype != torch.bool and type(count) is int and 0 < count <= _MOST_CANDIDATES)
    require(elements.dtype in (*FLOATS, *INTEGERS) and not assume_unique)
    found = functools.reduce(torch.logical_or, [elements == test for test in tests.reshape(-1).unbind()])
    return (~found if invert else found).contiguous()
