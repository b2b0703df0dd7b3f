"""Text that a recorded program makes from its tensors and sizes."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchwick.errors import Unsupported, is_library
from torchwick.host import pyruntime
from torchwick.ir.symbolic import Symbolic, example_of, specialised
from torchwick.runtime.unseen.bytecode import is_printing

_NUMBERS: tuple[Any, ...] = (torch.SymInt, torch.SymFloat)
_lock = pyruntime.brief_lock()
_users = 0


def is_only_printed() -> bool:
    """Whether the text that is being made goes straight to the output, which a replay does not repeat."""
    frame = sys._getframe()
    while frame.f_back is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return is_printing(frame)


def _format_number(number: Any, spec: str) -> str:
    value = getattr(number.node, "value", None)
    if type(value) is not Symbolic or not spec:
        return object.__format__(number, spec)
    return format(example_of(value) if is_only_printed() else specialised(value), spec)


@contextlib.contextmanager
def numbers_formatted() -> Iterator[None]:
    """Lets `f"{loss.item():.2f}"` work. PyTorch's symbolic numbers take no format, and it makes them itself."""
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _users
    with _lock:
        _users += change
        for cls in _NUMBERS:
            if _users and "__format__" not in vars(cls):
                cls.__format__ = _format_number
            elif not _users and vars(cls).get("__format__") is _format_number:
                del cls.__format__


def require_no_frozen_text(results: Iterable[Any], shown: Iterable[str]) -> None:
    """`shown` is the text that was made, without a check, of what differs from call to call."""
    for result in (result for result in results if type(result) is str):
        if any(re.search(rf"(?<![a-zA-Z]){re.escape(text)}(?!\d)", result) for text in shown):
            raise Unsupported("the result has text that shows a tensor or a dynamic size", "Return the value itself.")
