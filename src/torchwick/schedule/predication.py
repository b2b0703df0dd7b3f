"""Finds the kernels that only one side of a `choose` needs. They are skipped when the other side is taken."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from torchwick.ir.graph import Value
from torchwick.ir.scalar import Scalar
from torchwick.schedule.fusion import STATUS
from torchwick.schedule.steps import Accesses, Step


class Condition(NamedTuple):
    test: Scalar  # the load of one bool
    holds: bool


Conditions = frozenset[Condition]
_ALWAYS: Conditions = frozenset()


def conditions_of(steps: list[Step], outside: Collection[Value]) -> list[Conditions]:
    """For each step, what must all be so for anything to need its results."""
    writers = Accesses(steps).writers
    needed = dict.fromkeys([*outside, STATUS], _ALWAYS)
    found = []
    for position, step in reversed(list(enumerate(steps))):
        common = frozenset.intersection(*(needed.get(value, _ALWAYS) for value in step.writes))
        own = frozenset(each for each in common if max(writers[each.test.detail[0]], default=-1) < position)
        for value, conditions in _reads(step, own):
            needed[value] = needed.get(value, conditions) & conditions
        found.append(own)
    return found[::-1]


def _reads(step: Step, own: Conditions) -> Iterator[tuple[Value, Conditions]]:
    pending = [(expression, own) for expression in step.kernel.expressions().values()]
    seen = set()
    while pending:
        if (visit := pending.pop()) in seen:
            continue
        seen.add(visit)
        scalar, conditions = visit
        if scalar.op == "load":
            yield scalar.detail[0], conditions
        parts = [*scalar.args, *(data for index in scalar.indices for data in index.data())]
        if scalar.op == "choose" and parts[0].op == "load" and not parts[0].indices[0].terms:
            test, then, otherwise = parts
            pending += [(test, conditions), (then, conditions | {Condition(test, True)})]
            pending.append((otherwise, conditions | {Condition(test, False)}))
        else:
            pending += [(part, own if scalar.op == "stored" else conditions) for part in parts]
