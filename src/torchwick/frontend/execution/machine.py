"""The loop that runs frames. One kind of machine captures what they do, and the other just does it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.values import MISSING, Raised


class Machine(Protocol):
    frame: Frame | None = None
    handling: BaseException | None = None  # as `sys.exception()` would say

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def step(self, frame: Frame) -> bool | None:
        """Runs one instruction. True ends the frame's turn, with its result on top of its stack."""

    def run(self, frame: Frame, error: BaseException | None = None) -> Any:
        """Runs a frame until it returns or yields, first raising `error` in it if there is one."""
        frame.caller = self.frame
        self.frame = frame
        step = self.step
        try:
            while True:
                try:
                    if error is not None:
                        raise Raised(error)
                    while not step(frame):
                        pass
                    return frame.stack.pop()
                except Raised as raised:
                    error = None
                    if not self.unwind(frame, raised):
                        raise
        except BaseException as escaping:
            self.note_escape(escaping)
            raise
        finally:
            self.frame = frame.caller

    def note_escape(self, escaping: BaseException) -> None:
        """Called while the frame that it leaves is still the present one."""
        return None

    def resume(self, frames: Sequence[Frame]) -> Any:
        """Finishes a chain of frames, in which each waits for the result of the next."""
        for caller, frame in zip((None, *frames), frames):
            frame.caller = caller
        result, raised = MISSING, None
        for frame in reversed(frames):
            self.frame = frame.caller
            if result is not MISSING:
                frame.receive(result)
            try:
                error = raised and raised.error
                result = frame.generator.proceed(self, error) if frame.generator else self.run(frame, error)
                raised = None
            except Raised as escaped:
                result, raised = MISSING, escaped
        if raised:
            raise raised
        return result

    def unwind(self, frame: Frame, raised: Raised) -> bool:
        """Moves to the frame's handler for the exception, if it has one."""
        if raised.error.__context__ is None and raised.error is not self.handling:
            raised.error.__context__ = self.handling
        raised.frame = raised.frame or frame
        handler = frame.program.handler_at(frame.position - 1)
        if handler is not None:
            del frame.stack[handler.depth :]
            frame.stack += [frame.position, raised.error] if handler.pushes_position else [raised.error]
            frame.position = handler.target
        return handler is not None
