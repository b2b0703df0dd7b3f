"""Schedules a repeated layer once.

Where a partition has the same nodes over and over, only a sample of the periods is scheduled. If its launches repeat as
its nodes do, those in the middle are copied for the periods that were left out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable

from torchwick.ir.graph import Value
from torchwick.ir.periods import Repetition, find_repetition, type_numbering
from torchwick.ir.sizes import known_equal
from torchwick.ir.types import Shape
from torchwick.schedule.binding import Pointer
from torchwick.schedule.partition import Partition
from torchwick.schedule.steps import BoundStep
from torchwick.schedule.views import Roots

_SAMPLED = 5  # periods: two alike in the middle, and the ends, which fuse with what is around them
_LEAST_SAVED = 2
_WIDEST_KERNEL = 2  # how many periods apart the values in one kernel may be


class Sampler:
    def __init__(self, periods: Repetition) -> None:
        self._periods = periods

    def sample(self, partition: Partition, roots: Roots) -> tuple[Partition, Roots] | None:
        """With only the first periods. None if what follows needs more than the last of them."""
        cut, end = map(self._periods.start_of, (_SAMPLED, self._periods.count))
        sampled_roots = dict(roots)
        for value in (value for node in partition.nodes[end:] for value in node.inputs):
            if (period := self._periods.period_of.get(roots[value])) is not None:
                if period < self._periods.count - _WIDEST_KERNEL:
                    return None
                sampled_roots[value] = self._periods.moved(roots[value], _SAMPLED - self._periods.count)
        left_out = {value for node in partition.nodes[cut:end] for value in node.outputs}
        outputs = [value for value in partition.outputs if value not in left_out]
        nodes = partition.nodes[:cut] + partition.nodes[end:]
        return dataclasses.replace(partition, nodes=nodes, outputs=outputs), sampled_roots

    def is_local(self, values: Iterable[Value]) -> bool:
        """For all that one kernel computes. If it ran through every period, it would grow with their number."""
        periods = [self._periods.period_of[value] for value in values if value in self._periods.period_of]
        return not periods or max(periods) - min(periods) <= _WIDEST_KERNEL

    def extended(self, steps: list[BoundStep], strides: dict[Value, Shape]) -> list[BoundStep] | None:
        """The steps for all periods, from the sample's. It adds the strides of the other periods' values."""
        if (block := self._steady_block(steps)) is None:
            return None
        whole = steps[: block.stop]
        copy = steps[block.start : block.stop]
        added = self._periods.count - _SAMPLED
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
        pointers = tuple(Pointer(self._periods.moved(value, periods), offset) for value, offset in step.pointers)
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
        return all(value in self._periods.following for value in step.values if value in self._periods.period_of)

    def _can_be_repeated(self, steps: list[BoundStep], block: range) -> bool:
        """No step before it may work ahead for later periods, and none after it may catch up on earlier ones."""
        before, inside, after = (
            {value for step in part for value in step.values if value in self._periods.period_of}
            for part in (steps[: block.start], steps[block.start : block.stop], steps[block.stop :])
        )
        if not inside:
            return False
        periods = [self._periods.period_of[value] for value in inside]
        following = {self._periods.following.get(value) for value in inside}
        shared = (before | inside) & after
        return (
            all(self._periods.period_of[value] <= max(periods) < _SAMPLED for value in before)
            and all(self._periods.period_of[value] >= max(min(periods), 1) for value in after)
            and shared <= following
            and (following - inside).isdisjoint(before)
        )


def sampler_for(partition: Partition, roots: Roots) -> Sampler | None:
    appended_as = {value: repr(group._replace(starts={})) for group in partition.appends for value in group.starts}
    outside = {*partition.inputs, *partition.outputs}
    number = type_numbering()

    def describe(value: Value) -> tuple[Value, Hashable]:
        root = roots[value]
        return root, (number(value.type), number(root.type), root in outside, appended_as.get(root))

    periods = find_repetition(partition.nodes, describe, _SAMPLED + _LEAST_SAVED)
    return Sampler(periods) if periods else None
