"""Times each kernel of the partitions that are compiled while someone asks for that."""

from __future__ import annotations

import array
import contextvars
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchwick.ir.graph import Node
from torchwick.llvm.status import Status
from torchwick.schedule.partition import Partition

if TYPE_CHECKING:
    from torchwick.schedule.pipeline import Launch, Schedule

_REPEATS = 3  # the first run also pays for touching new memory

wanted: contextvars.ContextVar[list[Stopwatch] | None] = contextvars.ContextVar("stopwatches", default=None)


@dataclass
class Timed:
    """One launch of a partition."""

    kind: str
    sizes: tuple[Any, ...]  # of its loops
    nodes: list[Node]  # those that it computes
    loops: Callable[[], str]
    calls: int = 0
    seconds: float = 0.0  # over all the calls


class Stopwatch:
    """The machine code stores the time, in nanoseconds, before each launch and after the last."""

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

    def describe(self, partition: Partition, schedule: Schedule, loops_of: Callable[[Launch], str]) -> None:
        from torchwick.schedule.printer import computed_nodes, kind_of  # a warm start loads no scheduler

        for launch, step, nodes in zip(schedule.launches, schedule.steps, computed_nodes(partition, schedule)):
            sizes = tuple(var.extent for var in step.kernel.variables)
            self.launches.append(Timed(kind_of(step.kernel), sizes, nodes, functools.partial(loops_of, launch)))
        self._repeats = 1 if any(step.writes_input for step in schedule.steps) else _REPEATS  # the rest change nothing

    def around(self, builtin: Callable[..., int], position: int) -> Callable[..., int]:
        """The address for the readings goes at this position among the arguments."""

        def timed(*arguments: Any) -> int:
            readings = array.array("q", bytes(8 * (len(self.launches) + 1)))
            runs = []
            best = []
            for _ in range(self._repeats):
                start = time.perf_counter()
                if status := builtin(*arguments[:position], readings.buffer_info()[0], *arguments[position:]):
                    return status
                runs.append([later - earlier for earlier, later in itertools.pairwise(readings)])
                best.append(time.perf_counter() - start)
            self.seconds_repeating += sum(best) - min(best)
            for launch, nanoseconds in zip(self.launches, zip(*runs)):
                launch.calls += 1
                launch.seconds += min(nanoseconds) / 1e9
            return Status.DONE

        return timed
