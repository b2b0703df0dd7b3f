"""From a stretch of nodes to machine code in this process. A stretch of fixed sizes is remembered on disk."""

from __future__ import annotations

import functools
import json
import pathlib
from typing import Any, NamedTuple

import torch

from torchwick import cache
from torchwick.ir.graph import Value, leaves, map_leaves
from torchwick.ir.symbolic import Symbolic
from torchwick.native import threads
from torchwick.native.jit import jit_for
from torchwick.native.partition import Stretch
from torchwick.native.target import Target
from torchwick.native.timing import Stopwatch
from torchwick.native.views import Roots


class Built(NamedTuple):
    """See `driver.Entry` for how the function is called."""

    name: str
    key: str  # of its object file
    kernels: int
    tensors: list[int]  # places among the stretch's inputs and outputs
    numbers: list[Symbolic]
    takes_workspace: bool
    arena_bytes: int
    scratch_bytes: int


def build(stretch: Stretch, roots: Roots, target: Target, stopwatch: Stopwatch | None = None) -> Built | None:
    """None when there is nothing to compute."""
    text = None if stopwatch or not cache.limit() else _spelled(stretch, roots)
    if text is None:
        return _build_anew(stretch, roots, target, stopwatch)
    jit = jit_for(target)
    key = f"{_sources_stamp()} {jit.identity} {bool(threads.openmp_symbols())} {text}"
    if (stored := cache.fetch(key)) and jit.load((found := Built(*json.loads(stored))).key):
        return found
    if built := _build_anew(stretch, roots, target, None):
        cache.keep(key, json.dumps(built).encode())
    return built


def _build_anew(stretch: Stretch, roots: Roots, target: Target, stopwatch: Stopwatch | None) -> Built | None:
    from torchwick.native.codegen.driver import entry_code  # a warm start needs neither
    from torchwick.native.schedule.pipeline import schedule

    plan = schedule(stretch, roots, target)
    if not plan.launches:
        return None
    if stopwatch:
        stopwatch.describe(stretch, plan.steps)
    entry = entry_code(plan, target, bool(threads.openmp_symbols()), is_timed=bool(stopwatch))
    places = {v: n for n, v in enumerate(stretch.inputs + stretch.outputs)}
    tensors = [places[value] for value in plan.tensors]
    return Built(entry.function.name, jit_for(target).add(entry.function), len(plan.launches), tensors, *entry[1:])


def _spelled(stretch: Stretch, roots: Roots) -> str | None:
    """All that its code depends on. Scheduling symbolic sizes leaves guards, so it cannot be skipped."""
    numbers: dict[Any, int] = {}

    def number(part: Any) -> int:
        return numbers.setdefault(part, len(numbers))

    def named(value: Value) -> tuple[int, ...]:
        return number(roots[value]), number(value.type), number(roots[value].type)

    calls = [(str(node.op), node.args, node.kwargs, node.result) for node in stretch.nodes]
    calls = map_leaves(Value, named, [calls, stretch.inputs, stretch.outputs])
    types = [part for part in numbers if not isinstance(part, Value)]
    is_symbolic = any(type.is_symbolic for type in types) or any(True for _ in leaves(Symbolic, calls))
    return None if is_symbolic else repr([calls, types])


@functools.cache
def _sources_stamp() -> str:
    """Changes with any release or edit of the compiler."""
    files = sorted(pathlib.Path(__file__).parent.parent.rglob("*.py"))
    return f"{torch.__version__} {[(status.st_size, status.st_mtime_ns) for status in map(pathlib.Path.stat, files)]}"
