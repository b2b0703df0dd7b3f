"""Moves integer arithmetic that many kernels have in common into one function, which LLVM then compiles only once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import Integer, pointer

Arithmetic = Callable[..., Sequence[Integer]]  # of a builder and some integers


def outlined(k: Builder, arithmetic: Arithmetic, *numbers: Integer) -> list[Integer]:
    """Gives what `arithmetic(k, *numbers)` would, by a call."""
    function, count = _as_function(arithmetic, len(numbers))
    results = k.stack(count, torch.int64)
    k.call(function, results, *numbers)
    return [results[place] for place in range(count)]


@functools.cache
def _as_function(arithmetic: Arithmetic, parameters: int) -> tuple[Function, int]:
    k = Builder(arithmetic.__name__.strip("_"))
    results = k.parameter("results", pointer(torch.int64))
    values = arithmetic(k, *k.parameters(*(f"n{place}" for place in range(parameters))))
    for place, value in enumerate(values):
        results[place] = value
    return k.finish(), len(values)
