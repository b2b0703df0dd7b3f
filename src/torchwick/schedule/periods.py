"""Schedules a repeated layer once.

Where a partition has the same nodes over and over, only a sample of the periods is scheduled. If its launches repeat as
its nodes do, those in the middle are copied for the periods that were left out.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torchwick.ir.graph import Node, Value, freeze, map_leaves
from torchwick.ir.sizes import known_equal
from torchwick.ir.types import Shape, TensorType
from torchwick.schedule.binding import Pointer
from torchwick.schedule.partition import Partition
from torchwick.schedule.steps import BoundStep
from torchwick.schedule.views import Roots

_SAMPLED = 5  # periods: two alike in the middle, and the ends, which fuse with what is around them
_LEAST_SAVED = 2
_MOST_CANDIDATES = 4
_WIDEST_KERNEL = 2  # how many periods apart the values in one kernel may be


class Repetition:
    """`count` periods of `length` nodes. A chain is the values that have one role, each in its own period."""

    def __init__(self, nodes: Sequence[tuple[int, list[Value]]], middle: int, length: int) -> None:
        """Each node is a number for its build, and its values. The periods spread both ways from `middle`."""
        self._next: dict[Value, Value] = {}
        self._previous: dict[Value, Value] = {}
        start = stop = middle
        while stop + length < len(nodes) and self._link(nodes[stop], nodes[stop + length]):
            stop += 1
        while start > 0 and self._link(nodes[start - 1], nodes[start - 1 + length]):
            start -= 1
        self.start, self.length, self.count = start, length, (stop - start) // length + 1
        self.period_of: dict[Value, int] = {}  # of each value in a chain, the first period that has it
        for place in reversed(range(start, start + self.count * length)):
            chained = (value for value in nodes[place][1] if self._next.get(value) is not value)
            self.period_of.update(dict.fromkeys(chained, (place - start) // length))

    def _link(self, earlier: tuple[int, list[Value]], later: tuple[int, list[Value]]) -> bool:
        pairs = list(zip(earlier[1], later[1]))
        if earlier[0] != later[0] or any(
            self._next.get(a, b) is not b or self._previous.get(b, a) is not a for a, b in pairs
        ):
            return False
        self._next.update(pairs)
        self._previous.update((b, a) for a, b in pairs)
        return True

    def moved(self, value: Value, periods: int) -> Value:
        """Raises `KeyError` beyond the end of its chain."""
        links = self._next if periods > 0 else self._previous
        for _ in range(abs(periods) if value in self.period_of else 0):
            value = links[value]
        return value

    def sample(self, partition: Partition, roots: Roots) -> tuple[Partition, Roots] | None:
        """With only the first periods. None if any but the first needs what is computed before them all, or if what
        follows needs more than the last."""
        cut, end = (self.start + periods * self.length for periods in (_SAMPLED, self.count))
        if any(self.period_of.get(value) for node in partition.nodes[: self.start] for value in node.outputs):
            return None
        sampled_roots = dict(roots)
        for value in (value for node in partition.nodes[end:] for value in node.inputs):
            if (period := self.period_of.get(roots[value])) is not None:
                if period < self.count - _WIDEST_KERNEL:
                    return None
                sampled_roots[value] = self.moved(roots[value], _SAMPLED - self.count)
        left_out = {value for node in partition.nodes[cut:end] for value in node.outputs}
        outputs = [value for value in partition.outputs if value not in left_out]
        nodes = partition.nodes[:cut] + partition.nodes[end:]
        return dataclasses.replace(partition, nodes=nodes, outputs=outputs), sampled_roots

    def is_local(self, values: Iterable[Value]) -> bool:
        """For all that one kernel computes. If it ran through every period, it would grow with their number."""
        periods = [self.period_of[value] for value in values if value in self.period_of]
        return not periods or max(periods) - min(periods) <= _WIDEST_KERNEL

    def extended(self, steps: list[BoundStep], strides: dict[Value, Shape]) -> list[BoundStep] | None:
        """The steps for all periods, from the sample's. It adds the strides of the other periods' values."""
        if (block := self._steady_block(steps)) is None:
            return None
        whole = steps[: block.stop]
        copy = steps[block.start : block.stop]
        added = self.count - _SAMPLED
        settled = {value: strides.get(value) for step in whole for value in step.values}
        sampled = dict(strides)

        def moved(step: BoundStep, periods: int, model: BoundStep) -> BoundStep:
            step = self._moved_step(step, periods)
            for value, old in zip(step.values, model.values):
                if not known_equal(settled.setdefault(value, sampled.get(old)), sampled.get(old)):
                    raise KeyError(value)
            return step

        try:
            for _ in range(added):
                copy = [moved(step, 1, model) for step, model in zip(copy, steps[block.start : block.stop])]
                whole += copy
            whole += [moved(step, added, step) for step in steps[block.stop :]]
        except KeyError:
            return None
        strides.clear()
        strides.update({value: layout for value, layout in settled.items() if layout is not None})
        return whole

    def _moved_step(self, step: BoundStep, periods: int) -> BoundStep:
        pointers = tuple(Pointer(self.moved(value, periods), offset) for value, offset in step.pointers)
        return step._replace(pointers=pointers)

    def _steady_block(self, steps: list[BoundStep]) -> range | None:
        """The places of steps that are those just before them, one period later."""
        places = {step: place for place, step in enumerate(steps)}
        run = last_distance = 0
        for place, step in enumerate(steps):
            distance = places.get(self._moved_step(step, 1), place) - place if self._can_move(step) else 0
            run = run + 1 if distance == last_distance else 1
            last_distance = distance
            if 0 < distance <= run and self._can_be_repeated(steps, block := range(place + 1, place + 1 + distance)):
                return block
        return None

    def _can_move(self, step: BoundStep) -> bool:
        return all(value in self._next for value in step.values if value in self.period_of)

    def _can_be_repeated(self, steps: list[BoundStep], block: range) -> bool:
        """No step before it may work ahead for later periods, and none after it may catch up on earlier ones."""
        before, inside, after = (
            {value for step in part for value in step.values if value in self.period_of}
            for part in (steps[: block.start], steps[block.start : block.stop], steps[block.stop :])
        )
        if not inside:
            return False
        periods = [self.period_of[value] for value in inside]
        following = {self._next.get(value) for value in inside}
        shared = (before | inside) & after
        return (
            all(self.period_of[value] <= max(periods) < _SAMPLED for value in before)
            and all(self.period_of[value] >= max(min(periods), 1) for value in after)
            and shared <= following
            and (following - inside).isdisjoint(before)
        )


def find_repetition(partition: Partition, roots: Roots) -> Repetition | None:
    """One that has most of the nodes."""
    if len(partition.nodes) < 4 * (_SAMPLED + _LEAST_SAVED):
        return None
    builds: dict[Hashable, int] = {}
    roles = {value: repr(group._replace(starts={})) for group in partition.appends for value in group.starts}
    outside = {*partition.inputs, *partition.outputs}
    described = (_described(node, roots, outside, roles) for node in partition.nodes)
    nodes = [(builds.setdefault(build, len(builds)), values) for build, values in described]
    places = collections.defaultdict(list)
    for place, (build, _) in enumerate(nodes):
        places[build].append(place)
    # A node that comes once in each layer is among the rarest that come often enough.
    middles: dict[int, int] = {}
    for often in sorted((each for each in places.values() if len(each) >= _SAMPLED + _LEAST_SAVED), key=len):
        middle, following = often[len(often) // 2 : len(often) // 2 + 2]
        middles.setdefault(following - middle, middle)
    for length, middle in list(middles.items())[:_MOST_CANDIDATES]:
        found = Repetition(nodes, middle, length)
        if found.count >= _SAMPLED + _LEAST_SAVED and found.count * length > len(nodes) // 2:
            return found
    return None


class _Use(NamedTuple):
    view: TensorType
    whole: TensorType
    is_outside: bool
    appended_as: str | None


def _described(
    node: Node, roots: Roots, outside: Collection[Value], roles: dict[Value, str]
) -> tuple[Any, list[Value]]:
    """All that its kernels depend on, apart from which values it has; and those."""
    values = []

    def described(value: Value) -> Any:
        values.append(root := roots[value])
        return _Use(value.type, root.type, root in outside, roles.get(root))

    build = freeze(map_leaves(Value, described, (node.args, node.kwargs, node.result)))
    return (node.op, build, tuple(map(values.index, values))), values
