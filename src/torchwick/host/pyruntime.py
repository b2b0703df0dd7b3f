"""What a compile holds and changes in CPython while it lasts, and what becomes of that in a fork."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torchwick.host import interrupts

Result = TypeVar("Result")

# One of the program's threads compiles at a time, and beside it one of ours. Running takes no lock.
compiling = threading.RLock()
compiling_in_background = threading.RLock()

_EXTRA_RECURSION = 10_000
# Seconds that a fork waits for a compile, which may be inside an import. But it may also be waiting for the forker.
_FORK_PATIENCE = 3.0

_usual: tuple[bool, int] | None = None  # during a compile: whether garbage was collected, and the recursion limit
_suited: set[int] = set()  # the threads that are compiling
_changing_settings = threading.RLock()
_brief_locks: list[Any] = [_changing_settings]
_forker = threading.local()


@contextlib.contextmanager
def suited_to_compiling() -> Iterator[None]:
    """Each call of the program, and each level of an expression, costs several frames of ours. And with a model library
    loaded, one pass of the garbage collector takes as long as a whole capture."""
    global _usual
    if (thread := threading.get_ident()) in _suited:
        yield
        return
    with interrupts.at_safe_points():
        try:
            with _changing_settings:
                _suited.add(thread)
                if _usual is None:
                    _usual = gc.isenabled(), sys.getrecursionlimit()
                    gc.disable()
                    sys.setrecursionlimit(_usual[1] + _EXTRA_RECURSION)
            yield
        finally:
            with _changing_settings:
                _suited.discard(thread)
                _restore_settings()


def with_room_for_frames(function: Callable[..., Result], *args: Any) -> Result:
    """CPython keeps frames in small chunks, and maps and unmaps one whenever a call crosses the end of the last. A
    deep recursion has hot loops at such places. But a huge frame gets a chunk of twice its size."""
    return function(*args)


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**15)


def _restore_settings() -> None:
    global _usual
    if _usual is not None and not _suited:
        collecting, limit = _usual
        if sys.getrecursionlimit() == limit + _EXTRA_RECURSION:  # or else another thread has set its own
            sys.setrecursionlimit(limit)
        if collecting:
            gc.enable()
        _usual = None


def recursion_limit() -> int:
    """As the program set it."""
    return usual[1] if (usual := _usual) else sys.getrecursionlimit()


def brief_lock(existing: Any = None) -> Any:
    """For work that waits for nothing else, and that a forked child must not find half done."""
    _brief_locks.append(lock := existing or threading.RLock())
    return lock


def at_fork(**handlers: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def _before_fork() -> None:
    held = _forker.held = []
    held += (lock for lock in (compiling_in_background, compiling) if lock.acquire(timeout=_FORK_PATIENCE))
    for lock in _brief_locks:
        lock.acquire()
        held.append(lock)


def _in_parent() -> None:
    for lock in reversed(vars(_forker).pop("held", ())):
        lock.release()


def _in_child() -> None:
    held = getattr(_forker, "held", ())
    _in_parent()
    interrupts.forget_other_threads()
    orphaned: list[Any] = [lock for lock in (compiling, compiling_in_background, *_brief_locks) if lock not in held]
    if compiling not in held or compiling_in_background not in held:
        _suited.intersection_update([threading.get_ident()])  # any other's compile is lost, and has published nothing
        _restore_settings()
        if sys.version_info < (3, 12):
            orphaned += [vars(found)["lock"] for found in gc.get_objects() if type(found) is functools.cached_property]
    for lock in orphaned:
        lock._at_fork_reinit()


at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
