"""PyTorch's own OpenMP pool, which native code borrows so that two pools never fight over the cores."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading

import torch

from torchwick.host import libraries, pyruntime

GNU_INTERFACE = "GOMP_parallel", "GOMP_barrier"
INTEL_INTERFACE = "__kmpc_fork_call", "__kmpc_push_num_threads", "__kmpc_barrier", "__kmpc_global_thread_num"
QUERIES = "omp_get_thread_num", "omp_get_num_threads"
LOCATION = "torchwick_openmp_location"
_SOFT_PAUSE = 1


class _Location(ctypes.Structure):
    """Intel's interface is told the place in the source of each call."""

    _fields_ = (("flags", ctypes.c_int32 * 4), ("text", ctypes.c_char_p))


_library = libraries.pytorch
_location = _Location((0, 2, 0, 0), b";torchwick;native;0;0;;")
_forker = threading.local()
_has_lost_pool = False


def _dismiss_pool() -> None:
    """A child has none of the pool's threads, and any parallel op would wait for them forever, PyTorch's own too.

    So the forking thread's pool is ended first. Both processes start a new one when they need it.
    """
    pause = getattr(_library(), "omp_pause_resource_all", None)
    has_ended = pause is not None and pause(_SOFT_PAUSE) == 0
    # LLVM's and Intel's refuse to pause a pool that is paused already, but restart it in a child by themselves.
    restarts_itself = hasattr(_library(), "__kmpc_fork_call")
    _forker.has_pool = _has_lost_pool or not (has_ended or restarts_itself)


def _do_without_pool() -> None:
    global _has_lost_pool
    if openmp_symbols() and getattr(_forker, "has_pool", True):
        _has_lost_pool = True
        torch.set_num_threads(1)


pyruntime.at_fork(before=_dismiss_pool, after_in_child=_do_without_pool)


@functools.cache
def openmp_symbols() -> dict[str, int]:
    """Empty when PyTorch was built without OpenMP; everything then runs on the calling thread."""
    names = *(INTEL_INTERFACE if sys.platform == "win32" else GNU_INTERFACE), *QUERIES
    if not all(hasattr(_library(), name) for name in names):
        return {}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_location))  # the pool's threads outlive this module
    return {name: libraries.address(_library(), name) for name in names} | {LOCATION: ctypes.addressof(_location)}


def team_size() -> int:
    return 1 if _has_lost_pool else torch.get_num_threads()
