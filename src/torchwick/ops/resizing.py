"""Linear and cubic resizing, with and without antialiasing, and the gradient of any resizing, a dimension at a time.

Each new position is a weighted sum of a few old ones, its taps. Their tables are small tensors in the graph.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick.ir.index import ZERO, Index
from torchwick.ir.scalar import FLOATS, Scalar, reduce, where, working_dtype
from torchwick.ir.sizes import known_at_most
from torchwick.ir.symint import from_torch, type_of
from torchwick.ir.types import Size, TensorType
from torchwick.ops import vmath
from torchwick.ops.indexing import clamped_position
from torchwick.ops.movement import copied_as
from torchwick.ops.primitives import PrimitiveOp
from torchwick.ops.rearranging import resampled_type
from torchwick.ops.reductions import widened
from torchwick.ops.table import At, Call, Kind, Operand, aten, composite, primitive, replaced, require

_MOST_UNROLLED_TAPS = 6


class Taps(NamedTuple):
    """Both have a row for each new position."""

    positions: Tensor
    weights: Tensor
    has_spares: bool = False  # a weight of zero then stands for no tap, even beside infinity


@PrimitiveOp
def sum_of_taps(
    x: Tensor, dim: int, positions: Tensor, weights: Tensor, has_spares: bool, order: Sequence[int]
) -> Tensor:
    """`order` lists the result's dimensions from the slowest in memory to the fastest."""
    terms = x.movedim(dim, -1)[..., positions] * weights
    total = (terms.masked_fill(weights == 0, 0) if has_spares else terms).sum(-1).movedim(-1, dim)
    return torch.empty_permuted(total.shape, list(order), dtype=total.dtype).copy_(total)


@primitive(sum_of_taps, kind=Kind.REDUCTION)
class SumOfTaps:
    @staticmethod
    def rule(call: Call, x: TensorType, dim: int, positions: TensorType, *others: Any) -> TensorType:
        return TensorType.dense(x.dtype, replaced(x.shape, dim, positions.shape[0]), others[-1])

    @staticmethod
    def element(
        at: At, x: Operand, dim: int, positions: Operand, weights: Operand, has_spares: bool, order: Any
    ) -> Scalar:
        def factors(tap: Index) -> tuple[Scalar, Scalar]:
            position = clamped_position(positions[at.point[dim], tap], x.shape[dim])
            sample, weight = x[replaced(at.point, dim, position)], weights[at.point[dim], tap]
            return where(weight.eq(0), 0, sample) if has_spares else sample, weight

        count = positions.shape[1]
        if not known_at_most(count, _MOST_UNROLLED_TAPS):
            sample, weight = factors((tap := at.new_var(count)).index)
            return reduce("add", [tap], sample * weight)
        (sample, weight), *others = (factors(ZERO + tap) for tap in range(count))
        return functools.reduce(lambda total, pair: vmath.fma(pair[0], pair[1], total), others, sample * weight)


class _Axis(NamedTuple):
    size: Any
    new: Any
    aligns_corners: bool
    scale: float | None
    dtype: torch.dtype

    @property
    def step(self) -> Any:
        """From one new position to the next, in old ones."""
        if self.aligns_corners:
            return (self.size - 1) / (self.new - 1) if self.new > 1 else 0.0
        return 1 / self.scale if self.scale else self.size / self.new

    def places(self) -> Tensor:
        """Where the new positions lie among the old, as a column."""
        steps = torch.arange(self.new, dtype=self.dtype)[:, None]
        if self.aligns_corners:
            return steps.mul(self.step)
        return torch.full_like(steps, -0.5).add(steps + 0.5, alpha=self.step)  # eager rounds once, too

    def inside(self, positions: Tensor) -> Tensor:
        return positions.long().clamp(0, self.size - 1)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic_convolution(distance: Tensor, slope: float) -> Tensor:
    """Keys' kernel, which has this slope at a distance of 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * slope
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _linear(axis: _Axis) -> Taps:
    if axis.scale and axis.size == axis.new:  # eager then ignores the scale
        axis = axis._replace(scale=None)
    places = axis.places().clamp(min=0)
    first = places.floor().clamp(max=axis.size - 1)
    fraction = (places - first).clamp(max=1)
    return Taps(axis.inside(first + torch.arange(2)), torch.cat([1 - fraction, fraction], 1))


def _cubic(axis: _Axis) -> Taps:
    places = axis.places()
    first = places.floor().clamp(max=axis.size - 1)
    offsets = torch.arange(-1, 3)
    weights = _cubic_convolution(((places - first).clamp(max=1) - offsets).abs(), -0.75)
    return Taps(axis.inside(first + offsets), weights)


def _antialiased(kernel: Callable[[Tensor], Tensor], radius: int, axis: _Axis) -> Taps:
    """When shrinking, the kernel is stretched to cover every old position."""
    stretch = torch.sym_max(axis.step, 1.0)
    reach = stretch * radius
    centres = (torch.arange(axis.new, dtype=axis.dtype)[:, None] + 0.5) * axis.step
    first = (centres - reach + 0.5).trunc().clamp(min=0)
    last = (centres + reach + 0.5).trunc().clamp(max=axis.size) - 1
    count = 2 * torch.sym_max(math.ceil(reach), 1) + 1
    positions = first + torch.arange(5 if type(count) is not int and count <= 5 else count)  # a fixed count is unrolled
    weights = torch.where(positions <= last, kernel((positions - centres + 0.5).abs() / stretch), 0)
    total = weights.sum(1, keepdim=True)
    return Taps(axis.inside(positions.minimum(last)), weights / torch.where(total == 0, 1, total), True)


def _nearest(axis: _Axis) -> Taps:
    steps = torch.arange(axis.new)[:, None]
    is_exact = axis.new in (axis.size, 2 * axis.size)
    positions = steps // (axis.new // axis.size) if is_exact else (steps.float() * (axis.size / axis.new)).floor()
    return Taps(axis.inside(positions), torch.ones_like(steps, dtype=axis.dtype))


def _transposed(taps: Taps, axis: _Axis) -> Taps:
    """For each old position, the new ones that it has a share in. They follow one another."""
    positions, weights, _ = taps
    ends = positions.new_zeros(axis.size + 1).index_add(0, positions[:, -1] + 1, torch.ones_like(positions[:, 0]))
    most = math.ceil(positions.shape[1] / axis.step) + 2 if axis.step else axis.new
    readers = ends.cumsum(0)[: axis.size, None] + torch.arange(torch.sym_max(torch.sym_min(most, axis.new), 2))
    existing = readers.clamp(max=axis.new - 1)
    is_tap = (positions[existing] == torch.arange(axis.size)[:, None, None]) & (readers < axis.new).unsqueeze(2)
    return Taps(existing, torch.where(is_tap, weights[existing], 0).sum(2), True)


def _applied(x: Tensor, taps: dict[int, Taps], wanted: TensorType) -> Any:
    total = widened(x)
    for dim, each in taps.items():
        order = list(wanted.order)
        if dim == x.ndim - 2 and order[-1] == dim + 1:  # so that the last pass reads whole vectors too
            order[-2:] = order[:-3:-1]
        total = sum_of_taps(total, dim, *each, order)
    return copied_as(total, wanted)


def _scattered(grad: Tensor, dim: int, taps: Taps, size: Size) -> Tensor:
    weights = taps.weights.view(*taps.weights.shape, *[1] * (grad.ndim - dim - 1))
    shares = (grad.unsqueeze(dim + 1) * weights).flatten(dim, dim + 1)
    return grad.new_zeros(replaced(grad.shape, dim, size)).index_add(dim, taps.positions.flatten(), shares)


def _gradient(grad: Tensor, axes: dict[int, _Axis], taps_for: Callable[[_Axis], Taps]) -> Any:
    """Where there are fewer taps than old positions, it goes over the taps."""
    wanted = resampled_type(type_of(grad), [from_torch(axis.size) for axis in axes.values()])
    taps = {dim: taps_for(axis) for dim, axis in axes.items()}
    counts = {dim: from_torch(each.weights.numel()) for dim, each in taps.items()}
    if not all(known_at_most(counts[dim], from_torch(axis.size)) for dim, axis in axes.items()):
        return _applied(grad, {dim: _transposed(taps[dim], axis) for dim, axis in axes.items()}, wanted)
    total = widened(grad)
    for dim in reversed(axes):
        total = _scattered(total, dim, taps[dim], axes[dim].size)
    return copied_as(total, wanted)


def _axes(x: Tensor, shape: Sequence[Size], plane: Sequence[Size], aligns: bool, scales: Any) -> dict[int, _Axis]:
    require(x.dtype in FLOATS and len(shape) == len(plane) + 2 and all(size > 0 for size in (*shape, *plane)))
    require(all(scale is None or scale > 0 for scale in scales))
    sides = zip(shape[2:], plane, [*scales, *[None] * len(plane)])
    dtype = working_dtype(x.dtype)
    return {dim: _Axis(size, new, aligns, scale, dtype) for dim, (size, new, scale) in enumerate(sides, 2)}


def _register(name: str, rank: int, taps_for: Callable[[_Axis], Taps]) -> None:
    @composite(getattr(aten, name).default, internal=True)
    def resize(x: Tensor, plane: Sequence[Size], aligns_corners: bool, *scales: float | None) -> Any:
        require(len(plane) == rank)
        axes = _axes(x, x.shape, plane, aligns_corners, scales)
        wanted = resampled_type(type_of(x), list(map(from_torch, plane)))
        return _applied(x, {dim: taps_for(axis) for dim, axis in axes.items()}, wanted)

    @composite(getattr(aten, f"{name}_backward").default, internal=True)
    def backward(grad: Tensor, plane: Sequence[Size], shape: Sequence[Size], aligns_corners: bool, *scales: Any) -> Any:
        require(len(plane) == rank and tuple(grad.shape) == (*shape[:2], *plane))
        return _gradient(grad, _axes(grad, shape, plane, aligns_corners, scales), taps_for)


@composite(*(getattr(aten, f"upsample_nearest{rank}d_backward").default for rank in (1, 2, 3)), internal=True)
def nearest_backward(grad: Tensor, plane: Sequence[Size], shape: Sequence[Size], *scales: Any) -> Any:
    require(grad.dtype == torch.float32 and tuple(grad.shape) == (*shape[:2], *plane))
    require(all(not scale or size * scale == new for scale, size, new in zip(scales, shape[2:], plane)))
    axes = _axes(grad, shape, plane, False, ())
    if not all(axis.new in (axis.size, 2 * axis.size) for axis in axes.values()):
        return _gradient(grad, axes, _nearest)
    copies = grad.reshape(*shape[:2], *(n for axis in axes.values() for n in (axis.size, axis.new // axis.size)))
    wanted = resampled_type(type_of(grad), list(map(from_torch, shape[2:])))
    return copied_as(copies.sum(list(range(3, copies.ndim, 2))), wanted)


_register("upsample_linear1d", 1, _linear)
_register("upsample_bilinear2d", 2, _linear)
_register("upsample_trilinear3d", 3, _linear)
_register("upsample_bicubic2d", 2, _cubic)
_register("_upsample_bilinear2d_aa", 2, functools.partial(_antialiased, _triangle, 1))
_register("_upsample_bicubic2d_aa", 2, functools.partial(_antialiased, lambda x: _cubic_convolution(x, -0.5), 2))
