"""Padding that reflects or repeats the edge. Only the margins are gathered, as that is slow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchwick.ir.scalar import Scalar, value_of
from torchwick.ir.symint import for_torch, from_torch, type_of
from torchwick.ir.types import Size, TensorType
from torchwick.ops import primitives
from torchwick.ops.indexing import clamped_position
from torchwick.ops.movement import copied_as
from torchwick.ops.rearranging import resampled_type
from torchwick.ops.table import At, Call, Kind, Operand, aten, composite, primitive, replaced, require

_FEWEST_FOR_MARGINS = 4096  # elements, which repay the kernels of the margins


@primitives.PrimitiveOp
def padded_part(x: torch.Tensor, starts: Sequence[Size], shape: Sequence[Size], reflects: bool) -> torch.Tensor:
    """A box of this shape, whose corner lies at `starts` in `x`."""
    for dim, (start, length) in enumerate(zip(starts, shape)):
        positions = torch.arange(start, start + length)
        last = x.shape[dim] - 1
        x = x.index_select(dim, (last - (last - positions.abs()).abs() if reflects else positions).clamp(0, last))
    return x


@primitive(padded_part, kind=Kind.GATHER)
class PaddedPart:
    @staticmethod
    def rule(call: Call, x: TensorType, starts: Sequence[Size], shape: Sequence[Size], reflects: bool) -> TensorType:
        return TensorType.dense(x.dtype, shape)

    @staticmethod
    def element(at: At, x: Operand, starts: Sequence[Size], shape: Sequence[Size], reflects: bool) -> Scalar:
        point = []
        for index, start, size in zip(at.point, starts, x.shape):
            position = value_of(index + start)
            source = size - 1 - abs(size - 1 - abs(position)) if reflects else position
            point.append(index + start if (index + start).is_within(size) else clamped_position(source, size))
        return x[point]


def _register(op: Any, rank: int, reflects: bool) -> None:
    @composite(op, internal=True)
    def pad(x: torch.Tensor, margins: Sequence[Size]) -> Any:
        require(len(margins) == 2 * rank and x.ndim - rank in (1, 2))
        sides = list(zip(x.shape[-rank:], margins[-2::-2], margins[::-2]))
        require(not reflects or all(0 <= before < size and 0 <= after < size for size, before, after in sides))
        wanted = resampled_type(type_of(x), [from_torch(sum(side)) for side in sides])
        shape = list(map(for_torch, wanted.shape))
        starts = [0] * (x.ndim - rank) + [-before for _, before, _ in sides]
        is_small = type(wanted.numel) is int and wanted.numel < _FEWEST_FOR_MARGINS
        if is_small or any(margin < 0 for margin in margins):
            return copied_as(padded_part(x, starts, shape, reflects), wanted)
        result = copied_as(torch.constant_pad_nd(x, margins), wanted)
        offset = 0
        for dim, (size, before, after) in enumerate(sides, x.ndim - rank):
            for start, length in ((-before, before), (size, after)):
                if length > 0:
                    margin = padded_part(x, replaced(starts, dim, start), replaced(shape, dim, length), reflects)
                    corner = offset + (start + before) * result.stride(dim)
                    result = primitives.overwrite(result, margin, result.stride(), corner)
            starts[dim], shape[dim] = 0, size
            offset += before * result.stride(dim)
        return result


for _rank in (1, 2, 3):
    _register(getattr(aten, f"reflection_pad{_rank}d").default, _rank, reflects=True)
    _register(getattr(aten, f"replication_pad{_rank}d").default, _rank, reflects=False)
