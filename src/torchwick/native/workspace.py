"""The memory that native calls keep their intermediates in: one block per concurrent caller, shared by all graphs."""

from __future__ import annotations

from typing import NamedTuple

import numpy

from torchwick.native.schedule.memory import aligned
from torchwick.native.target import CACHE_LINE


class Workspace(NamedTuple):
    address: int
    size: int
    owner: object


# A list's pop and append are atomic, so callers need no lock.
_idle: list[Workspace] = []


def borrow(size: int) -> Workspace:
    try:
        workspace = _idle.pop()
        if workspace.size >= size:
            return workspace
        size = max(size, workspace.size * 5 // 4)  # a need that grows with every call must not allocate on each
    except IndexError:
        pass
    memory = numpy.empty(size + CACHE_LINE, numpy.uint8)  # NumPy asks for huge pages when a block is large
    return Workspace(aligned(memory.ctypes.data), size, memory)


give_back = _idle.append
release_all = _idle.clear
