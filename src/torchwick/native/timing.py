"""Times each kernel of the stretches that are compiled while someone asks for that."""

from __future__ import annotations

import array
import contextvars
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchwick.ir.graph import Node, Value
from torchwick.native.kernels import Kernel, Loops
from torchwick.native.partition import Stretch
from torchwick.native.schedule.steps import Step
from torchwick.ops.table import aten

_REPEATS = 3  # the first run also pays for touching new memory

wanted: contextvars.ContextVar[list[Stopwatch] | None] = contextvars.ContextVar("stopwatches", default=None)


@dataclass
class Timed:
    """One launch of a stretch."""

    kind: str
    sizes: tuple[Any, ...]  # of its loops
    nodes: list[Node]  # those that it computes
    calls: int = 0
    seconds: float = 0.0  # over all the calls


class Stopwatch:
    """The machine code stores a `timespec` before each launch and after the last."""

    def __init__(self) -> None:
        self.launches: list[Timed] = []
        self.seconds_repeating = 0.0
        self._repeats = 1

    @staticmethod
    def if_wanted() -> Stopwatch | None:
        if (listed := wanted.get()) is None:
            return None
        listed.append(Stopwatch())
        return listed[-1]

    def describe(self, stretch: Stretch, steps: list[Step]) -> None:
        order = {node: position for position, node in enumerate(stretch.nodes)}
        buffered = {value for step in steps for value in step.writes} | set(stretch.inputs)
        sources = {node.args[0]: node.args[1] for node in stretch.nodes if node.op is aten.copy_.default}
        for step in steps:
            results = [sources.get(value, value) for value in step.writes]
            nodes = sorted(order.keys() & _computed(results, buffered), key=order.__getitem__)
            self.launches.append(Timed(_kind(step.kernel), tuple(var.extent for var in step.kernel.variables), nodes))
        self._repeats = 1 if any(step.commits for step in steps) else _REPEATS  # the others change nothing

    def around(self, builtin: Callable[..., bool], position: int) -> Callable[..., bool]:
        """The address for the readings goes at this position among the arguments."""

        def timed(*arguments: Any) -> bool:
            readings, runs, best = array.array("q", bytes(16 * (len(self.launches) + 1))), [], []
            for _ in range(self._repeats):
                start = time.perf_counter()
                if not builtin(*arguments[:position], readings.buffer_info()[0], *arguments[position:]):
                    return False
                moments = [whole * 10**9 + part for whole, part in zip(readings[::2], readings[1::2])]
                runs.append([later - earlier for earlier, later in itertools.pairwise(moments)])
                best.append(time.perf_counter() - start)
            self.seconds_repeating += sum(best) - min(best)
            for launch, nanoseconds in zip(self.launches, zip(*runs)):
                launch.calls += 1
                launch.seconds += min(nanoseconds) / 1e9
            return True

        return timed


def _computed(results: list[Value], buffered: set[Value]) -> set[Node]:
    found: set[Node] = set()
    while results:
        if (node := results.pop().node) is not None and node not in found:
            found.add(node)
            results += [value for value in node.inputs if value not in buffered]
    return found


def _kind(kernel: Kernel) -> str:
    if type(kernel) is Loops:
        return "reduction" if any(scalar.bound for scalar in kernel.walk()) else "pointwise"
    return type(kernel).__name__.lower().replace("forward", "").replace("backward", " backward")
