"""What an instruction needs from the machine that runs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.values import TailCall


class Operation(NamedTuple):
    """Something that an instruction does to objects. Each way takes the machine and the same operands."""

    plain: Callable[..., Any]  # on real values, by CPython
    model: Callable[..., Any]  # during a capture
    desugar: Callable[..., TailCall | None] | None = None  # as one call, which a break can interrupt


class Executor(ObjectSpace, Protocol):
    handling: BaseException | None

    def perform(self, operation: Operation, *operands: Any) -> Any:
        """The result must go where `Frame.receive` would put it, since a break may come before it is there."""

    def tail_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call whose result goes straight onto the present frame's stack."""

    def branch(self, frame: Frame, test: Any, targets: dict[bool, int]) -> bool | None:
        """Takes both ways at once, and says whether the frame has returned. None if the tensor's truth is known."""

    def roll(self, frame: Frame, function: Any, args: list[Any], position: int) -> bool:
        """Takes over a `for` over `range(*args)` or `iter(*args)`, if the instruction there starts one."""

    def new_generator(self, frame: Frame) -> Generator: ...
