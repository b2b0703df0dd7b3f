"""Ints and floats that vary between calls. The program holds them as `torch.SymInt` and `torch.SymFloat`."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchwick.frontend.values import from_parts, natively
from torchwick.ir import symbolic
from torchwick.ir.symint import TORCH_NUMBERS, HashableSize, for_torch, from_torch

_VARYING = (HashableSize, torch.SymInt, torch.SymFloat)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_LARGEST_EXPONENT = 700  # of e, in a float

# Where each of these functions cannot raise.
DOMAINS: dict[Any, Any] = dict.fromkeys((math.cos, math.sin, math.tanh), lambda x: abs(x) < math.inf)
DOMAINS |= {math.sqrt: lambda x: x >= 0, math.log: lambda x: x > 0, math.exp: lambda x: x < _LARGEST_EXPONENT}


def is_varying(value: object) -> bool:
    return type(value) in _VARYING


def is_number(value: object) -> bool:
    return type(value) in (int, float, *_VARYING)


def kind_of(number: Any) -> type:
    return type(symbolic.example_of(from_torch(number)))


def fixed(value: Any) -> Any:
    """A varying number's present value, with a guard on it. Anything else is left alone."""
    return symbolic.specialised(from_torch(value)) if is_varying(value) else value


def for_program(result: Any) -> Any:
    """What PyTorch or our own arithmetic returned. A symbolic truth is decided at once."""
    if type(result) in (tuple, torch.Size) and any(isinstance(part, TORCH_NUMBERS) for part in result):
        return from_parts(type(result), list(map(for_program, result)))
    number = from_torch(result)
    if type(number) is not symbolic.Symbolic:
        return number
    return bool(number) if type(number.example) is bool else for_torch(number)


def operate(op: str, *operands: Any) -> Any:
    return for_program(natively(symbolic.apply, op, *map(from_torch, operands)))


def stays_symbolic(op: str, left: Any, right: Any) -> bool:
    """Whether an operator can be left for each call to work out. It must never raise, nor change its result's type."""
    if op not in _ARITHMETIC or not (is_number(left) and is_number(right)):
        return False
    if op == "pow":
        return _is_safe_power(left, right)
    return op in ("add", "sub", "mul") or bool(from_torch(right) != 0)


def _is_safe_power(left: Any, right: Any) -> bool:
    base, exponent = from_torch(left), from_torch(right)
    if not is_varying(right) and abs(right) <= 2:
        return bool(base > 0)
    gives_float = float in (kind_of(left), kind_of(right))
    return gives_float and bool(base > 0) and bool(exponent * symbolic.apply("log", base) < _LARGEST_EXPONENT)
