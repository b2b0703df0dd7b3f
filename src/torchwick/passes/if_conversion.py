"""Computes both sides of a cheap `cond`, and picks with `where`. The decision is then native code, and fuses."""

from __future__ import annotations

from collections import Counter

import torch

from torchwick.dispatch.aliasing import owners
from torchwick.dispatch.schema import behaviour
from torchwick.errors import Unsupported
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.regions import Cond, inlined
from torchwick.ir.sizes import known_at_most, known_equal
from torchwick.ops.table import PRIMITIVES, Kind, aten
from torchwick.passes.cse_dce import is_pure
from torchwick.passes.lowering import lower

_MOST_OPS = 12  # on one side
_MOST_ELEMENTS = 8192  # for an op that is not plain arithmetic: less work than a decision in Python
_ARITHMETIC = [getattr(aten, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "relu", "clamp", "clone")]


def with_cheap_branches_inlined(graph: Graph) -> Graph:
    """For a lowered graph."""
    if not any(isinstance(node.regions, Cond) for node in graph.nodes):
        return graph
    owner = owners(graph)
    passed_on = (node.args[position] for node in graph.nodes for position in behaviour(node.op).may_return)
    seen = Counter(owner[value] for value in leaves(Value, (graph.outputs, list(passed_on))))
    nodes: list[Node] = []
    for node in graph.nodes:
        # A result that is an operand becomes a copy, so nobody may be able to see both.
        returned = [owner.get(node.args[place]) if place else None for place in behaviour(node.op).may_return]
        is_private = all(value and _is_new(value) and seen[value] == 1 for value in returned)
        nodes += (isinstance(node.regions, Cond) and is_private and _as_selections(node, node.regions)) or [node]
    return graph.with_nodes(nodes)


def _is_new(value: Value) -> bool:
    return value.node is not None and not behaviour(value.node.op).may_return


def _as_selections(node: Node, cond: Cond) -> list[Node] | None:
    test, *operands = node.args
    if not isinstance(test, Value) or test.type.dtype != torch.bool or not node.outputs:
        return None
    if not all(value.type.is_dense and value.type.ndim >= test.type.ndim for value in node.outputs):
        return None
    sides = []
    for region in cond.graphs.values():
        if len(region.nodes) > _MOST_OPS or not all(
            known_equal(a.type, b.type) for a, b in zip(region.inputs, operands)
        ):
            return None
        try:
            lowered = with_cheap_branches_inlined(lower(region))
        except Unsupported:
            return None
        if lowered.constants or not all(map(_is_cheap, lowered.nodes)):
            return None
        sides.append(inlined(lowered, operands))
    (then_nodes, then), (else_nodes, otherwise) = sides
    picks = [Node(aten.where.self, (test, a, b), {}, result) for a, b, result in zip(then, otherwise, node.outputs)]
    return [*then_nodes, *else_nodes, *picks]


def _is_cheap(node: Node) -> bool:
    if not is_pure(node) or node.op not in PRIMITIVES:
        return False
    if PRIMITIVES[node.op].kind is Kind.VIEW or getattr(node.op, "overloadpacket", None) in _ARITHMETIC:
        return True
    return all(known_at_most(value.type.numel, _MOST_ELEMENTS) for value in (*node.inputs, *node.outputs))
