"""Repeats a call's forward pass on PyTorch's autograd, for a backward pass that native code cannot serve."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchwick.autograd.attention import attention_as_one_node
from torchwick.autograd.backward import Joint
from torchwick.autograd.graph import Edge, edge_of, reachable, rerouted
from torchwick.autograd.operands import has_its_memory, require_memory
from torchwick.autograd.regions import behind_one_node
from torchwick.autograd.segments import Segment, segments
from torchwick.dispatch import collectives
from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.randomness import RandomState, draws_in
from torchwick.dispatch.replay import Runner, replay_captured
from torchwick.dispatch.tracking import is_control_flow
from torchwick.host import torch_private
from torchwick.ir.graph import Node
from torchwick.ops.attention_dropout import dropout_attention
from torchwick.ops.primitives import PrimitiveOp, exact_copy
from torchwick.ops.table import aten


class ForwardReplay:
    """What all the calls of one graph share."""

    def __init__(self, joint: Joint) -> None:
        self._graph = graph = joint.forward
        self.places = joint.forward_places
        self.roots = joint.roots
        self.tracked = joint.tracked
        self.views = [view.place for view in joint.views]
        self.written = [graph.inputs.index(value) for value in written_inputs(graph)]
        self.draws = draws_in(graph)
        self.has_collectives = collectives.are_in(graph)

    @functools.cached_property
    def run(self) -> Runner:
        return replay_captured(self._graph.with_nodes(list(map(_as_captured, self._graph.nodes))))


def _as_captured(node: Node) -> Node:
    """Autograd's graph must have the shape that it had during the capture, where a branch or attention was one node."""
    op = node.op
    node = copy.copy(node)
    if is_control_flow(op):
        node.op = PrimitiveOp(lambda *args: behind_one_node(op, args), op.name)
    elif op is dropout_attention:
        node.op = attention_as_one_node
    return node


class SavedCall:
    """What it takes to repeat one call. A snapshot keeps a tensor's memory and layout, whatever becomes of `.data`."""

    def __init__(self, replay: ForwardReplay, args: tuple[Any, ...]) -> None:
        self._replay = replay
        self._args = args
        self._grad_enabled = torch.is_grad_enabled()
        self.written = replay.written
        self.exchanged: list[collectives.Results] = []  # what its collectives gave, since they cannot run again
        self._random_state = None if replay.draws is None else RandomState.used_by(replay.draws)
        self.snapshots = [tensor.detach() for tensor in args[: len(replay.tracked)]]
        self._starts = self.snapshots.copy() if replay.written else self.snapshots
        for position in replay.written:
            self._starts[position] = exact_copy(self.snapshots[position])

    def begin(self, symbols: Sequence[Any]) -> None:
        self.symbols, self._versions = symbols, self._present_versions()

    def _present_versions(self) -> list[int]:
        return list(map(torch_private.version_of, self._starts))

    def is_intact(self) -> bool:
        return self._present_versions() == self._versions and all(map(has_its_memory, self._starts))

    def segment(self, number: int, changed: Mapping[int, Any]) -> Segment:
        """As PyTorch's autograd has it. `changed` has the tensors, by place, that got other `.data` after the call."""
        tensors, found = self._repeated
        require_memory([*self._starts, *changed.values()])
        for place, tensor in changed.items():
            tensors[place].data = tensor.data
        return found[number]

    @functools.cached_property
    def _repeated(self) -> tuple[dict[int, Any], list[Segment]]:
        if not self.is_intact():
            raise RuntimeError(
                "an input of a compiled function has been modified by an inplace operation, or freed, and its gradient "
                "must be recomputed from it. Take the gradient before the write, or write to a clone."
            )
        replay = self._replay
        starts = [exact_copy(start) if at in replay.written else start for at, start in enumerate(self._starts)]
        with torch.enable_grad():
            inputs = list(map(_stand_in, self._args, starts, replay.tracked))
        present = RandomState.used_by(replay.draws or ())
        try:
            (self._random_state or present).restore()
            with (
                torch.set_grad_enabled(self._grad_enabled),
                torch_private.autocast_disabled(),
                collectives.answered_from(self.exchanged),
            ):
                results = replay.run(*inputs, *self._args[len(inputs) :])
        finally:
            present.restore()
        tensors = dict(enumerate(inputs)) | dict(zip(replay.places, results))
        given = {edge_of(tensors[place]) for place in (*range(len(inputs)), *replay.views)}
        return tensors, segments([tensors[place].grad_fn for place in replay.roots], given)


def linked_gradients(
    segment: Segment, gradients: Mapping[int, Any], wanted: int, originals: Mapping[Edge, Any]
) -> list[Any]:
    """Differentiable gradients. Their own must reach the call's results, the `originals`, and not the repeats."""
    gradients = {number: aten.alias(grad) if grad.requires_grad else grad for number, grad in gradients.items()}
    found = list(segment.pull(gradients, create_graph=True, wanted=wanted))
    ends = {**originals, **{edge_of(grad): grad for grad in gradients.values() if grad.requires_grad}}
    made = {exit: grad for exit, grad in enumerate(found) if grad is not None and grad.grad_fn is not None}
    made = {exit: grad for exit, grad in made.items() if edge_of(grad) not in ends}
    walked = reachable((grad.grad_fn for grad in made.values()), ends.__contains__)
    reached = list(dict.fromkeys(edge for edges in walked.values() for edge in edges if edge in ends))
    if any(edge in originals and not hasattr(edge[0], "is_input") for edge in reached):
        for exit, grad in zip(made, rerouted(list(made.values()), reached, [ends[edge] for edge in reached])):
            found[exit] = grad
    return found


def _stand_in(tensor: torch.Tensor, start: torch.Tensor, is_tracked: bool) -> Any:
    """An object of the replay's own, with the data that `tensor` had, and a gradient that flows on into it."""
    if not is_tracked:
        return start.detach()
    source = tensor if tensor.requires_grad else start.detach().requires_grad_()
    return _Rewound.apply(source, [start])  # type: ignore[no-untyped-call]


class _Rewound(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        ctx.is_input = True
        ctx.set_materialize_grads(False)
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0], None
