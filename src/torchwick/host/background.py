"""Runs compiles on other threads, one at a time, and keeps them from holding up the program.

PyTorch gives up the GIL around each op, and a busy Python thread would then keep it for 5 ms each time. So a job sleeps
as long as it works, and all through any capture.
"""

from __future__ import annotations

import atexit
import contextvars
import threading
import time
from collections.abc import Callable

from torchwick.host import interrupts, pyruntime

_SLICE = 0.002  # seconds
_PARKING = 0.05
_LONGEST_PAUSE = 1.0  # the capture may be waiting for an import that the job has begun


class _Stopped(BaseException):
    """The process is ending."""


class _Job(threading.Thread):
    def __init__(self, work: Callable[[], None], when_lost: Callable[[], None]) -> None:
        super().__init__(name="torchwick compile", daemon=True)
        self.when_lost: Callable[[], None] | None = when_lost  # until the work is done
        self.is_stopped = False
        self.is_parked = False
        self.slice_ends = 0.0
        self._work = work
        self._variables = contextvars.copy_context()

    def run(self) -> None:
        try:
            with pyruntime.compiling_in_background, pyruntime.suited_to_compiling():
                _give_way()
                self._variables.run(self._work)
        except _Stopped:
            pass
        finally:
            interrupts.at_each_safe_point.remove(_give_way)
            self.when_lost = None
            del self._work, self._variables
        if self.is_stopped:
            self._park()

    def _park(self) -> None:
        """A backward pass that was stopped leaves tensors in PyTorch's thread-local queue. The thread would free them
        after `join` has returned, and asking for the GIL that late aborts the process."""
        self.is_parked = True
        threading.Event().wait()

    def wait(self) -> None:
        was_parked = False
        while self.is_alive() and not was_parked:
            was_parked = self.is_parked  # one more turn lets it go to sleep
            self.join(_PARKING)


# A job stays here until its thread has gone, since to free its tensors is to be inside PyTorch too.
_jobs: list[_Job] = []
_starting = pyruntime.brief_lock()


def start(work: Callable[[], None], when_lost: Callable[[], None]) -> None:
    """A forked child has no threads, so there `when_lost` is called in place of what is left of `work`."""
    job = _Job(work, when_lost)
    with _starting:
        interrupts.at_each_safe_point.append(_give_way)
        try:
            job.start()
        except RuntimeError:  # as at exit
            interrupts.at_each_safe_point.remove(_give_way)
        _jobs[:] = filter(_Job.is_alive, [*_jobs, job])


def is_in_a_job() -> bool:
    return type(threading.current_thread()) is _Job


def wait() -> None:
    """Until the jobs so far have ended."""
    for job in _jobs.copy():
        job.wait()


def _give_way() -> None:
    job = threading.current_thread()
    if type(job) is not _Job:
        return
    if job.is_stopped:
        raise _Stopped
    if time.perf_counter() > job.slice_ends:
        time.sleep(_SLICE)
        if pyruntime.compiling.acquire(timeout=_LONGEST_PAUSE):
            pyruntime.compiling.release()
        job.slice_ends = time.perf_counter() + _SLICE


@atexit.register
def _stop() -> None:
    """CPython would end the thread wherever it is, which inside PyTorch aborts the process."""
    for job in _jobs.copy():
        job.is_stopped = True
    wait()


def _forget_jobs() -> None:
    lost = _jobs.copy()
    _jobs.clear()
    interrupts.at_each_safe_point.clear()
    for job in lost:
        if job.when_lost:
            job.when_lost()


pyruntime.at_fork(after_in_child=_forget_jobs)
