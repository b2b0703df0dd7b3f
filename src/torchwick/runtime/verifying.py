"""The option "check": runs each graph again on PyTorch's kernels, on copies, and finds the op where the two part."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchwick.autograd.backward import Tape
from torchwick.control_flow.operators import ControlFlowOp
from torchwick.dispatch.aliasing import written_inputs, written_values
from torchwick.dispatch.randomness import RandomState, draws_in
from torchwick.dispatch.replay import Runner, replay_captured
from torchwick.errors import Mismatch, describe
from torchwick.host import pyruntime, torch_private
from torchwick.ir.graph import Graph, Node, Value, leaves, map_leaves
from torchwick.ir.regions import ControlFlow
from torchwick.ir.symbolic import Symbolic, substituted
from torchwick.ir.types import TensorType
from torchwick.ops.primitives import PrimitiveOp
from torchwick.runtime.runners import Backend, Tally

# Of an element's own size, and a tenth of that of the largest element, since sums may be reordered.
_TOLERANCES = {torch.float64: 1e-7, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_USUAL_TOLERANCE = 1e-3
_REMEDY = (
    "If this step magnifies rounding, compute it in a wider dtype. Otherwise it is a fault in torchwick, which is "
    "worth reporting; torchwick.disable keeps the step out of the graph."
)


def checked_backend(backend: Backend, graph: Graph, tape: Tape | None, tally: Tally) -> Runner:
    run = backend(graph, tape, tally)
    reference = replay_captured(_without_effects(graph))
    written = [graph.inputs.index(value) for value in written_inputs(graph)]
    draws = draws_in(graph) or ()

    def run_and_compare(*args: Any) -> tuple[Any, ...]:
        before = _Moment(args, written, RandomState.used_by(draws))
        outputs = run(*args)
        after = RandomState.used_by(draws)
        try:
            got = [*outputs, *(args[position] for position in written)]
            if found := _first_difference([*graph.outputs, *written_inputs(graph)], got, before.replay(reference)):
                node, how = _culprit(backend, graph, before) or (_maker(graph, found[0]), found[1])
                cause = f"`{node.op}` is the first op that differs from eager: {how}"
                raise Mismatch(describe(cause, node.location, _REMEDY))
        except BaseException:
            before.undo_writes(args)  # a graph that fails must have done nothing
            raise
        finally:
            after.restore()
        return outputs

    return run_and_compare


@dataclasses.dataclass
class _Moment:
    """The arguments and the random streams as they were before a call."""

    args: Sequence[Any]
    written: list[int]
    random: RandomState

    def __post_init__(self) -> None:
        self.args = _copies(self.args, self.written)

    def replay(self, run: Runner, count: int | None = None) -> list[Any]:
        """The outputs, and then what was written. Nothing that the caller can see is touched."""
        args = _copies(self.args, self.written)
        self.random.restore()
        return [*run(*args[:count]), *(args[position] for position in self.written)]

    def undo_writes(self, args: Sequence[Any]) -> None:
        for position in self.written:
            args[position].untyped_storage().copy_(self.args[position].untyped_storage())


def _copies(args: Sequence[Any], written: list[int]) -> list[Any]:
    """Only memory that gets written is copied, and tensors that shared it still do."""
    storages = {args[position].untyped_storage().data_ptr(): args[position].untyped_storage() for position in written}
    fresh = {address: storage.clone() for address, storage in storages.items()}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not fresh or (storage := fresh.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor.detach()
        return tensor.detach().new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return [copy(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def _without_effects(graph: Graph) -> Graph:
    """An op that gives nothing and writes nothing is there for its effect, which must happen once."""
    return graph.with_nodes(
        [
            node
            for node in graph.nodes
            if node.result is not None or isinstance(node.op, PrimitiveOp) or written_values(node)
        ]
    )


def _first_difference(values: Sequence[Any], got: Sequence[Any], want: Sequence[Any]) -> tuple[Any, str] | None:
    for value, mine, theirs in zip(values, got, want):
        if not _is_undefined(value) and (found := difference(mine, theirs)):
            return value, found
    return None


def _is_undefined(value: Any) -> bool:
    return isinstance(value, Value) and value.node is not None and "empty" in str(value.node.op)


def difference(got: Any, want: Any) -> str:
    """In words. Empty when they agree."""
    if not isinstance(want, torch.Tensor):
        got, want = (torch.tensor(number) for number in (got, want))
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"it gives {TensorType.of(got)}, and eager gives {TensorType.of(want)}"
    if want.is_meta or not want.numel():
        return ""
    got, want = got.detach().to_dense(), want.detach().to_dense()
    if want.is_floating_point() or want.is_complex():
        tolerance = _TOLERANCES.get(want.dtype, _USUAL_TOLERANCE)
        got, want = (tensor.float() if tensor.itemsize < 4 else tensor for tensor in (got, want))
        largest = want.abs().nan_to_num(0.0, 0.0).max().item()
        wrong = ~torch.isclose(got, want, tolerance, tolerance * max(largest / 10, 0.01), equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return ""
    at = tuple(wrong.nonzero()[0].tolist())
    first = f"at {list(at)} it gives {got[at].item():.7g}, and eager gives {want[at].item():.7g}"
    return f"{first} ({int(wrong.sum())} of {wrong.numel()} elements differ)"


def _maker(graph: Graph, output: Any) -> Node:
    makers = (node for node in graph.nodes[::-1] if any(part is output for part in _results(node)))
    return next(makers, graph.nodes[-1])


def _results(node: Node) -> list[Any]:
    return [*leaves((Value, Symbolic), node.result), *written_values(node)]


def _culprit(backend: Backend, whole: Graph, before: _Moment) -> tuple[Node, str] | None:
    """Compiles ever closer beginnings of the graph. They fuse as the whole did, which single ops would not."""
    count = len(whole.inputs)
    graph = _specialised(_without_effects(whole), dict(zip(whole.outer_symbols, before.args[count:])))

    @functools.cache
    def difference_after(last: int) -> tuple[Any, str] | None:
        nodes = graph.nodes[: last + 1]
        later = {*leaves(Value, graph.outputs), *(value for node in graph.nodes[last + 1 :] for value in node.inputs)}
        live = [value for node in nodes for value in node.outputs if value in later]
        part = dataclasses.replace(graph, nodes=nodes, outputs=live)
        with pyruntime.compiling, torch_private.saving_hooks_set_aside():
            runners = backend(part, None, Tally()), replay_captured(part)
        values = [*live, *(graph.inputs[position] for position in before.written)]
        return _first_difference(values, *(before.replay(run, count) for run in runners))

    last = bisect.bisect_left(range(len(graph.nodes)), True, key=lambda last: bool(difference_after(last)))
    found = difference_after(last) if last < len(graph.nodes) else None
    return found and (graph.nodes[last], found[1])


def _specialised(graph: Graph, numbers: dict[Symbolic, Any]) -> Graph:
    """For this call's sizes. Compiling with symbols could assume things that no guard checks any more."""

    def fixed(number: Any) -> Any:
        return substituted(number, numbers)

    values = {value: Value(value.type.map_sizes(fixed), value.name) for value in graph.values()}

    def changed(tree: Any) -> Any:
        return map_leaves(Symbolic, fixed, map_leaves(Value, values.__getitem__, tree))

    nodes = [
        dataclasses.replace(node, args=changed(node.args), kwargs=changed(node.kwargs), result=changed(node.result))
        for node in graph.nodes
    ]
    for node in nodes:
        if isinstance(regions := node.regions, ControlFlow):  # whose results take their types from its graphs
            graphs = {
                role: dataclasses.replace(_specialised(region, numbers), outer_symbols=region.outer_symbols)
                for role, region in regions.graphs.items()
            }
            node.op = ControlFlowOp(dataclasses.replace(regions, graphs=graphs))
    constants = {values[value]: tensor for value, tensor in graph.constants.items()}
    return Graph(changed(graph.inputs), constants, nodes, changed(graph.outputs), grad_enabled=graph.grad_enabled)
