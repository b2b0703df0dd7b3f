"""Ops that are a view, a gather or a concatenation, followed by a copy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick.ir.graph import map_leaves
from torchwick.ir.index import Index
from torchwick.ir.scalar import FLOATS, Scalar, apply, value_of
from torchwick.ir.symint import type_of
from torchwick.ir.types import Size, TensorType
from torchwick.ops import primitives, strides
from torchwick.ops.indexing import clamped_position
from torchwick.ops.table import At, Call, Kind, Operand, aten, composite, primitive, require, wrap_dim


def contiguous_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _copying(op: Any, view: Any) -> None:
    composite(op)(lambda *args, **kwargs: map_leaves(torch.Tensor, contiguous_copy, view(*args, **kwargs)))


for _name in ("alias", "diagonal", "expand", "permute", "split_with_sizes", "squeeze", "t", "unfold", "unsqueeze"):
    _copying(getattr(aten, f"{_name}_copy").default, getattr(aten, _name).default)
for _name, _overload in (("squeeze", "dim"), ("transpose", "int"), ("unbind", "int"), ("select", "int")):
    _copying(getattr(getattr(aten, f"{_name}_copy"), _overload), getattr(getattr(aten, _name), _overload))
_copying(aten.view_copy.default, torch.reshape)


@composite(aten.narrow_copy.default)
def narrow_copy(x: torch.Tensor, dim: int, start: Size, length: Size) -> torch.Tensor:
    return contiguous_copy(x.narrow(dim, start, length))


def _scattering(op: Any, view: Callable[..., torch.Tensor]) -> None:
    @composite(op)
    def scatter(x: torch.Tensor, source: torch.Tensor, *where: Any) -> Any:
        whole = type_of(x)
        region = view(x, *where)
        require(
            whole.is_dense
            and not whole.offset
            and x.numel()
            and region.shape == source.shape
            and x.dtype == source.dtype
        )
        require(not type_of(region).may_overlap)
        return primitives.overwrite(x, source, region.stride(), region.storage_offset() - x.storage_offset())


_scattering(aten.select_scatter.default, aten.select.int)
_scattering(aten.slice_scatter.default, aten.slice.Tensor)
_scattering(aten.as_strided_scatter.default, aten.as_strided.default)
_scattering(aten.diagonal_scatter.default, aten.diagonal.default)


@composite(aten.diag_embed.default)
def diag_embed(x: torch.Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Any:
    require(x.ndim)
    first, second = wrap_dim(first, x.ndim + 1), wrap_dim(second, x.ndim + 1)
    shape = list(x.shape[:-1])
    for dim in sorted((first, second)):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return torch.diagonal_scatter(x.new_zeros(shape), x, offset, first, second)


@composite(aten.block_diag.default)
def block_diag(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    require(parts and all(part.ndim <= 2 and part.dtype == parts[0].dtype for part in parts))
    blocks = [torch.atleast_2d(part) for part in parts]
    widths = [block.shape[1] for block in blocks]
    pad = torch.nn.functional.pad
    return torch.cat([pad(block, (sum(widths[:n]), sum(widths[n + 1 :]))) for n, block in enumerate(blocks)])


@composite(aten.trace.default)
def trace(x: torch.Tensor) -> torch.Tensor:
    require(x.ndim == 2 and x.dtype in FLOATS[:2])
    return x.diagonal().sum()


@composite(aten.take.default)
def take(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    require(indices.dtype == torch.int64 and x.numel())
    return contiguous_copy(x.reshape(-1)[indices.reshape(-1)]).view(indices.shape)


@composite(aten.roll.default)
def roll(x: torch.Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> torch.Tensor:
    require(shifts and len(shifts) == max(len(dims), 1))
    require(all(-(2**62) < shift < 2**62 for shift in shifts))  # only a remainder reaches the kernel
    if not x.numel():
        return x.clone()
    if not dims:
        return roll(x.contiguous().view(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims):
        size = x.shape[wrap_dim(dim, x.ndim)]
        x = torch.cat([x.narrow(dim, -shift % size, size - -shift % size), x.narrow(dim, 0, -shift % size)], dim)
    return x


@composite(aten.rot90.default)
def rot90(x: torch.Tensor, turns: int = 1, dims: Sequence[int] = (0, 1)) -> torch.Tensor:
    require(len(dims) == 2 and x.ndim >= 2 and wrap_dim(dims[0], x.ndim) != wrap_dim(dims[1], x.ndim))
    if turns % 2 == 0:
        return x.flip(list(dims)) if turns % 4 else contiguous_copy(x)
    return x.flip(dims[turns % 4 == 1]).transpose(*dims).clone()


def _regrouped(x: torch.Tensor, split: Sequence[Size], order: Sequence[int], joined: Sequence[Size]) -> torch.Tensor:
    """Splits the last three dimensions, reorders the parts, and joins them again."""
    last = type_of(x).looks_channels_last
    require(x.ndim == 4 or not last)
    moved = x.reshape(math.prod(x.shape[:-3]), *split).permute(0, *(dim + 1 for dim in order))
    result = contiguous_copy(moved).view(*x.shape[:-3], *joined)
    return result.clone(memory_format=torch.channels_last) if last else result


@composite(aten.pixel_shuffle.default)
def pixel_shuffle(x: torch.Tensor, scale: int) -> torch.Tensor:
    require(x.ndim >= 3 and scale > 0 and x.shape[-3] % scale**2 == 0)
    channels, height, width = x.shape[-3] // scale**2, *x.shape[-2:]
    return _regrouped(
        x, (channels, scale, scale, height, width), (0, 3, 1, 4, 2), (channels, height * scale, width * scale)
    )


@composite(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: torch.Tensor, scale: int) -> torch.Tensor:
    require(x.ndim >= 3 and scale > 0 and x.numel() and x.shape[-2] % scale == x.shape[-1] % scale == 0)
    channels = x.shape[-3]
    height = x.shape[-2] // scale
    width = x.shape[-1] // scale
    return _regrouped(x, (channels, height, scale, width, scale), (0, 2, 4, 1, 3), (channels * scale**2, height, width))


@composite(aten.channel_shuffle.default)
def channel_shuffle(x: torch.Tensor, groups: int) -> torch.Tensor:
    require(
        x.ndim >= 3 and groups > 0 and x.numel() and x.shape[1] % groups == 0 and not type_of(x).looks_channels_last
    )
    return contiguous_copy(x.unflatten(1, (groups, -1)).transpose(1, 2)).view(x.shape)


def resampled_type(x: TensorType, plane: Sequence[Size]) -> TensorType:
    require(x.numel and x.dtype in FLOATS and all(size > 0 for size in plane))
    last = x.looks_channels_last and x.ndim == len(plane) + 2
    return strides.formatted(x.dtype, (*x.shape[: -len(plane)], *plane), last)


def _nearest_source(index: Index, size: Size, new: Size) -> Index:
    """The position that a resampled one copies."""
    if new in (size, 2 * size):
        return index // (new // size)
    return clamped_position(apply("floor", value_of(index).to(torch.float32) * (size / new)), size)


def _nearest(op: Any, rank: int) -> None:
    @primitive(op, kind=Kind.GATHER)
    class Nearest:
        @staticmethod
        def rule(call: Call, x: TensorType, plane: Sequence[Size], *scales: float | None) -> TensorType:
            require(len(plane) == rank and x.ndim == rank + 2 and x.dtype != torch.float64)
            # Where a scale and a size disagree, which of them eager follows depends on the kernel that it picks.
            require(all(not scale or size * scale == new for scale, size, new in zip(scales, x.shape[2:], plane)))
            return resampled_type(x, plane)

        @staticmethod
        def element(at: At, x: Operand, plane: Sequence[Size], *scales: float | None) -> Scalar:
            return x[*at.point[:2], *map(_nearest_source, at.point[2:], x.shape[2:], plane)]


for _rank in (1, 2, 3):
    _nearest(getattr(aten, f"upsample_nearest{_rank}d").default, _rank)
