"""Puts off the Python handlers of signals, so that Ctrl-C cannot land in the middle of a training step's writes."""

from __future__ import annotations

import signal
import threading
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_waiting: list[tuple[Any, int, Any]] = []


class Interrupted(BaseException):
    """What a handler raised from inside a graph. Being wrapped keeps it from passing for a failure of that graph."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Held:
    """From its making until `release`. Handlers run on the main thread alone, so no other needs this."""

    def __init__(self) -> None:
        numbers = _SIGNALS if _is_main_thread() else ()
        self._handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
        try:
            for number in self._handlers:
                signal.signal(number, self._note)
        except BaseException:  # from a handler that was not yet put off
            self.release()
            raise

    def _note(self, number: Any, frame: Any) -> None:
        _waiting.append((self._handlers[number], number, frame))

    def release(self) -> None:
        for number, handler in reversed(self._handlers.items()):
            signal.signal(number, handler)
        if self._handlers:
            _run_handlers()


def let_through() -> None:
    """For a loop that may never end. Its graph can still fail there, and so has committed nothing."""
    if _waiting and _is_main_thread():
        try:
            _run_handlers()
        except BaseException as error:
            raise Interrupted(error) from None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _run_handlers() -> None:
    if _waiting:
        handler, number, frame = _waiting.pop(0)
        try:
            handler(number, frame)
        finally:
            _run_handlers()
