"""Splits a lowered joint graph into one graph for the forward pass, and one for the backward of each segment."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchwick.autograd.rematerialisation import copied, rematerialised
from torchwick.dispatch.schema import Arrival
from torchwick.host import dump
from torchwick.ir.graph import BACKWARD, Graph, Node, Value, leaves
from torchwick.ir.printer import format_graph
from torchwick.ir.symbolic import Symbolic
from torchwick.passes.assumptions import inner_symbols
from torchwick.passes.cse_dce import is_pure


class SplitGraphs(NamedTuple):
    """`forward` gives the results, the saved values, and the symbols. Each backward graph takes the values that it
    saved, the gradients that arrive, and all the symbols."""

    forward: Graph
    backward: list[Graph]
    saved: list[list[int]]  # for each backward graph, places among the forward graph's outputs
    symbols: list[Symbolic]


def split(graph: Graph, results: Sequence[int], gradients: Sequence[Sequence[int]]) -> SplitGraphs:
    """`results`, and the `gradients` of each segment, are positions among the graph's outputs."""
    outputs = [graph.outputs[position] for position in results]
    graph = rematerialised(graph, [*graph.inputs, *leaves(Value, outputs)])
    effects: list[list[Node]] = [[]]  # what must run whether or not it is needed, in the forward pass and each segment
    for node in graph.nodes:
        effects += [[]] if isinstance(node.op, Arrival) else []
        if not is_pure(node):
            effects[-1 if node.section == BACKWARD else 0].append(node)
    forward = itertools.takewhile(lambda node: not isinstance(node.op, Arrival), graph.nodes)
    early = {*graph.inputs, *(value for node in forward for value in node.outputs)}
    symbols = [*graph.outer_symbols, *sorted(inner_symbols(graph.with_nodes(effects[0])), key=repr)]

    backward = []
    saved = []
    places = dict[Value, int]()
    for (arrival, *others), wanted in zip(effects[1:], gradients, strict=True):
        part = [graph.outputs[position] for position in wanted]
        nodes, kept = _needed(graph, part, others, lambda v, arrival=arrival: v in early or v.node is arrival)  # type: ignore[misc]
        kept = [value for value in kept if value in early]
        backward.append(_graph_of(graph, [*kept, *arrival.outputs], nodes, part, symbols))
        saved.append([places.setdefault(value, len(outputs) + len(places)) for value in kept])
    outputs += [*places, *symbols]
    nodes, _ = _needed(graph, outputs, effects[0], lambda value: False)
    parts = SplitGraphs(_graph_of(graph, graph.inputs, nodes, outputs, graph.outer_symbols), backward, saved, symbols)
    dump.write("forward.txt", lambda: format_graph(parts.forward))
    dump.write("backward.txt", lambda: "\n\n".join(map(format_graph, backward)))
    return parts


def pruned(graph: Graph, outputs: list[Any]) -> tuple[Graph, set[Value]]:
    """A backward graph for only some of its gradients, and the values that it reads."""
    nodes = []
    read = set(leaves(Value, outputs))
    for node in reversed(graph.nodes):
        if not read.isdisjoint(node.outputs) or any(True for _ in leaves(Symbolic, node.result)):
            nodes.append(node)
            read.update(node.inputs)
    return dataclasses.replace(graph, nodes=nodes[::-1], outputs=outputs), read


def _needed(
    graph: Graph, outputs: list[Any], effects: list[Node], is_given: Callable[[Value], bool]
) -> tuple[list[Node], list[Value]]:
    """The nodes that lead to the outputs and effects, in order, and the given values that they start from."""
    nodes = set(effects)
    given = dict[Value, None]()
    pending = [*leaves(Value, outputs), *(value for node in effects for value in node.inputs)]
    while pending:
        value = pending.pop()
        if is_given(value):
            given[value] = None
        elif value.node is not None and value.node not in nodes:
            nodes.add(value.node)
            pending += value.node.inputs
    return [node for node in graph.nodes if node in nodes], list(given)


def _graph_of(
    whole: Graph, inputs: list[Value], nodes: list[Node], outputs: list[Any], symbols: list[Symbolic]
) -> Graph:
    renamed = {value: Value(value.type, value.name) for value in (*inputs, *whole.constants)}
    graph = Graph([renamed[value] for value in inputs], outer_symbols=symbols)
    graph.constants = {renamed[value]: tensor for value, tensor in whole.constants.items()}
    for node in nodes:
        graph.nodes.append(copied(node, renamed))
        renamed.update(zip(node.outputs, graph.nodes[-1].outputs))
    graph.outputs = [renamed[output] if isinstance(output, Value) else output for output in outputs]
    return graph
