"""The back ends, each of which turns a captured graph into a function from tensors to tensors."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchwick import torch_private
from torchwick.dispatch import schema
from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.inference import is_covered
from torchwick.dispatch.randomness import RandomState
from torchwick.dispatch.replay import Runner, replay_captured, replay_compiled
from torchwick.dispatch.subgraphs import Staged
from torchwick.errors import Unsupported
from torchwick.ir.graph import Graph, Node, Value, map_leaves
from torchwick.ir.symbolic import FUNCTIONS
from torchwick.ir.types import CPU
from torchwick.native.compiler import compile_graph
from torchwick.native.executable import NativeCall
from torchwick.native.target import host
from torchwick.ops import own
from torchwick.ops.table import aten
from torchwick.passes.assumptions import inner_symbols, with_early_checks, withholding_guards
from torchwick.passes.lowering import lower
from torchwick.pysource import FunctionWriter, tuple_of

logger = logging.getLogger("torchwick")

_NOT_WORK = (own.check, own.assume, aten._local_scalar_dense.default)


@dataclass
class Tally:
    """What the graphs of one compiled callable run on."""

    kernels: int = 0
    fallbacks: dict[str, None] = field(default_factory=dict)

    def count(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if isinstance(node.op, NativeCall):
                self.kernels += node.op.kernel_count
            elif not node.subgraphs and not schema.behaviour(node.op).is_view and node.op not in _NOT_WORK:
                self.fallbacks[str(node.op)] = None


Backend = Callable[[Graph, bool, Tally], Runner]


def eager_backend(graph: Graph, needs_autograd: bool, tally: Tally) -> Runner:
    tally.count(graph.all_nodes())
    return replay_captured(graph)


def native_backend(graph: Graph, needs_autograd: bool, tally: Tally) -> Runner:
    if needs_autograd or any(value.type.device != CPU for value in graph.inputs):
        return eager_backend(graph, needs_autograd, tally)
    inner = inner_symbols(graph)
    try:
        with withholding_guards(inner):
            compiled = compile_graph(lower(graph), host())
    except Unsupported as reason:
        logger.info("a graph runs on PyTorch's kernels: %s", reason.cause)
        return eager_backend(graph, needs_autograd, tally)
    except Exception:
        logger.exception("a graph runs on PyTorch's kernels because of a fault in torchwick, which is worth reporting")
        return eager_backend(graph, needs_autograd, tally)
    tally.count(compiled.nodes)
    with withholding_guards(inner):
        for node in compiled.nodes:
            if isinstance(node.op, Staged):
                node.op = node.op.with_runners([native_backend(part, False, tally) for part in node.subgraphs.values()])
            else:
                tally.count(nested for part in node.subgraphs.values() for nested in part.all_nodes())
    run = replay_compiled(with_early_checks(compiled, inner))
    if not all(isinstance(node.op, NativeCall) for node in compiled.nodes):
        run = _without_autograd(run)
    written = [graph.inputs.index(value) for value in written_inputs(graph)]
    if not written:
        return run
    spans, count = _spans_of_inputs(graph), len(graph.inputs)
    replay = functools.cache(lambda: eager_backend(graph, needs_autograd, tally))
    return lambda *args: (run if _can_write_last(args[:count], spans(*args[count:]), written) else replay())(*args)


def _spans_of_inputs(graph: Graph) -> Callable[..., Sequence[int]]:
    """In bytes, as a function of the graph's symbols."""
    writer = FunctionWriter("spans", FUNCTIONS)
    writer.lines.append(f"return {tuple_of(repr(v.type.span * v.type.dtype.itemsize) for v in graph.inputs)}")
    return writer.build(map(repr, graph.outer_symbols))


def _without_autograd(run: Runner) -> Runner:
    def run_without_autograd(*args: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return run(*args)
        with torch.no_grad():
            return run(*args)

    return run_without_autograd


def _can_write_last(tensors: Sequence[torch.Tensor], spans: Sequence[int], written: list[int]) -> bool:
    """Putting off the writes is right only if no other input would have seen them, and eager would allow them."""
    if not torch.is_inference_mode_enabled() and any(tensors[position].is_inference() for position in written):
        return False
    starts = list(map(torch_private.read_only_address, tensors))
    reach = reach_of_written = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        start, stop = starts[position], starts[position] + spans[position]
        if start < stop and start < (reach if position in written else reach_of_written):
            return False
        reach = max(reach, stop)
        reach_of_written = max(reach_of_written, stop if position in written else 0)
    return True


def as_transaction(graph: Graph, run: Runner, autocast: bool) -> Runner:
    """Completes a runner: a failure leaves the random streams alone, and autocast, already applied, is off."""
    draws = [node for node in graph.all_nodes() if schema.behaviour(node.op).is_random and not is_covered(node)]
    arguments = [map_leaves(Value, lambda value: value.type, (node.args, node.kwargs)) for node in draws]

    def run_restoring(*args: Any) -> tuple[Any, ...]:
        state = RandomState.used_by(arguments)
        try:
            return run(*args)
        except Exception:
            state.restore()
            raise

    def run_without_autocast(*args: Any) -> tuple[Any, ...]:
        with torch_private.autocast_disabled():
            return (run_restoring if draws else run)(*args)

    return run_without_autocast if autocast else run_restoring if draws else run


BACKENDS: dict[str, Backend] = {
    "native": native_backend,
    "inductor": native_backend,
    "eager": eager_backend,
    "aot_eager": eager_backend,
}
