"""Does element-wise math on complex tensors as real math on their two parts, which then fuses like any other."""

from __future__ import annotations

import math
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

Parts = tuple[Any, Any]

_REAL = torch.float32, torch.float64
_COMPLEX = torch.complex64, torch.complex128


def _product(a: Parts, b: Parts) -> Parts:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _sum(a: Parts, b: Parts, alpha: complex = 1) -> Parts:
    """Eager multiplies even by 1, which shows where a part is infinite."""
    real, imaginary = _product(b, (alpha.real, alpha.imag))
    return a[0] + real, a[1] + imaginary


def _quotient(a: Parts, b: Parts) -> Parts:
    """Scaled by the divisor's larger part, so that nothing overflows on the way."""
    is_flat = b[0].abs() >= b[1].abs()
    large, small = torch.where(is_flat, b[0], b[1]), torch.where(is_flat, b[1], b[0])
    first, second = torch.where(is_flat, a[0], a[1]), torch.where(is_flat, a[1], a[0])
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real, imaginary = (first + second * ratio) * scale, (second - first * ratio) * scale
    imaginary = torch.where(is_flat, imaginary, -imaginary)
    is_zero = is_flat & (large == 0)
    return torch.where(is_zero, a[0] * math.inf, real), torch.where(is_zero, a[1] * math.inf, imaginary)


def _exponential(z: Parts) -> Parts:
    """In two halves, as the size may overflow where a part does not."""
    root = (z[0] / 2).exp()
    real, imaginary = root * z[1].cos() * root, root * z[1].sin() * root
    is_limit = z[0].isinf() & ~z[1].isfinite()
    imaginary = torch.where(z[1] == 0, z[1], torch.where(is_limit & (z[0] < 0), 0, imaginary))
    return torch.where(is_limit, root, real), imaginary


# Each takes the parts of its operands, and gives a real tensor or the parts of a complex one.
_FORMULAS: dict[Any, Callable[..., Tensor | Parts]] = {
    aten.abs.default: lambda z: torch.hypot(*z),
    aten.angle.default: lambda z: torch.atan2(z[1], z[0]),
    aten.add.Tensor: _sum,
    aten.sub.Tensor: lambda a, b, alpha=1: _sum(a, b, -alpha),
    aten.mul.Tensor: _product,
    aten.div.Tensor: _quotient,
    aten.neg.default: lambda z: (-z[0], -z[1]),
    aten.exp.default: _exponential,
    aten.clone.default: lambda z, memory_format=None: z,
    aten.conj_physical.default: lambda z: (z[0], -z[1]),
    aten._conj_physical.default: lambda z: (z[0], -z[1]),
}
_FROM_REALS: dict[Any, Callable[..., Parts]] = {
    aten.polar.default: lambda size, angle: (size * angle.cos(), size * angle.sin()),
    aten.complex.default: lambda real, imaginary: (real, imaginary),
}


class ComplexAsPairs:
    def __init__(self, below: Handler) -> None:
        self.below = below
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a complex tensor, and the real one that it views
        self._conjugated: dict[int, tuple[Tensor, Tensor]] = {}  # a view, and what it is the conjugate of
        self._made_from: dict[int, Parts] = {}  # so that the pair is stored only if something else needs it

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op is aten.view_as_real.default and id(args[0]) in self._pairs:
            return self.below.handle(aten.alias.default, (self._pairs[id(args[0])][1],), {})
        if op in _FORMULAS or op in _FROM_REALS:
            with Dispatcher(Route(self.below), takes_every_op=True):
                if (result := self._computed(op, args, kwargs)) is not None:
                    return result
        result = self.below.handle(op, args, kwargs)
        if op is aten.view_as_complex.default:
            self._pairs[id(result)] = result, args[0]
        elif op is aten._conj.default:
            self._conjugated[id(result)] = result, args[0]
        return result

    def _computed(self, op: Any, operands: Args, options: Kwargs) -> Any:
        if not self._are_covered(op, operands, options):
            return None
        example = types_without_rule(with_numbers(call_of(op, operands, options), example_of), frugal=False)
        dtype = example.dtype.to_real()
        if example.conj or any(type.dtype.to_real() != dtype for type in map(type_of, leaves(Tensor, operands))):
            return None
        if op in _FROM_REALS:
            result: Any = _FROM_REALS[op](*operands)
        else:
            result = _FORMULAS[op](*(self._parts(operand, dtype) for operand in operands), **options)
        if isinstance(result, Tensor):
            return copied_as(result, TensorType.dense(dtype, type_of(result).shape, example.order))
        parts = torch.broadcast_tensors(*result)
        order = example.order
        pair = torch.stack([part.permute(order) for part in parts], -1).contiguous()
        pair = pair.permute(*(order.index(dim) for dim in sorted(order)), -1)
        whole = torch.view_as_complex(pair)
        self._pairs[id(whole)] = whole, pair
        self._made_from[id(whole)] = parts
        return whole

    def _are_covered(self, op: Any, operands: Args, options: Kwargs) -> bool:
        numbers = [operand for operand in (*operands, options.get("alpha", 1)) if not isinstance(operand, FakeTensor)]
        tensors = list(leaves(FakeTensor, operands))
        types = [type_of(tensor) for tensor in tensors]
        if op in _FORMULAS and not any(type.dtype in _COMPLEX for type in types) and complex not in map(type, numbers):
            return False
        is_known = all(not type.conj or id(tensor) in self._conjugated for tensor, type in zip(tensors, types))
        are_plain = all(t.dtype in _REAL + _COMPLEX and t.device == CPU and not t.neg and t.numel for t in types)
        return bool(types) and is_known and are_plain and all(type(n) in (int, float, complex) for n in numbers)

    def _parts(self, z: Any, dtype: torch.dtype) -> Parts:
        if not isinstance(z, Tensor):
            return torch.full((), z.real, dtype=dtype), torch.full((), z.imag, dtype=dtype)
        if id(z) in self._made_from:
            return self._made_from[id(z)]
        if not z.is_complex():
            return z, z.new_zeros(())
        if id(z) in self._conjugated and type_of(z).conj:
            real, imaginary = self._parts(self._conjugated[id(z)][1], dtype)
            return real, -imaginary
        pair = self._pairs[id(z)][1] if id(z) in self._pairs else torch.view_as_real(z)
        return pair[..., 0], pair[..., 1]
