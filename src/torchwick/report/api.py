"""`explain`. The rest of the package is imported when it is first used."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchwick.report.report import Report


def explain(model: Callable[..., Any]) -> Callable[..., Report]:
    """Returns a function that calls `model` once, compiled, and gives a report: `print` it, or use `.to_html()`.

    Each further call adds to the report, and says why it needed new code. For something that `compile` returned, the
    report starts with its recompiles so far. Its own code and counts are left as they are.
    """
    if not callable(model):
        raise TypeError(f"explain() takes a function, a method or a module, not a {type(model).__name__}")
    from torchwick.report.observing import Observer

    return Observer(model).explain
