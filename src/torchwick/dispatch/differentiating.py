"""Gradients of control flow, for when autograd runs while a graph is captured.

A replayed graph needs none of this: it runs the branch that is taken, and autograd sees its ops.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchwick import torch_private
from torchwick.dispatch import dispatcher, schema
from torchwick.dispatch.dispatcher import Args
from torchwick.errors import Unsupported
from torchwick.ops import own
from torchwick.ops.table import aten

Pull = Callable[[Callable[..., Any]], Callable[..., tuple[torch.Tensor, ...]]]
Backward = Callable[[Any, Pull, Args, Args], Any]


def call_region(region: schema.Region, args: Args, backward: Backward | None = None) -> tuple[Any, ...]:
    """Sends a region down the active route. `backward` may build its gradient out of the pullbacks of its parts."""
    active = dispatcher.innermost()
    assert active is not None
    if active.route.keeps_composites or not own.needs_autograd(args):
        return tuple(active.call(region, *args))
    state = own.random_state() if region.behaviour.is_random else None
    return tuple(RegionFunction.apply(region, backward, state, *args))  # type: ignore[no-untyped-call]


class RegionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: schema.Region, backward: Any, state: Any, *args: Any) -> Any:
        active = dispatcher.innermost()
        assert active is not None
        ctx.region, ctx.backward_of_parts, ctx.state = region, backward, state
        ctx.numbers = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, torch.Tensor) else None for arg in args))
        with torch.enable_grad():  # which is what the node must record
            return tuple(active.call(region, *args))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if ctx.region.behaviour.writes:
            cause = "gradients cannot be captured through a branch or a loop that writes to a tensor from outside it"
            raise Unsupported(cause, "Return the new value instead.").for_user()
        args = tuple(number if tensor is None else tensor for tensor, number in zip(ctx.saved_tensors, ctx.numbers))
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        grads = tuple(grad for grad in grads if grad is not None and _is_continuous(grad))

        def pull(function: Callable[..., Any]) -> Callable[..., tuple[torch.Tensor, ...]]:
            return lambda *given: _pullback(function, wanted, given[: len(args)], given[len(args) :])

        if ctx.backward_of_parts is not None and ctx.state is None:
            found = ctx.backward_of_parts(ctx.region, pull, args, grads)
        else:
            found = Pullback(ctx.region, pull(ctx.region.run), wanted)(ctx.state, *args, *grads)
        by_position = dict(zip(wanted, found))
        return None, None, None, *(by_position.get(position) for position in range(len(args)))


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _pullback(function: Callable[..., Any], wanted: list[int], args: Args, grads: Args) -> tuple[torch.Tensor, ...]:
    """Runs the function again, and differentiates it. Each gradient is contiguous."""
    keeps_history, given = torch.is_grad_enabled(), list(args)
    with torch.enable_grad():
        for position in wanted:
            arg = args[position]
            given[position] = aten.alias(arg) if arg.requires_grad else arg.detach().requires_grad_()
        results = filter(_is_continuous, function(*given))
        pairs = [(result, grad) for result, grad in zip(results, grads) if result.requires_grad]
    found: Sequence[Any] = [None] * len(wanted)
    if pairs:
        results, grads = zip(*pairs)  # type: ignore[assignment]
        inputs = tuple(given[position] for position in wanted)
        found = torch_private.gradients(results, grads, inputs, keeps_history)
    return tuple(torch.zeros_like(args[p]).contiguous() if g is None else g.contiguous() for p, g in zip(wanted, found))


class Pullback(schema.Region):
    """The gradient of a region, as one op that recomputes it. Its first argument is the random state to do that in."""

    def __init__(self, region: schema.Region, pulled: Callable[..., Any], wanted: list[int]) -> None:
        def run(state: torch.Tensor | None, *args: Any) -> Any:
            with _drawing_from(state):
                return pulled(*args)

        super().__init__(run, f"{region.name}_backward")
        self.subgraphs, self.behaviour = region.subgraphs, schema.Behaviour()
        self.types = lambda args: tuple(args[1 + position].contiguous() for position in wanted)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_region(self, args) if dispatcher.innermost() else self.run(*args)


@contextlib.contextmanager
def _drawing_from(state: torch.Tensor | None) -> Iterator[None]:
    with torch.random.fork_rng([], enabled=state is not None):
        if state is not None:
            torch.set_rng_state(state)
        yield
