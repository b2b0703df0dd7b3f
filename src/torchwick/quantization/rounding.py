"""Chooses the codes and scales of a weight."""

from __future__ import annotations

import math

import torch
from torch.nn import functional

from torchwick.ops.quantized import LARGEST_CODE, LARGEST_SPAN_SUM, SPAN, Format, pack

_CHUNK = 1 << 17  # elements that are worked on together, and so stay in cache
_INT4_LEVELS = 15
_INT4_SHRINKS = 1.0, 0.94, 0.88  # of a group's range. Clipping its extremes can repay the finer steps.
_INT4_REFITS = 2


def stored(
    weight: torch.Tensor, precision: str, importance: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The values and scales of a weight [N, C, *taps]. `importance` says how much an error counts in each channel."""
    rows = weight.detach().movedim(1, -1)
    channels = rows.shape[-1]
    size = Format.of(precision, channels).group
    padding = 0, -channels % size
    if precision == "bfloat16":
        return pack(functional.pad(rows.bfloat16(), padding), None, precision)
    counts = functional.pad(torch.ones(channels, device=rows.device) if importance is None else importance, padding)
    counts = functional.normalize(counts.view(-1, size), 1, -1)
    parts = []
    for chunk in rows.split(math.ceil(_CHUNK / rows[0].numel())):
        groups = functional.pad(chunk.float(), padding).unflatten(-1, (-1, size))
        parts.append(_int8(groups) if precision == "int8" else _int4(groups, counts))
    codes, scales = (torch.cat(each) for each in zip(*parts))
    return pack(codes.flatten(-2), scales, precision)


def _int8(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sums of a span get room for the rounding of each code, and of the scale."""
    spans = groups.unflatten(-1, (-1, SPAN, 2, 2)).transpose(-3, -2).flatten(-2)
    largest_sum = (spans.abs().sum(-1) + spans.sum(-1).abs()).flatten(-2).amax(-1, keepdim=True) / 2
    largest = groups.abs().amax(-1, keepdim=True)
    scales = (largest / LARGEST_CODE).maximum(largest_sum / (LARGEST_SPAN_SUM - SPAN - 2))
    scales = scales.clamp(min=torch.finfo(torch.bfloat16).tiny).bfloat16()
    codes = (groups / scales).nan_to_num_(0).round_().clamp_(-LARGEST_CODE, LARGEST_CODE)
    return codes.to(torch.int8), scales


def _int4(groups: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each group, the best of a few ranges. Each is improved by least squares."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    best = torch.cat([torch.zeros_like(low), low], -1)
    least_error = torch.full_like(low, math.inf)
    for shrink in _INT4_SHRINKS:
        line = (high - low) * (shrink / _INT4_LEVELS), low + (high - low) * ((1 - shrink) / 2)
        for _ in range(_INT4_REFITS):
            line = _fitted_line(_int4_codes(groups, *line), groups, counts)
        scale, minimum = (part.bfloat16().float() for part in line)
        error = _mean((_int4_codes(groups, scale, minimum) * scale + minimum - groups).square(), counts)
        best = best.where(error > least_error, torch.cat([scale, minimum], -1))
        least_error = error.minimum(least_error)
    codes = _int4_codes(groups, best[..., :1], best[..., 1:])
    return codes.to(torch.uint8), best.bfloat16()


def _int4_codes(groups: torch.Tensor, scale: torch.Tensor, minimum: torch.Tensor) -> torch.Tensor:
    return (groups - minimum).div_(scale).nan_to_num_(0).round_().clamp_(0, _INT4_LEVELS)


def _mean(groups: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return (groups * counts).sum(-1, keepdim=True)


def _fitted_line(codes: torch.Tensor, groups: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its slope, and its value at code 0."""
    middle = _mean(codes, counts)
    centred = codes - middle
    slope = _mean(centred * groups, counts) / _mean(centred * centred, counts).clamp(min=1e-6)
    return slope, _mean(groups, counts) - slope * middle
