"""The settings of CPython that a compile changes while it lasts."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

# The hash-consing tables and LLVM are shared, so one thread compiles at a time. Running takes no lock.
compiling = threading.RLock()

_EXTRA_RECURSION = 10_000

_borrowed_recursion = 0


@contextlib.contextmanager
def suited_to_compiling() -> Iterator[None]:
    """Each call of the program, and each level of an expression, costs several frames of ours. And with a model library
    loaded, one pass of the garbage collector takes as long as a whole capture."""
    collecting = gc.isenabled()
    gc.disable()
    _borrow_recursion(_EXTRA_RECURSION)
    try:
        yield
    finally:
        _borrow_recursion(-_EXTRA_RECURSION)
        if collecting:
            gc.enable()


def _borrow_recursion(frames: int) -> None:
    global _borrowed_recursion
    _borrowed_recursion += frames
    sys.setrecursionlimit(sys.getrecursionlimit() + frames)


def recursion_limit() -> int:
    """As the program set it."""
    return sys.getrecursionlimit() - _borrowed_recursion
