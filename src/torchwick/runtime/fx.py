"""Converts a graph to an FX module."""

from __future__ import annotations

import dataclasses
import functools
import keyword
import operator
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from torchwick.control_flow.operators import invoke
from torchwick.dispatch import schema
from torchwick.dispatch.inference import is_covered
from torchwick.errors import GuardFailed
from torchwick.frontend.values import MISSING
from torchwick.host import torch_private
from torchwick.ir import symbolic
from torchwick.ir.graph import Graph, Node, Value, leaves, map_leaves
from torchwick.ir.regions import ControlFlow
from torchwick.ir.structure import flatten
from torchwick.ir.symbolic import Symbolic
from torchwick.ops import primitives
from torchwick.ops.table import aten
from torchwick.runtime.patterns import Results, Signature

if TYPE_CHECKING:
    from torchwick.runtime.nesting import Nesting


def to_fx(
    graph: Graph, arguments: Nesting | Signature, results: Nesting | Results, names: list[str], written: Sequence[int]
) -> fx.GraphModule:
    converter = _Converter(graph)
    args, kwargs = arguments.join(graph.inputs)
    patterns = dict(zip(names, args)) | kwargs
    for pattern, node in list(zip(patterns.values(), map(converter.placeholder, patterns))):
        converter.unpack(pattern, node)
    outputs = converter.convert()
    sources = [*graph.constants, *graph.inputs]
    for position, contents in zip(written, outputs[len(results.places) :]):
        converter.call(primitives.write_back, converter.operand(sources[position]), contents)
    nested = MISSING if results.has_objects else results.join(outputs)
    if not _is_literal(nested):
        nested = converter.call(_named("rebuild_results", lambda *parts: results.join(parts)), *outputs)
    return converter.finish(nested)


def _is_literal(nested: Any) -> bool:
    """Whether FX can spell it."""
    if type(nested) in (tuple, list, dict):
        return all(map(_is_literal, nested.items() if type(nested) is dict else nested))
    return type(nested) in (fx.Node, type(None), bool, int, float, str)


def _named(name: str, function: Any) -> Any:
    def target(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    torch_private.hidden_from_dynamo(target)
    target.__name__ = target.__qualname__ = name.replace(".", "_")
    return target


class _Converter:
    def __init__(self, graph: Graph, checks_sizes: bool = False) -> None:
        self._source = graph
        self._graph = fx.Graph()
        self._root = torch.nn.Module()
        self._nodes: dict[Value, fx.Node] = {}
        self._symbols: dict[str, Any] = {}
        self._used = dataclasses.replace(graph, guards={}).used_symbols()
        self._cut: set[Value] = set()  # made with gradients off
        guessed = [node for node in graph.nodes if checks_sizes and not node.subgraphs and not is_covered(node)]
        self._guessed = {value for node in guessed for value in node.outputs if _may_vary(node, value)}
        for size in leaves(Symbolic, [value.type.shape for value in self._guessed]):
            self._used |= size.symbols

    def placeholder(self, name: str) -> fx.Node:
        return self._graph.placeholder(name if name.isidentifier() and not keyword.iskeyword(name) else "argument")

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(target, args, kwargs)

    def finish(self, result: Any) -> fx.GraphModule:
        self._graph.output(result)
        return fx.GraphModule(self._root, self._graph)

    def unpack(self, pattern: Any, node: fx.Node) -> None:
        if isinstance(pattern, Value):
            self._nodes[pattern] = node
            self._read_sizes(pattern, node)
        elif isinstance(pattern, Symbolic):
            self._symbols[pattern.text] = fx.Proxy(node)
        elif isinstance(pattern, tuple | list | dict):
            for key, part in pattern.items() if isinstance(pattern, dict) else enumerate(pattern):
                if not _is_literal(part):
                    self.unpack(part, self.call(operator.getitem, node, key))
        elif any(isinstance(leaf, Value) for leaf in flatten(getattr(pattern, "__dict__", None))[0]):
            self.unpack(vars(pattern), self.call(vars, node))

    def _read_sizes(self, value: Value, node: fx.Node) -> None:
        for reader, numbers in ((aten.sym_size.int, value.type.shape), (aten.sym_stride.int, value.type.strides)):
            for dim, number in enumerate(numbers):
                is_symbol = isinstance(number, Symbolic) and number.is_symbol
                if is_symbol and number in self._used and repr(number) not in self._symbols:
                    self._symbols[repr(number)] = fx.Proxy(self.call(reader, node, dim))

    def _attribute(self, name: str, member: Any) -> fx.Node:
        name = re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII)  # FX puts it into code, and it may come from a file
        name = f"{name}_{len(self._graph.nodes)}"
        if isinstance(member, torch.Tensor) and not isinstance(member, torch.nn.Parameter):
            self._root.register_buffer(name, member)
        else:
            setattr(self._root, name, member)
        return self._graph.get_attr(name)

    def convert(self) -> list[Any]:
        for value, tensor in self._source.constants.items():
            self._nodes[value] = self._attribute(value.name or "constant", tensor)
        for node in self._source.nodes:
            self._convert(node)
        self._detach(value for value in self._source.outputs if value in self._cut)
        return [self.operand(output) for output in self._source.outputs]

    def _convert(self, node: Node) -> None:
        """FX has no grad modes, so what was made with gradients off is detached where it meets the rest."""
        is_cut = self._source.grad_enabled and not node.grad_enabled
        self._detach(value for value in node.inputs if value in self._cut and not is_cut)
        written = schema.written_arguments(node.op, node.args, node.kwargs) if is_cut else []
        targets = {value: self._nodes[value] for value in written}
        self._detach(targets)
        args, kwargs = self.operand((node.args, node.kwargs))
        if isinstance(node.regions, ControlFlow):
            parts = [self._attribute(role, flat_module(part)) for role, part in node.subgraphs.items()]
            made = self.call(_named(node.op.name, functools.partial(invoke, node.regions)), parts, *args)
        else:
            made = self.call(
                _named(node.op.name, node.op) if isinstance(node.op, primitives.PrimitiveOp) else node.op,
                *args,
                **kwargs,
            )
        self.unpack(node.result, made)
        for value in filter(self._guessed.__contains__, node.outputs):
            lowest = [max(size.bounds[0], 0) if isinstance(size, Symbolic) else size for size in value.type.shape]
            self.call(fx.has_side_effect(_require_shape), *self.operand((value, list(value.type.shape), lowest)))
        if targets and isinstance(node.result, Value):  # it keeps the autograd graph that it had
            self._nodes[node.result] = next(iter(targets.values()))
        elif is_cut:
            self._cut.update(node.outputs)
        self._nodes.update(targets)

    def _detach(self, values: Iterable[Value]) -> None:
        for value in list(dict.fromkeys(values)):
            self._cut.discard(value)
            self._nodes[value] = self.call(aten.detach.default, self._nodes[value])

    def operand(self, argument: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return self._nodes[leaf]
            if isinstance(leaf, Symbolic):
                return eval(leaf.text, self._functions(), self._symbols).node
            return leaf if _is_spelled(leaf) else self.call(_named("constant", lambda: leaf))

        return map_leaves(object, convert, argument)

    def _functions(self) -> dict[str, Any]:
        def recorded(function: Any) -> Any:
            return lambda *args: fx.Proxy(self.call(function, *(getattr(arg, "node", arg) for arg in args)))

        return {name: recorded(known) if callable(known) else known for name, known in symbolic.FUNCTIONS.items()}


def _may_vary(node: Node, value: Value) -> bool:
    return schema.behaviour(node.op).reads_values or any(part.type.is_symbolic for part in (value, *node.inputs))


def _is_spelled(leaf: Any) -> bool:
    return _is_literal(leaf) or isinstance(
        leaf, complex | torch.dtype | torch.device | torch.layout | torch.memory_format
    )


def _require_shape(tensor: torch.Tensor, shape: Sequence[int], lowest: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape) or any(map(operator.lt, shape, lowest)):
        raise GuardFailed(f"an op gave the sizes {list(tensor.shape)}, which the graph was not captured for")


def flat_module(graph: Graph, checks_sizes: bool = False) -> fx.GraphModule:
    """It takes the graph's inputs and then its symbols. `checks_sizes` is about those that one example showed."""
    converter = _Converter(graph, checks_sizes)
    parameters = [*graph.inputs, *graph.outer_symbols]
    nodes = [converter.placeholder(f"operand_{number}") for number in range(len(parameters))]
    for parameter, node in reversed(list(zip(parameters, nodes))):  # symbols first, so that none is read again
        converter.unpack(parameter, node)
    return converter.finish(tuple(converter.convert()))
