"""Generators that outlive a piece. The program holds one of CPython's own, which passes everything on to our frame."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.execution.machine import Machine
from torchwick.frontend.objects.generators import Generator, Progress
from torchwick.frontend.values import raising


def _relay(ours: Generator) -> Any:
    item = None
    is_waiting = bool(ours.resumptions)
    method: Callable[[Any], Any]
    while True:
        try:
            method = ours.send
            argument = (yield item) if is_waiting else None
        except BaseException as error:
            method = ours.throw
            argument = error
        try:
            item = raising(method, argument)
            is_waiting = True
        except StopIteration as stop:
            return stop.value


def real_generator(vm: Machine, frame: Frame, progress: Progress) -> Any:
    ours = Generator(vm, frame)
    real = _relay(ours)
    real.__name__ = frame.code.co_name
    real.__qualname__ = frame.code.co_qualname
    ours.relay = weakref.ref(real)
    restore(ours, frame, progress)
    return real


def restore(ours: Generator, frame: Frame, progress: Progress) -> None:
    """Moves a generator on to where a piece has taken it."""
    real = ours.relay()
    had_started = bool(ours.resumptions)
    ours.frame = frame
    (ours.resumptions, ours.handling, ours.outer, is_running) = progress
    frame.generator, ours.held = (ours, real) if is_running else (None, None)
    if real is not None and ours.resumptions and not had_started:
        next(real)


def behind(real: Any) -> Generator | None:
    """None for any other object, and for a relay that has ended or is passing something on."""
    if type(real) is not types.GeneratorType or real.gi_code is not _relay.__code__ or real.gi_running:
        return None
    return real.gi_frame and real.gi_frame.f_locals["ours"]
