"""The errors that users see, and the one signal that the stages use to decline work."""

from __future__ import annotations

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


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


class TraceWarning(UserWarning):
    """Part of a program was not captured, and runs eagerly."""


class Unsupported(BaseException):
    """A stage cannot handle the program, so its caller must take a slower path. It never reaches users.

    It is no `Exception`, so that library code between the two stages cannot swallow it.
    """

    def __init__(self, cause: str, remedy: str = "Move this step out of the compiled function.") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.location: Location | None = None

    def without_frames(self) -> Unsupported:
        """A copy that is safe to keep: a traceback would keep a whole capture alive."""
        copy = Unsupported(self.cause, self.remedy)
        copy.location = self.location
        return copy
