"""Dropout masks as bits.

A row of the mask is a few 32-bit words, and the rows lie innermost. So a vector finds its bits in one load whichever
way it runs: in one word along a row, and in consecutive words across rows.
"""

from __future__ import annotations

import numpy
import torch

from torchwick.ir.scalar import Scalar, value_of
from torchwick.ir.types import Size, TensorType
from torchwick.ops.primitives import PrimitiveOp
from torchwick.ops.table import At, Call, Kind, Operand, primitive

WORD = 32


def bits_type(rows: Size, columns: Size) -> TensorType:
    return TensorType.dense(torch.int32, (rows, (columns - 1) // WORD + 1), (1, 0))


def draw_bits(rows: int, columns: int, probability: float, generator: torch.Generator | None = None) -> torch.Tensor:
    """What `bernoulli_` draws for a contiguous matrix."""
    mask = numpy.zeros((rows, bits_type(rows, columns).shape[1] * WORD), bool)
    mask[:, :columns] = (
        torch.empty(rows, columns, dtype=torch.bool).bernoulli_(probability, generator=generator).numpy()
    )
    return torch.from_numpy(numpy.packbits(mask, 1, "little").view("<i4").T.copy()).t()


@PrimitiveOp
def unpack_bits(words: torch.Tensor, columns: Size) -> torch.Tensor:
    places = torch.arange(columns)
    return (words[:, places // WORD] >> places % WORD & 1).bool().contiguous()


@primitive(unpack_bits, kind=Kind.GATHER)
class UnpackBits:
    @staticmethod
    def rule(call: Call, words: TensorType, columns: Size) -> TensorType:
        return TensorType.dense(torch.bool, (words.shape[0], columns))

    @staticmethod
    def element(at: At, words: Operand, columns: Size) -> Scalar:
        row, column = at.point
        return (words[row, column // WORD] << (WORD - 1) - value_of(column % WORD).to(torch.int32)) < 0
