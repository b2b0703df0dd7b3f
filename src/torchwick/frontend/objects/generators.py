"""A suspended frame of the interpreted program."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.execution.machine import Machine
from torchwick.frontend.values import Raised

_LEFT_OPEN = "a generator is left suspended inside a `try` or `with`"
_FINDS_A_HANDLER = (
    *("begin_handler", "load_global", "build_tuple", "match_exception", "jump_if_false"),
    *("copy", "end_handler", "forbid_stop_iteration", "rethrow"),
)


Progress = tuple[int, BaseException | None, BaseException | None, bool]


class Generator:
    """It is also a real iterator, so `zip`, `tuple` and their kin can drive it."""

    def __init__(self, vm: Machine, frame: Frame) -> None:
        self._vm = vm
        self.frame = frame
        self.resumptions = 0
        self.handling: BaseException | None = None  # while it is suspended
        self.outer: BaseException | None = None  # what its caller is handling, while it runs
        self.relay: Callable[[], Any] = lambda: None  # gives the generator of CPython's that stands for it
        self.held: Any = None  # the relay, while a break interrupts the frame: CPython would close an unused one

    @property
    def is_running(self) -> bool:
        return self.frame.generator is not None

    @property
    def may_clean_up(self) -> bool:
        if self.frame.finished:
            return False
        return ("begin_handler", None) in self.frame.program.instructions or self._is_delegating()

    @property
    def progress(self) -> Progress:
        return min(self.resumptions, 1), self.handling, self.outer, self.is_running

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        try:
            return self.send(None)
        except Raised as raised:
            if isinstance(raised.error, StopIteration):
                raise StopIteration from None
            raise

    def send(self, value: Any, resumable: bool = False) -> Any:
        if value is not None and not self.resumptions:
            raise Raised(TypeError("can't send non-None value to a just-started generator"))
        if self.frame.finished:
            raise Raised(StopIteration())
        if self.is_running:  # before its stack is touched
            raise Raised(ValueError("generator already executing"))
        self.frame.stack.append(value)
        return self._resume(None, resumable)

    def throw(self, error: BaseException, resumable: bool = False) -> Any:
        if self.frame.finished:
            raise Raised(error)
        if self.is_running:
            raise Raised(ValueError("generator already executing"))
        closes = isinstance(error, GeneratorExit)
        if self._is_delegating() and (method := self._method_of_delegate("close" if closes else "throw")):
            try:
                if not closes:
                    return self._vm.call(*method, error)
                self._vm.call(*method)
            except Raised as raised:
                error = raised.error
                if isinstance(error, StopIteration):
                    return self._resume_after_delegation(error.value, resumable)
        self.frame.stack.append(None)
        return self._resume(error, resumable)

    def _method_of_delegate(self, name: str) -> tuple[Any, ...]:
        """The function and its first arguments, or nothing: `yield from` takes iterators that have no such method."""
        inner = self.frame.stack[-1]
        if _is_generator(inner):
            return getattr(types.GeneratorType, name), inner
        try:
            return (self._vm.call(getattr, inner, name),)
        except Raised as raised:
            if name == "throw" and not isinstance(raised.error, AttributeError):
                raise
            return ()

    def _resume_after_delegation(self, result: Any, resumable: bool) -> Any:
        op, self.frame.position = self.frame.program.instructions[self.frame.position - 2]
        self.frame.stack[-1:] = [result] if op == "send_or_pop" else [None, result]
        return self._resume(None, resumable)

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
        if self._is_delegating() and not _is_generator(self.frame.stack[-1]) and self._method_of_delegate("close"):
            raise Unsupported("a generator is left suspended in a `yield from` of an iterator that can be closed")
        program = self.frame.program
        allowed = [step if step[0] in _FINDS_A_HANDLER else ("forbidden", _LEFT_OPEN) for step in program.instructions]
        self.frame.program = dataclasses.replace(program, instructions=allowed)
        self.close()

    def _resume(self, error: BaseException | None, resumable: bool) -> Any:
        vm, frame = self._vm, self.frame
        self.resumptions = self.resumptions + 1
        frame.generator = self
        frame.is_resumable = resumable
        self.outer = vm.handling
        vm.handling = self.handling or vm.handling
        self.handling = None
        return self.proceed(vm, error)

    def proceed(self, vm: Machine, error: BaseException | None) -> Any:
        """Runs up to the next item, from a `yield` or from a break."""
        try:
            result = vm.run(self.frame, error)
        except Raised as raised:
            raise self.fail(vm, raised) from None
        has_returned = self.frame.finished  # leaving may let go of it, and so close it
        self._leave(vm)
        if has_returned:
            raise Raised(StopIteration() if result is None else StopIteration(result))
        return result

    def fail(self, vm: Machine, raised: Raised) -> Raised:
        """Ends it with an exception that its frame has no handler for. Gives what its caller gets."""
        self.frame.finished = True
        self._leave(vm)
        return Raised(as_runtime_error(raised.error)) if isinstance(raised.error, StopIteration) else raised

    def _leave(self, vm: Machine) -> None:
        self.handling = None if vm.handling is self.outer else vm.handling
        vm.handling = self.outer
        self.outer = self.frame.generator = self.frame.caller = self.held = None


def _is_generator(value: Any) -> bool:
    return isinstance(value, Generator | types.GeneratorType)


class Snapshot:
    """Stands for a generator's frame and progress as they are when the capture ends."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator


def as_runtime_error(stop: StopIteration) -> RuntimeError:
    error = RuntimeError("generator raised StopIteration")
    error.__cause__ = stop
    return error
