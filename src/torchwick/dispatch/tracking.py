"""What a branch or a loop leaves open until it runs: whether a value takes gradients, and which memory it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torchwick.dispatch.aliasing import owners, written_values
from torchwick.host import torch_private
from torchwick.ir.graph import Graph, Value, leaves
from torchwick.ir.regions import Cond, ControlFlow, WhileLoop
from torchwick.ops import primitives

Tracked = Any  # True, False, or the op of the branch or loop that decides it

_UNTRACKING = {
    "aten::detach",
    *(f"aten::{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"aten::new_{fill}" for fill in ("empty", "empty_strided", "zeros", "ones", "full")),
}


def is_control_flow(op: Any) -> bool:
    return isinstance(getattr(op, "regions", None), ControlFlow)


def _through(op: Any, args: Sequence[Any], run: Callable[[Graph, list[Any]], list[Any]], either: Any) -> list[Any]:
    """Takes facts about the operands of a branch or a loop to its results. `either` joins those of two paths."""
    regions = op.regions
    if isinstance(regions, Cond):
        return list(map(either, *(run(side, list(args[1:])) for side in regions.graphs.values())))
    given = list(args)
    while True:
        results = run(regions.body, given)
        widened = list(map(either, given[: regions.carried], results))
        if widened == given[: regions.carried]:
            return widened if isinstance(regions, WhileLoop) else results
        given[: regions.carried] = widened


# Gradients


def tracked_values(graph: Graph, inputs: Sequence[Tracked]) -> Callable[[Any], Tracked]:
    """Tells whether a value requires a gradient at the graph's end. It is False only where that is certain."""
    owner = owners(graph)
    found = dict(zip(graph.inputs, inputs))
    written: dict[Value, Tracked] = {}

    def state(value: Any) -> Tracked:
        if not isinstance(value, Value) or not (value.type.dtype.is_floating_point or value.type.dtype.is_complex):
            return False
        return _any_of([found.get(value, False), written.get(owner[value], False)])

    for node in graph.nodes:
        if node.grad_enabled and is_control_flow(node.op):
            found.update(zip(node.outputs, tracked_results(node.op, list(map(state, node.args)))))
            continue
        passes = node.grad_enabled and node.op is not primitives.data
        passes = passes and torch_private.qualified_name(node.op) not in _UNTRACKING
        result = node.op is primitives.leaf or (passes and _any_of(map(state, node.inputs)))
        targets = written_values(node)
        for target in targets:
            written[owner[target]] = _any_of([written.get(owner[target], False), result])
        found.update(dict.fromkeys(node.outputs, _any_of([result, *map(state, targets)])))
    return state


def tracked_results(op: Any, operands: Sequence[Tracked]) -> list[Tracked]:
    """Of a branch or a loop."""

    def run(graph: Graph, given: list[Tracked]) -> list[Tracked]:
        states = map(tracked_values(graph, given), graph.outputs)
        return [state if type(state) is bool or state in given else op for state in states]

    def either(one: Tracked, other: Tracked) -> Tracked:
        return one if one is other else next((state for state in (one, other) if type(state) is not bool), op)

    return _through(op, operands, run, either)


def _any_of(states: Iterable[Tracked]) -> Tracked:
    found = [state for state in states if state is not False]
    return True in found or next(iter(found), False)


# Memory


class Sharing:
    """For each value of a graph, the values whose memory it has on some run, and the ops that decide it."""

    def __init__(self, graph: Graph, inputs: Sequence[frozenset[Value]] | None = None) -> None:
        self.owner = owners(graph)
        self._graph = graph
        self._roots = dict(zip(graph.inputs, inputs or ()))
        for node in graph.nodes:
            if is_control_flow(node.op):
                operands = list(map(self.roots, node.args))
                self._roots.update(zip(node.outputs, _through(node.op, operands, _shared_results, frozenset.union)))

    def roots(self, value: Any) -> frozenset[Value]:
        if not isinstance(value, Value):
            return frozenset()
        return self._roots.get(self.owner[value], frozenset([self.owner[value]]))

    def decider(self, value: Value) -> Any:
        """The branch or loop that gave the value's memory; None for any other value."""
        node = self.owner[value].node
        return node.op if node is not None and is_control_flow(node.op) else None

    def passes_on(self, value: Value) -> bool:
        """Whether a branch or a loop gave it, and may have had it from before."""
        return self.decider(value) is not None and any(root in self.owner for root in self.roots(value))

    def deciders_between(self, values: Iterable[Value], others: Iterable[Value]) -> list[Any]:
        """The ops that decide whether one of the values shares memory with one of the others."""
        first, second = ({self.owner[value] for value in group} for group in (values, others))
        merged = [[value for value in group if self.decider(value)] for group in (first, second)]
        pairs = itertools.chain(itertools.product(merged[0], second), itertools.product(merged[1], first))
        return [self.decider(a) for a, b in pairs if a is not b and not self.roots(a).isdisjoint(self.roots(b))]


def _shared_results(graph: Graph, given: list[frozenset[Value]]) -> list[frozenset[Value]]:
    return list(map(Sharing(graph, given).roots, graph.outputs))


def visible_merges(graph: Graph, tracked_inputs: Sequence[bool], tracked_outputs: Collection[Value]) -> list[Any]:
    """The branches and loops that the caller could tell from one node of autograd's, by the graph's results."""
    if not any(is_control_flow(node.op) for node in graph.nodes):
        return []
    states = map(tracked_values(graph, tracked_inputs), tracked_outputs)
    others = [*graph.inputs, *graph.constants, *leaves(Value, graph.outputs)]
    sharing = Sharing(graph)
    passed_on = [value for value in tracked_outputs if sharing.passes_on(value)]
    forked = [sharing.decider(value) for value in passed_on if _has_other_uses(sharing, value, tracked_outputs)]
    doubts = (state for state in states if type(state) is not bool)
    return [*doubts, *sharing.deciders_between(tracked_outputs, others), *forked]


def _has_other_uses(sharing: Sharing, result: Value, results: Collection[Value]) -> bool:
    """Whether another result depends on what this one may be. In eager that adds to this one's gradient."""
    roots = sharing.roots(result)
    seen = {sharing.owner[result]}
    pending = list(results)
    while pending:
        value = sharing.owner[pending.pop()]
        if value in seen or not (value.type.dtype.is_floating_point or value.type.dtype.is_complex):
            continue
        if value in roots:
            return True
        seen.add(value)
        pending += value.node.inputs if value.node else ()
    return False
