"""The steps from a partition of nodes to a list of kernel launches."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from torchwick.host.target import Target
from torchwick.ir.graph import Value
from torchwick.ir.types import Shape, Size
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
from torchwick.schedule.sampling import sampler_for
from torchwick.schedule.steps import BoundStep, Step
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


class _Planned(NamedTuple):
    steps: list[Step]
    bound: list[BoundStep]
    strides: dict[Value, Shape]


def schedule(partition: Partition, roots: Roots, target: Target, keeps_steps: bool = False) -> Schedule:
    """Without `keeps_steps`, the schedule may lack its `steps`."""
    outside = {*partition.inputs, *partition.outputs}
    has_choices = any(node.op is choose for node in partition.nodes)
    planned = None if keeps_steps or has_choices else _planned_from_a_sample(partition, roots, target)
    steps, bound, strides = planned or _planned(partition, Fusion(partition, roots), target)
    uses = [step.values for step in bound]
    tensors = list(dict.fromkeys(value for values in uses for value in values if value in outside))
    sizes = _sizes(strides, outside)
    homes: dict[Value, Value] = {}
    for step, values in zip(bound, uses):
        if step.overwrites:
            result, operand = (values[slot] for slot in step.overwrites)
            homes[result] = homes.get(operand, operand)
    offsets, arena_bytes = plan_arena([[homes.get(value, value) for value in values] for values in uses], sizes)
    offsets |= {value: offsets[home] for value, home in homes.items()}
    places = {value: Argument(position, 0) for position, value in enumerate(tensors)}
    places |= {value: Argument(ARENA, offset) for value, offset in offsets.items()} | {STATUS: Argument(FLAG, 0)}

    collapsed: dict[Kernel, Kernel] = {
        kernel: collapse(kernel) for kernel in {step.kernel for step in bound} if isinstance(kernel, Loops)
    }

    def argument(value: Value, offset: int) -> Argument:
        return Argument(places[value].base, places[value].offset + offset * value.type.dtype.itemsize)

    launches = []
    for step, conditions in zip(bound, conditions_of(steps, outside) if has_choices else itertools.repeat(())):
        tests = [(argument(test.detail[0], test.indices[0].constant), holds) for test, holds in conditions]
        arguments = [argument(*pointer) for pointer in step.pointers]
        kernel = collapsed.get(step.kernel, step.kernel)
        launches.append(Launch(kernel, arguments, step.writes_input, sorted(tests, key=repr)))
    return Schedule(launches, tensors, arena_bytes, steps)


def _planned(partition: Partition, fusion: Fusion, target: Target) -> _Planned:
    unshared = fusion.pinned.difference(fusion.homes, fusion.homes.values())
    kept = with_narrow_copies_merged([inline(plan) for plan in fusion.plans], unshared)
    inlined = list(kept.values())
    layouts = Layouts(partition, fusion.homes, fusion.pinned, inlined, target)
    writes_input = [fusion.plans[position].writes_input for position in kept]
    outside = {*partition.inputs, *partition.outputs}
    layouts.strides |= {value: value.type.strides for value in tied_to_the_caller(inlined, writes_input, outside)}
    steps = merged(written_in_place(list(map(Step, map(layouts.address, inlined), writes_input)), outside), outside)
    steps = freeing_early(steps, outside)
    overwritten = shared_buffers(steps, _sizes(layouts.strides, outside))

    def bound(step: Step) -> BoundStep:
        kernel, pointers = assign_slots(step.kernel)
        values = [pointer.value for pointer in pointers]
        result = step.kernel.place.detail[0]
        slots = (values.index(result), values.index(overwritten[result])) if result in overwritten else None
        return BoundStep(kernel, tuple(pointers), step.writes_input, slots)

    return _Planned(steps, list(map(bound, steps)), layouts.strides)


def _planned_from_a_sample(partition: Partition, roots: Roots, target: Target) -> _Planned | None:
    sampler = sampler_for(partition, roots)
    if not sampler or not (sample := sampler.sample(partition, roots)):
        return None
    fusion = Fusion(*sample)
    if not all(sampler.is_local(read.detail[0] for read in plan.inlined) for plan in fusion.plans):
        return None
    _, bound, strides = _planned(sample[0], fusion, target)
    if not all(sampler.is_local(step.values) for step in bound):
        return None
    whole = sampler.extended(bound, strides)
    return None if whole is None else _Planned([], whole, strides)


def _sizes(strides: dict[Value, Shape], outside: Collection[Value]) -> dict[Value, Size]:
    """In bytes, of the values that lie in the arena."""
    return {
        value: value.type._replace(strides=layout).span * value.type.dtype.itemsize
        for value, layout in strides.items()
        if value not in outside and value is not STATUS
    }
