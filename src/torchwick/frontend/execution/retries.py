"""What one attempt at a capture tells the next. No step is ever undone, so a better way means starting again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torchwick.errors import Unsupported


class Retry(BaseException):
    """The attempt has added to its `Findings`, and the next will get further."""


@dataclass
class Findings:
    """Shared by the attempts of one capture."""

    breaks_in_scope: bool = False  # a break lies inside a mode's `with`, so CPython must enter the mode
    needs_winners: bool = False  # the result of a `min` or `max` is used for more than arithmetic
    decided_truths: set[Any] = field(default_factory=set)  # the lines whose `bool` of a tensor is needed in Python
    refused_branch: Unsupported | None = None  # why the first of those was, if it was for a branch
    entered_as_loops: set[Any] = field(default_factory=set)  # the tests before a `while` that could not be a branch
    joined_at_return: set[Any] = field(default_factory=set)  # the branches whose paths differ where they first meet
    unrepeatable: set[Any] = field(default_factory=set)  # the lines whose ops went otherwise in a repeated call
    repeats_around_writes: bool = True  # until one has gone otherwise after an inner call that writes
    runs_whole: dict[int, bool] = field(default_factory=dict)  # by id, for functions marked with `allow_in_graph`
    constant_results: list[Any] = field(default_factory=list)  # of the calls marked with `assume_constant_result`
    unrolled: set[Any] = field(default_factory=set)  # the loops that could not be rolled
    stacked: set[Any] = field(default_factory=set)  # those that this attempt has left a `Stacked` for
    made_for_real: set[Any] = field(default_factory=set)  # the first imports, and the misses of cached functions
    cached_calls_made: int = 0  # how many of the calls to cached functions have been made for real
    dynamic_keys: frozenset[str] | None = None  # the strings that choose between modules. Empty once that has failed.
