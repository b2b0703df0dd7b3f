"""The values of a symbolic number that an op accepts.

Eager checks a number against a few thresholds: zero, one, and the limits of a dtype. So its kernel is tried on each
side of each, and the guards keep the number in the interval around its example where none was refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from torchwick.ir.scalar import FLOATS, INTEGERS, working_dtype
from torchwick.ir.symbolic import Symbolic, specialised

_INT64 = torch.iinfo(torch.int64)


def guard_domain(number: Symbolic, accepts: Callable[[Any], bool], dtypes: Collection[torch.dtype]) -> None:
    """For a number whose example is accepted. `dtypes` are those that the op may convert it to."""
    example = number.example
    if type(example) is bool:
        if not accepts(not example):
            specialised(number)
        return
    if math.isnan(example):
        bool(number != number)
        return
    thresholds = _thresholds(type(example), dtypes)
    trials = [trial for trial in _around(thresholds, type(example)) if number.bounds[0] <= trial <= number.bounds[1]]
    if edge := _edge(example, [trial for trial in trials if trial > example], accepts):
        last, refused = edge
        bool(number < refused if refused in thresholds and last != example else number <= last)
    if edge := _edge(example, [trial for trial in reversed(trials) if trial < example], accepts):
        last, refused = edge
        bool(number > refused if refused in thresholds and last != example else number >= last)


def _edge(example: Any, trials: Sequence[Any], accepts: Callable[[Any], bool]) -> tuple[Any, Any] | None:
    """The last value that is accepted on the way out from the example, and the first that is not."""
    for last, trial in zip([example, *trials], trials):
        if not accepts(trial):
            return last, trial
    return None


def _thresholds(kind: type, dtypes: Collection[torch.dtype]) -> set[Any]:
    found: list[float] = [-1, 0, 1]
    for dtype in {*dtypes, *map(working_dtype, dtypes)}:
        if dtype in INTEGERS or dtype in FLOATS:
            limits = torch.finfo(dtype) if dtype in FLOATS else torch.iinfo(dtype)
            found += [limits.min, limits.max, -limits.max]
        if dtype in FLOATS:
            found += [1 / limits.max, -1 / limits.max]  # an op may check the number's reciprocal
    return set(map(kind, found))


def _around(thresholds: set[Any], kind: type) -> list[Any]:
    """In order. An int past 64 bits needs no trial, as native code refuses to take it."""
    if kind is int:
        near = {threshold + step for threshold in thresholds for step in (-1, 0, 1)}
        return sorted(trial for trial in {*near, _INT64.min, _INT64.max} if _INT64.min <= trial <= _INT64.max)
    ends = (-math.inf, math.inf)
    return sorted({*thresholds, *ends, *(math.nextafter(threshold, end) for threshold in thresholds for end in ends)})
