"""The machine that captures: its state, and what it notes as it runs."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy
import torch

from torchwick.dispatch.dispatcher import Dispatcher, Layer, Route
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import BranchMismatch, Location, Unsupported, is_library
from torchwick.frontend.breaks.resuming import generator_behind
from torchwick.frontend.bytecode.decoder import decode
from torchwick.frontend.bytecode.flow import flow_of
from torchwick.frontend.control_flow import branching, rolling
from torchwick.frontend.control_flow.merging import Merges
from torchwick.frontend.execution import callers
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.execution.machine import Machine
from torchwick.frontend.execution.plan import CapturePlan
from torchwick.frontend.instructions.core import INSTRUCTIONS
from torchwick.frontend.instructions.interface import Operation
from torchwick.frontend.instructions.operations import COMPARE, GET_ATTRIBUTE
from torchwick.frontend.library import sharded
from torchwick.frontend.objects import iterators, truths
from torchwick.frontend.objects.classes import Classes
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.heap import Heap
from torchwick.frontend.objects.shadows import Shadows
from torchwick.frontend.torch_state.gradients import Gradients
from torchwick.frontend.torch_state.modes import Modes
from torchwick.frontend.values import Fault, NextItem, Raised, Uncapturable
from torchwick.frontend.vm import calls, rejection
from torchwick.frontend.vm.after_collectives import AfterCollectives
from torchwick.frontend.vm.custom_writes import BreakingAtCustomWrites
from torchwick.frontend.vm.hints import DataDependentHints
from torchwick.frontend.vm.repeats import Repeats
from torchwick.host import interrupts, torch_private

MOST_STEPS = 200_000  # calls, loop passes and tensor ops; a 30-layer language model takes about 20,000
_MOST_TRIAL_STEPS = 2_000
_DEEPEST_CALLS = 300
_MOST_UNREPEATABLE = 3  # lines, each of which has cost an attempt

_NUMPY, _MODULES = (module.__path__[0] + os.sep for module in (numpy, torch.nn.modules))


class Stopped(BaseException):
    """The clock has reached the plan's stop."""

    def __init__(self, frames: list[Frame], handling: BaseException | None) -> None:
        self.frames = frames
        self.handling = handling


class Interpreter(Machine):
    """Captures one call, or one piece of it."""

    def __init__(self, plan: CapturePlan) -> None:
        sharded.register_if_imported()
        self.plan = plan
        self._located: tuple[Any, Location | None] = None, None
        self.repeats = Repeats(self)
        self.tracing = Tracing(Faking(), self.user_location)
        self.heap = Heap(self.tracing, plan)
        self.hints = DataDependentHints(
            Faking(folds_literals=True, scope=self.tracing.scope), self.tracing, self.heap, plan.may_take_hints
        )
        below = BreakingAtCustomWrites(self.hints) if plan.may_break else self.hints
        self.tracing.below = AfterCollectives(below, self.hints, plan.may_break)
        self.dispatcher = Dispatcher(Route(self.tracing, (Layer.TRACE, Layer.FAKE), self.tracing))
        self.shadows = Shadows(self.heap)
        self.classes = Classes(self.heap, self.shadows)
        self.modes = Modes(self.heap, self.tracing, plan.findings)
        self.merges = Merges(self)
        self.gradients = Gradients(self, self.modes)
        self.caller_is_handling = sys.exception() is not None
        self.generators: list[Generator] = []
        self.taken_over: dict[Generator, Generator] = {}  # its copies of those that earlier pieces left behind
        self.context: dict[Any, Any] = {}  # for each context variable that the program has set, its latest token
        self.operator_calls: list[tuple[Any, Layer, list[int]]] = []  # those in progress, with their functions
        self.selectors: list[Callable[..., torch.Tensor]] = []  # in place of `select`, within loops that are rolled
        self.tensor_error: Unsupported | None = None
        self.exits: list[int] | None = None  # once something has gone wrong: where a capture could stop short of it
        self.desugar_from: int | None = None  # and from when desugaring would let it stop nearer to the cause
        self.desugars = False
        self.has_custom_functions = False
        self.catches = False  # whether the program has `except` clauses of its own
        self.cached_calls: list[Any] = []  # those of cached functions, with None for one that is not to be repeated
        self.constant_calls = 0  # of functions that are marked as having a constant result
        self.tracebacks: dict[int, tuple[BaseException, list[callers.Caller]]] = {}  # by the exception's id
        self._deciding: set[Frame] = set()  # those that have compared numbers from data in a loop
        self._clock = self._steps = self._depth = 0

    @property
    def is_in_subgraph(self) -> bool:
        return self.dispatcher.route.tracing is not self.tracing

    @property
    def can_stop_short(self) -> bool:
        """Whether a break could come before what has gone wrong."""
        return self.plan.may_break and bool(self.exits)

    @property
    def may_repeat_calls(self) -> bool:
        plan = self.plan
        is_special = plan.is_transformed or plan.is_trial or self.desugars or self.heap.wrappers
        is_nested = self.is_in_subgraph or self.selectors or self.handling is not None
        return len(plan.findings.unrepeatable) < _MOST_UNREPEATABLE and not (is_special or is_nested)

    @property
    def may_copy_nodes(self) -> bool:
        """Not while a layer keeps track of the tensors that ops make."""
        return not (self.modes.tracks_inference_tensors or torch_private.transforms_active())

    @property
    def can_spare_a_size_from_data(self) -> bool:
        return self.hints.can_spare_a_run and not (self.is_in_subgraph or torch_private.transforms_active())

    def new_trial(self) -> Interpreter:
        return Interpreter(CapturePlan(may_take_hints=False, is_trial=True))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self, function, args, kwargs)

    def tail_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return calls.call(self, function, args, kwargs, self.frame is None or self.frame.is_resumable)

    def call_polyfill(self, polyfill: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Interprets a function of torchwick's own."""
        return calls.call_python(self, self.heap.constant(polyfill), args, kwargs)

    def perform(self, operation: Operation, *operands: Any) -> Any:
        may_desugar = self.desugars and self.frame and self.frame.is_resumable
        if may_desugar and operation.desugar and (call := operation.desugar(self, *operands)):
            return self.tail_call(*call)
        if operation is GET_ATTRIBUTE and self.heap.journal.open_calls:
            return self.repeats.writing_calls.reading_attribute(lambda: operation.model(self, *operands))
        if operation is COMPARE and self.hints.count and self.plan.may_break:
            return self._compare_data(*operands)
        return operation.model(self, *operands)

    def _compare_data(self, *operands: Any) -> Any:
        frame, nodes = self.frame, self.tracing.graph.nodes
        count = len(nodes)
        result = COMPARE.model(self, *operands)
        has_assumed = len(nodes) > count and type(result) is bool
        if has_assumed and frame and frame.is_resumable and frame.caller and rejection.is_in_a_loop(frame):
            self._deciding.add(frame)
        return result

    def branch(self, frame: Frame, test: Any, targets: dict[bool, int]) -> bool | None:
        if not (truths.is_undecided(test) or truths.is_truth(test)):
            return None
        self.heap.journal.cancel()
        if type(test) is FakeTensor:
            return branching.branch(self, frame, test, targets)
        try:
            return branching.branch(self, frame, test.test, targets)
        except Unsupported as reason:
            reason.location = reason.location or self.user_location()
            truths.give_up(self, test, reason)

    def roll(self, frame: Frame, function: Any, args: list[Any], position: int) -> bool:
        items = rolling.items_of(self, function, args) if self.plan.is_native else None
        return (
            items is not None and not torch_private.transforms_active() and rolling.roll(self, frame, items, position)
        )

    def new_generator(self, frame: Frame) -> Generator:
        self.generators.append(Generator(self, frame))
        return self.generators[-1]

    def generator_for(self, value: Any) -> Generator | None:
        """None if the value is no generator whose frame is ours."""
        return value if type(value) is Generator else generator_behind(self, value)

    def step(self, frame: Frame) -> bool | None:
        frame.started_at = now = self._clock
        self._clock += 1
        if now == self.plan.stop_at:
            raise Stopped(self.chain()[::-1], self.handling)
        if now == self.plan.desugar_from:
            self.desugars = True
        op, arg = frame.program.instructions[frame.position]
        frame.position += 1
        return INSTRUCTIONS[op](self, frame, arg)

    def run(self, frame: Frame, error: BaseException | None = None) -> Any:
        self.count_step()
        if self._depth > _DEEPEST_CALLS:
            raise Uncapturable(f"calls are nested more than {_DEEPEST_CALLS} deep")
        if frame.program.handlers and not is_library(frame.code.co_filename):
            self.catches |= ("match_exception", None) in frame.program.instructions
        self._depth += 1
        was_interpreting, self.tracing.is_interpreting = self.tracing.is_interpreting, True
        start = len(self.tracing.graph.nodes)
        try:
            result = super().run(frame, error)
        finally:
            self.tracing.is_interpreting = was_interpreting
            self._depth -= 1
        if frame in self._deciding:
            rejection.refuse_sampler(frame, self.tracing.graph.nodes[start:], result)
        return result

    def unwind(self, frame: Frame, raised: Raised) -> bool:
        """Notes the line that CPython would add to the exception's traceback."""
        op, arg = frame.program.instructions[frame.position - 1]
        if not (op == "rethrow" or (op == "throw" and not arg) or callers.is_own(frame.code)):
            _, passed = self.tracebacks.setdefault(id(raised.error), (raised.error, []))
            passed.append(callers.caller_of(frame))
        return super().unwind(frame, raised)

    def note_escape(self, escaping: BaseException) -> None:
        if isinstance(escaping, Unsupported):
            self._note_trouble(escaping)
        elif isinstance(escaping, RecursionError):  # as for a list that holds itself
            raise self._note_trouble(Unsupported("the program's objects or calls are nested too deeply")) from None
        elif isinstance(escaping, Exception) and not isinstance(escaping, BranchMismatch):
            raise Fault(escaping)  # ours, since the program's own exceptions travel as `Raised`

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
                self.desugar_from = resumable[-1].started_at
            resumable.reverse()
            resumable.sort(key=lambda frame: _is_plumbing(frame, reason, with_modules=self.desugars))
            self.exits = [frame.started_at for frame in resumable if frame.started_at is not None]
        return reason

    def count_step(self, count: int = 1) -> None:
        interrupts.safe_point()
        self._steps += count
        if self._steps > (most := _MOST_TRIAL_STEPS if self.plan.is_trial else MOST_STEPS):
            raise Uncapturable(f"it takes more than {most:,} steps", "Compile the body of its loop instead.")

    def chain(self) -> list[Frame]:
        """Innermost first."""
        frames = [self.frame] if self.frame else []
        while frames and frames[-1].caller:
            frames.append(frames[-1].caller)
        return frames

    def user_location(self) -> Location | None:
        """The innermost line outside PyTorch, torchwick and the standard library, or else the innermost of all."""
        if self.repeats.location:
            return self.repeats.location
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
