"""Whether code that runs only once may run during the capture, ahead of the graph and the effects that come before it.

That is so for a first import, and for the body of a cached function. Running it at once saves a break and a compile.
"""

from __future__ import annotations

from typing import Any

import torch

from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.randomness import draws_in
from torchwick.errors import BranchMismatch, Unsupported
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.values import Raised
from torchwick.ir.graph import Node
from torchwick.ops import primitives
from torchwick.ops.table import aten

_DIVISIONS = (aten.div, aten.div_, aten.remainder, aten.remainder_, aten.fmod, aten.fmod_)


def has_pending_changes(vm: CallContext) -> bool:
    """Whether the program has done anything so far that other code could notice."""
    graph = vm.tracing.graph
    return bool(vm.heap.effects or vm.context or written_inputs(graph) or draws_in(graph))


def may_be_skipped(vm: CallContext) -> bool:
    """Whether a tensor's values decide if the program gets here."""
    return vm.is_in_subgraph or any(map(_may_fail, vm.tracing.graph.all_nodes()))


def _may_fail(node: Node) -> bool:
    """Integers may be indices or divisors."""
    if torch.Tag.pointwise in getattr(node.op, "tags", ()) and node.op.overloadpacket not in _DIVISIONS:
        return False
    return node.op is primitives.check or any(value.type.dtype in (torch.int32, torch.int64) for value in node.inputs)


def may_run_early(vm: CallContext, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A trial interprets the call to learn what it reads and writes. The arguments are real."""
    trial = vm.new_trial()
    call = function, args, tuple(kwargs.values())
    try:
        with trial.modes.borrowed():
            function, args, named = trial.heap.adopt_constant(call)
            trial.call(function, *args, **dict(zip(kwargs, named)))
    except Raised:
        return False
    except (Unsupported, Retry, BranchMismatch):  # the rest of it could read anything
        if has_pending_changes(vm):
            return False
    if (may_be_skipped(vm) and _changes_state(trial)) or (vm.is_in_subgraph and trial.heap.has_output):
        return False
    if (vm.heap.has_output and trial.heap.has_output) or (draws_in(vm.tracing.graph) and draws_in(trial.tracing.graph)):
        return False
    return not _sees_writes(vm, trial) and not _sees_writes(trial, vm)


def _changes_state(trial: CallContext) -> bool:
    """A message alone does not count. Models warn once after looking up their tokens, and that is not worth a break."""
    graph = trial.tracing.graph
    return bool(trial.heap.written() or written_inputs(graph) or draws_in(graph))


def _sees_writes(reader: CallContext, writer: CallContext) -> bool:
    if reader.heap.inputs and written_inputs(writer.tracing.graph):  # any two tensors may share memory
        return True
    written = {*map(id, writer.heap.written()), *map(id, writer.context)}
    return not written.isdisjoint(map(id, reader.heap.adopted()))
