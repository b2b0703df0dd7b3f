"""Puts off the Python handlers of signals, so that Ctrl-C cannot land in the middle of a training step's writes, or
between a compile's changing one of PyTorch's modes and its undertaking to change it back."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_waiting: list[tuple[Any, int, Any]] = []
at_each_safe_point: list[Callable[[], None]] = []  # once for each compile in the background
_holds: list[Held] = []  # the main thread's, innermost last


class Interrupted(BaseException):
    """What a handler raised inside a graph or a compile, or a graph after a collective. Being wrapped keeps it from
    passing for a failure after which the call runs again."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Held:
    """From its making until `release`. Handlers run on the main thread alone, so no other needs this."""

    def __init__(self, is_compile: bool = False) -> None:
        numbers = _SIGNALS if is_main_thread() else ()
        self.is_compile = is_compile
        self.is_lifted = False
        self.thread = threading.get_ident()
        self._handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
        try:
            if self._handlers:
                _holds.append(self)
            for number in self._handlers:
                signal.signal(number, self._note)
        except BaseException:  # from a handler that was not yet put off
            self.release()
            raise

    def _note(self, number: Any, frame: Any) -> None:
        """A second Ctrl-C stops a compile that is stuck."""
        insists = self.is_compile and number == signal.SIGINT and any(entry[1] == number for entry in _waiting)
        if not insists:
            _waiting.append((self._handlers[number], number, frame))
        if insists or self.is_lifted:
            let_through()

    def release(self) -> None:
        if self in _holds:
            _holds.remove(self)
        for number, handler in reversed(self._handlers.items()):
            signal.signal(number, handler)
        if self._handlers:
            _run_handlers()


@contextlib.contextmanager
def at_safe_points() -> Iterator[None]:
    """For a compile, which calls `safe_point` often."""
    held = Held(is_compile=True)
    try:
        yield
    except Interrupted as interrupted:
        raise interrupted.error from None
    finally:
        held.release()


def safe_point() -> None:
    if at_each_safe_point:
        for call in at_each_safe_point[:1]:
            call()
    if _waiting and _holds and _holds[0].is_compile:
        let_through()


@contextlib.contextmanager
def anywhere() -> Iterator[None]:
    """For a part of a compile that is someone else's code, and so has no safe points."""
    lifted = [held for held in _holds if held.is_compile and is_main_thread()]
    try:
        for held in lifted:
            held.is_lifted = True
        safe_point()
        yield
    finally:
        for held in lifted:
            held.is_lifted = False


def let_through() -> None:
    """For a loop that may never end. Its graph can still fail there, and so has committed nothing."""
    if _waiting and is_main_thread():
        try:
            _run_handlers()
        except BaseException as error:
            raise Interrupted(error) from None


def handle_ctrl_c() -> None:
    """For a native call that has taken the signal from CPython, and stopped where nothing is half written."""
    handler = signal.getsignal(signal.SIGINT)
    if callable(handler):
        try:
            handler(signal.SIGINT, sys._getframe())
        except Exception as error:
            raise Interrupted(error) from None
    let_through()


def forget_other_threads() -> None:
    """For a forked child."""
    _waiting.clear()
    for held in reversed(_holds.copy()):
        if held.thread != threading.get_ident():
            held.release()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _run_handlers() -> None:
    if _waiting:
        handler, number, frame = _waiting.pop(0)
        try:
            handler(number, frame)
        finally:
            _run_handlers()
