"""Uses what has been assumed about a graph's symbols, and sees that it is checked before anything rests on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchwick.ir.graph import Graph, Node, leaves
from torchwick.ir.symbolic import Scope, Symbolic, substituted
from torchwick.ops import primitives


def solve_equalities(graph: Graph) -> dict[Symbolic, Any]:
    """Values for the entry symbols that guards tie to others. With those put in, equal sizes are written alike."""
    solved: dict[Symbolic, Any] = {}
    entry = set(graph.outer_symbols)
    for scope in {symbol.scope for symbol in entry}:
        for zero in list(_zeros(fact for fact in scope.facts.values() if fact.symbols <= entry)):
            found = _solve(substituted(zero, solved))
            solved = {symbol: substituted(value, found) for symbol, value in solved.items()} | found
    return solved


def _zeros(facts: Iterable[Symbolic]) -> Iterator[Any]:
    """What the facts say is zero, or is neither above nor below it."""
    not_positive = set()
    for op, left, right in (fact.comparison for fact in facts if fact.comparison):
        difference = right - left if op == "ge" else left - right
        if op == "eq" or (op in ("le", "ge") and -difference in not_positive):
            yield difference
        elif op in ("le", "ge"):
            not_positive.add(difference)


def _solve(zero: Any) -> dict[Symbolic, Any]:
    """Gives up a symbol only for something of which as much is known."""
    if type(zero) is not Symbolic:
        return {}
    for symbol in sorted((symbol for symbol in zero.symbols if type(symbol.example) is int), key=repr, reverse=True):
        for value in (symbol - zero, symbol + zero):
            if type(value) is int or (symbol not in value.symbols and value.bounds[0] >= symbol.bounds[0]):
                return {symbol: value}
    return {}


def _defined_by(nodes: Sequence[Node]) -> set[Symbolic]:
    types = {id(value.type): value.type for node in nodes for value in node.outputs}.values()
    numbers = leaves(Symbolic, [[node.result for node in nodes], [(type.shape, type.strides) for type in types]])
    return {number for number in numbers if number.is_symbol}


def inner_symbols(graph: Graph) -> set[Symbolic]:
    """Those whose values are known only once some node has run."""
    return _defined_by(graph.nodes).difference(graph.outer_symbols)


@contextlib.contextmanager
def withholding_guards(inner: set[Symbolic]) -> Iterator[None]:
    """No guard function could check a condition on these symbols. `with_early_checks` does."""

    def withhold(scope: Scope) -> None:
        on_guard = scope.on_guard
        scope.on_guard = lambda condition: on_guard(condition) if inner.isdisjoint(condition.symbols) else None
        stack.callback(setattr, scope, "on_guard", on_guard)

    with contextlib.ExitStack() as stack:
        for scope in {symbol.scope for symbol in inner}:
            withhold(scope)
        yield


def with_early_checks(graph: Graph, inner: set[Symbolic]) -> Graph:
    """Checks each assumption as soon as its symbols have values.

    A scope reports a condition only once, so code may rest on it well before the place where it was first assumed.
    """
    facts = [
        fact for scope in {symbol.scope for symbol in inner} for fact in scope.facts.values() if fact.symbols & inner
    ]
    waiting = {fact: Node(primitives.assume, (fact, fact.text), {}, None) for fact in facts}
    movable = [node for node in graph.nodes if node.op is primitives.assume and type(node.args[0]) is Symbolic]
    waiting |= {node.args[0]: node for node in movable}
    bound = set(graph.outer_symbols)
    nodes = list[Node]()
    for node in graph.nodes:
        nodes += [waiting.pop(fact) for fact in list(waiting) if fact.symbols <= bound]
        if node not in movable:
            nodes.append(node)
            bound |= _defined_by([node])
    return graph.with_nodes(nodes + [check for fact, check in waiting.items() if fact.symbols <= bound])
