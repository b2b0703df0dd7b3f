"""What every back end has in common: the count of what it runs on, and the wrappers that complete its function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from torchwick.dispatch import collectives, schema
from torchwick.dispatch.early_writes import written
from torchwick.dispatch.randomness import RandomState, draws_in
from torchwick.dispatch.replay import Runner, replay_captured
from torchwick.host import torch_private
from torchwick.host.target import Target, host
from torchwick.ir.graph import Graph, Node
from torchwick.ops import primitives
from torchwick.ops.table import aten
from torchwick.passes.sorting import settle_ties
from torchwick.runtime.faults import Faults

if TYPE_CHECKING:
    from torchwick.autograd.backward import Tape

_NOT_WORK = (primitives.check, primitives.assume, written, settle_ties, aten._local_scalar_dense.default)


def _is_no_work(op: Any) -> bool:
    return op in _NOT_WORK or op is collectives.require_first_order or type(op) is collectives.Collective


@dataclass
class Tally:
    """What the graphs of one compiled callable run on."""

    kernels: int = 0
    fallbacks: dict[str, None] = field(default_factory=dict)
    faults: Faults = field(default_factory=Faults)
    compile_backward: Callable[[], None] | None = None  # which otherwise waits until it is needed
    on_more_code: Callable[[], None] | None = None  # called when a backward pass has been compiled

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"on_more_code": None}

    def count(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if getattr(node.op, "is_native", False):
                self.kernels += node.op.kernel_count
            elif not (node.subgraphs or schema.behaviour(node.op).is_view or _is_no_work(node.op)):
                self.fallbacks[str(node.op)] = None


Backend = Callable[[Graph, "Tape | None", Tally], Runner]


def eager_backend(graph: Graph, tape: Tape | None, tally: Tally) -> Runner:
    tally.count(graph.all_nodes())
    return replay_captured(graph, is_rerun=True)


def native_target() -> Target:
    return host()


def without_autograd(run: Runner, possible_views: list[int]) -> Runner:
    def run_without_autograd(*args: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return run(*args)
        with torch.no_grad():
            results = run(*args)
        for place in possible_views:
            torch_private.as_if_taken_with_gradients(results[place])
        return results

    return run_without_autograd


def can_write_last(tensors: Sequence[torch.Tensor], spans: Sequence[int], written: frozenset[int]) -> bool:
    """Putting off the writes is right only if no other input would have seen them, and eager would allow them."""
    if not torch.is_inference_mode_enabled() and any(tensors[position].is_inference() for position in written):
        return False
    starts = list(map(torch_private.read_only_address, tensors))
    reach = reach_of_written = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        start = starts[position]
        stop = starts[position] + spans[position]
        if start < stop and start < (reach if position in written else reach_of_written):
            return False
        reach = max(reach, stop)
        reach_of_written = max(reach_of_written, stop if position in written else 0)
    return True


def as_transaction(graph: Graph, run: Runner, autocast: bool) -> Runner:
    """Completes a runner: a failure leaves the random streams alone, and autocast, already applied, is off."""
    draws = draws_in(graph)
    run = collectives.committing(graph, run)

    def run_restoring(*args: Any) -> tuple[Any, ...]:
        state = RandomState.used_by(draws)
        try:
            return run(*args)
        except Exception:
            state.restore()
            raise

    def run_without_autocast(*args: Any) -> tuple[Any, ...]:
        with torch_private.autocast_disabled():
            return (run_restoring if draws else run)(*args)

    return run_without_autocast if autocast else run_restoring if draws else run
