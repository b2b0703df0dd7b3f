"""Checks a function of the loop IR: each value is defined where it is used, and each op has the types that it needs."""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchwick.kernels.ir.printer import type_text
from torchwick.kernels.ir.statements import Compound, Function, If, Loop, ParallelLoop, Return, targets
from torchwick.kernels.ir.values import BOOL, INT, LEAVES, Type, Value

_ON_FLOATS = ("div", "fma", "neg", "abs", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")
_ON_INTEGERS = ("floordiv", "mod", "truncdiv", "and", "or", "xor", "shl", "shr", "min", "max")


class MalformedKernel(AssertionError):
    pass


def _bits(type: Type) -> int:
    element = 64 if type.is_pointer else 1 if type.dtype == torch.bool else 8 * type.dtype.itemsize
    return element * max(type.lanes, 1)


def _are_alike(*types: Type) -> bool:
    return len(set(types)) == 1 and not types[0].is_pointer


def _can_access(place: Type, value: Type, *masks: Type) -> bool:
    return (
        place.is_pointer and place.dtype == value.dtype and all(mask == Type(torch.bool, value.lanes) for mask in masks)
    )


def _are_offsets(offsets: Type, value: Type) -> bool:
    return offsets.dtype in (torch.int32, torch.int64) and offsets.lanes == value.lanes > 0


# Each rule takes the result's type, and then the operands'.
_RULES: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("add", "sub", "mul"), _are_alike),
    **dict.fromkeys(_ON_FLOATS, lambda *types: _are_alike(*types) and types[0].dtype.is_floating_point),
    **dict.fromkeys(_ON_INTEGERS, lambda *types: _are_alike(*types) and not types[0].dtype.is_floating_point),
    **dict.fromkeys(("lt", "le", "eq", "ne"), lambda result, a, b: _are_alike(a, b) and result.lanes == a.lanes),
    "select": lambda result, test, a, b: result == a == b and test in (BOOL, result.with_dtype(torch.bool)),
    "convert": lambda result, a: result.lanes == a.lanes and result.dtype != torch.bool and not a.is_pointer,
    "bitcast": lambda result, a: _bits(result) == _bits(a),
    "splat": lambda result, a: a == Type(result.dtype),
    "vector": lambda result, *lanes: _are_alike(Type(result.dtype), *lanes),
    "shuffle": lambda result, *vectors: _are_alike(*vectors) and vectors[0].lanes,
    "extract": lambda result, vector: vector.lanes,
    "all": lambda result, vector: vector.lanes and vector.dtype == torch.bool,
    "stack": lambda result: True,
    "data": lambda result: result.is_pointer,
    "offset": lambda result, place, count: place.is_pointer and count == INT,
    "load": lambda result, place, *mask: _can_access(place, result, *mask),
    "store": lambda _, place, value, *mask: _can_access(place, value, *mask),
    "gather": lambda result, place, at, *mask: _can_access(place, result, *mask) and _are_offsets(at, result),
    "scatter": lambda _, place, at, value, *mask: _can_access(place, value, *mask) and _are_offsets(at, value),
    "clear": lambda _, place, size: place.is_pointer and size == INT,
    "prefetch": lambda _, place: place.is_pointer,
    "instruction": lambda result, *vectors: all(_bits(vector) == _bits(result) for vector in vectors),
    "c_variable": lambda result: result.is_pointer,
    "call_c": lambda result, *arguments: not any(argument.lanes for argument in arguments),
}


def check_function(function: Function) -> None:
    checker = _Checker(function)
    checker.use(checker.block(function.body, set(function.parameters)), function.result)


class _Checker:
    def __init__(self, function: Function) -> None:
        self._function = function

    def _require(self, holds: object, fault: str) -> None:
        if not holds:
            raise MalformedKernel(f"in `{self._function.name}`, {fault}")

    def use(self, defined: set[Value], *values: Value | None, type: Type | None = None) -> None:
        for value in values:
            if value is None:
                continue
            self._require(type in (None, value.type), f"a `{value.op}` has the wrong type for its statement")
            if value.op == "alias":
                self.use(defined, *value.operands)
            elif value.op == "parameter" or value.op not in LEAVES:
                self._require(value in defined, f"a `{value.op}` is used outside the block that defines it")

    def block(self, block: Compound, outer: set[Value], *given: Value) -> set[Value]:
        """Gives all that is defined at its end."""
        defined = outer.union(given)
        for statement in block.statements:
            match statement:
                case Value():
                    self.use(defined, *statement.operands)
                    self._instruction(statement)
                    defined.add(statement)
                case Loop():
                    self._loop(statement, defined)
                case ParallelLoop():
                    self.use(defined, statement.tasks, statement.worth_stealing, type=INT)
                    self.block(statement.body, defined, statement.task)
                case If():
                    self.use(defined, statement.condition, type=BOOL)
                    self.block(statement.body, defined)
                case Return():
                    self.use(defined, statement.result, type=self._function.signature.result)
        return defined

    def _loop(self, loop: Loop, defined: set[Value]) -> None:
        self.use(defined, loop.start, loop.stop, loop.step, type=INT)
        at_end = self.block(loop.body, defined, loop.counter, *(carried.inside for carried in loop.carried))
        for carried in loop.carried:
            self.use(defined, carried.first)
            self.use(at_end, carried.next, type=carried.first.type)
        defined.update(carried.result for carried in loop.carried)

    def _instruction(self, value: Value) -> None:
        types = tuple(operand.type for operand in value.operands)
        if value.op == "call":
            fits = all(callee.signature.parameters == types[1:] for callee in targets(value.operands[0]))
        else:
            fits = value.op in _RULES and bool(_RULES[value.op](value.type, *types))
        if not fits:
            self._require(False, f"`{value.op}` cannot take ({', '.join(map(type_text, types))})")
