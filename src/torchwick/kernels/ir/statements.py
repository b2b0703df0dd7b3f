"""The statements that hold instructions, and the function that holds them all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from torchwick.ir.symbolic import Symbolic
from torchwick.kernels.ir.values import Type, Value


@dataclass(eq=False, slots=True)
class Compound:
    """A statement joins its parent only when it ends, so until then code can still be put in front of it."""

    depth: int
    statements: list[Statement] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)  # what has been computed here, for whoever builds the function


class Carried(NamedTuple):
    """A value that a loop hands from one pass to the next."""

    first: Value
    inside: Value  # at the start of a pass
    next: Value  # at its end
    result: Value  # after the loop


class Loop(NamedTuple):
    counter: Value
    start: Value
    stop: Value
    step: Value
    carried: list[Carried]
    body: Compound
    is_entered: bool  # it is known to make at least one pass


class Team(NamedTuple):
    """The threads that run a function together. Each has a counter of its tasks that are taken, from zero."""

    thread: Value
    size: Value
    counters: Value  # points to the first thread's
    counter_stride: Value


class ParallelLoop(NamedTuple):
    """Each task runs once, on some thread. Cores are rarely equally fast, so the threads steal work.

    A thread starts with an equal run of the tasks. Then it joins each other run that has `worth_stealing` tasks left.
    """

    task: Value
    tasks: Value  # how many there are
    worth_stealing: Value
    team: Team
    body: Compound


class If(NamedTuple):
    condition: Value
    body: Compound


class Return(NamedTuple):
    result: Value | None


Statement: TypeAlias = Value | Loop | ParallelLoop | If | Return


class Prototype(NamedTuple):
    parameters: tuple[Type, ...]
    result: Type | None
    numbers: Sequence[Symbolic]  # the last parameters take their values, which a call passes by itself


class Callee(Protocol):
    """A function, or the code that it has become."""

    @property
    def name(self) -> str: ...

    @property
    def signature(self) -> Prototype: ...


@dataclass(frozen=True, eq=False)
class Function:
    name: str  # says what kind it is. Many functions share one.
    signature: Prototype
    parameters: list[Value]
    body: Compound
    result: Value | None
    is_optimised: bool = True


def walk(block: Compound) -> Iterator[Statement]:
    for statement in block.statements:
        yield statement
        if isinstance(statement, Loop | ParallelLoop | If):
            yield from walk(statement.body)


def targets(callee: Value) -> list[Callee]:
    """The functions that a call may go to."""
    if callee.op == "function":
        return [callee.detail]
    return [function for choice in callee.operands[1:] for function in targets(choice)]
