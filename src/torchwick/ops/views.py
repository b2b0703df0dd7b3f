"""Views. Each is only a type rule: back ends read a view's meaning off its shape, strides and offset."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick.ir.symbolic import example_of
from torchwick.ir.types import Shape, Size, TensorType, dense_strides
from torchwick.ops.table import (
    PRIMITIVES,
    Definition,
    Kind,
    Primitive,
    aten,
    composite,
    none_negative,
    replaced,
    require,
    wrap_dim,
)

_HUGE = 2**62


def view(*ops: Any) -> Callable[[Definition], Definition]:
    def register(rule: Definition) -> Definition:
        entry = Primitive(Kind.VIEW, lambda call, *args, **kwargs: rule(*args, **kwargs))
        PRIMITIVES.update(dict.fromkeys(ops, entry))
        return rule

    return register


def _select_dims(x: TensorType, dims: Sequence[int]) -> TensorType:
    return x.viewed([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims])


@view(aten.alias.default, aten.detach.default, aten.lift_fresh.default)
def alias(x: TensorType) -> TensorType:
    return x


@view(aten.view.default, aten._unsafe_view.default)
def reshape(x: TensorType, size: Sequence[Size]) -> TensorType:
    known = math.prod(length for length in size if length != -1)
    require(all(length >= -1 for length in size) and (-1 not in size or (size.count(-1) == 1 and known)))
    shape = tuple(x.numel // known if length == -1 else length for length in size)
    require(math.prod(shape) == x.numel)
    if x.numel == 0 or x.ndim == 0:
        return x.viewed(shape, x.strides if shape == x.shape else dense_strides(shape))
    return x.viewed(shape, _regrouped_strides(x, shape))


def _regrouped_strides(x: TensorType, shape: Shape) -> Shape:
    """Cuts `x` into evenly spaced runs, innermost first. The new dimensions must divide up each run exactly."""
    runs = [[1, x.strides[-1]]]
    for size, stride in zip(reversed(x.shape), reversed(x.strides)):
        if size == 1 or stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    pending = list(shape)
    strides = []
    for length, step in runs:
        covered = 1
        while pending and (covered < length or pending[-1] == 1):
            strides.append(covered * step)
            covered *= pending.pop()
        require(covered == length)
    return tuple(reversed(strides))


@view(aten._reshape_alias.default)
def reshape_alias(x: TensorType, size: Sequence[Size], strides: Sequence[Size]) -> TensorType:
    require(math.prod(size) == x.numel and reshape(x, size).strides == tuple(strides))
    return x.viewed(size, strides)


@view(aten.as_strided.default)
def as_strided(x: TensorType, size: Sequence[Size], strides: Sequence[Size], offset: Size | None = None) -> TensorType:
    """Covers only what stays inside `x`: the rest of its storage is unknown here."""
    require(offset is None and len(size) == len(strides) and none_negative(*size, *strides))
    require(x.is_dense and x.viewed(size, strides).span <= x.span)
    return x.viewed(size, strides)


@view(aten.permute.default)
def permute(x: TensorType, dims: Sequence[int]) -> TensorType:
    order = [wrap_dim(dim, x.ndim) for dim in dims]
    require(sorted(order) == list(range(x.ndim)))
    return _select_dims(x, order)


@view(aten.transpose.int)
def transpose(x: TensorType, first: int, second: int) -> TensorType:
    first, second = wrap_dim(first, x.ndim), wrap_dim(second, x.ndim)
    return _select_dims(x, [{first: second, second: first}.get(dim, dim) for dim in range(x.ndim)])


@view(aten.t.default)
def t(x: TensorType) -> TensorType:
    require(x.ndim <= 2)
    return transpose(x, 0, -1)


@view(aten.unsqueeze.default)
def unsqueeze(x: TensorType, dim: int) -> TensorType:
    dim = wrap_dim(dim, x.ndim + 1)
    stride = x.shape[dim] * x.strides[dim] if dim < x.ndim else 1
    return x.viewed((*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], stride, *x.strides[dim:]))


@view(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: TensorType, dims: int | Sequence[int] | None = None) -> TensorType:
    named = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    candidates = {wrap_dim(dim, x.ndim) for dim in named}
    require(len(candidates) == len(named))
    return _select_dims(x, [dim for dim in range(x.ndim) if x.shape[dim] != 1 or dim not in candidates])


@view(aten.expand.default)
def expand(x: TensorType, size: Sequence[Size], *, implicit: bool = False) -> TensorType:
    added = len(size) - x.ndim
    require(added >= 0 and none_negative(*size[:added]))
    if x.ndim == 0:
        return x.viewed(size, [0] * added)
    shape, strides = [1] * added + list(x.shape), [0] * added + list(x.strides)
    for dim in reversed(range(len(size))):
        if dim < added:
            strides[dim] = shape[dim + 1] * strides[dim + 1]
        if size[dim] not in (-1, shape[dim]):
            require(shape[dim] == 1 and size[dim] >= 0)
            shape[dim] = size[dim]
            strides[dim] = 0
    return x.viewed(shape, strides)


@view(aten.select.int)
def select(x: TensorType, dim: int, position: Size) -> TensorType:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and -x.shape[dim] <= position < x.shape[dim])
    return x.viewed(
        replaced(x.shape, dim), replaced(x.strides, dim), _from_start(position, x.shape[dim]) * x.strides[dim]
    )


def _from_start(position: Size, size: Size) -> Size:
    return position + size if position < 0 else position


def slice_end(position: Size | None, size: Size, default: Size) -> Size:
    if position is None:
        return default
    if isinstance(position, int) and abs(position) >= _HUGE:  # how PyTorch spells an open end
        return size if position > 0 else 0
    return min(max(_from_start(position, size), 0), size)


@view(aten.slice.Tensor)
def take_slice(
    x: TensorType, dim: int = 0, start: Size | None = None, stop: Size | None = None, step: Size = 1
) -> TensorType:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and step > 0)
    size, stride = x.shape[dim], x.strides[dim]
    require(example_of(stride * step) < _HUGE)
    start, stop = slice_end(start, size, 0), slice_end(stop, size, size)
    length = (max(stop - start, 0) + step - 1) // step
    return x.viewed(replaced(x.shape, dim, length), replaced(x.strides, dim, stride * step), start * stride)


@view(aten.diagonal.default)
def diagonal(x: TensorType, offset: int = 0, first: int = 0, second: int = 1) -> TensorType:
    first, second = wrap_dim(first, x.ndim), wrap_dim(second, x.ndim)
    require(first != second)
    rest = _select_dims(x, [dim for dim in range(x.ndim) if dim not in (first, second)])
    length = max(0, min(x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0)))
    shift = offset * x.strides[second] if offset >= 0 else -offset * x.strides[first]
    stride = x.strides[first] + x.strides[second]
    return x.viewed((*rest.shape, length), (*rest.strides, stride), shift if length else 0)


@view(aten.unfold.default)
def unfold(x: TensorType, dim: int, size: Size, step: Size) -> TensorType:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and 0 <= size <= x.shape[dim] and step > 0)
    count = (x.shape[dim] - size) // step + 1
    stride = x.strides[dim]
    return x.viewed((*replaced(x.shape, dim, count), size), (*replaced(x.strides, dim, stride * step), stride))


@composite(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(x: torch.Tensor, sizes: Sequence[Size], dim: int = 0) -> list[torch.Tensor]:
    require(x.ndim and all(size >= 0 for size in sizes) and sum(sizes) == x.shape[wrap_dim(dim, x.ndim)])
    edges = itertools.accumulate(sizes, initial=0)
    return [aten.slice.Tensor(x, dim, start, stop) for start, stop in itertools.pairwise(edges)]


@composite(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: torch.Tensor, size: Size, dim: int = 0) -> list[torch.Tensor]:
    require(x.ndim and size > 0)
    count = max((x.shape[wrap_dim(dim, x.ndim)] + size - 1) // size, 1)
    return [aten.slice.Tensor(x, dim, part * size, (part + 1) * size) for part in range(count)]


@composite(aten.unbind.int)
def unbind(x: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
    require(x.ndim)
    return [x.select(dim, position) for position in range(x.shape[wrap_dim(dim, x.ndim)])]
