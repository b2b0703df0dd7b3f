"""The table from a callable to the code that stands in for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Run = TypeVar("Run", bound=Callable[..., Any])


class Handler(NamedTuple):
    function: Any  # held so that its id stays its own
    run: Callable[..., Any]  # takes the interpreter and the call's arguments; MISSING means "call it the ordinary way"


HANDLERS: dict[int, Handler] = {}


def handles(*functions: Any) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        HANDLERS.update({id(function): Handler(function, run) for function in functions})
        return run

    return register


def handles_each(*functions: Any) -> Callable[[Run], Run]:
    """For one handler that serves a family: it gets the function before the interpreter."""

    def register(run: Run) -> Run:
        for function in functions:
            handles(function)(functools.partial(run, function))
        return run

    return register
