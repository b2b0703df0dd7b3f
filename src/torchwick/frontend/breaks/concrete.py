"""The machine that runs frames plainly: on real values, recording nothing, with every call left to CPython.

CPython cannot take over a frame of ours. So this runs the step at a break, finishes a call that is given up on after a
break, and drives a generator that outlives its capture.
"""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Callable
from typing import Any, cast

from torchwick.frontend.execution import callers
from torchwick.frontend.execution.frames import Frame, Suspension
from torchwick.frontend.execution.machine import Machine
from torchwick.frontend.instructions.core import INSTRUCTIONS
from torchwick.frontend.instructions.interface import Executor, Operation
from torchwick.frontend.objects.classes import Classes
from torchwick.frontend.objects.heap import Heap
from torchwick.frontend.objects.journal import Journal
from torchwick.frontend.objects.shadows import Shadows
from torchwick.frontend.values import Raised, natively, raising


class _NoHeap(Heap):
    """Nothing is tracked, so every read and write goes to the object itself."""

    guards: Any = None

    def __init__(self) -> None:
        self._start_empty()
        self.journal = Journal(self.tracked, lambda: None)

    def tracked(self, value: object) -> None:
        return None

    def constant(self, value: Any) -> Any:
        return value


class Concrete(Machine):
    def __init__(self, handling: BaseException | None = None) -> None:
        self.handling = handling
        self.heap = _NoHeap()
        self.shadows = Shadows(self.heap)

    @property
    def classes(self) -> Classes:
        """A new one each time, since it remembers what it finds."""
        return Classes(self.heap, self.shadows)

    def count_step(self) -> None:
        pass

    def step(self, frame: Frame) -> bool | None:
        op, arg = frame.program.instructions[frame.position]
        frame.position += 1
        # What it lacks of an `Executor` is for fakes and tracked objects, which it never meets.
        return INSTRUCTIONS[op](cast(Executor, self), frame, arg)

    def perform(self, operation: Operation, *operands: Any) -> Any:
        return operation.plain(self, *operands)

    def branch(self, frame: Frame, test: Any, targets: dict[bool, int]) -> None:
        return None

    def roll(self, frame: Frame, function: Any, args: list[Any], position: int) -> bool:
        return False

    def generator_for(self, value: Any) -> None:
        return None

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = self.frame
        if frame is None:  # a generator passes an exception on to the one that it delegates to
            return natively(function, *args, **kwargs)
        if function is super and not args:
            args = frame.implicit_super_arguments(lambda cell: cell.cell_contents)
        try:
            return _while_handling(self.handling, _standing_for(frame), function, args, kwargs)
        except BaseException as error:
            raise Raised(error) from None

    def tail_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(function, *args, **kwargs)

    def unwind(self, frame: Frame, raised: Raised) -> bool:
        """Gives the exception's traceback the line that CPython would have."""
        shown = ((entry.f_code.co_filename, line) for entry, line in traceback.walk_tb(raised.error.__traceback__))
        if frame.location not in shown:
            stand_in = _standing_for(frame)(sys._getframe, (), {})
            entry = types.TracebackType(raised.error.__traceback__, stand_in, stand_in.f_lasti, frame.location.line)
            raised.error.__traceback__ = entry
        return super().unwind(frame, raised)


def _standing_for(frame: Frame) -> Callable[..., Any]:
    """A function that makes a call with the frame's file, line, name and globals, for whatever looks at its caller."""
    return types.FunctionType(*callers.caller_of(frame))


def _while_handling(error: BaseException | None, function: Callable[..., Any], *args: Any) -> Any:
    if error is None:
        return function(*args)
    saved = error.__traceback__, error.__context__
    try:
        raise error
    except BaseException:
        error.__traceback__, error.__context__ = saved
        return function(*args)


def finish_plainly(suspension: Suspension) -> Any:
    return raising(Concrete(suspension.handling).resume, suspension.frames)


def take_one_step(suspension: Suspension) -> None:
    """Runs the instruction at a break. If that raises, the suspension moves on to the handler."""

    def step(frames: list[Frame]) -> None:
        vm.frame = frames[-1]
        try:
            vm.step(frames[-1])
        except Raised as escaped:
            raised = escaped
            while frames and not vm.unwind(frames[-1], raised):
                generator = frames.pop().generator
                raised = generator.fail(vm, raised) if generator else raised
            if not frames:
                raise raised from None

    vm = Concrete(suspension.handling)
    raising(step, suspension.frames)
    suspension.handling = vm.handling
