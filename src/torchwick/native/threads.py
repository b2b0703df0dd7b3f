"""PyTorch's own OpenMP pool, which native code borrows so that two pools never fight over the cores."""

from __future__ import annotations

import ctypes
import functools
import os

import torch

from torchwick import torch_private

_SYMBOLS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def openmp_symbols() -> dict[str, int]:
    """Empty when PyTorch was built without OpenMP; everything then runs on the calling thread."""
    library = ctypes.CDLL(torch_private.EXTENSION_PATH)
    if not all(hasattr(library, name) for name in _SYMBOLS):
        return {}
    return {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in _SYMBOLS}


def team_size() -> int:
    """A forked child has lost the pool's threads, and a team would wait for them forever."""
    return 1 if _forked else torch.get_num_threads()
