"""Real frames in place of interpreted ones, for whatever looks at its callers: logging, warnings and tracebacks."""

from __future__ import annotations

import functools
import inspect
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

from torchwick import errors
from torchwick.frontend.execution.frames import Frame

# Code with a frame's file, line and name, and that frame's globals.
Caller = tuple[types.CodeType, dict[str, Any]]

_OWN_FILES = os.path.dirname(errors.__file__) + os.sep, "<torchwick"
_CALLS = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
_WAITS = (lambda: (yield)).__code__


def is_own(code: types.CodeType) -> bool:
    """Whether eager would not have had a frame for this code."""
    return code.co_filename.startswith(_OWN_FILES)


def caller_of(frame: Frame) -> Caller:
    return stand_in(frame.location, frame.code.co_name), frame.globals


def stand_in(location: errors.Location, name: str) -> types.CodeType:
    return _relocated(_CALLS, *location, name)


def is_stand_in(code: types.CodeType) -> bool:
    return code == _relocated(_CALLS, code.co_filename, code.co_firstlineno, code.co_name)


@functools.lru_cache(maxsize=4096)
def _relocated(code: types.CodeType, file: str, line: int, name: str) -> types.CodeType:
    # One entry without columns for each instruction, all on the first line.
    table = b"\xe8\0" * (len(code.co_code) // 2)
    return code.replace(co_filename=file, co_firstlineno=line, co_name=name, co_linetable=table)


def call_from(callers: Sequence[Caller], function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The innermost caller comes first."""
    for code, namespace in callers:
        function, args, kwargs = types.FunctionType(code, namespace), (function, args, kwargs), {}
    return function(*args, **kwargs)


def own_frames() -> int:
    """How many frames of torchwick's lie between a `call_from` made here and the code that called the compiled code."""
    frame = inspect.currentframe()
    count = 0
    while frame is not None and is_own(frame.f_code):
        frame = frame.f_back
        count = count + 1
    return count


def extend_traceback(error: BaseException, callers: Sequence[Caller]) -> None:
    """Adds the frames that the exception has passed through, innermost first."""
    for code, namespace in callers:
        # A generator's frame has no caller, so it keeps nothing else alive.
        waiting = _relocated(_WAITS, code.co_filename, code.co_firstlineno, code.co_name)
        frame = types.FunctionType(waiting, namespace)().gi_frame
        error.__traceback__ = types.TracebackType(error.__traceback__, frame, 0, code.co_firstlineno)
