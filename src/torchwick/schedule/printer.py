"""A schedule as text: for each kernel its loops, the buffers that it writes and reads, and the ops that it computes."""

from __future__ import annotations

from collections.abc import Iterator

from torchwick.ir.graph import Node, Value
from torchwick.ops.table import aten
from torchwick.schedule.kernels import Kernel, Loops
from torchwick.schedule.partition import Partition
from torchwick.schedule.pipeline import Argument, Schedule


def kind_of(kernel: Kernel) -> str:
    if type(kernel) is Loops:
        return "reduction" if any(scalar.bound for scalar in kernel.walk()) else "pointwise"
    return type(kernel).__name__.removesuffix("Kernel").lower().replace("forward", "").replace("backward", " backward")


def computed_nodes(partition: Partition, schedule: Schedule) -> Iterator[list[Node]]:
    """For each launch, in the partition's order."""
    order = {node: position for position, node in enumerate(partition.nodes)}
    buffered = {value for step in schedule.steps for value in step.writes} | set(partition.inputs)
    sources = {node.args[0]: node.args[1] for node in partition.nodes if node.op is aten.copy_.default}
    for step in schedule.steps:
        results = [sources.get(value, value) for value in step.writes]
        yield sorted(order.keys() & _makers(results, buffered), key=order.__getitem__)


def _makers(results: list[Value], buffered: set[Value]) -> set[Node]:
    found: set[Node] = set()
    while results:
        if (node := results.pop().node) is not None and node not in found:
            found.add(node)
            results += [value for value in node.inputs if value not in buffered]
    return found


def format_schedule(partition: Partition, schedule: Schedule) -> str:
    def buffer(argument: Argument) -> str:
        base = argument.base
        if isinstance(base, int):
            value = schedule.tensors[base]
            base = f"output{partition.outputs.index(value)}" if value in partition.outputs else value.name or "input"
        return f"{base}+{argument.offset}".removesuffix("+0")

    lines = [f"arena of {schedule.arena_bytes} bytes"]
    for launch, nodes in zip(schedule.launches, computed_nodes(partition, schedule)):
        sizes = ", ".join(str(var.extent) for var in launch.kernel.variables)
        buffers = ", ".join(f"p{slot}={buffer(argument)}" for slot, argument in enumerate(launch.arguments))
        ops = ", ".join(str(node.op).split(".")[1] for node in nodes)
        lines.append(f"{kind_of(launch.kernel)} [{sizes}] ({buffers})  # {ops}")
    return "\n".join(lines)
