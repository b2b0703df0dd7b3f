"""Renders a function of the loop IR as LLVM text. It decides nothing: each statement has one fixed translation."""

from __future__ import annotations

import functools
import hashlib
import weakref
from dataclasses import dataclass, field

import torch

from torchwick.kernels.ir.statements import Callee, Compound, Function, If, Loop, ParallelLoop, Prototype, Return
from torchwick.kernels.ir.values import Type, Value
from torchwick.llvm import tasks
from torchwick.llvm.instructions import (
    DOT_INTRINSICS,
    constant_text,
    conversion,
    instruction_for,
    intrinsic_for,
    lane_list,
    suffix,
    type_text,
)

_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


@dataclass(frozen=True)
class Rendered:
    """Its name has a hash of its text, so equal functions are compiled once."""

    name: str
    signature: Prototype = field(compare=False)
    text: str = field(compare=False)
    declarations: frozenset[str] = field(compare=False)  # of its data, and of the outside functions that it calls
    callees: tuple[Rendered, ...] = field(compare=False)

    @property
    def declaration(self) -> str:
        parameters = ", ".join(map(type_text, self.signature.parameters))
        return f"declare {type_text(self.signature.result)} @{self.name}({parameters})"


_rendered: weakref.WeakKeyDictionary[Function, Rendered] = weakref.WeakKeyDictionary()


def render(function: Callee) -> Rendered:
    if isinstance(function, Rendered):
        return function
    assert isinstance(function, Function)
    if function not in _rendered:
        _rendered[function] = _Renderer().function(function)
    return _rendered[function]


def module_text(functions: list[Rendered]) -> str:
    outside = {callee.declaration for function in functions for callee in function.callees if callee not in functions}
    declarations = outside.union(*(function.declarations for function in functions))
    return "\n".join([*sorted(declarations), *(function.text for function in functions)])


def _definition(kind: str, signature: Prototype, parameters: str, body: str, is_optimised: bool) -> tuple[str, str]:
    """Its name and its text."""
    attributes = _ATTRIBUTES if is_optimised else f"{_ATTRIBUTES} noinline optnone"
    rest = f"({parameters}) {attributes} {{\n{body}\n}}"
    name = f"{kind}_{hashlib.sha256(rest.encode()).hexdigest()[:24]}"
    return name, f"define {type_text(signature.result)} @{name}{rest}"


@functools.cache
def _next_task() -> Rendered:
    name, text = _definition("next_task", tasks.SIGNATURE, tasks.PARAMETERS, tasks.BODY, True)
    return Rendered(name, tasks.SIGNATURE, text, frozenset(), ())


class _Renderer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._allocations: list[str] = []
        self._names: dict[Value, str] = {}
        self._count = 0
        self._declarations: set[str] = set()
        self._callees: dict[Rendered, None] = {}

    def function(self, function: Function) -> Rendered:
        parameters = ", ".join(f"{type_text(given.type)} {self._define(given)}" for given in function.parameters)
        self._block(function.body)
        self._return(function.result)
        body = "\n".join([*self._allocations, *self._lines])
        name, text = _definition(function.name, function.signature, parameters, body, function.is_optimised)
        return Rendered(name, function.signature, text, frozenset(self._declarations), tuple(self._callees))

    # Names

    def _fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def _define(self, value: Value) -> str:
        name = self._names[value] = self._fresh()
        return name

    def _name(self, value: Value) -> str:
        if name := self._names.get(value):
            return name
        if value.op == "constant":
            return constant_text(value.detail, value.type)
        if value.op == "alias":
            return self._name(value.operands[0])
        assert value.op == "function", f"a `{value.op}` is used before it is defined"
        self._callees[callee := render(value.detail)] = None
        return f"@{callee.name}"

    def _typed(self, value: Value) -> str:
        return f"{type_text(value.type)} {self._name(value)}"

    def _temporary(self, instruction: str) -> str:
        name = self._fresh()
        self._lines.append(f"{name} = {instruction}")
        return name

    # Statements

    def _block(self, block: Compound) -> None:
        for statement in block.statements:
            if type(statement) is Value:
                text = self._instruction(statement)
                lines = self._allocations if statement.op == "stack" else self._lines
                lines.append(text if statement.type is None else f"{self._define(statement)} = {text}")
            elif type(statement) is Loop:
                self._loop(statement)
            elif type(statement) is ParallelLoop:
                self._parallel_loop(statement)
            elif type(statement) is If:
                self._branch(statement)
            elif type(statement) is Return:
                self._return(statement.result)
                self._lines.append(f"{self._fresh()[1:]}.unreachable:")

    def _return(self, result: Value | None) -> None:
        self._lines.append("ret void" if result is None else f"ret {self._typed(result)}")

    def _branch(self, branch: If) -> None:
        label = self._fresh()[1:]
        self._lines.append(
            f"br {self._typed(branch.condition)}, label %{label}.then, label %{label}.done\n{label}.then:"
        )
        self._block(branch.body)
        self._lines.append(f"br label %{label}.done\n{label}.done:")

    def _loop(self, loop: Loop) -> None:
        lines = self._lines
        counter = self._define(loop.counter)
        label = counter[1:]
        start, stop, step = map(self._name, (loop.start, loop.stop, loop.step))
        if loop.is_entered:
            lines.append(f"br label %{label}.enter")
        else:
            lines.append(f"br label %{label}.test\n{label}.test:\n{counter}.any = icmp slt i64 {start}, {stop}")
            lines.append(f"br i1 {counter}.any, label %{label}.enter, label %{label}.exit")
        lines.append(f"{label}.enter:\nbr label %{label}.body\n{label}.body:")
        lines.append(f"{counter} = phi i64 [{start}, %{label}.enter], [{counter}.next, %{label}.end]")
        insides = [self._define(carried.inside) for carried in loop.carried]
        phis = len(lines)
        self._block(loop.body)
        lines.append(f"br label %{label}.end\n{label}.end:\n{counter}.next = add nsw i64 {counter}, {step}")
        lines.append(f"{counter}.again = icmp slt i64 {counter}.next, {stop}")
        lines.append(f"br i1 {counter}.again, label %{label}.body, label %{label}.exit\n{label}.exit:")
        for inside, carried in zip(insides, loop.carried):
            first, last = self._name(carried.first), self._name(carried.next)
            phi = f"phi {type_text(carried.first.type)}"
            lines[phis - 1] += f"\n{inside} = {phi} [{first}, %{label}.enter], [{last}, %{label}.end]"
            if not loop.is_entered:
                last = self._temporary(f"{phi} [{first}, %{label}.test], [{last}, %{label}.end]")
            self._names[carried.result] = last

    def _parallel_loop(self, loop: ParallelLoop) -> None:
        task = self._define(loop.task)
        label = task[1:]
        self._callees[next_task := _next_task()] = None
        given = ", ".join(map(self._typed, (*loop.team, loop.tasks, loop.worth_stealing)))
        self._allocations.append(f"{task}.state = alloca [{tasks.STATE_WORDS} x i64]")
        self._lines += [
            f"store i64 -1, ptr {task}.state\nbr label %{label}.take\n{label}.take:",
            f"{task} = call i64 @{next_task.name}(ptr {task}.state, {given})",
            f"{task}.is_task = icmp sge i64 {task}, 0",
            f"br i1 {task}.is_task, label %{label}.body, label %{label}.exit\n{label}.body:",
        ]
        self._block(loop.body)
        self._lines.append(f"br label %{label}.take\n{label}.exit:")

    # Instructions

    def _instruction(self, value: Value) -> str:
        op, operands = value.op, value.operands
        if method := _SPECIAL_OPS.get(op):
            return method(self, value, *operands)  # type: ignore[no-any-return]
        type = operands[0].type
        if instruction := instruction_for(op, type):
            return f"{instruction} {', '.join(map(self._name, operands))}"
        return self._declared_call(type, intrinsic_for(op, type), *map(self._pair, operands))

    def _pair(self, value: Value) -> tuple[str, str]:
        return type_text(value.type), self._name(value)

    def _declared_call(self, result: Type | None, name: str, *arguments: tuple[str, object]) -> str:
        name = f'"{name}"' if name.startswith("?") else name  # as Microsoft's C++ writes them
        self._declarations.add(f"declare {type_text(result)} @{name}({', '.join([type for type, _ in arguments])})")
        return f"call {type_text(result)} @{name}({', '.join([f'{type} {value}' for type, value in arguments])})"

    def op_call(self, value: Value, callee: Value, *arguments: Value) -> str:
        return f"call {type_text(value.type)} {self._name(callee)}({', '.join(map(self._typed, arguments))})"

    def op_c_variable(self, value: Value) -> str:
        self._declarations.add(f"@{value.detail} = external global i8")
        return f"getelementptr i8, ptr @{value.detail}, i64 0"

    def op_call_c(self, value: Value, *arguments: Value) -> str:
        return self._declared_call(value.type, value.detail, *map(self._pair, arguments))

    def op_instruction(self, value: Value, *vectors: Value) -> str:
        intrinsic = DOT_INTRINSICS[value.detail.name, value.type.lanes * value.type.dtype.itemsize]
        return self._declared_call(value.type, intrinsic, *map(self._pair, vectors))

    def op_select(self, value: Value, *operands: Value) -> str:
        return f"select {', '.join(map(self._typed, operands))}"

    def op_convert(self, value: Value, source: Value) -> str:
        instruction = conversion(source.type.dtype, value.type.dtype)
        text = f"{instruction} {self._typed(source)} to {type_text(value.type)}"
        if source.type.dtype == torch.float64 and instruction == "fptrunc":
            # LLVM could merge this with a later rounding to half, into a call of a function that the process lacks.
            fence = f"llvm.arithmetic.fence.{suffix(value.type)}"
            return self._declared_call(value.type, fence, (type_text(value.type), self._temporary(text)))
        # A float that does not fit must give some integer, and not LLVM's poison.
        return f"freeze {type_text(value.type)} {self._temporary(text)}" if instruction == "fptosi" else text

    def op_bitcast(self, value: Value, source: Value) -> str:
        instruction = "inttoptr" if value.type.is_pointer else "ptrtoint" if source.type.is_pointer else "bitcast"
        return f"{instruction} {self._typed(source)} to {type_text(value.type)}"

    def op_splat(self, value: Value, scalar: Value) -> str:
        type = type_text(value.type)
        first = self._temporary(f"insertelement {type} poison, {self._typed(scalar)}, i32 0")
        return f"shufflevector {type} {first}, {type} poison, <{value.type.lanes} x i32> zeroinitializer"

    def op_vector(self, value: Value, *scalars: Value) -> str:
        text = ""
        for lane, scalar in enumerate(scalars):
            so_far = self._temporary(text) if text else "poison"
            text = f"insertelement {type_text(value.type)} {so_far}, {self._typed(scalar)}, i32 {lane}"
        return text

    def op_shuffle(self, value: Value, first: Value, second: Value | None = None) -> str:
        other = f"{type_text(first.type)} poison" if second is None else self._typed(second)
        return f"shufflevector {self._typed(first)}, {other}, {lane_list(value.detail)}"

    def op_extract(self, value: Value, vector: Value) -> str:
        return f"extractelement {self._typed(vector)}, i32 {value.detail}"

    def op_all(self, value: Value, vector: Value) -> str:
        return self._declared_call(value.type, f"llvm.vector.reduce.and.{suffix(vector.type)}", self._pair(vector))

    def op_stack(self, value: Value) -> str:
        return f"alloca [{value.detail * value.type.dtype.itemsize} x i8], align 64"

    def op_data(self, value: Value) -> str:
        array = f"[{len(value.detail)} x i64] [{', '.join([f'i64 {number}' for number in value.detail])}]"
        name = f"@data_{hashlib.sha256(array.encode()).hexdigest()[:24]}"
        self._declarations.add(f"{name} = private constant {array}")
        return f"getelementptr i8, ptr {name}, i64 0"

    def op_offset(self, value: Value | None, place: Value, count: Value) -> str:
        return f"getelementptr [{place.type.dtype.itemsize} x i8], ptr {self._name(place)}, {self._typed(count)}"

    def op_load(self, value: Value, place: Value, mask: Value | None = None) -> str:
        if mask is None:
            return f"load {type_text(value.type)}, ptr {self._name(place)}, align 1"
        return self._masked("load", value, self._pair(place), mask)

    def op_store(self, _: Value, place: Value, value: Value, mask: Value | None = None) -> str:
        if mask is None:
            return f"store {self._typed(value)}, ptr {self._name(place)}, align 1"
        return self._masked("store", value, self._pair(place), mask)

    def op_gather(self, value: Value, place: Value, offsets: Value, mask: Value | None = None) -> str:
        return self._masked("gather", value, self._addresses(place, offsets), mask)

    def op_scatter(self, _: Value, place: Value, offsets: Value, value: Value, mask: Value | None = None) -> str:
        return self._masked("scatter", value, self._addresses(place, offsets), mask)

    def _addresses(self, place: Value, offsets: Value) -> tuple[str, str]:
        return f"<{offsets.type.lanes} x ptr>", self._temporary(self.op_offset(None, place, offsets))

    def _masked(self, kind: str, value: Value, where: tuple[str, str], mask: Value | None) -> str:
        lanes = value.type.lanes
        name = f"llvm.masked.{kind}.{suffix(value.type)}.{'p0' if where[0] == 'ptr' else f'v{lanes}p0'}"
        guard = (type_text(Type(torch.bool, lanes)), "splat (i1 1)") if mask is None else self._pair(mask)
        if kind in ("store", "scatter"):
            return self._declared_call(None, name, self._pair(value), where, ("i32", 1), guard)
        return self._declared_call(
            value.type, name, where, ("i32", 1), guard, (type_text(value.type), "zeroinitializer")
        )

    def op_clear(self, _: Value, place: Value, size: Value) -> str:
        return self._declared_call(
            None, "llvm.memset.p0.i64", self._pair(place), ("i8", 0), self._pair(size), ("i1", 0)
        )

    def op_prefetch(self, _: Value, place: Value) -> str:
        return self._declared_call(None, "llvm.prefetch.p0", self._pair(place), ("i32", 0), ("i32", 2), ("i32", 1))


_SPECIAL_OPS = {name.removeprefix("op_"): method for name, method in vars(_Renderer).items() if name.startswith("op_")}
