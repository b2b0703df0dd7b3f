"""The interpreter's state, and its loop."""

from __future__ import annotations

import sys
import types
from typing import Any

from torchwick.dispatch.dispatcher import Dispatcher, Layer, Route
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import BranchMismatch, Location, Unsupported, is_library
from torchwick.frontend import calls
from torchwick.frontend.classes import Classes
from torchwick.frontend.frames import Frame
from torchwick.frontend.generators import Generator
from torchwick.frontend.heap import Heap
from torchwick.frontend.instructions import INSTRUCTIONS
from torchwick.frontend.modes import Modes
from torchwick.frontend.shadows import Shadows
from torchwick.frontend.values import Raised

MOST_STEPS = 200_000  # calls, loop passes and tensor ops; a 30-layer language model takes about 20,000
_DEEPEST_CALLS = 300


class Interpreter:
    """Captures one call."""

    def __init__(self) -> None:
        self.tracing = Tracing(Faking(folds_literals=True), self.user_location)
        self.dispatcher = Dispatcher(Route(self.tracing, (Layer.TRACE, Layer.FAKE), self.tracing))
        self.heap = Heap(self.tracing)
        self.shadows = Shadows(self.heap)
        self.classes = Classes(self.heap, self.shadows)
        self.modes = Modes(self.heap)
        self.frame: Frame | None = None
        self.handling: BaseException | None = None  # as `sys.exception()` would say
        self.caller_is_handling = sys.exception() is not None
        self.generators: list[Generator] = []
        self.context: dict[Any, Any] = {}  # the context variables that the program has set
        self.operator_calls: list[tuple[Any, Layer, list[int]]] = []  # those in progress, with their functions
        self.tensor_error: Unsupported | None = None
        self._steps = self._depth = 0

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self, function, args, kwargs)

    def call_body(self, body: types.FunctionType | Any, /, *args: Any, **kwargs: Any) -> Any:
        """Interprets a function of torchwick's own."""
        return calls.call_python(self, self.heap.constant(body), args, kwargs)

    def run(self, frame: Frame, error: BaseException | None = None) -> Any:
        """Runs a frame until it returns or yields, first raising `error` in it if there is one."""
        self.count_step()
        frame.caller, self.frame = self.frame, frame
        self._depth += 1
        try:
            if self._depth > _DEEPEST_CALLS:
                raise Unsupported(f"calls are nested more than {_DEEPEST_CALLS} deep")
            return self._execute(frame, error)
        except Unsupported as reason:
            reason.location = reason.location or self.user_location()
            raise
        except BranchMismatch:
            raise
        except Exception as fault:  # ours, since the program's own exceptions travel as `Raised`
            lost = Unsupported(f"the interpreter could not follow this step ({type(fault).__name__}: {fault})")
            lost.location = self.user_location()
            raise lost from fault
        finally:
            self.frame = frame.caller
            self._depth -= 1

    def _execute(self, frame: Frame, error: BaseException | None) -> Any:
        instructions = frame.program.instructions
        while True:
            try:
                if error is not None:
                    raise Raised(error)
                while True:
                    op, arg = instructions[frame.position]
                    frame.position += 1
                    if INSTRUCTIONS[op](self, frame, arg):
                        return frame.stack.pop()
            except Raised as raised:
                error = None
                self._unwind(frame, raised)

    def _unwind(self, frame: Frame, raised: Raised) -> None:
        if raised.error.__context__ is None and raised.error is not self.handling:
            raised.error.__context__ = self.handling
        raised.frame = raised.frame or frame
        handler = frame.program.handler_at(frame.position - 1)
        if handler is None:
            raise raised
        del frame.stack[handler.depth :]
        frame.stack += [frame.position, raised.error] if handler.pushes_position else [raised.error]
        frame.position = handler.target

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise Unsupported(
                f"the program takes more than {MOST_STEPS:,} steps", "Compile the body of its loop instead."
            )

    def note_tensor_error(self, error: Exception) -> None:
        """An op may fail on fakes where it would not on data, so a capture that carries on past this is not kept."""
        self.tensor_error = Unsupported(f"a tensor operation raised {type(error).__name__}: {error}")
        self.tensor_error.location = self.user_location()

    def user_location(self) -> Location | None:
        """The innermost line outside PyTorch, torchwick and the standard library, or else the innermost of all."""
        frame = self.frame
        while frame is not None and is_library(frame.code.co_filename):
            frame = frame.caller
        frame = frame or self.frame
        return frame.location if frame else None
