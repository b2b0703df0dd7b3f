"""A compiled stretch, as an op that takes and returns tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchwick import torch_private
from torchwick.ir.graph import Value
from torchwick.native import threads, workspace
from torchwick.native.codegen.driver import Entry, entry_code
from torchwick.native.jit import jit_for
from torchwick.native.partition import Stretch
from torchwick.native.schedule.pipeline import schedule
from torchwick.native.target import Target
from torchwick.native.views import Roots
from torchwick.ops.own import OwnOp
from torchwick.ops.table import aten
from torchwick.pysource import FunctionWriter, tuple_of


class NativeCall(OwnOp):
    is_native = True

    def __init__(self, stretch: Stretch, roots: Roots, target: Target) -> None:
        plan = schedule(stretch, roots, target)
        self.kernel_count = len(plan.launches)
        run = None
        if plan.launches:
            entry = entry_code(plan, target, has_team=bool(threads.openmp_symbols()))
            run = jit_for(target).builtin(entry.function)
            run = functools.partial(_run_with_workspace, entry, run) if entry.takes_workspace else run
        super().__init__(_wrapper(stretch, roots, plan.tensors, run), "torchwick.native")


def _run_with_workspace(entry: Entry, builtin: Callable[..., bool], *addresses: int) -> bool:
    team = threads.team_size()
    memory = workspace.borrow(entry.arena_bytes + team * entry.scratch_bytes)
    held = builtin(*addresses, memory.address, team)
    workspace.give_back(memory)
    return held


def _wrapper(stretch: Stretch, roots: Roots, tensors: list[Value], run: Any) -> Callable[..., Any]:
    writer = FunctionWriter("native")
    names = {value: f"t{number}" for number, value in enumerate(stretch.inputs + stretch.outputs)}
    targets = [node.args[0] for node in stretch.nodes if node.op is aten.copy_.default]
    written = {*stretch.outputs, *(roots[target] for target in targets)}
    for value in stretch.outputs:
        shape, strides, dtype = map(writer.constant, (value.type.shape, value.type.strides, value.type.dtype))
        writer.lines.append(
            f"{names[value]} = {writer.constant(torch.empty_strided)}({shape}, {strides}, dtype={dtype})"
        )
    if run is not None:
        # Asking for a writable address would make a copy-on-write tensor copy itself.
        addresses = [f"{names[value]}.{'' if value in written else 'const_'}data_ptr()" for value in tensors]
        writer.lines.append(f"if not {writer.constant(run)}({', '.join(addresses)}):")
        writer.lines.append(" raise RuntimeError('a check on the data failed')")
    if counted := [names[target] for target in targets if target is roots[target]]:
        writer.lines.append(f"{writer.constant(torch_private.increment_versions)}({tuple_of(counted)})")
    writer.lines.append(f"return {tuple_of(names[value] for value in stretch.outputs)}")
    return writer.build(names[value] for value in stretch.inputs)
