"""The machine that captures: its state, and what it notes as it runs."""

from __future__ import annotations

import itertools
import os
import sys
import types
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from torchwick import interrupts
from torchwick.dispatch.dispatcher import Dispatcher, Layer, Route
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import BranchMismatch, Location, Unsupported, is_library
from torchwick.frontend import calls, iterators, spelling
from torchwick.frontend.classes import Classes
from torchwick.frontend.decoder import decode
from torchwick.frontend.flow import flow_of
from torchwick.frontend.frames import Frame
from torchwick.frontend.generators import Generator
from torchwick.frontend.gradients import Gradients
from torchwick.frontend.heap import Heap
from torchwick.frontend.instructions import INSTRUCTIONS
from torchwick.frontend.machine import Machine
from torchwick.frontend.modes import Modes
from torchwick.frontend.peeking import Peeking
from torchwick.frontend.resuming import generator_behind
from torchwick.frontend.shadows import Shadows
from torchwick.frontend.values import NextItem, Uncapturable
from torchwick.frontend.varying import History

MOST_STEPS = 200_000  # calls, loop passes and tensor ops; a 30-layer language model takes about 20,000
_DEEPEST_CALLS = 300

_NUMPY, _MODULES = (module.__path__[0] + os.sep for module in (numpy, torch.nn.modules))


@dataclass(frozen=True)
class Plan:
    """How to go about one attempt at a capture."""

    history: History = field(default_factory=History)
    may_peek: bool = True  # values may be read from tensors, to serve as examples
    defers_text: bool = True  # a number that varies is not put into a string until the string is needed
    is_transformed: bool = False  # `torch.func` is active around the call, and will see the graph's ops
    is_exported: bool = False  # the graph will be captured again, so PyTorch must be able to differentiate its ops
    carries_subclasses: bool = False  # a tensor subclass may be passed around, and its uses are breaks
    stop_at: int | None = None  # by the clock
    spell_from: int | None = None  # from then on, a break can interrupt any call that `spelling.py` knows


class Stopped(BaseException):
    """The clock has reached the plan's stop."""

    def __init__(self, frames: list[Frame], handling: BaseException | None) -> None:
        self.frames, self.handling = frames, handling


class Interpreter(Machine):
    """Captures one call, or one piece of it."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self._located: tuple[Any, Location | None] = None, None
        self.tracing = Tracing(Faking(), self.user_location)
        self.heap = Heap(self.tracing, plan.history, plan.is_transformed, plan.carries_subclasses)
        self.peeking = Peeking(
            Faking(folds_literals=True, scope=self.tracing.scope), self.tracing, self.heap, plan.may_peek
        )
        self.tracing.below = self.peeking
        self.dispatcher = Dispatcher(Route(self.tracing, (Layer.TRACE, Layer.FAKE), self.tracing))
        self.shadows = Shadows(self.heap)
        self.classes = Classes(self.heap, self.shadows)
        self.modes = Modes(self.heap)
        self.gradients = Gradients(self)
        self.caller_is_handling = sys.exception() is not None
        self.generators: list[Generator] = []
        self.taken_over: dict[Generator, Generator] = {}  # its copies of those that earlier pieces left behind
        self.context: dict[Any, Any] = {}  # for each context variable that the program has set, its latest token
        self.operator_calls: list[tuple[Any, Layer, list[int]]] = []  # those in progress, with their functions
        self.tensor_error: Unsupported | None = None
        self.exits: list[int] | None = None  # once something has gone wrong: where a capture could stop short of it
        self.spell_from: int | None = None  # and from when spelling out would let it stop nearer to the cause
        self.spells_out = False
        self.has_custom_functions = False
        self.catches = False  # whether the program has `except` clauses of its own
        self._clock = self._steps = self._depth = 0

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self, function, args, kwargs)

    def tail_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call whose result goes straight onto the present frame's stack."""
        return calls.call(self, function, args, kwargs, self.frame is None or self.frame.is_resumable)

    def call_body(self, body: types.FunctionType | Any, /, *args: Any, **kwargs: Any) -> Any:
        """Interprets a function of torchwick's own."""
        return calls.call_python(self, self.heap.constant(body), args, kwargs)

    def generator_for(self, value: Any) -> Generator | None:
        """None if the value is no generator whose frame is ours."""
        return value if type(value) is Generator else generator_behind(self, value)

    def step(self, frame: Frame) -> bool | None:
        frame.started_at = now = self._clock
        self._clock += 1
        if now == self.plan.stop_at:
            raise Stopped(self.chain()[::-1], self.handling)
        if now == self.plan.spell_from:
            self.spells_out = True
        op, arg = frame.program.instructions[frame.position]
        frame.position += 1
        if self.spells_out and frame.is_resumable and spelling.run_instruction(self, frame, op, arg):
            return None
        return INSTRUCTIONS[op](self, frame, arg)

    def run(self, frame: Frame, error: BaseException | None = None) -> Any:
        self.count_step()
        if self._depth > _DEEPEST_CALLS:
            raise Uncapturable(f"calls are nested more than {_DEEPEST_CALLS} deep")
        if frame.program.handlers and not is_library(frame.code.co_filename):
            self.catches |= ("match_exception", None) in frame.program.instructions
        self._depth += 1
        try:
            return super().run(frame, error)
        finally:
            self._depth -= 1

    def note_escape(self, escaping: BaseException) -> None:
        if isinstance(escaping, Unsupported):
            self._note_trouble(escaping)
        elif isinstance(escaping, Exception) and not isinstance(escaping, BranchMismatch):
            # Ours, since the program's own exceptions travel as `Raised`.
            cause = f"the interpreter could not follow this step ({type(escaping).__name__}: {escaping})"
            raise self._note_trouble(Unsupported(cause)) from escaping

    def note_tensor_error(self, error: Exception) -> None:
        """An op may fail on fakes where it would not on data, so a capture that carries on past this is not kept."""
        if self.tensor_error is None:
            self.tensor_error = self._note_trouble(
                Unsupported(f"a tensor operation raised {type(error).__name__}: {error}")
            )

    def _note_trouble(self, reason: Unsupported) -> Unsupported:
        """The best place to stop is the innermost frame, but a library's insides are not worth compiling in pieces."""
        reason.location = reason.location or self.user_location()
        if self.exits is None:
            chain = list(itertools.takewhile(_can_be_rebuilt, reversed(self.chain())))
            resumable = list(itertools.takewhile(lambda frame: frame.is_resumable, chain))
            if resumable and not all(_is_plumbing(frame, reason, True) for frame in chain[len(resumable) :]):
                self.spell_from = resumable[-1].started_at
            resumable.reverse()
            resumable.sort(key=lambda frame: _is_plumbing(frame, reason, with_modules=self.spells_out))
            self.exits = [frame.started_at for frame in resumable if frame.started_at is not None]
        return reason

    def count_step(self) -> None:
        interrupts.safe_point()
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise Uncapturable(f"it takes more than {MOST_STEPS:,} steps", "Compile the body of its loop instead.")

    def chain(self) -> list[Frame]:
        """Innermost first."""
        frames = [self.frame] if self.frame else []
        while frames and frames[-1].caller:
            frames.append(frames[-1].caller)
        return frames

    def user_location(self) -> Location | None:
        """The innermost line outside PyTorch, torchwick and the standard library, or else the innermost of all."""
        frame = self.frame
        while frame is not None and is_library(frame.code.co_filename):
            frame = frame.caller
        frame = frame or self.frame
        if frame is not None and (place := (frame, frame.position)) != self._located[0]:
            self._located = place, frame.location  # guards ask in bursts, and finding a line is slow
        return self._located[1] if frame else None


def _can_be_rebuilt(frame: Frame) -> bool:
    """One path of a branch on a tensor, which has a program of its own, cannot."""
    return flow_of(frame.code).can_be_resumed and frame.program == decode(frame.code)


def _is_plumbing(frame: Frame, reason: Unsupported, with_modules: bool) -> bool:
    file = frame.code.co_filename
    if frame.code is torch.nn.parallel.DistributedDataParallel.forward.__code__:  # the user's whole model is inside
        return False
    if file == iterators.__file__:  # beside the native iterator that it cannot advance, it may wrap a generator
        return not isinstance(reason, NextItem)
    return file.startswith(_NUMPY) or (is_library(file) and (with_modules or not file.startswith(_MODULES)))
