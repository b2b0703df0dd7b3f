"""A suspended frame of the interpreted program."""

from __future__ import annotations

import dataclasses
import types
from typing import TYPE_CHECKING, Any

from torchwick.frontend.frames import Frame
from torchwick.frontend.values import Raised

if TYPE_CHECKING:
    from torchwick.frontend.machine import Machine

_LEFT_OPEN = "a generator is left suspended inside a `try` or `with`"
_FINDS_A_HANDLER = (
    *("begin_handler", "load_global", "build_tuple", "match_exception", "jump_if_false"),
    *("copy", "end_handler", "forbid_stop_iteration", "rethrow"),
)


class Generator:
    """It is also a real iterator, so `zip`, `tuple` and their kin can drive it."""

    def __init__(self, vm: Machine, frame: Frame, resumptions: int = 0, handling: BaseException | None = None) -> None:
        self._vm, self.frame = vm, frame
        self.resumptions, self.handling, self._running = resumptions, handling, False

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        try:
            return self.send(None)
        except Raised as raised:
            if isinstance(raised.error, StopIteration):
                raise StopIteration from None
            raise

    def send(self, value: Any) -> Any:
        if value is not None and not self.resumptions:
            raise Raised(TypeError("can't send non-None value to a just-started generator"))
        if self.frame.finished:
            raise Raised(StopIteration())
        if self._running:  # before its stack is touched
            raise Raised(ValueError("generator already executing"))
        self.frame.stack.append(value)
        return self._resume(None)

    def throw(self, error: BaseException) -> Any:
        if self.frame.finished:
            raise Raised(error)
        if self._is_delegating():
            inner = self.frame.stack[-1]
            try:
                if isinstance(inner, Generator | types.GeneratorType) and isinstance(error, GeneratorExit):
                    self._vm.call(types.GeneratorType.close, inner)
                elif isinstance(inner, Generator | types.GeneratorType):
                    return self._vm.call(types.GeneratorType.throw, inner, error)
            except Raised as raised:
                error = raised.error
                if isinstance(error, StopIteration):
                    return self._resume_after_delegation(error.value)
        self.frame.stack.append(None)
        return self._resume(error)

    def _resume_after_delegation(self, result: Any) -> Any:
        op, self.frame.position = self.frame.program.instructions[self.frame.position - 2]
        self.frame.stack[-1:] = [result] if op == "send_or_pop" else [None, result]
        return self._resume(None)

    def close(self) -> None:
        try:
            self.throw(GeneratorExit())
        except Raised as raised:
            if not isinstance(raised.error, GeneratorExit | StopIteration):
                raise
        else:
            raise Raised(RuntimeError("generator ignored GeneratorExit"))

    def _is_delegating(self) -> bool:
        return bool(self.resumptions) and self.frame.program.instructions[self.frame.position - 2][0].startswith("send")

    def drop(self) -> None:
        """Eager closes it when its last reference goes. That moment is unknown, so closing must do nothing."""
        if self.frame.finished or not self.resumptions:
            return
        program = self.frame.program
        allowed = [step if step[0] in _FINDS_A_HANDLER else ("forbidden", _LEFT_OPEN) for step in program.instructions]
        self.frame.program = dataclasses.replace(program, instructions=allowed)
        self.close()

    def _resume(self, error: BaseException | None) -> Any:
        if self._running:
            raise Raised(ValueError("generator already executing"))
        vm, outer = self._vm, self._vm.handling
        self.resumptions, self._running = self.resumptions + 1, True
        vm.handling = self.handling or outer
        try:
            result = vm.run(self.frame, error)
        except Raised as raised:
            self.frame.finished = True
            if isinstance(raised.error, StopIteration):
                raise Raised(as_runtime_error(raised.error)) from None
            raise
        finally:
            self.handling = None if vm.handling is outer else vm.handling
            self._running, vm.handling = False, outer
        if self.frame.finished:
            raise Raised(StopIteration() if result is None else StopIteration(result))
        return result


def as_runtime_error(stop: StopIteration) -> RuntimeError:
    error = RuntimeError("generator raised StopIteration")
    error.__cause__ = stop
    return error
