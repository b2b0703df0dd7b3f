"""What starting and ending a piece need from the interpreter."""

from __future__ import annotations

from typing import Any, Protocol

from torchwick.frontend.execution.callers import Caller
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.objects.generators import Generator


class CaptureState(CallContext, Protocol):
    """All that must be carried across a break."""

    generators: list[Generator]
    taken_over: dict[Generator, Generator]
    tracebacks: dict[int, tuple[BaseException, list[Caller]]]

    def tail_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
