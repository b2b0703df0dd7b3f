"""Chooses, in a lowered graph, which values of the forward pass the backward pass keeps, and which it makes again.

A value is made again when that is cheap and what it is made from is smaller: a view, a dropout factor from its bits,
attention weights from queries and keys. Inside `checkpoint` everything is.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection

from torchwick.dispatch.aliasing import owners, written_inputs
from torchwick.dispatch.schema import Arrival
from torchwick.host import dump
from torchwick.ir.graph import BACKWARD, Graph, Node, Value, map_leaves
from torchwick.ir.printer import format_graph
from torchwick.ir.sizes import typical
from torchwick.ops.table import PRIMITIVES, Kind, aten
from torchwick.passes.cse_dce import is_pure, remove_unused

_BATCHED_PRODUCTS = (aten.bmm.default, aten.baddbmm.default)
_MOST_SOURCES = 12


def rematerialised(graph: Graph, exposed: Collection[Value] = ()) -> Graph:
    """The caller may write to what is `exposed` between the passes, even unseen by its version counter. So it is kept
    only if eager keeps it, and what eager made from it is not made again, except for attention's scores."""
    again = _worth_making_again(graph, exposed)
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}

    def in_backward(value: Value) -> Value:
        if value in again and value not in copies:
            assert value.node is not None
            nodes.append(copied(value.node, {source: in_backward(source) for source in value.node.inputs}))
            nodes[-1].section = BACKWARD
            copies.update(zip(value.node.outputs, nodes[-1].outputs))
        return copies[value] if value in again else value

    for node in graph.nodes:
        if isinstance(node.op, Arrival):  # what a backward pass inside the call made again would have to be kept
            copies.clear()
        if node.section == BACKWARD:
            node.args, node.kwargs = map_leaves(Value, in_backward, (node.args, node.kwargs))
        nodes.append(node)
    result = remove_unused(graph.with_nodes(nodes))
    dump.write("rematerialised.txt", lambda: format_graph(result))
    return result


def copied(node: Node, operands: dict[Value, Value]) -> Node:
    args, kwargs = map_leaves(Value, operands.__getitem__, (node.args, node.kwargs))
    result = map_leaves(Value, lambda value: Value(value.type), node.result)
    return dataclasses.replace(node, args=args, kwargs=kwargs, result=result)


def _bytes(value: Value) -> int:
    return typical(value.type.numel) * value.type.dtype.itemsize


def _worth_making_again(graph: Graph, exposed: Collection[Value]) -> set[Value]:
    owner = owners(graph)
    forward = [node for node in graph.nodes if node.section != BACKWARD]
    kept_by_eager = {owner[value] for node in graph.nodes if node.section for value in node.inputs}
    reachable = {owner[value] for value in exposed}
    unsafe = (reachable - kept_by_eager).union(written_inputs(graph) if exposed else ())
    # What leaves a checkpoint is what the next one starts from.
    leaving = {owner[v] for node in forward for v in node.inputs if v.node and v.node.section != node.section}

    def cost(values: Collection[Value]) -> float:
        return sum(math.inf if value in unsafe else _bytes(value) if value.node else 0 for value in values)

    sources = {value: frozenset([value]) for value in graph.values()}
    again: set[Value] = set()
    for node in filter(is_pure, forward):
        needed = frozenset[Value]().union(*(sources[value] for value in node.inputs))
        is_stable = node.op in _BATCHED_PRODUCTS or reachable.isdisjoint(owner[value] for value in node.inputs)
        is_cheap = is_stable and _is_cheap(node)
        for value in node.outputs:
            is_forced = owner[value] is not value or (node.section and value not in leaving and cost(needed) < math.inf)
            if is_forced or (is_cheap and len(needed) <= _MOST_SOURCES and cost(needed) < cost([value])):
                sources[value] = needed
                again.add(value)
    return again


def _is_cheap(node: Node) -> bool:
    if node.op in _BATCHED_PRODUCTS:
        return _bytes(node.result) >= sum(map(_bytes, node.args[-2:]))
    return node.op in PRIMITIVES and PRIMITIVES[node.op].kind in (Kind.POINTWISE, Kind.GATHER)
