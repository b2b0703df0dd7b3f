"""Which values of a graph share memory."""

from __future__ import annotations

from torchwick.dispatch import schema
from torchwick.ir.graph import Graph, Node, Value, leaves


def owners(graph: Graph) -> dict[Value, Value]:
    """For each value, the value that its memory was made for."""
    owner = {value: value for value in graph.values()}
    for node in graph.nodes:
        about = schema.behaviour(node.op)
        if about.is_view:
            owner.update(dict.fromkeys(node.outputs, owner[node.args[0]]))
        elif about.writes:
            same = schema.with_written_results(node.op, node.args, node.kwargs, node.result)
            owner.update(zip(node.outputs, [owner[value] for value in leaves(Value, same)]))
    return owner


def written_values(node: Node) -> list[Value]:
    return schema.written_arguments(node.op, node.args, node.kwargs)


def written_inputs(graph: Graph) -> list[Value]:
    targets = [value for node in graph.nodes for value in written_values(node)]
    reach = possible_inputs(graph) if targets else {}
    written = {root for value in targets for root in reach[value]}
    return [value for value in graph.inputs if value in written]


def possible_inputs(graph: Graph) -> dict[Value, frozenset[Value]]:
    """For each value, the inputs and constants whose memory it shares on some runs."""
    owner = owners(graph)
    reach = {value: frozenset([value]) for value in (*graph.inputs, *graph.constants)}
    for node in graph.nodes:
        positions = schema.behaviour(node.op).may_return
        passed = frozenset().union(*(reach[node.args[position]] for position in positions))
        reach.update({value: reach.get(owner[value], passed) for value in node.outputs})
    return reach
