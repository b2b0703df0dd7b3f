"""What every layer implements."""

from __future__ import annotations

from typing import Any, Protocol

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Handler(Protocol):
    """One layer's code: does one job to a call, and passes it to the handler below."""

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any: ...
