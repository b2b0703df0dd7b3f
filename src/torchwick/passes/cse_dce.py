"""Removes work that is done twice, or not needed."""

from __future__ import annotations

from typing import Any

from torchwick.dispatch.aliasing import owners, written_values
from torchwick.dispatch.inference import is_covered
from torchwick.dispatch.schema import Arrival, behaviour
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ops import primitives
from torchwick.ops.table import aten

_COMPLEX_VIEWS = aten.view_as_complex.default, aten.view_as_real.default, aten._conj.default


def merge_duplicates(graph: Graph) -> Graph:
    """Computes equal nodes of a functional graph once, unless the caller would see them share memory."""
    owner = owners(graph)
    passed_on = [node.args[position] for node in graph.nodes for position in behaviour(node.op).may_return]
    visible = {owner[value] for value in leaves(Value, (graph.outputs, passed_on))}
    first: dict[Any, Node] = {}
    renamed: dict[Value, Value] = {}
    exposed = visible.union(graph.inputs)
    passes = 0
    nodes = []
    for node in graph.nodes:
        passes += isinstance(node.op, Arrival)
        if not renamed.keys().isdisjoint(node.inputs):
            node.args, node.kwargs = node.renamed_arguments(renamed)
        if visible.isdisjoint(map(owner.__getitem__, node.outputs)):
            # Before a backward pass the caller may write to what it can reach, so that is read anew.
            is_exposed = passes and any(owner[value] in exposed for value in node.inputs)
            earlier = first.setdefault((node.op, node.form, *node.inputs, is_exposed and passes), node)
            if earlier is not node and (is_pure(node) or node.op is primitives.check):
                renamed.update(zip(node.outputs, earlier.outputs))
                continue
        nodes.append(node)
    return graph.with_nodes(nodes)


def remove_unused(graph: Graph) -> Graph:
    """For a lowered graph, in which whatever can fail is a node of its own."""
    used = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not used.isdisjoint(node.outputs) or not is_pure(node):
            used.update(node.inputs)
            kept.append(node)
    return graph.with_nodes(kept[::-1])


def is_pure(node: Node) -> bool:
    """An op outside the table might draw random numbers or raise."""
    if node.op in _COMPLEX_VIEWS:
        return True
    return node.op is not primitives.check and not written_values(node) and is_covered(node)
