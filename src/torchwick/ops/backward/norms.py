"""The gradients of softmax and the norms.

A value that two kernels read gets a buffer. So where one kernel needs `x - mean`, the other is written with `mean - x`,
and each subtracts for itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torchwick.ir.types import Size
from torchwick.ops.movement import contiguous_as
from torchwick.ops.norms import across_channels, affine, in_batch_format, parameter_dtype, per_channel
from torchwick.ops.reductions import widened
from torchwick.ops.table import aten, composite, require

Gradients = tuple[torch.Tensor | None, ...]


def _require_alike(grad: torch.Tensor, x: torch.Tensor) -> None:
    require(grad.shape == x.shape and grad.dtype == x.dtype)


@composite(aten._softmax_backward_data.default)
def softmax_backward(grad: torch.Tensor, result: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    _require_alike(grad, result)
    require(result.dtype == dtype)
    return contiguous_as(result, (grad - (widened(grad) * result).sum(dim, True)) * result)


@composite(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: torch.Tensor, result: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    _require_alike(grad, result)
    require(result.dtype == dtype)
    return contiguous_as(result, grad - widened(result).exp() * widened(grad).sum(dim, True))


def _through_standardising(
    grad: torch.Tensor, x: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor, dims: list[int]
) -> torch.Tensor:
    """Shifting or stretching `x` changes nothing, so the gradient loses its parts along those two directions."""
    standard = (x - centre) * scale
    return (grad - grad.mean(dims, True) - standard * (grad * standard).mean(dims, True)) * scale


def _only(wanted: Sequence[bool], *gradients: torch.Tensor) -> Gradients:
    return tuple(gradient if flag else None for gradient, flag in zip(gradients, wanted))


def _summed(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    return x.sum(dims) if dims else x


@composite(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: Sequence[Size],
    centre: torch.Tensor,
    scale: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    require(shape and x.numel() and x.shape[-len(shape) :] == tuple(shape))
    require((weight is not None or not wanted[1]) and (bias is not None or not wanted[2]))
    _require_alike(grad, x)
    rows = (*x.shape[: -len(shape)], *[1] * len(shape))
    dtype = parameter_dtype(x, shape, weight, bias)
    require(parameter_dtype(x, rows, centre, scale) == dtype and (weight is not None or dtype == x.dtype))
    outer, inner = list(range(x.ndim - len(shape))), list(range(-len(shape), 0))
    grad = widened(grad)
    wide = widened(x)
    centre = centre.view(rows)
    scale = scale.view(rows)
    of_x = _through_standardising(affine(grad, weight, None, shape), wide, centre, scale, inner)
    of_weight, of_bias = -_summed((centre - wide) * scale * grad, outer), _summed(grad, outer)
    return _only(wanted, contiguous_as(x, of_x), contiguous_as(centre, of_weight), contiguous_as(centre, of_bias))


@composite(aten.native_group_norm_backward.default)
def group_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    centre: torch.Tensor,
    scale: torch.Tensor,
    weight: torch.Tensor | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    require(x.numel() == batch * channels * pixels > 0 and groups > 0 and channels % groups == 0)
    # Only the input's gradient shows a layout. Without it, eager's kernel may crash on channels last.
    require(not wanted[0] or (x.is_contiguous() and grad.is_contiguous()))
    require(weight is not None or not any(wanted[1:]))
    _require_alike(grad, x)
    dtype = parameter_dtype(x, [channels], weight)
    require(parameter_dtype(x, [batch, groups], centre, scale) == dtype)
    grad, wide = (widened(part).reshape(batch, groups, -1, pixels) for part in (grad, x))
    centre, scale = centre[:, :, None, None], scale[:, :, None, None]
    of_x = _through_standardising(affine(grad, weight, None, (groups, -1, 1)), wide, centre, scale, [2, 3])
    sums = -((centre - wide) * scale * grad).sum([0, 3]), grad.sum([0, 3])
    return _only(wanted, contiguous_as(x, of_x).view(x.shape), *(part.view(channels).to(dtype) for part in sums))


@composite(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_variance: torch.Tensor | None,
    batch_mean: torch.Tensor | None,
    batch_scale: torch.Tensor | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Gradients:
    """The two sums that are the parameters' gradients are also all that the input's gradient needs."""
    centre, spread = (batch_mean, batch_scale) if training else (running_mean, running_variance)
    require(x.ndim >= 2 and x.numel() and centre is not None and spread is not None)
    assert centre is not None and spread is not None
    _require_alike(grad, x)
    dtype = parameter_dtype(x, [x.shape[1]], weight, centre, spread)
    dims = across_channels(x)
    shape = per_channel(x)
    grad = widened(grad)
    wide = widened(x)
    centre = centre.view(shape)
    scale = widened(spread) if training else (widened(spread) + eps).rsqrt()
    of_bias = grad.sum(dims)
    of_weight = ((centre - wide) * grad).sum(dims) * -scale
    if training:
        count = math.prod(x.shape[dim] for dim in dims)
        grad = grad - (of_bias / count).view(shape) - (wide - centre) * (of_weight * scale / count).view(shape)
    of_x = in_batch_format(x, grad * affine(scale, weight, None, -1).view(shape))
    return _only(wanted, of_x, of_weight.to(dtype), of_bias.to(dtype))
