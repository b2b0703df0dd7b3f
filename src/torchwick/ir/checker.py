"""What every graph must satisfy. A violation is a fault in the stage that made the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchwick.errors import Error
from torchwick.ir.graph import Graph, Node, Regions, Value, leaves
from torchwick.ir.printer import format_graph
from torchwick.ir.symbolic import Symbolic, example_of, substituted
from torchwick.ir.types import TensorType


def check_graph(graph: Graph) -> None:
    defined: set[Value] = set()
    sound_types: set[int] = set()  # by id: repeated layers share their types

    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise Error(f"malformed graph: {problem}\n{format_graph(graph)}")

    def define(value: Value, node: Node | None) -> None:
        require(value not in defined, "a value is defined twice")
        require(value.node is node, "a value does not point to the node that defines it")
        if id(value.type) not in sound_types:
            shape = value.type.shape
            strides = value.type.strides
            offset = value.type.offset
            require(len(shape) == len(strides), "a type has not one stride per dimension")
            require(min(map(example_of, (*shape, *strides, offset))) >= 0, "a size, stride or offset is negative")
            sound_types.add(id(value.type))
        defined.add(value)

    for value in (*graph.inputs, *graph.constants):
        define(value, None)
    for value, tensor in graph.constants.items():
        require(TensorType.of(tensor) == value.type, "a constant does not have its declared type")
    for node in graph.nodes:
        require(defined.issuperset(node.inputs), "a value is read before it is defined")
        if regions := node.regions:
            for subgraph in regions.graphs.values():
                check_graph(subgraph)
            for problem in _region_problems(node, regions):
                require(False, problem)
        for value in node.outputs:
            define(value, node)
    require(defined.issuperset(leaves(Value, graph.outputs)), "an output is never defined")


def _region_problems(node: Node, regions: Regions) -> Iterator[str]:
    operands = _types(node.args[regions.first_input :])
    for role, inputs, outputs in regions.region_types(operands, _types(node.outputs)):
        graph = regions.graphs[role]
        symbols = dict(zip(reversed(graph.outer_symbols), map(example_of, reversed(node.args))))
        if _kinds(_types(graph.inputs), symbols) != _kinds(inputs, {}):
            yield f"the operands of `{node.op}` are not the inputs of its region `{role}`"
        if outputs is not None and _kinds(_types(graph.outputs), symbols) != _kinds(outputs, {}):
            yield f"the outputs of the region `{role}` are not what `{node.op}` gives or carries"


def _types(values: Sequence[Any]) -> list[TensorType]:
    return [value.type for value in leaves(Value, values)]


def _kinds(types: Sequence[TensorType], symbols: Mapping[Symbolic, Any]) -> list[Any]:
    """Dtypes and example sizes. A region's symbols take their values from the node's last arguments."""
    return [(type.dtype, [example_of(substituted(size, symbols)) for size in type.shape]) for type in types]
