"""A custom `autograd.Function` in a graph. Its forward is in line, and one node gives the results their backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick.dispatch import dispatcher, schema
from torchwick.dispatch.dispatcher import Args
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.subgraphs import Staged, Subgraph, stage
from torchwick.errors import Unsupported
from torchwick.ir.graph import leaves
from torchwick.ir.symint import type_of


class CustomGradient(schema.Region):
    """Its arguments are the function's inputs, its results, and then what its backward reads."""

    def __init__(self, backward: Staged, has_gradient: Sequence[bool], count: int) -> None:
        super().__init__(lambda *args: _Attaching.apply(self, *args), backward.name)  # type: ignore[no-untyped-call]
        self.subgraphs, self.backward, self.has_gradient = backward.subgraphs, backward.runners[0], has_gradient
        self.places = range(len(has_gradient), len(has_gradient) + count)
        self.behaviour = schema.Behaviour(may_return=tuple(self.places))
        self.types = lambda args: tuple(self.results_in(args))

    def results_in(self, args: Args) -> Args:
        return args[self.places.start : self.places.stop]


def with_custom_gradient(
    inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor], backward: Callable[..., Sequence[Any]]
) -> tuple[torch.Tensor, ...]:
    """While a graph is captured. `backward` takes a gradient for each result, and gives one or None for each input."""
    active = dispatcher.innermost()
    assert active is not None
    part = Subgraph(active, [type_of(result).contiguous() for result in results])
    with part.recording(), torch.no_grad():
        found = backward(*part.parameters)
    part.results = [gradient for gradient in found if gradient is not None]
    staged, args = stage("torchwick.custom_gradient", {"backward": part}, [*inputs, *results], lambda *_: (), ())
    if any(position >= len(inputs) + len(results) for position, _ in staged.behaviour.writes):
        raise Unsupported("the backward of a custom autograd function writes to a tensor from outside it")
    graph = staged.subgraphs["backward"]
    graph.grad_enabled = True  # it runs in its caller's grad mode, which is on for a double backward
    for node in graph.nodes:
        node.grad_enabled = True
    staged = Staged(staged.name, staged.subgraphs, staged.invoke, (), staged.behaviour)
    return tuple(CustomGradient(staged, [gradient is not None for gradient in found], len(results)).run(*args))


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
        with_history = dict(zip(map(id, op.results_in(args)), results)) | {id(x): x for x in args[: op.places.start]}
        read = [with_history.get(id(arg), arg) for arg in args[op.places.stop :]]
        ctx.op, ctx.numbers = op, [arg for arg in read if not isinstance(arg, torch.Tensor)]
        ctx.kinds = [(result.shape, result.dtype) for result in results]
        ctx.save_for_backward(*(arg for arg in read if isinstance(arg, torch.Tensor)))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        found: list[Any] = []
        if (arrived := next((grad for grad in grads if grad is not None), None)) is not None:
            dense = [
                arrived.new_zeros(shape, dtype=dtype) if grad is None else grad.contiguous()
                for grad, (shape, dtype) in zip(grads, ctx.kinds)
            ]
            computed = iter(ctx.op.backward(*dense, *ctx.saved_tensors, *ctx.numbers))
            found = [next(computed) if has_gradient else None for has_gradient in ctx.op.has_gradient]
        return None, *found, *[None] * (len(ctx.needs_input_grad) - 1 - len(found))
