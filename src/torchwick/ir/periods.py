"""Finds where a list of nodes repeats itself, as a model's layers do."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torchwick.ir.graph import Node, Value, freeze
from torchwick.ir.types import TensorType

_SHORTEST = 4  # nodes in a period
_MOST_CANDIDATES = 4


class _Described(NamedTuple):
    build: int  # equal for nodes that differ only in which values they have
    values: list[Value]


class Repetition:
    """`count` periods of `length` nodes. A chain is the values that have one role, each in its own period."""

    def __init__(self, nodes: Sequence[_Described], middle: int, length: int) -> None:
        """The periods spread both ways from `middle`."""
        self.following: dict[Value, Value] = {}  # a value that all periods share follows itself
        self._previous: dict[Value, Value] = {}
        start = stop = middle
        while stop + length < len(nodes) and self._link(nodes[stop], nodes[stop + length]):
            stop += 1
        while start > 0 and self._link(nodes[start - 1], nodes[start - 1 + length]):
            start -= 1
        self.start, self.length, self.count = start, length, (stop - start) // length + 1
        self.period_of: dict[Value, int] = {}  # of each value in a chain, the first period that has it
        for place in reversed(range(start, self.start_of(self.count))):
            chained = (value for value in nodes[place].values if self.following.get(value) is not value)
            self.period_of.update(dict.fromkeys(chained, (place - start) // length))

    def _link(self, earlier: _Described, later: _Described) -> bool:
        if earlier.build != later.build:
            return False
        for a, b in zip(earlier.values, later.values):
            if self.following.get(a, b) is not b or self._previous.get(b, a) is not a:
                return False
        self.following.update(zip(earlier.values, later.values))
        self._previous.update(zip(later.values, earlier.values))
        return True

    def start_of(self, period: int) -> int:
        return self.start + period * self.length

    def moved(self, value: Value, periods: int) -> Value:
        """Raises `KeyError` beyond the end of its chain."""
        links = self.following if periods > 0 else self._previous
        for _ in range(abs(periods) if value in self.period_of else 0):
            value = links[value]
        return value


def find_repetition(
    nodes: Sequence[Node], describe: Callable[[Value], tuple[Value, Hashable]], least_count: int
) -> Repetition | None:
    """One that has much of the nodes, and in which only the first period takes its own values from before it.

    `describe` gives the value that a use counts as, and what must be equal about that use in each period.
    """
    if len(nodes) < _SHORTEST * least_count:
        return None
    builds: dict[Hashable, int] = {}
    described = []
    places = collections.defaultdict(list)
    for place, node in enumerate(nodes):
        build, values = _build_of(node, describe)
        described.append(_Described(builds.setdefault(build, len(builds)), values))
        places[described[-1].build].append(place)
    # A node that comes once in each layer is among the rarest that come often enough.
    middles: dict[int, int] = {}
    for often in sorted((each for each in places.values() if len(each) >= least_count), key=len):
        middle, following = often[len(often) // 2 - 1 : len(often) // 2 + 1]
        middles.setdefault(following - middle, middle)
    for length, middle in list(middles.items())[:_MOST_CANDIDATES]:
        found = Repetition(described, middle, length)
        if found.count >= least_count and found.count * length > len(nodes) // 2:
            earlier = (value for node in nodes[: found.start] for value in node.outputs)
            return None if any(map(found.period_of.get, earlier)) else found
    return None


def type_numbering() -> Callable[[TensorType], int]:
    """Equal types get one number. Layers share the very same objects, which saves hashing each."""
    by_value: dict[TensorType, int] = {}
    by_id: dict[int, int] = {}

    def number(type: TensorType) -> int:
        if id(type) not in by_id:
            by_id[id(type)] = by_value.setdefault(type, len(by_value))
        return by_id[id(type)]

    return number


def _build_of(node: Node, describe: Callable[[Value], tuple[Value, Hashable]]) -> tuple[Any, list[Value]]:
    values, uses = [], []
    for value in node.inputs + node.outputs:
        counted_as, use = describe(value)
        values.append(counted_as)
        uses.append(use)
    result = freeze(node.result, Value)
    return (node.op, node.section, node.grad_enabled, node.form, result, *uses, *map(values.index, values)), values
