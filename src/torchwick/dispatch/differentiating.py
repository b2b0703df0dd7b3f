"""Gradients of control flow, for when autograd runs while a graph is captured.

The backward of a branch is another branch, which recomputes. That of a loop runs on PyTorch's autograd.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from torchwick import torch_private
from torchwick.dispatch import dispatcher, schema
from torchwick.dispatch.dispatcher import Args
from torchwick.errors import Unsupported
from torchwick.ir.types import TensorType
from torchwick.ops import own
from torchwick.ops.table import aten

Pull = Callable[[Callable[..., Any]], Callable[..., tuple[torch.Tensor, ...]]]
Backward = Callable[[Any, Pull, Args, Args], Any]

_FLAGS_IN_A_NUMBER = 60


def call_region(region: schema.Region, args: Args, backward: Backward | None = None) -> tuple[Any, ...]:
    """Sends a region down the active route. `backward` may build its gradient out of the pullbacks of its parts."""
    active = dispatcher.innermost()
    assert active is not None
    return tuple(active.call(region, *args)) if active.route.keeps_composites else as_one_node(region, args, backward)


def as_one_node(region: schema.Region, args: Args, backward: Backward | None = None) -> tuple[Any, ...]:
    """Runs or records a region, so that autograd sees it as one op."""
    if not own.needs_autograd(args):
        return _call(region, args)
    state = own.random_state() if region.behaviour.is_random else None
    return tuple(RegionFunction.apply(region, backward, state, *args))  # type: ignore[no-untyped-call]


def _call(region: schema.Region, args: Args) -> tuple[Any, ...]:
    active = dispatcher.innermost()
    return tuple(active.call(region, *args) if active else region.run(*args))


def is_region(node: Any) -> bool:
    """For a node of autograd's."""
    return hasattr(node, "region")


class RegionFunction(torch.autograd.Function):
    """A graph must give every operand a gradient, so one that the run did not use gets zeros.

    Whoever can turn those back into None sets `reports_use` on the node, and finds a flag for each edge in its `used`.
    Or it names the `decisive` edges as well: the graph then assumes that their flags are as they were when captured.
    """

    @staticmethod
    def forward(ctx: Any, region: schema.Region, backward: Any, state: Any, *args: Any) -> Any:
        ctx.region, ctx.backward_of_parts, ctx.state, ctx.reports_use = region, backward, state, False
        ctx.numbers = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, torch.Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)
        ctx.decisive = set()
        with torch.set_grad_enabled(dispatcher.innermost() is not None):  # which is what the node must record
            results = _call(region, args)
        ctx.kinds = [(result.shape, result.dtype) if _is_continuous(result) else None for result in results]
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if (arrived := next((grad for grad in grads if grad is not None), None)) is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.region.behaviour.writes:
            cause = "gradients cannot be captured through a branch or a loop that writes to a tensor from outside it"
            raise Unsupported(cause, "Return the new value instead.").for_user()
        args = tuple(number if tensor is None else tensor for tensor, number in zip(ctx.saved_tensors, ctx.numbers))
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        grads = tuple(
            arrived.new_zeros(kind[0], dtype=kind[1]) if grad is None else grad
            for grad, kind in zip(grads, ctx.kinds)
            if kind
        )
        is_recorded, doubtful = dispatcher.innermost() is not None, set[int]()

        def pull(function: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
            def pulled(*given: Any) -> tuple[Any, ...]:
                reports = is_recorded and ctx.reports_use
                found, uses = _pullback(function, wanted, given[: len(args)], given[len(args) :], reports)
                if not is_recorded:
                    return found
                doubtful.update(edge for edge, use in enumerate(uses) if use is not True)
                flags = [_as_flags(uses)] if reports else []
                filled = (torch.zeros_like(given[p]) if grad is None else grad for p, grad in zip(wanted, found))
                return *(grad.contiguous() for grad in filled), *flags

            return pulled

        if ctx.backward_of_parts is not None:
            with _drawing_from(ctx.state):
                found = ctx.backward_of_parts(ctx.region, pull, args, grads)
        else:
            doubtful.update(range(len(wanted)))
            found = Pullback(ctx.region, pull(ctx.region.run), wanted, ctx.reports_use)(ctx.state, *args, *grads)
        ctx.used = found[-1] if ctx.reports_use else None
        by_position = dict(zip(wanted, found))
        for edge in _unused(ctx.used, sorted(doubtful & ctx.decisive)):
            del by_position[wanted[edge]]
        return None, None, None, *(by_position.get(position) for position in range(len(args)))


def _unused(flags: torch.Tensor, edges: list[int]) -> Iterator[int]:
    """Reads many flags as one number, since a capture pays for each read."""
    for start in range(0, len(edges), _FLAGS_IN_A_NUMBER):
        part = edges[start : start + _FLAGS_IN_A_NUMBER]
        bits = int(torch.stack([flags[edge].long() * 2**place for place, edge in enumerate(part)]).sum().item())
        yield from (edge for place, edge in enumerate(part) if not bits >> place & 1)


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _as_flags(uses: list[Any]) -> torch.Tensor:
    if all(type(use) is bool for use in uses):
        return torch.tensor(uses)
    return torch.stack([torch.full((), use) if type(use) is bool else use for use in uses])


def _pullback(
    function: Callable[..., Any], wanted: list[int], args: Args, grads: Args, reports: bool
) -> tuple[tuple[Any, ...], list[Any]]:
    """Runs the function again, and differentiates it. Also says whether each gradient is eager's, or a filler."""
    keeps_history, given = torch.is_grad_enabled(), list(args)
    with torch.enable_grad():
        for position in wanted:
            arg = args[position]
            given[position] = aten.alias(arg) if arg.requires_grad else arg.detach().requires_grad_()
        pairs = zip(filter(_is_continuous, function(*given)), grads)
        results, seeds = tuple(zip(*(pair for pair in pairs if pair[0].requires_grad))) or ((), ())
        inputs = tuple(given[position] for position in wanted)
        ends = [get_gradient_edge(tensor).node for tensor in inputs] if reports else []
        roots = {get_gradient_edge(result).node for result in results} if reports else set()
    callers = _callers(roots, set(ends))
    for region in filter(is_region, callers):
        region.reports_use = True
    found = torch_private.gradients(results, seeds, inputs, keeps_history) if results else (None,) * len(wanted)

    @functools.cache
    def use(node: Any) -> Any:
        ways = [_both(use(caller), caller.used[edge] if is_region(caller) else True) for caller, edge in callers[node]]
        return True if node in roots or any(way is True for way in ways) else functools.reduce(torch.logical_or, ways)

    return found, [grad is not None and (not reports or use(ends[place])) for place, grad in enumerate(found)]


def _both(first: Any, second: Any) -> Any:
    return second if first is True else first if second is True else first & second


def _callers(roots: set[Any], ends: set[Any]) -> dict[Any, list[tuple[Any, int]]]:
    """For each node of autograd's, those that lead to it, each with the number of its edge."""
    callers: dict[Any, list[tuple[Any, int]]] = {root: [] for root in roots}
    pending = list(roots - ends)
    while pending:
        node = pending.pop()
        for edge, following in enumerate(part for part, _ in node.next_functions if part is not None):
            pending += [] if following in callers or following in ends else [following]
            callers.setdefault(following, []).append((node, edge))
    return callers


class Pullback(schema.Region):
    """The gradient of a region, as one op that recomputes it. Its first argument is the random state to do that in."""

    def __init__(self, region: schema.Region, pulled: Callable[..., Any], wanted: list[int], has_flags: bool) -> None:
        def run(state: torch.Tensor | None, *args: Any) -> Any:
            with _drawing_from(state):
                return pulled(*args)

        super().__init__(run, f"{region.name}_backward")
        self.subgraphs, self.behaviour = region.subgraphs, schema.Behaviour()
        flags = [TensorType.dense(torch.bool, [len(wanted)])] if has_flags else []
        self.types = lambda args: (*(args[1 + position].contiguous() for position in wanted), *flags)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_region(self, args) if dispatcher.innermost() else self.run(*args)


@contextlib.contextmanager
def _drawing_from(state: torch.Tensor | None) -> Iterator[None]:
    """Through ops of our own, so that it holds in a graph too."""
    present = None if state is None else own.random_state()
    try:
        if state is not None:
            own.set_random_state(state)
        yield
    finally:
        if present is not None:
            own.set_random_state(present)
