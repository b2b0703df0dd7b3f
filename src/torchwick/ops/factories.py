"""Ops that make a tensor out of numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torchwick.ir.scalar import FLOATS, Number, Scalar, const, value_of
from torchwick.ir.sizes import known_equal
from torchwick.ir.symbolic import example_of
from torchwick.ir.types import CPU, Size, TensorType
from torchwick.ops import strides
from torchwick.ops.table import At, Call, Kind, aten, composite, none_negative, primitive, require


def require_plain(
    layout: torch.layout | None = None, device: torch.device | None = None, pin_memory: bool | None = None
) -> None:
    require(layout in (None, torch.strided) and device in (None, CPU) and not pin_memory)


def _filled_dtype(shape: Sequence[Size], value: Number, dtype: torch.dtype | None) -> torch.dtype:
    """Also declines a value that does not fit the dtype."""
    is_single = all(known_equal(size, 1) for size in shape)  # such a one may overflow
    return Call(aten.full.default, ([] if is_single else [2], value), {"dtype": dtype}).probe()


@primitive(aten.full.default, kind=Kind.GATHER)
class Full:
    @staticmethod
    def rule(
        call: Call, size: Sequence[Size], value: Number, *, dtype: torch.dtype | None = None, **place: Any
    ) -> TensorType:
        require_plain(**place)
        require(none_negative(*size) and not isinstance(value, complex))
        return TensorType.dense(_filled_dtype(size, value, dtype), size)

    @staticmethod
    def element(at: At, size: Any, value: Number, **options: Any) -> Scalar:
        return const(value, at.type.dtype)


@primitive(aten.full_like.default, kind=Kind.GATHER)
class FullLike(Full):
    @staticmethod
    def rule(  # type: ignore[override]
        call: Call,
        x: TensorType,
        value: Number,
        *,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
        **place: Any,
    ) -> TensorType:
        require_plain(**place)
        require(not isinstance(value, complex))
        return strides.like(x, _filled_dtype(x.shape, value, dtype or x.dtype), memory_format)


@primitive(aten.empty_strided.default, kind=Kind.GATHER)
class EmptyStrided:
    @staticmethod
    def rule(
        call: Call, size: Sequence[Size], steps: Sequence[Size], *, dtype: torch.dtype | None = None, **place: Any
    ) -> TensorType:
        require_plain(**place)
        require(len(size) == len(steps) and none_negative(*size, *steps))
        type = TensorType(dtype or torch.get_default_dtype(), tuple(size), tuple(steps))
        require(type.is_dense)
        return type

    @staticmethod
    def element(at: At, *layout: Any, **options: Any) -> Scalar:
        return const(0, at.type.dtype)


@composite(aten.new_empty_strided.default)
def new_empty_strided(x: torch.Tensor, *layout: Sequence[Size], dtype: torch.dtype | None = None, **place: Any) -> Any:
    return aten.empty_strided.default(*layout, dtype=dtype or x.dtype, **place)


@primitive(aten.arange.start_step, kind=Kind.GATHER)
class Arange:
    @staticmethod
    def rule(
        call: Call, start: Number, end: Number, step: Number = 1, *, dtype: torch.dtype | None = None, **place: Any
    ) -> TensorType:
        require_plain(**place)
        examples = [example_of(bound) for bound in (start, end, step)]
        require(all(type(bound) in (int, float) and abs(bound) < 2**53 for bound in examples))
        whole = all(isinstance(bound, int) for bound in examples)
        dtype = dtype or (torch.int64 if whole else torch.get_default_dtype())
        require(step and (end >= start if step > 0 else end <= start))
        require(dtype in FLOATS[:2] or (whole and dtype in (torch.int32, torch.int64)))
        require(dtype == torch.int64 or abs(start) < 2**53)  # for any other dtype eager counts in float64
        count: Any = (
            (end - start + step - (1 if step > 0 else -1)) // step if whole else math.ceil((end - start) / step)
        )
        return TensorType.dense(dtype, [count])

    @staticmethod
    def element(at: At, start: Any, end: Any, step: Any = 1, **options: Any) -> Scalar:
        if type(start) is type(step) is int:
            return value_of(at.point[0] * step + start).to(at.type.dtype)
        # A symbolic number must not become part of an index, whose arithmetic would wrap around unnoticed.
        whole = type(example_of(start)) is type(example_of(step)) is int
        number: Scalar = value_of(at.point[0]).to(torch.int64 if whole else torch.float64) * step + start
        return number.to(at.type.dtype)


@composite(aten.arange.default, aten.arange.start)
def arange(*bounds: Number, **options: Any) -> Any:
    return aten.arange.start_step(*(0, *bounds)[-2:], **options)


@composite(aten.scalar_tensor.default)
def scalar_tensor(value: Number, *, dtype: torch.dtype | None = None, **place: Any) -> Any:
    return aten.full.default([], value, dtype=dtype or torch.get_default_dtype(), **place)


@composite(aten.fill.Scalar)
def fill(x: torch.Tensor, value: Number) -> torch.Tensor:
    return torch.full_like(x, value)


@composite(aten.fill.Tensor)
def fill_with_tensor(x: torch.Tensor, value: torch.Tensor) -> Any:
    require(value.ndim == 0 and value.dtype == x.dtype)
    return aten.copy.default(torch.empty_like(x), value)


@composite(aten.new_full.default)
def new_full(
    x: torch.Tensor, size: Sequence[Size], value: Number, *, dtype: torch.dtype | None = None, **place: Any
) -> Any:
    return aten.full.default(size, value, dtype=dtype or x.dtype, **place)


@composite(aten.eye.default, aten.eye.m)
def eye(*sizes: Size, dtype: torch.dtype | None = None, **place: Any) -> torch.Tensor:
    require_plain(**place)
    require(none_negative(*sizes))
    return (torch.arange(sizes[0])[:, None] == torch.arange(sizes[-1])).to(dtype or torch.get_default_dtype())


def _constant_family(value: int, fresh: Any, like: Sequence[Any], new: Any) -> None:
    @composite(fresh)
    def make(size: Sequence[Size], *, dtype: torch.dtype | None = None, **options: Any) -> Any:
        require(options.pop("memory_format", None) in (None, torch.contiguous_format))
        return aten.full.default(size, value, dtype=dtype or torch.get_default_dtype(), **options)

    composite(*like)(lambda x, **options: aten.full_like.default(x, value, **options))
    composite(new)(lambda x, size, **options: new_full(x, size, value, **options))


_constant_family(1, aten.ones.default, [aten.ones_like.default], aten.new_ones.default)
_constant_family(0, aten.zeros.default, [aten.zeros_like.default, aten.zero.default], aten.new_zeros.default)
_constant_family(0, aten.empty.memory_format, [aten.empty_like.default], aten.new_empty.default)


@composite(aten.linspace.default)
def linspace(
    start: Number, end: Number, steps: Size, *, dtype: torch.dtype | None = None, **place: Any
) -> torch.Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    require_plain(**place)
    dtype = dtype or torch.get_default_dtype()
    require(dtype in FLOATS[:2] and steps >= 0 and not any(isinstance(bound, complex) for bound in (start, end)))
    low = torch.full((), start, dtype=dtype)
    high = torch.full((), end, dtype=dtype)
    count = torch.arange(steps)
    if steps <= 1:
        return torch.full([steps], start, dtype=dtype)
    step = (high - low) / (steps - 1)
    return torch.where(count < steps // 2, low + step * count, high - step * (steps - 1 - count))
