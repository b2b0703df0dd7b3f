"""A graph from JSON. Nothing is believed: each reference, operator, argument and type is checked as it is read."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchwick.autograd.custom_gradient import CustomGradient
from torchwick.control_flow.operators import ControlFlowOp
from torchwick.errors import Location
from torchwick.exporting.saving import reading
from torchwick.exporting.saving.checking import TypeChecker
from torchwick.exporting.saving.constants import decoded_atom, named
from torchwick.exporting.saving.expressions import NumberReader
from torchwick.exporting.saving.operators import Allowed, operator_named, require_arguments, with_preconditions
from torchwick.exporting.saving.reading import field, need, of_type, pick
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.regions import Cond, ControlFlow, CustomBackward, GrowingLoop, Scan, WhileLoop
from torchwick.ir.symbolic import Symbolic, example_of
from torchwick.ir.types import TensorType
from torchwick.ops import primitives
from torchwick.ops.table import aten
from torchwick.runtime.graph import subgraph_runner

DEEPEST_GRAPH = 24

_ROLES = {kind.name: kind.roles for kind in (Cond, WhileLoop, GrowingLoop, Scan, CustomBackward)}
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default, aten.is_same_size.default)


def decoded_graph(record: Any, constants: Sequence[torch.Tensor], allowed: Allowed) -> Graph:
    return _Reader(record, allowed).graph(field(record, "graph", dict), constants, depth=0)


@functools.lru_cache(4096)
def _location(place: str) -> Location | None:
    """In angle brackets, so that nothing ever opens a file of that name to show the line."""
    file, _, line = place.rpartition(":")
    return Location(f"<{file[:200]}>", int(line)) if place else None


class _Body:
    """What one graph has defined so far."""

    def __init__(self, graph: Graph) -> None:
        self.values = [*graph.inputs, *graph.constants]
        self.bound = set(graph.outer_symbols)

    def require_bound(self, numbers: Any) -> None:
        need(all(n.symbols <= self.bound for n in leaves(Symbolic, numbers)), "a symbol is used before it has a value")

    def bind(self, type: TensorType) -> None:
        if type.is_symbolic:
            self.bound.update(n for n in leaves(Symbolic, type.shape) if n.is_symbol)
            self.require_bound(type.shape)
            self.bound.update(n for n in leaves(Symbolic, type.strides) if n.is_symbol)


class _Reader:
    def __init__(self, record: Any, allowed: Allowed) -> None:
        self._allowed = allowed
        self._numbers = NumberReader(field(record, "numbers", list))
        self._types = list(map(self._type, field(record, "types", list)))
        self._checker = TypeChecker()

    def _type(self, record: Any) -> TensorType:
        shape, strides = (tuple(map(self._size, field(record, part, list))) for part in ("shape", "strides"))
        need(len(shape) == len(strides) <= reading.MOST_DIMENSIONS, "a type has the wrong number of dimensions")
        flags = {flag: field(record, flag, bool, False) for flag in ("conj", "neg")}
        type = TensorType(named("dtype", record.get("dtype")), shape, strides, self._size(record.get("offset")))
        reading.size(type.map_sizes(example_of).numel)
        return type._replace(conj=flags["conj"], neg=flags["neg"])

    def _size(self, data: Any) -> Any:
        reading.size(example_of(number := self._numbers.decoded(data)))
        return number

    def _symbol(self, data: Any) -> Symbolic:
        symbol = of_type(Symbolic, self._numbers.decoded(data))
        need(symbol.is_symbol, "it has an expression where a symbol belongs")
        return symbol

    def graph(self, record: Any, constants: Sequence[torch.Tensor], depth: int) -> Graph:
        need(depth <= DEEPEST_GRAPH, f"its branches and loops nest more than {DEEPEST_GRAPH} deep")
        graph = Graph(
            [Value(pick(self._types, number)) for number in field(record, "inputs", list)],
            {Value(TensorType.of(tensor)): tensor for tensor in constants},
            outer_symbols=list(map(self._symbol, field(record, "symbols", list))),
            grad_enabled=field(record, "grad", bool),
        )
        body = _Body(graph)
        need(len(body.bound) == (len(graph.outer_symbols) if depth else 0), "a graph takes the wrong symbols")
        for value in () if depth else graph.inputs:
            body.bind(value.type)
            body.require_bound(value.type.strides)
        for guard in field(record, "guards", list):
            if (condition := self._numbers.decoded(of_type(dict, guard).get("holds"))) is not True:
                body.require_bound(of_type(Symbolic, condition))
                graph.guards[condition] = _location(field(guard, "at", str, ""))
        graph.nodes = [self._node(node, body, depth) for node in field(record, "nodes", list)]
        graph.outputs = [self._argument(output, body) for output in field(record, "outputs", list)]
        need(all(type(example_of(output)) in (Value, bool, int, float) for output in graph.outputs), "an output is odd")
        self._checker.check_views(graph, is_outermost=not depth)
        return graph

    def _argument(self, data: Any, body: _Body) -> Any:
        if type(data) is list:
            return [self._argument(part, body) for part in data]
        if type(data) is dict:
            if "value" in data:
                return pick(body.values, data["value"])
            if "tuple" in data:
                return tuple(self._argument(part, body) for part in field(data, "tuple", list))
            if "number" in data:
                body.require_bound(number := self._numbers.decoded(data))
                return number
        return decoded_atom(data)

    def _result(self, data: Any, body: _Body) -> Any:
        if data is None:
            return None
        if type(data) is list:
            return [self._result(part, body) for part in data]
        if "tuple" in of_type(dict, data):
            return tuple(self._result(part, body) for part in field(data, "tuple", list))
        if "type" in data:
            body.values.append(value := Value(pick(self._types, data["type"])))
            body.bind(value.type)
            return value
        need((symbol := self._symbol(data)) not in body.bound, "a symbol is defined twice")
        body.bound.add(symbol)
        return symbol

    def _node(self, record: Any, body: _Body, depth: int) -> Node:
        name = field(record, "op", str)
        args = tuple([self._argument(data, body) for data in field(record, "args", list)])
        kwargs = {key: self._argument(data, body) for key, data in field(record, "kwargs", dict, {}).items()}
        result = self._result(record.get("result"), body)
        op: Any
        if name in _ROLES:
            need(not kwargs and type(result) is tuple, f"`{name}` has the wrong form")
            op = self._region(name, record, args, [of_type(Value, part).type for part in result], depth)
        elif name == primitives.assume.name:
            need(
                len(args) == 1 and type(example_of(args[0])) is bool and not kwargs and result is None, "a check is odd"
            )
            op = primitives.assume
            args = (args[0], repr(args[0]))
        elif name == primitives.expect.name:
            read = operator_named(field(record, "read", str))
            need(read in (*_READS, primitives.values) and result is None, f"a check reads its value with `{read}`")
            require_arguments(read, args, kwargs)
            op = primitives.expect
            args = (self._argument(record.get("value"), _Body(Graph())), read, *args)
        else:
            require_arguments(op := operator_named(name, self._allowed), args, kwargs)
            self._checker.check_call(op, args, kwargs, result)
        grad_enabled = not field(record, "no_grad", bool, False)
        return Node(op, args, kwargs, result, grad_enabled, _location(field(record, "at", str, "")))

    def _region(self, name: str, record: Any, args: tuple[Any, ...], results: list[TensorType], depth: int) -> Any:
        parts = field(record, "graphs", dict)
        need(parts.keys() == set(_ROLES[name]), f"`{name}` has the wrong subgraphs")
        graphs = {role: self.graph(parts[role], (), depth + 1) for role in _ROLES[name]}
        symbols = graphs[_ROLES[name][0]].outer_symbols
        if name == GrowingLoop.name:
            need(symbols and args and type(args[-1]) is int and args[-1] == 0, f"`{name}` has the wrong form")
            args = (*args[:-1], symbols[-1])
        count = len(args) - len(symbols)
        for given in (args[count:], *(graph.outer_symbols for graph in graphs.values())):
            need(count > 0 and list(map(id, given)) == list(map(id, symbols)), f"`{name}` is given the wrong symbols")
        operands = [of_type(Value, arg).type for arg in args[name == Cond.name : count]]
        runners = (subgraph_runner(with_preconditions(graph)) for graph in graphs.values())
        if name == CustomBackward.name:
            flags = [of_type(bool, flag) for flag in field(record, "has_gradient", list)]
            backward = CustomBackward(graphs, flags, len(results))
            self._checker.check_regions(name, backward, operands[len(flags) :], results)
            need(len(graphs["backward"].outputs) == sum(flags), "a custom backward gives the wrong number of gradients")
            self._checker.check_same(name, operands[backward.results], results)
            custom = CustomGradient(backward)
            custom.backward = next(runners)
            return custom
        regions: ControlFlow
        if name == Cond.name:
            _require_predicate(args[0])
            regions = Cond(graphs, results if field(record, "new_sizes", bool, False) else None)
            for side in graphs.values() if regions.results else ():
                self._checker.check_kinds(name, side.outputs, results)
        elif name == WhileLoop.name:
            _require_predicate(pick(graphs["while"].outputs, 0))
            regions = WhileLoop(graphs)
        elif name == GrowingLoop.name:
            _require_predicate(args[0])
            regions = GrowingLoop(graphs, results)
            operands = self._checker.check_growth(regions, operands)
        else:
            regions = _scan(record, graphs, operands, results)
        self._checker.check_regions(name, regions, operands, results)
        op = ControlFlowOp(regions)
        op.runners = list(runners)
        return op


def _require_predicate(test: Any) -> None:
    is_scalar = test.type.map_sizes(example_of).numel == 1 if type(test) is Value else type(test) is Symbolic
    need(is_scalar, "a branch or a loop does not test one element")


def _scan(record: Any, graphs: dict[str, Graph], operands: list[TensorType], results: list[TensorType]) -> Scan:
    carried = field(record, "carried", int)
    parameters = field(record, "parameters", int)
    need(0 <= carried < parameters <= len(operands) and carried <= len(results), "`scan` has the wrong form")
    sequences = [*operands[carried:parameters], *results[carried:]]
    need(all(type.ndim for type in sequences), "`scan` goes over a tensor that has no dimensions")
    return Scan(graphs, carried, parameters)
