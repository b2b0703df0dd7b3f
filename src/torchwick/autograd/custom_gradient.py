"""A custom `autograd.Function` in a graph. Its forward is in line, and one node gives the results their backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from torchwick.dispatch import dispatcher, schema
from torchwick.dispatch.fake_tensor import FakeTensor, as_fake
from torchwick.dispatch.handler import Args
from torchwick.dispatch.replay import Runner, replay_subgraph
from torchwick.dispatch.subgraphs import Subgraph, behaviour_of, closed
from torchwick.errors import Unsupported
from torchwick.ir.graph import leaves
from torchwick.ir.regions import CustomBackward
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import type_of

# From what a backward reads, and a gradient or None for each result, to a gradient or None for each input.
Backward = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


class BackwardSource(Protocol):
    """The Python backward that a graph was captured from. Unlike the graph, it sees the grad mode of its own pass."""

    def __call__(self, read: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]: ...

    def is_unchanged(self, symbols: Mapping[Symbolic, Any]) -> bool:
        """Whether the Python state that it reads is as the graph assumes."""


class CustomGradient(schema.TypedOp):
    """Its arguments are the function's inputs, its results, and then what its backward reads."""

    def __init__(self, regions: CustomBackward) -> None:
        self.regions = regions
        self.places = range(regions.results.start, regions.results.stop)
        self.unsaved: frozenset[int] = frozenset()  # among what it reads, the tensors not given to `save_for_backward`
        self.source: BackwardSource | None = None
        super().__init__(self._run, regions.name, self.results_in, schema.Behaviour(may_return=tuple(self.places)))

    @functools.cached_property
    def backward(self) -> Runner:
        return replay_subgraph(self.regions.graphs["backward"])

    def _run(self, *args: Any) -> Any:
        return _Attaching.apply(self, *args)  # type: ignore[no-untyped-call]

    def results_in(self, args: Args) -> Args:
        return args[self.regions.results]


def staged_gradient(
    inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor], backward: Callable[..., Any], kept: Sequence[Any]
) -> tuple[CustomGradient, Args]:
    """The op and its arguments. `backward` takes a gradient for each result, and gives one or None for each input.

    The tensors and symbolic numbers that are `kept` count as read, since another pass may take another path.
    """
    active = dispatcher.innermost()
    assert active is not None
    part = Subgraph(active, [type_of(result).contiguous() for result in results])
    with part.recording(), torch.no_grad():
        found = backward(*part.parameters)
    for tensor in leaves(torch.Tensor, kept):
        part.tracing.value_of(as_fake(tensor))
    part.results = [gradient for gradient in found if gradient is not None]
    part.numbers = list(leaves(Symbolic, kept))
    graphs, lifted = closed({"backward": part})
    regions = CustomBackward(graphs, [gradient is not None for gradient in found], len(results))
    if any(position >= regions.results.stop for position, _ in behaviour_of(regions).writes):
        raise Unsupported("the backward of a custom autograd function writes to a tensor from outside it")
    graphs["backward"].follow_callers_grad_mode()
    return CustomGradient(regions), (*inputs, *results, *lifted)


def is_custom(node: Any) -> bool:
    """For a node of autograd's. Whoever sets its `interpret` to a `Backward` has that run in place of the graph."""
    return isinstance(getattr(node, "op", None), CustomGradient)


class _Attaching(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: CustomGradient, *args: Any) -> Any:
        if active := dispatcher.innermost():
            with torch.enable_grad():  # which is what the node must record
                results = tuple(active.call(op, *args))
            for result in leaves(FakeTensor, results):
                result.may_be_another = False
        else:
            results = tuple(result.detach() for result in op.results_in(args))
        attached = dict(zip(map(id, op.results_in(args)), results)) | {id(x): x for x in args[: op.places.start]}
        read = [attached.get(id(arg), arg) for arg in args[op.places.stop :]]
        ctx.op = op
        ctx.interpret = None
        ctx.kinds = [(result.shape, result.dtype) for result in results]
        is_saved = [isinstance(arg, torch.Tensor) and place not in op.unsaved for place, arg in enumerate(read)]
        ctx.unsaved = [None if saves else arg for arg, saves in zip(read, is_saved)]
        ctx.save_for_backward(*(arg for arg, saves in zip(read, is_saved) if saves))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        found: Sequence[Any] = []
        if any(grad is not None for grad in grads):
            saved = iter(ctx.saved_tensors if any(arg is None for arg in ctx.unsaved) else ())
            read = [next(saved) if arg is None else arg for arg in ctx.unsaved]
            backward = ctx.interpret if dispatcher.innermost() else ctx.op.source
            found = _by_graph(ctx, read, grads) if backward is None else backward(read, grads)
        return None, *found, *[None] * (len(ctx.needs_input_grad) - 1 - len(found))


def _by_graph(ctx: Any, read: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
    arrived = next(grad for grad in grads if grad is not None)
    dense = [
        arrived.new_zeros(shape, dtype=dtype) if grad is None else grad.contiguous()
        for grad, (shape, dtype) in zip(grads, ctx.kinds)
    ]
    computed = iter(ctx.op.backward(*dense, *read))
    return [next(computed) if has_gradient else None for has_gradient in ctx.op.regions.has_gradient]
