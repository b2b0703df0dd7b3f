"""Which strides eager gives a result. Programs can see them, and whether `view` succeeds depends on them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchwick.ir.types import Shape, TensorType, channels_last, dense_strides
from torchwick.ops.table import require


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            require(size == 1 or result[dim] in (1, size))
            if size != 1:
                result[dim] = size
    return tuple(result)


def broadcast_strides(type: TensorType, shape: Shape) -> Shape:
    added = len(shape) - type.ndim
    kept = zip(type.shape, type.strides, shape[added:])
    return (0,) * added + tuple(stride if size == wanted else 0 for size, stride, wanted in kept)


def formatted(dtype: torch.dtype, shape: Sequence[int], last: bool) -> TensorType:
    """A new tensor in the channels-last format or the contiguous one."""
    return TensorType.dense(dtype, shape, channels_last(len(shape)) if last else None)


def like(type: TensorType, dtype: torch.dtype | None = None, format: torch.memory_format | None = None) -> TensorType:
    """The type of `torch.empty_like`."""
    dtype = dtype or type.dtype
    if format in (None, torch.preserve_format):
        if type.is_dense:
            return TensorType(dtype, type.shape, type.strides)
        return TensorType.dense(dtype, type.shape, _common_order(type.shape, [type.strides]))
    if format != torch.contiguous_format:
        require(type.ndim == (4 if format == torch.channels_last else 5) and type.numel)
    return formatted(dtype, type.shape, format != torch.contiguous_format)


def elementwise(dtype: torch.dtype, operands: Sequence[TensorType]) -> TensorType:
    """The type of an element-wise result, which follows the memory order of the operands, the first one foremost."""
    shape = broadcast_shapes([operand.shape for operand in operands])
    if all(operand.ndim == len(shape) and operand.shape == shape for operand in operands):
        if all(operand.is_contiguous for operand in operands):
            return TensorType.dense(dtype, shape)
        if len(shape) == 4 and all(operand.is_laid_out(channels_last(4)) for operand in operands):
            return formatted(dtype, shape, True)
        if all(operand.is_dense and operand.strides == operands[0].strides for operand in operands):
            return TensorType(dtype, shape, operands[0].strides)
    order = _common_order(shape, [broadcast_strides(operand, shape) for operand in operands])
    return TensorType(dtype, shape, dense_strides(shape, order))


def _common_order(shape: Shape, layouts: Sequence[Shape]) -> list[int]:
    """Dimensions from slowest to fastest. A zero stride has no opinion, so this is not an ordinary sort."""

    def compare(first: int, second: int) -> int:
        for strides in layouts:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] - strides[second]
                if shape[first] > shape[second]:
                    return 1
        return 0

    fastest_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for slot in reversed(range(start)):
            verdict = compare(fastest_first[slot], fastest_first[moving])
            if verdict < 0:
                break
            if verdict > 0:
                fastest_first[slot], fastest_first[moving] = fastest_first[moving], fastest_first[slot]
                moving = slot
    return fastest_first[::-1]
