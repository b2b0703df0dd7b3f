"""The memory that native calls keep their intermediates in: one block per concurrent caller, shared by all graphs.

Small blocks are kept. A large one goes back to the system unless calls keep needing it, as fresh pages are slow.
"""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import numpy

from torchwick.host.target import CACHE_LINE
from torchwick.schedule.memory import aligned

_LARGE = 32 * 2**20
_MOST_SLACK = 4  # a large block serves no call that needs less than this part of it
_LEAST_PATIENCE, _MOST_PATIENCE = 32, 1024


@dataclass(slots=True, eq=False)
class Workspace:
    address: int
    size: int
    owner: object
    idle_calls: int = 0


# A list's pop, remove and append are atomic, so callers need no lock.
_small: list[Workspace] = []
_large: list[Workspace] = []
_patience = 0  # native calls for which a large block may lie idle. It grows when one was freed too soon.
_last_freed = 0  # that block's size


def borrow(size: int) -> Workspace:
    if size > _LARGE:
        return _borrow_large(size)
    try:
        workspace = _small.pop()
    except IndexError:
        return _allocate(size)
    return workspace if workspace.size >= size else _allocate(min(_grown(workspace.size, size), _LARGE))


def give_back(workspace: Workspace) -> None:
    workspace.idle_calls = 0
    (_large if workspace.size > _LARGE else _small).append(workspace)
    if _large:
        _free_idle_blocks()


class Lease:
    """Held by compiled code. When that is dropped the large blocks go too, as they may have been for it alone."""

    def __init__(self) -> None:
        weakref.finalize(self, release_large)

    def __reduce__(self) -> Any:
        return Lease, ()


def release_large() -> None:
    global _patience, _last_freed
    _large.clear()
    _patience = _last_freed = 0


def release_all() -> None:
    _small.clear()
    release_large()


def _allocate(size: int) -> Workspace:
    memory = numpy.empty(size + CACHE_LINE, numpy.uint8)  # NumPy asks for huge pages when a block is large
    return Workspace(aligned(memory.ctypes.data), size, memory)


def _grown(earlier: int, size: int) -> int:
    """A need that grows with every call must not allocate on each."""
    return max(size, earlier * 5 // 4)


def _borrow_large(size: int) -> Workspace:
    global _patience, _last_freed
    for workspace in _large[::-1]:
        if size <= workspace.size <= size * _MOST_SLACK and _take(workspace):
            return workspace
    if _last_freed <= size * _MOST_SLACK <= _last_freed * _MOST_SLACK**2:
        _patience = min(max(2 * _patience, _LEAST_PATIENCE), _MOST_PATIENCE)
        _last_freed = 0
    outgrown = next((workspace.size for workspace in _large[::-1] if workspace.size < size and _take(workspace)), 0)
    return _allocate(_grown(outgrown, size))


def _take(workspace: Workspace) -> bool:
    """False if another thread was first."""
    with contextlib.suppress(ValueError):
        _large.remove(workspace)
        return True
    return False


def _free_idle_blocks() -> None:
    global _last_freed
    for workspace in _large.copy():
        workspace.idle_calls += 1
        if workspace.idle_calls > _patience and _take(workspace):
            _last_freed = workspace.size
