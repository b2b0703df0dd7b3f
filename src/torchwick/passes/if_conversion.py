"""Puts both sides of a `cond` in line, so that the decision is native code.

Cheap sides are both computed, and fuse with a `where`. Others end in a `choose`, which skips the kernels of one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from torchwick.dispatch.aliasing import owners
from torchwick.dispatch.schema import behaviour
from torchwick.errors import Unsupported
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.regions import Cond, inlined
from torchwick.ir.sizes import known_at_most, known_equal
from torchwick.ops import primitives
from torchwick.ops.table import PRIMITIVES, Kind, aten
from torchwick.passes.cse_dce import is_pure
from torchwick.passes.lowering import lower

_MOST_OPS = 12  # on one side
_MOST_ELEMENTS = 8192  # for an op that is not plain arithmetic: less work than a decision in Python
_ARITHMETIC = [getattr(aten, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "relu", "clamp", "clone")]


def with_branches_inlined(graph: Graph, is_in_a_loop: bool = False) -> Graph:
    """For a lowered graph. `choose` copies its result, which for a large one pays only if a loop then is native."""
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
        cond = node.regions
        nodes += (isinstance(cond, Cond) and is_private and _as_selections(node, cond, is_in_a_loop)) or [node]
    return graph.with_nodes(nodes)


def _is_new(value: Value) -> bool:
    return value.node is not None and not behaviour(value.node.op).may_return


def _as_selections(node: Node, cond: Cond, is_in_a_loop: bool) -> list[Node] | None:
    test, *operands = node.args
    if not isinstance(test, Value) or test.type.dtype != torch.bool or not node.outputs:
        return None
    if not all(value.type.is_dense and value.type.ndim >= test.type.ndim for value in node.outputs):
        return None
    may_choose = is_in_a_loop or all(known_at_most(value.type.numel, _MOST_ELEMENTS) for value in node.outputs)
    sides = []
    for region in cond.graphs.values():
        fits = all(known_equal(a.type, b.type) for a, b in zip(region.inputs, operands))
        if not fits or not (may_choose or len(region.nodes) <= _MOST_OPS):
            return None
        try:
            lowered = with_branches_inlined(lower(region), is_in_a_loop)
        except Unsupported:
            return None
        if lowered.constants or not all(map(_is_native, lowered.nodes)):
            return None
        sides.append(inlined(lowered, operands))
    (then_nodes, then), (else_nodes, otherwise) = sides
    is_short = all(len(region.nodes) <= _MOST_OPS for region in cond.graphs.values())
    are_cheap = is_short and all(map(_is_cheap, then_nodes + else_nodes))
    if not (are_cheap or may_choose):
        return None
    pick = aten.where.self if are_cheap else primitives.choose
    picks = [Node(pick, (test, a, b), {}, result) for a, b, result in zip(then, otherwise, node.outputs)]
    return [*_checking_only_if(test, True, then_nodes), *_checking_only_if(test, False, else_nodes), *picks]


def _checking_only_if(test: Value, holds: bool, nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.op is primitives.check:
            yield (passes := Node(aten.full.default, ([], True), {"dtype": torch.bool}, Value(node.args[0].type)))
            sides = (node.args[0], passes.result)[:: 1 if holds else -1]
            yield (picked := Node(primitives.choose, (test, *sides), {}, Value(node.args[0].type)))
            node.args = (picked.result,)
        yield node


def _is_native(node: Node) -> bool:
    return node.op is primitives.check or (is_pure(node) and node.op in PRIMITIVES)


def _is_cheap(node: Node) -> bool:
    if node.op is primitives.check:
        return False
    if PRIMITIVES[node.op].kind is Kind.VIEW or getattr(node.op, "overloadpacket", None) in _ARITHMETIC:
        return True
    return all(known_at_most(value.type.numel, _MOST_ELEMENTS) for value in (*node.inputs, *node.outputs))
