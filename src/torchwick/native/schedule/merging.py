"""Merges an element-wise kernel into the first one that reads its result, if that walks the same elements.

Fusion gives each kernel one result. This makes one pass out of several, such as Adam's two averages and its weight.
"""

from __future__ import annotations

from collections.abc import Collection

from torchwick.ir.graph import Value
from torchwick.ir.index import volume
from torchwick.ir.scalar import Scalar
from torchwick.ir.sizes import known_equal
from torchwick.native.kernels import Loops
from torchwick.native.schedule.binding import rewrite
from torchwick.native.schedule.steps import Accesses, Step

_LARGEST_KERNEL = 160  # in scalar expressions


def merged(steps: list[Step], outside: Collection[Value]) -> list[Step]:
    """Last to first, so that a kernel sees all the readers of its result as one when they have been merged."""
    accesses, present = Accesses(steps), dict(enumerate(steps))
    moved_to: dict[int, int] = {}

    def positions(listed: list[int]) -> set[int]:
        return {moved_to.get(position, position) for position in listed}

    for position, step in reversed(list(enumerate(steps))):
        result = step.kernel.place.detail[0]
        readers = sorted(reader for reader in positions(accesses.readers[result]) if reader > position)
        if not readers or accesses.writers[result] != [position] or not _can_merge(step, present[readers[0]]):
            continue
        reader = present[readers[0]]
        changed = (writer for value in step.reads for writer in positions(accesses.writers[value]))
        if not any(position < writer < readers[0] for writer in changed):
            present[readers[0]] = _merge(step, reader, is_kept=result in outside or len(readers) > 1)
            moved_to[position] = readers[0]
            del present[position]
    return list(present.values())


def _can_merge(first: Step, second: Step) -> bool:
    one, other, place = first.kernel, second.kernel, first.kernel.place
    if not (isinstance(one, Loops) and isinstance(other, Loops) and known_equal(one.variables, other.variables)):
        return False
    scalars, result = [*one.walk(), *other.walk()], place.detail[0]
    if len(scalars) > _LARGEST_KERNEL or any(scalar.bound for scalar in scalars) or first.writes != {result}:
        return False
    if not known_equal(volume(one.variables), result.type.numel) or first.commits > second.commits:
        return False
    if any(load is not place for load in second.loads if load.detail[0] is result):
        return False
    # The first is evaluated at some point of the second's pass, so only the very last store may change what it reads.
    if not first.reads.isdisjoint(second.writes - {other.place.detail[0]}):
        return False
    inner = [var for var in one.variables if known_equal(place.indices[0].stride(var), 1)]
    addresses = [access.indices[0] for access in (*first.loads, *second.loads, *second.places)]
    runs_along = all(address.is_contiguous(var) for address in addresses for var in inner)
    return runs_along and first.reads_only_at(other.place.detail[0], other.place)


def _merge(first: Step, second: Step, is_kept: bool) -> Step:
    place, value = first.kernel.place, first.kernel.value
    value = Scalar("stored", value.dtype, (value, place), None) if is_kept else value
    return Step(rewrite(second.kernel, lambda scalar: value if scalar is place else scalar), second.commits)
