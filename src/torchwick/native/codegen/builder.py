"""Writes one LLVM function as text: SSA names, counted loops, and code placed in any enclosing loop."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from torchwick.ir.symbolic import Symbolic

Integer = str | int  # an i64: a register, or a size

# The operands of a division are never negative.
_FOLDS: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max}
_FOLDS |= {"sdiv": operator.floordiv, "srem": operator.mod, "and": operator.and_}

_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


@dataclass(frozen=True)
class Function:
    """A finished function. Its name is a hash of its text, so equal functions are compiled once."""

    name: str
    text: str = field(compare=False)
    declarations: frozenset[str] = field(compare=False)
    callees: tuple[Function, ...] = field(compare=False)
    declaration: str = field(compare=False)


@dataclass(eq=False)
class Block:
    """The body of a loop or of the function. A loop joins its parent only when it ends, so until then code can still
    be added to the parent, in front of it."""

    depth: int
    lines: list[str] = field(default_factory=list)
    memo: dict[Any, str] = field(default_factory=dict)


@dataclass
class Loop:
    counter: str
    carried: list[str]  # the values at the start of a pass; set them to the values at its end
    block: Block


def vector(element: str, lanes: int) -> str:
    """Zero lanes mean a scalar."""
    return f"<{lanes} x {element}>" if lanes else element


def uniform(element: str, literal: str | int, lanes: int) -> str:
    return f"splat ({element} {literal})" if lanes else str(literal)


def lane_list(positions: Sequence[int]) -> str:
    return f"<{len(positions)} x i32> <{', '.join(f'i32 {position}' for position in positions)}>"


class Builder:
    def __init__(
        self, parameters: Sequence[str], returns: str = "void", fetch: Callable[[Symbolic], str] | None = None
    ) -> None:
        """Each parameter is a type and a name, as in "ptr %a". `fetch` is another way to get at symbolic numbers."""
        self._parameters, self._returns = list(parameters), returns
        self.numbers: list[Symbolic] = []  # the function takes their values after its other parameters
        self._fetch = fetch or self._add_parameter
        self.entry = self.block = Block(0)
        self._count = 0
        self._allocations: list[str] = []
        self._declarations: set[str] = set()
        self._callees: dict[Function, None] = {}

    def finish(self, kind: str, result: str = "") -> Function:
        body = "\n".join([*self._allocations, *self.entry.lines, f"ret {self._returns} {result}"])
        rest = f"({', '.join(self._parameters)}) {_ATTRIBUTES} {{\n{body}\n}}"
        name = f"{kind}_{hashlib.sha256(rest.encode()).hexdigest()[:24]}"
        declaration = f"declare {self._returns} @{name}({', '.join(self._parameters)})"
        text = f"define {self._returns} @{name}{rest}"
        return Function(name, text, frozenset(self._declarations), tuple(self._callees), declaration)

    def _fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def emit(self, instruction: str) -> str:
        name = self._fresh()
        self.block.lines.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self.block.lines.append(instruction)

    def _add_parameter(self, number: Symbolic) -> str:
        self.numbers.append(number)
        self._parameters.append(f"i64 %n{len(self.numbers)}")
        return f"%n{len(self.numbers)}"

    def given(self, number: Symbolic) -> str:
        """The 64 bits of a number that Python works out for each call."""
        return self._at_entry(("given", number), lambda: self._fetch(number))

    def size(self, number: Any) -> Integer:
        """Anything symbolic becomes a register. A polynomial is worked out here, from atoms that are given."""
        if type(number) is not Symbolic:
            return cast(Integer, number)
        if number.terms is None:
            return self.given(number)
        products = ([factor, *atoms] for atoms, factor in number.terms.items())
        return self._at_entry(number, lambda: str(self.fold("add", [self.fold("mul", part) for part in products])))

    def _at_entry(self, key: Any, make: Callable[[], str]) -> str:
        if key not in self.entry.memo:
            with self.inside(self.entry):
                self.entry.memo[key] = make()
        return self.entry.memo[key]

    def fold(self, op: str, operands: Sequence[Any]) -> Integer:
        return self.size(functools.reduce(functools.partial(self.integer, op), operands))

    def compare(self, test: str, left: Integer, right: Integer) -> str:
        return self.emit(f"icmp {test} i64 {self.size(left)}, {self.size(right)}")

    def choose(self, condition: str, then: Integer, otherwise: Integer, type: str = "i64") -> str:
        return self.emit(f"select i1 {condition}, {type} {self.size(then)}, {type} {self.size(otherwise)}")

    def stack(self, size: int) -> str:
        name = self._fresh()
        self._allocations.append(f"{name} = alloca [{size} x i8], align 64")
        return name

    def call(self, returns: str, name: str, *arguments: tuple[str, Integer]) -> str:
        """Calls an intrinsic or a C function with (type, value) pairs."""
        self._declarations.add(f"declare {returns} @{name}({', '.join(type for type, _ in arguments)})")
        text = f"call {returns} @{name}({', '.join(f'{type} {value}' for type, value in arguments)})"
        if returns != "void":
            return self.emit(text)
        self.do(text)
        return ""

    def invoke(
        self, function: str, integers: Sequence[Integer], pointers: Sequence[str], numbers: Sequence[Symbolic] = ()
    ) -> None:
        """Calls a function of ours. They all take their integers first, and their symbolic numbers last."""
        arguments = [*(f"i64 {self.size(integer)}" for integer in integers), *(f"ptr {place}" for place in pointers)]
        arguments += [f"i64 {self.given(number)}" for number in numbers]
        self.do(f"call void {function}({', '.join(arguments)})")

    def clear(self, pointer: str, size: int) -> None:
        self.call("void", "llvm.memset.p0.i64", ("ptr", pointer), ("i8", 0), ("i64", self.size(size)), ("i1", 0))

    def prefetch(self, pointer: str) -> None:
        """Into the second-level cache. The address need not be valid."""
        self.call("void", "llvm.prefetch.p0", ("ptr", pointer), ("i32", 0), ("i32", 2), ("i32", 1))

    def refer(self, function: Function) -> str:
        self._callees[function] = None
        return f"@{function.name}"

    def splat(self, element: str, value: str, lanes: int) -> str:
        type = vector(element, lanes)
        first = self.emit(f"insertelement {type} poison, {element} {value}, i32 0")
        return self.emit(f"shufflevector {type} {first}, {type} poison, {vector('i32', lanes)} zeroinitializer")

    def offset(self, element: str, pointer: str, count: Integer) -> str:
        count = self.size(count)
        return pointer if count == 0 else self.emit(f"getelementptr {element}, ptr {pointer}, i64 {count}")

    def integer(self, op: str, left: Integer, right: Integer) -> Integer:
        """add, sub, mul, sdiv, srem or and, or min or max."""
        left, right = self.size(left), self.size(right)
        if type(left) is type(right) is int:
            return cast(int, _FOLDS[op](left, right))
        if (right == 0 and op in ("add", "sub")) or (right == 1 and op in ("mul", "sdiv")):
            return left
        if op in ("min", "max"):
            return self.call("i64", f"llvm.s{op}.i64", ("i64", left), ("i64", right))
        return self.emit(f"{op} i64 {left}, {right}")

    def divide_up(self, count: Integer, step: Integer) -> Integer:
        return self.integer("sdiv", self.integer("sub", self.integer("add", count, step), 1), step)

    def share(self, total: Integer, thread: Integer = "%thread") -> tuple[Integer, Integer]:
        """A thread's part of `range(total)`, in a function with the parameters %thread and %threads."""
        start = self.integer("mul", thread, total)
        stop = self.integer("add", start, total)
        return self.integer("sdiv", start, "%threads"), self.integer("sdiv", stop, "%threads")

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextlib.contextmanager
    def loop(
        self,
        start: Integer,
        stop: Integer,
        step: Integer = 1,
        carried: Sequence[tuple[str, str]] = (),
        is_entered: bool = False,
    ) -> Iterator[Loop]:
        """`carried` has (type, first value) pairs. `is_entered` promises at least one pass."""
        start, stop, step = self.size(start), self.size(stop), self.size(step)
        counter, names = self._fresh(), [self._fresh() for _ in carried]
        loop = Loop(counter, list(names), Block(self.block.depth + 1))
        with self.inside(loop.block):
            yield loop
        label = counter[1:]
        is_entered |= isinstance(start, int) and isinstance(stop, int) and start < stop
        if is_entered:
            self.do(f"br label %{label}.enter")
        else:
            self.do(f"br label %{label}.test\n{label}.test:")
            self.do(f"br i1 {self.emit(f'icmp slt i64 {start}, {stop}')}, label %{label}.enter, label %{label}.exit")
        self.do(f"{label}.enter:\nbr label %{label}.body\n{label}.body:")
        phis = [(counter, ("i64", start), f"{counter}.next"), *zip(names, carried, loop.carried)]
        for name, (type, first), following in phis:
            self.do(f"{name} = phi {type} [{first}, %{label}.enter], [{following}, %{label}.end]")
        self.block.lines += loop.block.lines
        self.do(f"br label %{label}.end\n{label}.end:\n{counter}.next = add nsw i64 {counter}, {step}")
        again = self.emit(f"icmp slt i64 {counter}.next, {stop}")
        self.do(f"br i1 {again}, label %{label}.body, label %{label}.exit\n{label}.exit:")
        for place, ((type, first), last) in enumerate(zip(carried, loop.carried) if not is_entered else ()):
            loop.carried[place] = self.emit(f"phi {type} [{first}, %{label}.test], [{last}, %{label}.end]")

    @contextlib.contextmanager
    def forever(self) -> Iterator[Callable[[str], None]]:
        """Gives a function that leaves the loop unless a condition holds."""
        label, body = self._fresh()[1:], Block(self.block.depth + 1)

        def leave_unless(condition: str) -> None:
            stay = self._fresh()[1:]
            self.do(f"br i1 {condition}, label %{stay}.stay, label %{label}.exit\n{stay}.stay:")

        with self.inside(body):
            yield leave_unless
        self.block.lines += [
            f"br label %{label}.top\n{label}.top:",
            *body.lines,
            f"br label %{label}.top\n{label}.exit:",
        ]

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label, body = self._fresh()[1:], Block(self.block.depth + 1)
        with self.inside(body):
            yield
        self.do(f"br i1 {condition}, label %{label}.then, label %{label}.done\n{label}.then:")
        self.block.lines += [*body.lines, f"br label %{label}.done\n{label}.done:"]
