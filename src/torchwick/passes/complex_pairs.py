"""Does element-wise math on complex tensors as real math on their two parts, which then fuses like any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.faking import with_numbers
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.inference import call_of, types_without_rule
from torchwick.ir.graph import leaves
from torchwick.ir.symbolic import example_of
from torchwick.ir.symint import type_of
from torchwick.ir.types import CPU, TensorType
from torchwick.ops.movement import copied_as
from torchwick.ops.table import aten

Parts = tuple[Tensor, Tensor]

_REAL = torch.float32, torch.float64
_COMPLEX = torch.complex64, torch.complex128
# Each takes the parts of its operands, and gives a real tensor or the parts of a complex one.
_FORMULAS: dict[Any, Callable[..., Tensor | Parts]] = {
    aten.abs.default: lambda z: torch.hypot(*z),
    aten.angle.default: lambda z: torch.atan2(z[1], z[0]),
    aten.mul.Tensor: lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]),
}
_FROM_REALS: dict[Any, Callable[..., Parts]] = {
    aten.polar.default: lambda size, angle: (size * angle.cos(), size * angle.sin()),
}


class ComplexAsPairs:
    def __init__(self, below: Handler) -> None:
        self.below = below
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a complex tensor, and the real one that it views

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op is aten.view_as_real.default and id(args[0]) in self._pairs:
            return self.below.handle(aten.alias.default, (self._pairs[id(args[0])][1],), {})
        if (op in _FORMULAS and _are_alike(args, _COMPLEX)) or (op in _FROM_REALS and _are_alike(args, _REAL)):
            with Dispatcher(Route(self.below), takes_every_op=True):
                return self._computed(op, args)
        result = self.below.handle(op, args, kwargs)
        if op is aten.view_as_complex.default:
            self._pairs[id(result)] = result, args[0]
        return result

    def _computed(self, op: Any, operands: Args) -> Any:
        result = _FROM_REALS[op](*operands) if op in _FROM_REALS else _FORMULAS[op](*map(self._parts, operands))
        real = next(leaves(Tensor, result))
        example = types_without_rule(with_numbers(call_of(op, operands, {}), example_of), frugal=False)
        wanted = TensorType.dense(real.dtype, type_of(real).shape, example.order)
        if isinstance(result, Tensor):
            return copied_as(result, wanted)
        doubled = wanted.viewed((*wanted.shape, 2), (*(2 * stride for stride in wanted.strides), 1))
        pair = copied_as(torch.stack(result, -1), doubled)
        whole = torch.view_as_complex(pair)
        self._pairs[id(whole)] = whole, pair
        return whole

    def _parts(self, z: Tensor) -> Parts:
        pair = self._pairs[id(z)][1] if id(z) in self._pairs else torch.view_as_real(z)
        return pair[..., 0], pair[..., 1]


def _are_alike(operands: Args, dtypes: tuple[torch.dtype, ...]) -> bool:
    if not all(isinstance(operand, FakeTensor) for operand in operands):
        return False
    types: list[TensorType] = list(map(type_of, operands))
    are_plain = all(type.device == CPU and not type.conj and not type.neg and type.numel for type in types)
    return types[0].dtype in dtypes and are_plain and all(type.dtype == types[0].dtype for type in types)
