"""From a partition of nodes to machine code in this process. A partition of fixed sizes is remembered on disk."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchwick.host import cache, dump
from torchwick.host.importing import sources_digest
from torchwick.host.settings import CodeSettings
from torchwick.host.target import Target
from torchwick.ir.graph import Node, Value, freeze, leaves
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.types import TensorType
from torchwick.llvm.jit import jit_for
from torchwick.llvm.renderer import Rendered
from torchwick.llvm.timing import Stopwatch
from torchwick.schedule.partition import Partition
from torchwick.schedule.views import Roots

_NARROW = torch.bfloat16, torch.int8  # where dot-product instructions may be used. int4 has bfloat16 scales.


class Built(NamedTuple):
    """See `launcher.Entry` for how the function is called."""

    name: str
    key: str  # of its object file
    kernels: int
    tensors: list[int]  # places among the partition's inputs and outputs
    numbers: list[Symbolic]
    takes_workspace: bool
    arena_bytes: int
    scratch_bytes: int
    work: int


def build(
    partition: Partition, roots: Roots, target: Target, stopwatch: Stopwatch | None = None, is_loop: bool = False
) -> Built | None:
    """None when there is nothing to compute."""
    settings = CodeSettings.current()
    is_cached = not stopwatch and not dump.is_wanted() and cache.limit() and sources_digest()
    text = _cache_key(partition, roots) if is_cached else None
    if text is None:
        return _build_anew(partition, roots, target, settings, stopwatch, is_loop)
    jit = jit_for(target)
    key = f"{sources_digest()} {torch.__version__} {jit.identity} {settings} {is_loop} {text}"
    if (stored := cache.fetch(key)) and jit.load((found := Built(*json.loads(stored))).key):
        return found
    built = _build_anew(partition, roots, target, settings, None, is_loop)
    if built and CodeSettings.current() == settings:  # or else another thread has changed one meanwhile
        cache.keep(key, json.dumps(built).encode())
    return built


def _build_anew(
    partition: Partition,
    roots: Roots,
    target: Target,
    settings: CodeSettings,
    stopwatch: Stopwatch | None,
    is_loop: bool,
) -> Built | None:
    from torchwick.llvm.calls import Call  # a warm start needs none of these
    from torchwick.llvm.launcher import Launcher
    from torchwick.llvm.listings import dump_stages, loops_of
    from torchwick.schedule.pipeline import schedule

    jit = jit_for(target)
    if any(value.type.dtype in _NARROW for node in partition.nodes for value in node.inputs):
        from torchwick.llvm.trials import trusted

        target = trusted(target)
    plan = schedule(partition, roots, target, keeps_steps=bool(stopwatch) or dump.is_wanted())
    if not plan.launches:
        return None
    if stopwatch:
        stopwatch.describe(partition, plan, lambda launch: loops_of(launch, target))
    calls: list[Call] = []

    def kernels() -> Iterator[Rendered]:
        for launch in plan.launches:
            calls.append(Call.of(launch, target, settings))
            yield calls[-1].code.function

    make_entry = functools.cache(lambda: Launcher(plan, target, settings, bool(stopwatch), is_loop, calls).entry())
    if dump.is_wanted():
        dump_stages(partition, plan, make_entry().function, target)
    key = jit.add_after(kernels(), lambda: make_entry().function)
    entry = make_entry()
    places = {v: n for n, v in enumerate(partition.inputs + partition.outputs)}
    tensors = [places[value] for value in plan.tensors]
    return Built(entry.function.name, key, len(plan.launches), tensors, *entry[1:])


def _cache_key(partition: Partition, roots: Roots) -> str | None:
    """All that its code depends on. Scheduling symbolic sizes leaves guards, so it cannot be skipped."""
    if any(value.type.is_symbolic for value in partition.inputs):
        return None
    numbers: dict[Any, int] = {}

    def number(part: Any) -> int:
        return numbers.setdefault(part, len(numbers))

    @functools.cache
    def named(value: Value) -> tuple[int, ...]:
        return number(roots[value]), number(value.type), number(roots[value].type)

    def described(node: Node) -> list[Any]:
        result = freeze(node.result, Value)
        return [number((node.op, node.form, result)), *map(named, node.inputs), *map(named, node.outputs)]

    calls = [*map(described, partition.nodes), [*map(named, partition.inputs)], [*map(named, partition.outputs)]]
    parts = [part for part in numbers if type(part) is not Value]
    is_symbolic = any(type(part) is TensorType and part.is_symbolic for part in parts)
    if is_symbolic or any(True for _ in leaves(Symbolic, parts)):
        return None
    return repr([calls, [part if type(part) is TensorType else (str(part[0]), *part[1:]) for part in parts]])
