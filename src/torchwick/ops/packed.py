"""The primitives that a product with packed weights is lowered to. `quantized` has the layout and the meaning.

Activations have their channels last, and are broadcast a word at a time. Vectors run along the output channels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchwick.host.target import multiplies_bfloat16
from torchwick.ir.index import ZERO, Var
from torchwick.ir.scalar import Scalar, dot
from torchwick.ir.types import TensorType
from torchwick.ops import strides
from torchwick.ops.correlation import pixel_at, pixels_by_channels
from torchwick.ops.primitives import PrimitiveOp, only_native
from torchwick.ops.quantized import BITS, BLOCK, Format, is_channels_last, quantized_product
from torchwick.ops.table import At, Call, Kind, Operand, Tiling, composite, primitive, require
from torchwick.ops.windows import Setting, Window, with_margins

# The words that follow a group's codes. One is its scale. The other is, for int8, the code of zero, unless the
# microkernel fixes that. For int4 it is the sum of the activations, as a float, to multiply the weights' minimum by.
RECORD_EXTRAS = 2


# For x[..., C], a record of 32-bit words for each group of channels.
quantize_groups = PrimitiveOp(only_native, "torchwick.quantize_groups")
# Takes such records, or activations that are rounded to bfloat16. Gives float32 sums.
packed_product = PrimitiveOp(only_native, "torchwick.packed_product")


class Group(NamedTuple):
    member: Var
    value: Scalar


@primitive(quantize_groups, kind=Kind.QUANTIZE)
class QuantizeGroups:
    @staticmethod
    def rule(call: Call, x: TensorType, bits: int, group: int) -> TensorType:
        return TensorType.dense(torch.int32, (*x.shape[:-1], x.shape[-1] // group, group // 4 + RECORD_EXTRAS))

    @staticmethod
    def element(at: At, x: Operand, bits: int, group: int) -> Group:
        *row, number, _ = at.point
        member = at.new_var(group)
        return Group(member, x[*row, number * group + member.index].to(torch.float32))


class Geometry(NamedTuple):
    channels: int  # of the result
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    last: bool


@primitive(packed_product, kind=Kind.MATMUL)
class PackedProduct:
    """Pixels are the rows, and output channels the columns. K is the taps, then the groups if any, then the words."""

    @staticmethod
    def rule(call: Call, x: TensorType, values: TensorType, scales: Any, bits: int, *settings: Any) -> TensorType:
        channels, taps, stride, dilation, last = Geometry(*settings)
        plane = Window(taps, stride, (0,) * len(taps), dilation).positions(x.shape[: 1 + len(taps)])
        return strides.formatted(torch.float32, (x.shape[0], channels, *plane), last)

    @staticmethod
    def element(at: At, x: Operand, values: Operand, scales: Operand | None, bits: int, *settings: Any) -> Scalar:
        _, size, stride, dilation, _ = Geometry(*settings)
        image, _, *place = at.point
        taps = [at.new_var(extent) for extent in size]
        pixel = pixel_at(place, [tap.index for tap in taps], stride, dilation)
        if bits == 16:
            within = [at.new_var(x.shape[-1])]
        else:
            within = [at.new_var(x.shape[-2]), at.new_var(x.shape[-1] - RECORD_EXTRAS)]
        starts = [tensor[[ZERO] * 4] for tensor in (values, scales) if tensor is not None]
        weights = Scalar("packed", torch.float32, tuple(starts), bits)
        activations = x[image, *pixel, *[var.index for var in within]]
        return dot([*taps, *within], activations.to(torch.float32), weights)

    @staticmethod
    def tiling(at: At, *args: Any) -> Tiling:
        return pixels_by_channels(at)


@composite(quantized_product)
def lowered_product(
    x: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    precision: str,
    shape: Sequence[int],
    *settings: Setting,
) -> torch.Tensor:
    require(precision in BITS and len(shape) >= 2)
    count, channels, *taps = map(int, shape)
    format = Format.of(precision, channels)
    require(x.ndim == len(shape) and x.shape[1] == channels and x.numel() and x.dtype.is_floating_point)
    require(bias is None or tuple(bias.shape) == (count,))
    _require_layout(values, scales, format, count, math.prod(taps) * format.padded(channels))
    window = Window.of(len(taps), taps, *settings) if taps else Window((), (), (), ())
    geometry = Geometry(count, window.size, window.stride, window.dilation, is_channels_last(x))
    activations = _activations(x, format, window)
    total = packed_product(activations, values, scales, format.bits, *geometry)
    return (total if bias is None else total + bias.view(-1, *[1] * len(taps)).float()).to(x.dtype)  # type: ignore[no-any-return]


def _require_layout(values: torch.Tensor, scales: torch.Tensor | None, format: Format, N: int, K: int) -> None:
    """Native code finds its way from the start of each alone."""
    blocks = math.ceil(N / BLOCK)
    dtype = {16: torch.bfloat16, 8: torch.int8, 4: torch.uint8}[format.bits]
    of_scales = None if format.bits == 16 else (torch.bfloat16, (blocks, K // format.group, BLOCK, 2))
    require((values.dtype, values.shape) == (dtype, (blocks, K // format.per_word, BLOCK, 4 // dtype.itemsize)))
    require(of_scales == (None if scales is None else (scales.dtype, tuple(scales.shape))))
    require(values.is_contiguous() and (scales is None or scales.is_contiguous()))


def _activations(x: torch.Tensor, format: Format, window: Window) -> Any:
    """With their margins, and their channels last."""
    after = (-x.shape[1] % format.group, *window.padding)
    before = (0, *window.padding)
    if format.bits != 16:
        return quantize_groups(with_margins(x, before, after).movedim(1, -1), *format)
    dtype = torch.bfloat16 if multiplies_bfloat16() else torch.float32
    layout = torch.channels_last if x.ndim == 4 else torch.preserve_format  # so that this can end an epilogue
    x = x.to(torch.bfloat16).to(dtype, memory_format=layout).movedim(1, -1)
    return with_margins(x, (*before[1:], 0), (*after[1:], after[0])).contiguous()
