"""Sorts long rows as 64-bit keys, each a value and then its position. NumPy does that with vector instructions.

That is a stable sort. Eager's default one leaves equal values in an order of its own, and so redoes rows with any.
"""

from __future__ import annotations

from typing import Any

import numpy
import torch
from torch import Tensor

from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.schema import Behaviour, TypedOp
from torchwick.ir.scalar import DTYPES, Scalar, const, where
from torchwick.ir.symbolic import example_of
from torchwick.ir.types import CPU, TensorType
from torchwick.ops.primitives import PrimitiveOp, only_native
from torchwick.ops.table import At, Call, Kind, Operand, aten, primitive

_FEWEST_ELEMENTS = 512  # that repay two more native calls
_SHORTEST_ROW = 8
_LONGEST_ROW_WITHOUT_TIES = 4096  # of random float32 values, as a rule
_POSITIONS = 2**32

rank_of = PrimitiveOp(only_native, "torchwick.rank_of")


def _sorted_keys(keys: Tensor, unstable: Tensor | None, descending: bool) -> Tensor:
    ordered = numpy.sort(keys.numpy())
    result = torch.from_numpy(ordered)
    if unstable is not None:
        ranks = ordered >> 32
        if (has_ties := (ranks[..., 1:] == ranks[..., :-1]).any(-1)).any():
            rows = torch.as_tensor(has_ties, device=CPU)
            result[rows] = unstable[rows].sort(-1, descending).indices
    return result


sorted_keys = TypedOp(_sorted_keys, "numpy.sort", lambda args: args[0], Behaviour())


@primitive(rank_of, kind=Kind.POINTWISE)
class Rank:
    """An int32 that orders as eager's sort does: the two zeros are equal, and NaN comes last."""

    @staticmethod
    def rule(call: Call, x: TensorType) -> TensorType:
        return TensorType.dense(torch.int32, x.shape)

    @staticmethod
    def element(at: At, x: Operand) -> Scalar:
        if not x.dtype.is_floating_point:
            return x[at.point].to(torch.int32)
        number = x[at.point].to(torch.float32)
        size = abs(number).bits_as(torch.int32)
        return where(number.ne(number), const(2**31 - 1, torch.int32), where(number < 0, -size, size))


class SortsOfKeys:
    def __init__(self, below: Handler) -> None:
        self.below = below

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op is aten.sort.default or op is aten.sort.stable:
            options = dict(zip(("dim", "descending"), args[1:])) | kwargs
            dim = options.get("dim", -1)
            is_stable = bool(options.get("stable"))
            if _is_worth_keys(args[0].tensor_type, dim) and (is_stable or _has_few_ties(args[0].tensor_type, dim)):
                with Dispatcher(Route(self.below), takes_every_op=True):
                    return _sort(args[0], dim, options.get("descending", False), is_stable)
        return self.below.handle(op, args, kwargs)


def _is_worth_keys(type: TensorType, dim: int) -> bool:
    if type.dtype not in DTYPES or type.dtype.itemsize > 4 or type.device != CPU or type.neg:
        return False
    is_large = example_of(type.numel) >= _FEWEST_ELEMENTS and example_of(type.shape[dim]) >= _SHORTEST_ROW
    return is_large and type.shape[dim] < _POSITIONS and type.is_contiguous


def _has_few_ties(type: TensorType, dim: int) -> bool:
    is_short = example_of(type.shape[dim]) <= _LONGEST_ROW_WITHOUT_TIES
    return is_short and type.dtype == torch.float32 and dim in (-1, type.ndim - 1)


def _sort(x: Tensor, dim: int, descending: bool, is_stable: bool) -> tuple[Tensor, Tensor]:
    ranks = rank_of(x.movedim(dim, -1))
    keys = (~ranks if descending else ranks).long() * _POSITIONS + torch.arange(x.shape[dim])
    ordered = sorted_keys(keys, None if is_stable else x, descending)
    positions = (ordered & (_POSITIONS - 1)).movedim(-1, dim).contiguous()
    return x.gather(dim, positions), positions
