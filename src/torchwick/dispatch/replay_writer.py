"""Writes the Python text of a graph: its calls, the values of its symbols, and the checks on what it assumed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from torchwick.dispatch.checks import Check
from torchwick.dispatch.dispatcher import callable_for_replay
from torchwick.errors import GuardFailed, Location, describe, failed_check
from torchwick.host import torch_private
from torchwick.host.pysource import FunctionWriter, tuple_of
from torchwick.ir import symbolic
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import type_of
from torchwick.ir.types import CPU, TensorType
from torchwick.ops import primitives

REMEDY = "Capture it again with inputs like these, or use torchwick.cond for a branch that may go either way."


class ReplayWriter:
    def __init__(self, graph: Graph, takes_constants: bool = False, is_rerun: bool = False) -> None:
        """If a call that fails `is_rerun` in eager, any failure raises `CheckFailed`."""
        self._graph = graph
        self._is_rerun = is_rerun
        self._writer = FunctionWriter("graph", symbolic.FUNCTIONS)
        self._lines = self._writer.lines
        self._constant = self._writer.constant
        self.names = {value: f"v{number}" for number, value in enumerate(graph.values())}
        if not takes_constants:
            self.names |= {value: self._constant(tensor) for value, tensor in graph.constants.items()}
        self._parameters = [*(graph.constants if takes_constants else ()), *graph.inputs]
        kept = {*graph.inputs, *graph.constants, *leaves(Value, graph.outputs)}
        self._last_use = {v: node for node in graph.nodes for v in node.inputs + node.outputs if v not in kept}
        self._bound = set(graph.outer_symbols)
        self._used = graph.used_symbols()

    def call(self, function: Callable[..., Any], *expressions: str) -> None:
        self._lines.append(f"{self._constant(function)}({', '.join(expressions)})")

    def finish(self, *first_parameters: str) -> Callable[..., Any]:
        self._lines.append(f"return {tuple_of(map(self._expression, self._graph.outputs))}")
        if self._is_rerun:
            self._writer.catch(_as_failed_check)
        parameters = [*(self.names[value] for value in self._parameters), *map(repr, self._graph.outer_symbols)]
        return self._writer.build([*first_parameters, *parameters])

    def check_inputs(self) -> None:
        for value in self._graph.inputs:
            name = self.names[value]
            type = value.type
            fail = _failure(f"`{value.name}` must be {type}, and is {{}}", None)
            kind = f"({name}.dtype, {name}.device, {name}.layout, {name}.is_conj(), {name}.is_neg())"
            self._require(
                f"{kind} == {self._constant((type.dtype, type.device, type.layout, type.conj, type.neg))}", fail, name
            )
            self._match_sizes(value, fail)
        for value in self._graph.inputs:
            if value.type.layout is torch.strided:
                self._match_strides(value)
        for guard, location in self._graph.guards.items():
            cause = f"the graph assumes that {guard}, where {self._legend(guard)}"
            self._require(guard.text, _failure(cause, location))

    def _legend(self, guard: Symbolic) -> str:
        places = {
            repr(number): f"{value.name}.{part}({dim})"
            for value in reversed(self._graph.inputs)
            for part, numbers in (("stride", value.type.strides), ("size", value.type.shape))
            for dim, number in enumerate(numbers)
        }
        return ", ".join(f"{symbol} is {places[repr(symbol)]}" for symbol in sorted(guard.symbols, key=repr))

    def write(
        self, node: Node, *, exact: bool = False, sized: bool = False, is_trusted: bool = True, first: str = ""
    ) -> None:
        """`exact` checks the results' whole types, which came from stand-ins. `sized` checks their sizes.

        An op that is not trusted may do anything to its operands, and return a tensor that has no memory. `first`
        is an expression to put before the arguments.
        """
        function = node.op.run if getattr(node.op, "is_native", False) else callable_for_replay(node.op)
        arguments = [*map(self._expression, node.args), *(f"{k}={self._expression(v)}" for k, v in node.kwargs.items())]
        call = f"{self._constant(function)}({', '.join(filter(None, [first, *arguments]))})"
        if node.op in (primitives.expect, primitives.assume) or isinstance(node.op, Check):
            self._lines += [f"try: {call}", f"except {self._constant(GuardFailed)} as error:"]
            self._lines.append(f" raise {self._constant(_located)}(error, {self._constant(node.location)}) from None")
        elif sized and isinstance(node.result, list):
            self._lines.append(f"parts = {call}")
            fail = _failure(f"`{node.op}` gave {len(node.result)} parts, and now gives another number", node.location)
            self._require(f"len(parts) == {len(node.result)}", fail)
            self._lines.append(f"{self._pattern(node.result)} = parts")
        else:
            self._lines.append(f"{self._pattern(node.result)} = {call}")
        for symbol in leaves(Symbolic, node.result):
            self._bound.add(symbol)
            if exact and symbol.bounds[0] > -math.inf:
                cause = f"`{node.op}` must give at least {symbol.bounds[0]}"
                self._require(f"{symbol} >= {symbol.bounds[0]}", _failure(cause, node.location))
        for value in node.outputs:
            if exact:
                self._match_type(value, _failure(f"`{node.op}` gave {value.type}, and now gives {{}}", node.location))
            elif sized:
                self._match_sizes(value, _failure(f"`{node.op}` gave {value.type}, and now gives {{}}", node.location))
                self._bind_strides(value)
        if not is_trusted:
            self._check_for_native_code(node)
        dead = dict.fromkeys(self.names[v] for v in node.inputs + node.outputs if self._last_use.get(v) is node)
        if dead:
            self._lines.append(f"del {', '.join(dead)}")

    def _check_for_native_code(self, node: Node) -> None:
        for value in dict.fromkeys(value for value in node.inputs if self._last_use.get(value) is not node):
            self._match_type(value, _failure(f"`{node.op}` changed its operand {value.type} to {{}}", node.location))
        for value in (value for value in (*node.inputs, *node.outputs) if self._last_use.get(value) is not node):
            fail = _failure(f"`{node.op}` left a tensor without memory of its own", node.location)
            self._require(f"{self._constant(_has_memory)}({self.names[value]})", fail)

    def _require(self, condition: str, fail: Callable[..., GuardFailed], tensor: str = "") -> None:
        self._lines.append(f"if not ({condition}): raise {self._constant(fail)}({tensor})")

    def _is_new(self, number: Any) -> bool:
        return type(number) is Symbolic and number.is_symbol and number not in self._bound

    def _match_sizes(self, value: Value, fail: Callable[..., GuardFailed]) -> None:
        name = self.names[value]
        shape = value.type.shape
        new: dict[int, Any] = {dim: size for dim, size in enumerate(shape) if self._is_new(size)}
        if new:
            self._require(f"{name}.ndim == {len(shape)}", fail, name)
        for dim, symbol in new.items():
            self._bound.add(symbol)
            self._lines.append(f"{symbol} = {name}.shape[{dim}]")
            if symbol.bounds[0] > 0:
                cause = f"a size that varies must be at least {symbol.bounds[0]}, and `{value.name or name}` is {{}}"
                self._require(f"{symbol} >= {symbol.bounds[0]}", _failure(cause, None), name)
        if len(new) < len(shape) or not shape:
            self._require(f"{name}.shape == {tuple_of(map(repr, shape))}", fail, name)

    def _match_type(self, value: Value, fail: Callable[..., GuardFailed]) -> None:
        """Binds the symbols that are new in a result, and checks all else about it."""
        name = self.names[value]
        type = value.type
        self._match_sizes(value, fail)
        for dim, stride in enumerate[Any](type.strides):
            if self._is_new(stride):
                self._bound.add(stride)
                self._lines.append(f"{stride} = {name}.stride({dim})")
                self._require(f"{stride} >= {stride.bounds[0]}", fail, name)
        sizes = ", ".join(tuple_of(map(repr, part)) for part in (type.shape, type.strides))
        expected = f"{self._constant(type._replace(offset=0))}.viewed({sizes})"
        self._require(f"{self._plainly_has_type(value)} or {self._constant(_has_type)}({name}, {expected})", fail, name)

    def _plainly_has_type(self, value: Value) -> str:
        """A quick test that most results pass. Their sizes are known to be right."""
        name, type = self.names[value], value.type
        if type.device != CPU or type.layout is not torch.strided or type.conj or type.neg:
            return "False"
        kind = f"{name}.dtype is {self._constant(type.dtype)} and {name}.layout is {self._constant(type.layout)}"
        flags = f"{name}.is_cpu and not {name}.is_conj() and not {name}.is_neg()"
        return f"({kind} and {flags} and {name}.stride() == {tuple_of(map(repr, type.strides))})"

    def _bind_strides(self, value: Value) -> list[int]:
        """Gives the dimensions whose strides were known already."""
        known = [dim for dim, stride in enumerate(value.type.strides) if not self._is_new(stride)]
        for dim, stride in enumerate(value.type.strides):
            if dim not in known and stride in self._used:
                self._bound.add(stride)  # type: ignore[arg-type]
                self._lines.append(f"{stride} = {self.names[value]}.stride({dim})")
        return known

    def _match_strides(self, value: Value) -> None:
        name = self.names[value]
        type = value.type
        for dim, stride in enumerate[Any](type.strides):
            if self._is_new(stride) and (least := stride.bounds[0]) > 0:
                cause = f"stride {dim} of `{value.name}` must be at least {least}, and the tensor is {{}}"
                self._require(f"{name}.stride({dim}) >= {least}", _failure(cause, None), name)
        known = [dim for dim in self._bind_strides(value) if repr(type.shape[dim]) != "1"]
        if known and "0" not in map(repr, type.shape):
            cause = f"`{value.name}` must have the strides {type.strides}, and is {{}}"
            same = " and ".join(f"{name}.stride({dim}) == {type.strides[dim]}" for dim in known)
            self._require(same, _failure(cause, None), name)

    def _expression(self, argument: Any) -> str:
        if isinstance(argument, Value):
            return self.names[argument]
        if isinstance(argument, Symbolic):
            return argument.text
        if type(argument) in (list, tuple) and any(True for _ in leaves((Value, Symbolic), argument)):
            parts = list(map(self._expression, argument))
            return tuple_of(parts) if type(argument) is tuple else f"[{', '.join(parts)}]"
        return self._constant(argument)

    def _pattern(self, result: Any) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._pattern, result))}]"
        return self._expression(result) if isinstance(result, Value | Symbolic) else "_"


def _as_failed_check(error: Exception) -> Exception:
    """`checkpoint` stops a forward pass by raising, once it has all that it needs."""
    return error if isinstance(error, torch_private.RecomputedEnough) else failed_check(error)


def _failure(cause: str, location: Location | None) -> Callable[..., GuardFailed]:
    """The cause may have `{}` for the type of the tensor that was found."""

    def fail(*found: torch.Tensor) -> GuardFailed:
        text = cause.replace("{}", str(type_of(found[0]))) if found else cause
        return GuardFailed(describe(text, location, REMEDY))

    return fail


def _located(error: GuardFailed, location: Location | None) -> GuardFailed:
    return GuardFailed(describe(str(error), location, REMEDY))


def _has_type(tensor: torch.Tensor, type: TensorType) -> bool:
    found = TensorType.of(tensor, type.offset)
    return found._replace(strides=type.strides) == type and (not type.numel or found.has_strides(type.strides))


def _has_memory(tensor: torch.Tensor) -> bool:
    """A wrapper subclass has none, and nor has a tensor whose storage was freed."""
    if tensor.layout is not torch.strided or not tensor.is_cpu or not tensor.numel():
        return True
    needed = (int(tensor.storage_offset()) + TensorType.of(tensor).span) * tensor.itemsize
    return bool(torch_private.read_only_address(tensor)) and tensor.untyped_storage().nbytes() >= needed
