"""Softmax and the norms. Fusion turns each back into one kernel that makes its passes over a row while it is cached."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torchwick.ir.scalar import working_dtype
from torchwick.ir.symint import type_of
from torchwick.ir.types import Size
from torchwick.ops import primitives
from torchwick.ops.movement import contiguous_as
from torchwick.ops.reductions import moments, widened
from torchwick.ops.table import aten, composite, require

Tensors = tuple[torch.Tensor, ...]


def _below_peak(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    wide = widened(x)
    peak = wide.amax(dim, True) if x.numel() else wide.sum(dim, True)
    return wide - peak, peak


@composite(aten._softmax.default)
def softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    require(not half_to_float)
    weights = _below_peak(x, dim)[0].exp()
    return contiguous_as(x, weights * weights.sum(dim, True).reciprocal())


@composite(aten._safe_softmax.default)
def safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Gives zeros, not NaN, for a row that is masked out entirely."""
    x = x.to(dtype or x.dtype)
    shifted, peak = _below_peak(x, dim)
    weights = shifted.exp()
    return contiguous_as(x, torch.where(peak == -math.inf, 0, weights * weights.sum(dim, True).reciprocal()))


@composite(aten._log_softmax.default)
def log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    require(not half_to_float)
    shifted = _below_peak(x, dim)[0]
    return contiguous_as(x, shifted - shifted.exp().sum(dim, True).log())


def parameter_dtype(x: torch.Tensor, shape: Sequence[Size], *parameters: torch.Tensor | None) -> torch.dtype:
    """That of the statistics too. Beside a 16-bit input, as under autocast, it may be float32."""
    given = [parameter for parameter in parameters if parameter is not None]
    dtype = given[0].dtype if given else x.dtype
    require(dtype in (x.dtype, working_dtype(x.dtype)))
    require(all(parameter.shape == tuple(shape) and parameter.dtype == dtype for parameter in given))
    return dtype


def affine(x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, shape: Any) -> torch.Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@composite(aten.native_layer_norm.default)
def layer_norm(
    x: torch.Tensor, shape: Sequence[Size], weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> Tensors:
    require(shape and x.numel() and x.shape[-len(shape) :] == tuple(shape))
    dtype = parameter_dtype(x, shape, weight, bias)
    wide = widened(x)
    variance, centre = moments(wide, list(range(-len(shape), 0)))
    scale = (variance + eps).rsqrt()
    return (contiguous_as(x, affine((wide - centre) * scale, weight, bias, shape)), centre.to(dtype), scale.to(dtype))


@composite(aten.native_group_norm.default)
def group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    eps: float,
) -> Tensors:
    require(x.is_contiguous() and x.numel() == batch * channels * pixels > 0 and groups > 0 and channels % groups == 0)
    dtype = parameter_dtype(x, [channels], weight, bias)
    grouped = widened(x).view(batch, groups, -1, pixels)
    variance, centre = moments(grouped, [2, 3])
    scale = (variance + eps).rsqrt()
    result = affine((grouped - centre) * scale, weight, bias, (groups, -1, 1))
    return contiguous_as(x, result).view(x.shape), *(part.view(batch, groups).to(dtype) for part in (centre, scale))


def across_channels(x: torch.Tensor) -> list[int]:
    """The dimensions that a batch's statistics are taken over."""
    return [0, *range(2, x.ndim)]


def per_channel(x: torch.Tensor) -> tuple[int, ...]:
    return (-1, *[1] * (x.ndim - 2))


def in_batch_format(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    type = type_of(x)
    last = not type.is_contiguous and (type.looks_channels_last or type.is_dense_channels_last)
    format = (torch.channels_last if x.ndim == 4 else torch.channels_last_3d) if last else torch.contiguous_format
    return result.to(x.dtype, memory_format=format, copy=True)


def _move_towards(running: torch.Tensor | None, seen: torch.Tensor, momentum: float) -> None:
    """As in eager, autograd's version counter does not see this write."""
    if running is not None:
        primitives.data(running).copy_(seen.detach() * momentum + widened(running) * (1 - momentum))


@composite(aten.native_batch_norm.default)
def batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_variance: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensors:
    require(x.ndim >= 2 and x.numel() and (running_mean is None) == (running_variance is None))
    dtype = parameter_dtype(x, [x.shape[1]], weight, bias, running_mean, running_variance)
    if training:
        count = math.prod(x.shape[dim] for dim in across_channels(x))
        require(count > 1 and eps > 0)
        variance, centre = (part.view(-1) for part in moments(widened(x), across_channels(x)))
        _move_towards(running_mean, centre, momentum)
        _move_towards(running_variance, variance * count / (count - 1), momentum)
    else:
        require(running_mean is not None)
        assert running_mean is not None and running_variance is not None
        variance = widened(running_variance)
        centre = running_mean
    scale = (variance + eps).rsqrt()
    gain = affine(scale, weight, None, -1)
    result = in_batch_format(x, affine(widened(x), gain, affine(-centre * gain, None, bias, -1), per_channel(x)))
    return result, *(part.to(dtype) if training else x.new_empty(0, dtype=dtype) for part in (centre, scale))
