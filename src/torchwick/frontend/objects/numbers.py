"""Ints and floats that vary between calls. The program holds them as `torch.SymInt` and `torch.SymFloat`."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchwick.frontend.values import from_parts, natively
from torchwick.ir import symbolic
from torchwick.ir.symint import TORCH_NUMBERS, HashableSize, for_torch, from_torch

_DYNAMIC = (HashableSize, torch.SymInt, torch.SymFloat)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_TO_INT = ("trunc", "floor", "ceil", "round")
_LARGEST_SQUARED = 1e150
_LARGEST_EXPONENT = 700  # of e, in a float

# Where each of these functions cannot raise.
DOMAINS: dict[Any, Any] = dict.fromkeys((math.cos, math.sin, math.tanh), lambda x: abs(x) < math.inf)
DOMAINS |= {math.sqrt: lambda x: x >= 0, math.log: lambda x: x > 0, math.exp: lambda x: x < _LARGEST_EXPONENT}


def is_dynamic(value: object) -> bool:
    return type(value) in _DYNAMIC


def is_number(value: object) -> bool:
    return type(value) in (int, float, *_DYNAMIC)


def kind_of(number: Any) -> type:
    return type(symbolic.example_of(from_torch(number)))


def fixed(value: Any) -> Any:
    """A dynamic number's present value, with a guard on it. Anything else is left alone."""
    return symbolic.specialised(from_torch(value)) if is_dynamic(value) else value


def for_program(result: Any) -> Any:
    """What PyTorch or our own arithmetic returned. A symbolic truth is decided at once."""
    if type(result) in (tuple, torch.Size) and any(isinstance(part, TORCH_NUMBERS) for part in result):
        return from_parts(type(result), list(map(for_program, result)))
    number = from_torch(result)
    if type(number) is not symbolic.Symbolic:
        return number
    return bool(number) if type(number.example) is bool else for_torch(number)


def applied(op: str, *operands: Any) -> Any:
    """A comparison that is not settled stays symbolic."""
    return natively(symbolic.apply, op, *map(from_torch, operands))


def as_tensor(number: Any) -> torch.Tensor:
    return torch.full((), number, dtype=torch.float64 if kind_of(number) is float else torch.int64)


def operate(op: str, *operands: Any) -> Any:
    values = list(map(from_torch, operands))
    if op in _TO_INT and _may_be_huge(values[0]):
        bool(abs(values[0]) < math.inf)  # the guard leaves infinity and NaN to raise where the program expects it
    return for_program(applied(op, *values))


def _may_be_huge(number: Any) -> bool:
    """What is computed from sizes and other ints stays far from the limits of a float."""
    symbols = number.symbols if type(number) is symbolic.Symbolic else ()
    return any(type(symbol.example) is float for symbol in symbols)


def stays_symbolic(op: str, left: Any, right: Any) -> bool:
    """Whether an operator can be left for each call to work out. It must never raise, nor change its result's type."""
    if op not in _ARITHMETIC or not (is_number(left) and is_number(right)):
        return False
    if op == "pow":
        return _is_safe_power(left, right)
    return op in ("add", "sub", "mul") or bool(from_torch(right) != 0)


def _is_safe_power(left: Any, right: Any) -> bool:
    base, exponent = from_torch(left), from_torch(right)
    if not is_dynamic(right) and abs(right) <= 2:
        return bool(base > 0) and (not _may_be_huge(base) or _has_finite_power(base, right))
    gives_float = float in (kind_of(left), kind_of(right))
    return gives_float and bool(base > 0) and bool(exponent * symbolic.apply("log", base) < _LARGEST_EXPONENT)


def _has_finite_power(base: Any, exponent: float) -> bool:
    """For an exponent from -2 to 2. A float's power raises where its product would be infinite."""
    if exponent < 0:
        return bool(base > 1 / _LARGEST_SQUARED)
    return exponent <= 1 or bool(base < _LARGEST_SQUARED)
