"""`grid_sample` of images, bilinear or nearest, and its gradients."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick.ir.scalar import FLOATS
from torchwick.ops.rearranging import contiguous_copy
from torchwick.ops.table import aten, composite, require

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER = 0, 1


class _Neighbour(NamedTuple):
    """Along one side of the image, for each point of the grid."""

    position: Tensor  # zero where it is outside
    is_inside: Tensor
    weight: Tensor
    slope: Any  # of the weight, by the grid's coordinate


def _neighbours(coordinates: Tensor, size: int, mode: int, padding: int, aligns_corners: bool) -> list[_Neighbour]:
    slope: Any = (size - 1 if aligns_corners else size) / 2
    places = (coordinates + 1) * slope
    if not aligns_corners:
        places = torch.full_like(places, -0.5).add(coordinates + 1, alpha=slope)  # eager rounds once, too
    if padding == _BORDER:
        slope = ((places > 0) & (places < size - 1)).to(places.dtype) * slope
        places = torch.where(places > 0, places, 0).clamp(max=size - 1)

    def at(position: Tensor, weight: Tensor, slope: Any) -> _Neighbour:
        is_inside = (position >= 0) & (position < size)
        return _Neighbour(torch.where(is_inside, position, 0).int(), is_inside, weight, slope)

    if mode == _NEAREST:
        return [at(places.round(), torch.ones_like(places), 0)]
    fraction = places - places.floor()
    return [at(places.floor(), 1 - fraction, -slope), at(places.floor() + 1, fraction, slope)]


class _Corner(NamedTuple):
    row: _Neighbour
    column: _Neighbour
    pixels: Tensor  # its positions in a flattened image

    @property
    def is_inside(self) -> Tensor:
        return self.row.is_inside & self.column.is_inside

    def samples(self, x: Tensor) -> Tensor:
        return torch.where(self.is_inside, x.flatten(2).gather(2, self.pixels), 0)


def _corners(x: Tensor, grid: Tensor, *settings: Any) -> list[_Corner]:
    """Their tensors have the shape [batch, 1 or channels, points]."""
    require(x.ndim == grid.ndim == 4 and x.dtype == grid.dtype and x.dtype in FLOATS[:2] and x.numel() and grid.numel())
    require(x.shape[0] == grid.shape[0] and grid.shape[3] == 2 and x.shape[2] * x.shape[3] < 2**31)
    require(settings[0] in (_BILINEAR, _NEAREST) and settings[1] in (_ZEROS, _BORDER))
    across, down = grid.flatten(1, 2).unsqueeze(1).unbind(3)
    pairs = itertools.product(_neighbours(down, x.shape[2], *settings), _neighbours(across, x.shape[3], *settings))
    return [
        _Corner(row, column, (row.position * x.shape[3] + column.position).expand(-1, x.shape[1], -1))
        for row, column in pairs
    ]


@composite(aten.grid_sampler_2d.default)
def grid_sample(x: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    terms = (corner.samples(x) * (corner.row.weight * corner.column.weight) for corner in _corners(x, grid, *settings))
    return contiguous_copy(functools.reduce(torch.add, terms)).view(*x.shape[:2], *grid.shape[1:3])


@composite(aten.grid_sampler_2d_backward.default)
def backward(grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> tuple[Tensor | None, Tensor]:
    corners = _corners(x, grid, *settings[:-1])
    require(grad.shape == (*x.shape[:2], *grid.shape[1:3]) and grad.dtype == x.dtype)
    grad = grad.flatten(2)
    of_x = x.new_zeros(x.shape[0], x.shape[2] * x.shape[3], x.shape[1])  # channels last, to add whole vectors
    of_grid = torch.zeros_like(grid, memory_format=torch.contiguous_format).flatten(1, 2).unsqueeze(1)
    for corner in corners:
        row, column, pixels = corner
        share = torch.where(corner.is_inside, grad * (row.weight * column.weight), 0)
        of_x = of_x.scatter_add(1, pixels.mT, share.mT)
        pull = (corner.samples(x) * grad).sum(1, keepdim=True)
        of_grid = of_grid + torch.stack([pull * row.weight * column.slope, pull * column.weight * row.slope], -1)
    return contiguous_copy(of_x.mT).view(x.shape) if settings[-1][0] else None, of_grid.view(grid.shape)
