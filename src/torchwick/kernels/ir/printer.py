"""The loop IR as text for people: one typed value a line, the same on every run."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from torchwick.kernels.ir.statements import Compound, Function, If, Loop, ParallelLoop, Return, targets, walk
from torchwick.kernels.ir.values import Type, Value

_INFIX = {"add": "+", "offset": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def type_text(type: Type) -> str:
    kind = "f" if type.dtype.is_floating_point else "i" if type.dtype.is_signed else "u"
    element = "bool" if type.dtype == torch.bool else f"{kind}{8 * type.dtype.itemsize}"
    return element + (f"x{type.lanes}" if type.lanes else "*" if type.is_pointer else "")


def text_of(function: Function) -> str:
    return "\n".join(_Printer().lines(function))


def text_with_callees(function: Function) -> str:
    found = [function]
    for caller in found:
        calls = (step for step in walk(caller.body) if isinstance(step, Value) and step.op == "call")
        for callee in (callee for call in calls for callee in targets(call.operands[0])):
            if isinstance(callee, Function) and callee not in found:
                found.append(callee)
    return "\n\n".join(map(text_of, found))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}

    def lines(self, function: Function) -> Iterator[str]:
        parameters = (f"{parameter.detail}: {type_text(parameter.type)}" for parameter in function.parameters)
        yield f"function {function.name}({', '.join(parameters)}):"
        yield from self._block(function.body, "  ")
        if function.result is not None:
            yield f"  return {self._name(function.result)}"

    def _name(self, value: Value) -> str:
        if value.op == "constant":
            return repr(value.detail if isinstance(value.detail, int | float) else list(value.detail))
        if value.op == "alias":
            return self._name(value.operands[0])
        if value.op in ("parameter", "function"):
            return str(value.detail if value.op == "parameter" else value.detail.name)
        prefix = f"{value.detail}_" if value.op == "counter" else "v"
        return self._names.setdefault(value, f"{prefix}{len(self._names)}")

    def _typed(self, value: Value) -> str:
        return f"{self._name(value)}: {type_text(value.type)}"

    def _block(self, block: Compound, indent: str) -> Iterator[str]:
        inner = indent + "  "
        for statement in block.statements:
            match statement:
                case Value():
                    target = "" if statement.type is None else f"{self._typed(statement)} = "
                    yield indent + target + self._expression(statement)
                case Loop():
                    yield from self._loop(statement, indent)
                case ParallelLoop():
                    yield f"{indent}parallel for {self._name(statement.task)} in range({self._name(statement.tasks)}):"
                    yield from self._block(statement.body, inner)
                case If():
                    yield f"{indent}if {self._name(statement.condition)}:"
                    yield from self._block(statement.body, inner)
                case Return():
                    result = "" if statement.result is None else f" {self._name(statement.result)}"
                    yield f"{indent}return{result}"

    def _loop(self, loop: Loop, indent: str) -> Iterator[str]:
        for carried in loop.carried:
            yield f"{indent}{self._typed(carried.inside)} = {self._name(carried.first)}"
            self._names[carried.result] = self._name(carried.inside)
        bounds = ", ".join(map(self._name, (loop.start, loop.stop, loop.step)))
        yield f"{indent}for {self._name(loop.counter)} in range({bounds.removesuffix(', 1')}):"
        yield from self._block(loop.body, indent + "  ")
        for carried in loop.carried:
            yield f"{indent}  {self._name(carried.inside)} = {self._name(carried.next)}"

    def _expression(self, value: Value) -> str:
        operands = list(map(self._name, value.operands))
        if value.op in _INFIX:
            return f" {_INFIX[value.op]} ".join(operands)
        if value.op == "call":
            return f"{operands[0]}({', '.join(operands[1:])})"
        if value.op == "c_variable":
            return f"&{value.detail}"
        if value.op in ("call_c", "instruction"):
            return f"{getattr(value.detail, 'name', value.detail)}({', '.join(operands)})"
        if value.detail is not None:
            operands.append(str(value.detail if isinstance(value.detail, int) else list(value.detail)))
        return f"{value.op}({', '.join(operands)})"
