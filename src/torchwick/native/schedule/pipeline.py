"""The steps from a stretch of nodes to a list of kernel launches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torchwick.ir.graph import Value
from torchwick.native.kernels import Kernel, Loops
from torchwick.native.partition import Stretch
from torchwick.native.schedule.binding import assign_slots, collapse, inline
from torchwick.native.schedule.commits import committed_in_place, tied_to_the_caller
from torchwick.native.schedule.fusion import STATUS, Fusion
from torchwick.native.schedule.layout import Layouts
from torchwick.native.schedule.memory import plan_arena
from torchwick.native.schedule.merging import merged
from torchwick.native.schedule.steps import Step
from torchwick.native.target import Target
from torchwick.native.views import Roots

ARENA, FLAG = "arena", "flag"


class Argument(NamedTuple):
    """A pointer: so many bytes into the arena, the status flag, or the tensor with this position in the call."""

    base: int | str
    offset: int


class Launch(NamedTuple):
    kernel: Kernel
    arguments: list[Argument]
    commits: bool


@dataclass
class Schedule:
    launches: list[Launch]
    tensors: list[Value]  # the inputs and outputs that the kernels touch
    arena_bytes: int
    steps: list[Step]  # one for each launch, still in terms of values


def schedule(stretch: Stretch, roots: Roots, target: Target) -> Schedule:
    fusion = Fusion(stretch, roots)
    inlined = [inline(plan) for plan in fusion.plans]
    layouts = Layouts(stretch, fusion.homes, inlined, target)
    commits, outside = [plan.commits for plan in fusion.plans], {*stretch.inputs, *stretch.outputs}
    layouts.strides |= {value: value.type.strides for value in tied_to_the_caller(inlined, commits, stretch.inputs)}
    steps = merged(committed_in_place(list(map(Step, map(layouts.address, inlined), commits)), outside), outside)
    bound = [assign_slots(step.kernel) for step in steps]
    uses = [[pointer.value for pointer in pointers] for _, pointers in bound]
    tensors = list(dict.fromkeys(value for values in uses for value in values if value in outside))
    sizes = {
        value: value.type._replace(strides=strides).span * value.type.dtype.itemsize
        for value, strides in layouts.strides.items()
        if value not in outside and value is not STATUS
    }
    offsets, arena_bytes = plan_arena(uses, sizes)
    places = {value: Argument(position, 0) for position, value in enumerate(tensors)}
    places |= {value: Argument(ARENA, offset) for value, offset in offsets.items()} | {STATUS: Argument(FLAG, 0)}

    collapsed: dict[Kernel, Kernel] = {
        kernel: collapse(kernel) for kernel in {kernel for kernel, _ in bound} if isinstance(kernel, Loops)
    }
    launches = []
    for step, (kernel, pointers) in zip(steps, bound):
        arguments = [
            Argument(places[value].base, places[value].offset + offset * value.type.dtype.itemsize)
            for value, offset in pointers
        ]
        launches.append(Launch(collapsed.get(kernel, kernel), arguments, step.commits))
    return Schedule(launches, tensors, arena_bytes, steps)
