"""`sort` and `topk` on 64-bit keys, each a value and then its position.

NumPy sorts those with vector instructions, and the few best are each one reduction. That is stable. Eager by default
leaves equal values in an order of its own, so it redoes the rows in which that matters.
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
_MOST_PICKED = 8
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


def _with_ties_settled(positions: Tensor, has_ties: Tensor, x: Tensor, largest: bool) -> Tensor:
    if not has_ties.any():
        return positions
    return positions.index_put([has_ties], x[has_ties].topk(positions.shape[-1], -1, largest).indices)


settle_ties = TypedOp(_with_ties_settled, "torchwick.settle_ties", lambda args: args[0], Behaviour(may_return=(0,)))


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
        if op is aten.topk.default:
            defaults: Args = -1, True, True
            count, dim, largest, is_sorted = (*args, *defaults[len(args) - 2 :])[1:]
            if is_sorted and not kwargs and _is_worth_picking(args[0].tensor_type, count, dim):
                with Dispatcher(Route(self.below), takes_every_op=True):
                    return _top(args[0], count, dim, largest)
        return self.below.handle(op, args, kwargs)


def _is_worth_keys(type: TensorType, dim: int) -> bool:
    if type.dtype not in DTYPES or type.dtype.itemsize > 4 or type.device != CPU or type.neg:
        return False
    is_large = example_of(type.numel) >= _FEWEST_ELEMENTS and example_of(type.shape[dim]) >= _SHORTEST_ROW
    return is_large and type.shape[dim] < _POSITIONS and type.is_contiguous


def _is_worth_picking(type: TensorType, count: Any, dim: int) -> bool:
    is_few = isinstance(count, int) and 0 < count <= _MOST_PICKED
    return is_few and type.ndim > 1 and _is_worth_keys(type, dim) and count < type.shape[dim]


def _has_few_ties(type: TensorType, dim: int) -> bool:
    is_short = example_of(type.shape[dim]) <= _LONGEST_ROW_WITHOUT_TIES
    return is_short and type.dtype == torch.float32 and dim in (-1, type.ndim - 1)


def _keys(rows: Tensor, descending: bool) -> Tensor:
    ranks = rank_of(rows)
    return (~ranks if descending else ranks).long() * _POSITIONS + torch.arange(rows.shape[-1])  # type: ignore[no-any-return]


def _sort(x: Tensor, dim: int, descending: bool, is_stable: bool) -> tuple[Tensor, Tensor]:
    ordered = sorted_keys(_keys(x.movedim(dim, -1), descending), None if is_stable else x, descending)
    return _picked(x, dim, ordered & (_POSITIONS - 1))


def _top(x: Tensor, count: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """One more than is asked for shows whether the last has an equal."""
    rows = x.movedim(dim, -1)
    keys = _keys(rows, largest)
    best = [keys.amin(-1, True)]
    for _ in range(count):
        best.append(torch.where(keys > best[-1], keys, torch.iinfo(torch.int64).max).amin(-1, True))
    ordered = torch.cat(best, -1)
    ranks = ordered & -_POSITIONS
    has_ties = (ranks[..., 1:] == ranks[..., :-1]).any(-1)
    return _picked(x, dim, settle_ties((ordered[..., :-1] & (_POSITIONS - 1)).contiguous(), has_ties, rows, largest))


def _picked(x: Tensor, dim: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    positions = positions.movedim(-1, dim).clone(memory_format=torch.contiguous_format)
    return x.gather(dim, positions), positions
