"""Lowers a repeated layer once: what one period was lowered to is copied for the later ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.schema import behaviour
from torchwick.ir.graph import Graph, Node, Value
from torchwick.ir.periods import find_repetition, type_numbering
from torchwick.ir.sizes import known_equal
from torchwick.ops.table import aten

_LEAST_PERIODS = 4


class Copied(NamedTuple):
    nodes: list[Node]
    values: dict[Value, Value]  # the lowered value for each that the period makes


def periods_of(graph: Graph) -> tuple[list[Node], list[list[Node]], list[Node]]:
    """The nodes before them, the periods, and the nodes after. The first period counts as before them, since it may
    begin with values that were written to."""
    number = type_numbering()
    found = find_repetition(graph.nodes, lambda value: (value, number(value.type)), _LEAST_PERIODS)
    if found is None or not _is_lowered_node_by_node(graph, graph.nodes[found.start :]):
        return graph.nodes, [[]], []
    starts = [found.start_of(period) for period in range(1, found.count + 1)]
    periods = [graph.nodes[start:stop] for start, stop in itertools.pairwise(starts)]
    return graph.nodes[: starts[0]], periods, graph.nodes[starts[-1] :]


def _is_lowered_node_by_node(graph: Graph, nodes: list[Node]) -> bool:
    """The layers of lowering remember writes and complex numbers."""
    if any(node.regions for node in nodes) or any(map(_needs_to_know_views, {node.op for node in nodes})):
        return False
    return not any(value.type.dtype.is_complex for value in graph.values()) and not written_inputs(graph)


def _needs_to_know_views(op: object) -> bool:
    about = behaviour(op)
    return bool(about.writes or about.changes_metadata or about.may_return) or op is aten.as_strided.default


def copy_period(
    model: list[tuple[Node, list[Node]]], period: list[Node], lowered: Callable[[Value], Value]
) -> Copied | None:
    """`model` has each node of another period, with what it was lowered to. `lowered` gives that for a value."""
    made = {value for node in period for value in node.outputs}
    renamed: dict[Value, Value] = {}
    for (old_node, _), node in zip(model, period):
        for old, new in zip(old_node.inputs, node.inputs):
            if new not in made:
                old, new = lowered(old), lowered(new)
                if renamed.setdefault(old, new) is not new or not known_equal(old.type, new.type):
                    return None

    nodes, results = [], {}
    for (old_node, parts), node in zip(model, period):
        nodes += [part.repeated(renamed, node.location, node.section) for part in parts]
        for old, new in zip(map(lowered, old_node.outputs), node.outputs):
            results[new] = renamed.get(old, old)
    return Copied(nodes, results)
