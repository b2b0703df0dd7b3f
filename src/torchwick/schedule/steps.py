"""A kernel whose loads are addresses in the buffers of values, and what it reads and writes."""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass
from typing import NamedTuple

from torchwick.ir.graph import Value
from torchwick.ir.scalar import Scalar
from torchwick.schedule.binding import Pointer
from torchwick.schedule.kernels import Kernel


@dataclass(eq=False)
class Step:
    kernel: Kernel
    writes_input: bool  # it writes to the caller's memory

    @functools.cached_property
    def places(self) -> list[Scalar]:
        kernel = self.kernel
        stored = (scalar.args[1] for scalar in kernel.walk() if scalar.op == "stored")
        return [kernel.place, *kernel.further_places().values(), *stored]

    @functools.cached_property
    def loads(self) -> list[Scalar]:
        """A place is among them only if something reads it."""
        scalars = list(self.kernel.walk())
        read = {arg for scalar in scalars for arg in (scalar.args[:1] if scalar.op == "stored" else scalar.args)}
        read.update(part for name, part in self.kernel.expressions().items() if not name.endswith("place"))
        return [scalar for scalar in scalars if scalar.op == "load" and (scalar in read or scalar not in self.places)]

    @functools.cached_property
    def writes(self) -> set[Value]:
        return {place.detail[0] for place in self.places}

    @functools.cached_property
    def reads(self) -> set[Value]:
        return {load.detail[0] for load in self.loads}

    def reads_only_at(self, value: Value, place: Scalar) -> bool:
        return all(load.indices == place.indices for load in self.loads if load.detail[0] is value)


class BoundStep(NamedTuple):
    """Its kernel names slots, and no values."""

    kernel: Kernel
    pointers: tuple[Pointer, ...]  # for each slot
    writes_input: bool
    overwrites: tuple[int, int] | None  # the slots of its result, and of an operand whose buffer that may take

    @property
    def values(self) -> list[Value]:
        return [pointer.value for pointer in self.pointers]


class Accesses:
    """For each value, the positions of the steps that read it and of those that write it, in order."""

    def __init__(self, steps: list[Step]) -> None:
        self.readers: dict[Value, list[int]] = collections.defaultdict(list)
        self.writers: dict[Value, list[int]] = collections.defaultdict(list)
        for position, step in enumerate(steps):
            for table, values in ((self.readers, step.reads), (self.writers, step.writes)):
                for value in values:
                    table[value].append(position)
