"""The steps from a partition of nodes to a list of kernel launches."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from torchwick.host.target import Target
from torchwick.ir.graph import Value
from torchwick.ops.primitives import choose
from torchwick.schedule.binding import assign_slots, collapse, inline
from torchwick.schedule.fusion import STATUS, Fusion
from torchwick.schedule.in_place import shared_buffers, tied_to_the_caller, written_in_place
from torchwick.schedule.kernels import Kernel, Loops
from torchwick.schedule.layout import Layouts
from torchwick.schedule.memory import plan_arena
from torchwick.schedule.merging import merged, with_narrow_copies_merged
from torchwick.schedule.ordering import freeing_early
from torchwick.schedule.partition import Partition
from torchwick.schedule.predication import conditions_of
from torchwick.schedule.steps import Step
from torchwick.schedule.views import Roots

ARENA, FLAG = "arena", "flag"


class Argument(NamedTuple):
    """A pointer: so many bytes into the arena, the status flag, or the tensor with this position in the call."""

    base: int | str
    offset: int


class Launch(NamedTuple):
    kernel: Kernel
    arguments: list[Argument]
    writes_input: bool
    conditions: list[tuple[Argument, bool]]  # it is skipped unless each of these bools has that value


@dataclass
class Schedule:
    launches: list[Launch]
    tensors: list[Value]  # the inputs and outputs that the kernels touch
    arena_bytes: int
    steps: list[Step]  # one for each launch, still in terms of values


def schedule(partition: Partition, roots: Roots, target: Target) -> Schedule:
    fusion = Fusion(partition, roots)
    unshared = fusion.pinned.difference(fusion.homes, fusion.homes.values())
    kept = with_narrow_copies_merged([inline(plan) for plan in fusion.plans], unshared)
    inlined = list(kept.values())
    layouts = Layouts(partition, fusion.homes, fusion.pinned, inlined, target)
    writes_input = [fusion.plans[position].writes_input for position in kept]
    outside = {*partition.inputs, *partition.outputs}
    layouts.strides |= {value: value.type.strides for value in tied_to_the_caller(inlined, writes_input, outside)}
    steps = merged(written_in_place(list(map(Step, map(layouts.address, inlined), writes_input)), outside), outside)
    steps = freeing_early(steps, outside)
    bound = [assign_slots(step.kernel) for step in steps]
    uses = [[pointer.value for pointer in pointers] for _, pointers in bound]
    tensors = list(dict.fromkeys(value for values in uses for value in values if value in outside))
    sizes = {
        value: value.type._replace(strides=strides).span * value.type.dtype.itemsize
        for value, strides in layouts.strides.items()
        if value not in outside and value is not STATUS
    }
    homes = shared_buffers(steps, sizes)
    offsets, arena_bytes = plan_arena([[homes.get(value, value) for value in values] for values in uses], sizes)
    offsets |= {value: offsets[home] for value, home in homes.items()}
    places = {value: Argument(position, 0) for position, value in enumerate(tensors)}
    places |= {value: Argument(ARENA, offset) for value, offset in offsets.items()} | {STATUS: Argument(FLAG, 0)}

    collapsed: dict[Kernel, Kernel] = {
        kernel: collapse(kernel) for kernel in {kernel for kernel, _ in bound} if isinstance(kernel, Loops)
    }

    def argument(value: Value, offset: int) -> Argument:
        return Argument(places[value].base, places[value].offset + offset * value.type.dtype.itemsize)

    has_choices = any(node.op is choose for node in partition.nodes)
    launches = []
    for step, (kernel, pointers), conditions in zip(
        steps, bound, conditions_of(steps, outside) if has_choices else itertools.repeat(())
    ):
        tests = [(argument(test.detail[0], test.indices[0].constant), holds) for test, holds in conditions]
        arguments = [argument(*pointer) for pointer in pointers]
        launches.append(Launch(collapsed.get(kernel, kernel), arguments, step.writes_input, sorted(tests, key=repr)))
    return Schedule(launches, tensors, arena_bytes, steps)
