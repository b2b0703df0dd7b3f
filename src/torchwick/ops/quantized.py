"""Narrow weights: how they are stored, and what a product with one means.

A weight of shape [N, C, *taps] is stored as `values[N / 16, K / n, 16]`, in 32-bit words that each hold n consecutive
steps of K. K runs over the taps, and within each over the channels, which are padded to whole groups. So a vector of
words is what a dot-product instruction takes, on any processor, and kernels read the weights where they lie.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from torchwick.host import torch_private
from torchwick.ir.symint import type_of
from torchwick.ops.primitives import opaque_op
from torchwick.ops.windows import Setting, formatted

BLOCK = 16  # output channels, whose words fill a cache line
LARGEST_CODE = 127  # of an activation, and of an int8 weight
UNSIGNED_STEPS = 126.99  # in a range of activations. With both ends rounded, the codes still span at most 127.
SPAN = 4  # words over which AVX2 adds products in 16 bits: those of each word's first two bytes, and of its last two
LARGEST_SPAN_SUM = 0x7FFF // LARGEST_CODE  # so of those 8 int8 codes, neither the positive nor the negative exceed this
SUM_OFFSET = 0x3000  # leaves a sum of int8 codes with the bits of an ordinary bfloat16 number
LEAST_RANGE = 1e-30  # of a group of activations, so that the inverse of its scale is finite

BITS = {"bfloat16": 16, "int8": 8, "int4": 4}


class Format(NamedTuple):
    bits: int
    group: int  # channels that share a scale, in the weights and in the activations

    @staticmethod
    def of(precision: str, channels: int) -> Format:
        bits = BITS[precision]
        if bits == 16:
            return Format(bits, 2)
        return Format(bits, 64 if bits == 8 and -channels % 64 < 32 else 32)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def padded(self, channels: int) -> int:
        return channels + -channels % self.group


def pack(codes: torch.Tensor, scales: torch.Tensor | None, precision: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The stored values and scales, from `codes` [N, *taps, padded C] and bfloat16 `scales` [N, *taps, groups, 1 or 2].

    bfloat16   the codes are the weights, and there are no scales
    int8       weight = code * scale. The other half of the scale's word gets SUM_OFFSET less the sum of the codes.
    int4       weight = code * scale + minimum, with codes from 0 to 15
    """
    format = Format.of(precision, codes.shape[-1])
    words = codes.reshape(len(codes), -1, format.per_word)
    if scales is None:
        return _in_blocks(words), None
    if format.bits == 8:
        sums = codes.unflatten(-1, (-1, format.group)).sum(-1, keepdim=True, dtype=torch.int16)
        scales = torch.cat([scales, (SUM_OFFSET - sums).view(torch.bfloat16)], -1)
    else:
        words = words[..., :4] + words[..., 4:] * 16
    return _in_blocks(words), _in_blocks(scales.reshape(len(codes), -1, 2))


def _in_blocks(rows: torch.Tensor) -> torch.Tensor:
    rows = functional.pad(rows, (0, 0, 0, 0, 0, -len(rows) % BLOCK)) if len(rows) % BLOCK else rows
    return torch.unflatten(rows, 0, (-1, BLOCK)).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def dequantize(values: torch.Tensor, scales: torch.Tensor | None, precision: str, shape: Sequence[int]) -> torch.Tensor:
    """The weight of this shape, in float32."""
    count, channels, *taps = shape
    if scales is not None:
        scales = scales.transpose(1, 2).flatten(0, 1)[:count]
    rows = _decoded(values.transpose(1, 2).flatten(0, 1)[:count], scales, precision)
    return rows.reshape(count, *taps, -1)[..., :channels].movedim(-1, 1)


def dequantize_rows(
    values: torch.Tensor, scales: torch.Tensor | None, precision: str, shape: Sequence[int], rows: torch.Tensor
) -> torch.Tensor:
    """`dequantize(...)[rows]` for a matrix, which touches only those rows. They must lie in `range(shape[0])`."""
    place = rows // BLOCK, slice(None), rows % BLOCK
    return _decoded(values[place], None if scales is None else scales[place], precision)[..., : shape[1]]


def _decoded(words: torch.Tensor, scales: torch.Tensor | None, precision: str) -> torch.Tensor:
    """From [..., words, their parts] to [..., K]."""
    if scales is None:
        return words.flatten(-2).float()
    codes = words if precision == "int8" else torch.cat([words & 15, words // 16], -1)
    groups = torch.unflatten(codes.flatten(-2), -1, (scales.shape[-2], -1)).float() * scales[..., :1].float()
    return (groups if precision == "int8" else groups + scales[..., 1:].float()).flatten(-2)


def rounded(x: torch.Tensor, format: Format) -> torch.Tensor:
    """Activations as a product sees them, in float32. A group that holds NaN or infinity is all NaN.

    Beside int4 their codes have a sign. Beside int8 they run from 0 to 127, of which one stands for zero: AVX2 can
    multiply no more bits without saturating, and a range that need not be symmetric makes up for the lost one.
    """
    if format.bits == 16:
        return x.bfloat16().float()
    channels = x.shape[1]
    groups = functional.pad(x.float().movedim(1, -1), (0, -channels % format.group))
    groups = torch.unflatten(groups, -1, (-1, format.group))
    above = groups.amax(-1, True).clamp(min=LEAST_RANGE)
    below = (-groups.amin(-1, True)).clamp(min=0)
    if format.bits == 8:
        scale = above * (1 / UNSIGNED_STEPS) + below * (1 / UNSIGNED_STEPS)
    else:
        scale = above.maximum(below) * (1 / LARGEST_CODE)
    return ((groups * scale.reciprocal()).round() * scale).flatten(-2)[..., :channels].movedim(-1, 1)


@opaque_op
def quantized_product(
    x: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    precision: str,
    shape: Sequence[int],
    stride: Setting,
    padding: Setting,
    dilation: Setting,
) -> torch.Tensor:
    """A linear layer on the matrix `x`, or an ungrouped convolution, by a weight of this shape.

    The last three have an entry for each dimension of the taps.
    """
    weight = dequantize(values, scales, precision, shape)
    inputs = rounded(x.detach(), Format.of(precision, shape[1]))
    inputs = inputs + (x - x.detach()).float().nan_to_num(0)  # for derivatives as if nothing were rounded
    bias = None if bias is None else bias.float()
    with torch_private.autocast_disabled():
        if x.ndim > 2:
            result = torch.convolution(inputs, weight, bias, stride, padding, dilation, False, [0] * len(stride), 1)
        else:
            result = functional.linear(inputs, weight, bias)
    return formatted(result.to(x.dtype), is_channels_last(x))


def is_channels_last(x: torch.Tensor) -> bool:
    return x.ndim == 4 and type_of(x).looks_channels_last
