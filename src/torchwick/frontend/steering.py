"""The functions with which a program steers its own capture. `vm.markers` gives them their meaning."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def graph_break() -> None:
    """Splits the graph here. In eager it does nothing."""


def disable(fn: Function) -> Function:
    """Returns a function that compiled code calls eagerly, at the cost of a break."""
    if not callable(fn):
        raise TypeError(f"disable() takes a function, not a {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return cast(Function, disabled)
