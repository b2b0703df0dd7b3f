"""What every graph must satisfy. A violation is a fault in the stage that made the graph."""

from __future__ import annotations

from torchwick.errors import Error
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.printer import format_graph
from torchwick.ir.symbolic import example_of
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
            shape, strides, offset = value.type.shape, value.type.strides, value.type.offset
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
        for subgraph in node.subgraphs.values():
            check_graph(subgraph)
        for value in node.outputs:
            define(value, node)
    require(defined.issuperset(leaves(Value, graph.outputs)), "an output is never defined")
