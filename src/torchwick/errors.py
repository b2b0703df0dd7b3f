"""The errors that users see, and the three kinds of failure inside torchwick.

Only `Unsupported` may become a break, and only `CheckFailed` a quiet rerun. Anything else is a bug: the user is warned
once and the call runs eagerly, or under `fullgraph=True` it raises.
"""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import warnings
from typing import NamedTuple

import torch

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_STANDARD_LIBRARY = os.path.dirname(inspect.__file__) + os.sep


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@functools.cache
def is_library(file: str) -> bool:
    """Whether a file is PyTorch's, torchwick's or the standard library's, and so not the place to point a user to."""
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
    return is_standard or file.startswith((*_LIBRARIES, "<torchwick"))


def is_installed(file: str) -> bool:
    """Such code knows nothing of the program."""
    return is_library(file) or "site-packages" in file


def calling_location() -> Location | None:
    """The innermost line of the user's program on this thread's stack."""
    frame = inspect.currentframe()
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None


def describe(cause: str, location: Location | None, remedy: str) -> str:
    """Lays out a message as: what happened, where, and what to do about it."""
    lines = [cause]
    if location is not None:
        lines.append(f"{location}   {linecache.getline(*location).strip()}".rstrip())
    if remedy:
        lines.append(remedy)
    return "\n  ".join(lines)


class Error(Exception):
    """The base of every error that torchwick itself raises."""


class GraphBreak(Error):
    """Under `fullgraph=True`, the program did something that cannot be part of a graph."""


class BranchMismatch(Error):
    """The two sides of a conditional return different kinds of result."""


class DataDependent(Error):
    """Python needed a tensor's value at a time when only its type was known."""


class GuardFailed(Error):
    """A graph was called outside the assumptions under which it was captured."""


class LoadError(Error):
    """A saved program cannot be opened."""


class Mismatch(Error):
    """Under the option "check", compiled code and eager gave different results."""


class TraceWarning(UserWarning):
    """Part of a program was not captured, or not in the way that was asked for."""


def warn(cause: str, location: Location | None, remedy: str) -> None:
    warnings.warn_explicit(describe(cause, location, remedy), TraceWarning, *(location or Location("<unknown>", 0)))


class Unsupported(BaseException):
    """A stage cannot handle the program, so its caller must take a slower path, or tell the user.

    It is no `Exception`, so that library code between the two stages cannot swallow it.
    """

    public_class = Error

    def __init__(self, cause: str, remedy: str = "Move this step out of the captured function.") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.location: Location | None = None

    def without_frames(self) -> Unsupported:
        """A copy that is safe to keep: a traceback would keep a whole capture alive."""
        copy = type(self).__new__(type(self), self.cause)
        vars(copy).update(vars(self))
        return copy

    def for_user(self) -> Error:
        return self.public_class(describe(self.cause, self.location or calling_location(), self.remedy))


class CheckFailed(RuntimeError):
    """A compiled graph does not hold for this call, and has changed nothing. Eager has the answer, or the error."""


class InternalError(Exception):
    """A bug of torchwick's, from a place where any other exception would pass for a failed check."""


def failed_check(error: Exception) -> Exception:
    """What an exception from one of a compiled graph's ops or checks stands for."""
    if isinstance(error, CheckFailed | InternalError | Mismatch):
        return error
    failure = CheckFailed(f"{type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure


class NeedsData(Unsupported):
    public_class = DataDependent

    def __init__(self, how: object) -> None:
        remedy = "Use torchwick.cond, torch.where or a mask in place of Python control flow and data-dependent sizes."
        super().__init__(f"the program needs a tensor's values, through `{how}`", remedy)
