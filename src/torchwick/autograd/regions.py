"""Gradients of control flow, for when autograd runs while a graph is captured.

The backward of a branch is another branch, which rematerialises. That of a loop is more loops if all its passes do the
same, and otherwise runs on PyTorch's autograd.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from torchwick.autograd.graph import edge_of, is_region, is_spent_by_use, reachable, rerouted
from torchwick.dispatch import dispatcher, hooks, schema
from torchwick.dispatch.handler import Args
from torchwick.dispatch.tracing import Tracing
from torchwick.dispatch.tracking import is_control_flow, tracked_results
from torchwick.errors import Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import Regions
from torchwick.ir.types import TensorType
from torchwick.ops import primitives
from torchwick.ops.table import aten

Pull = Callable[[Callable[..., Any]], Callable[..., tuple[torch.Tensor, ...]]]
Backward = Callable[[Any, Pull, Args, Args], Any]

_FLAGS_IN_A_NUMBER = 60


class OwnGradient(NamedTuple):
    """Both are by the place of an operand."""

    found: dict[int, torch.Tensor]
    uses: dict[int, Any]  # whether eager gives that gradient: True, or a tensor that says


def call_region(region: schema.TypedOp, args: Args, backward: Backward | None = None) -> tuple[Any, ...]:
    """Sends a region down the active route. `backward` may build its gradient out of the pullbacks of its parts."""
    active = dispatcher.innermost()
    assert active is not None
    return tuple(active.call(region, *args)) if active.route.keeps_composites else as_one_node(region, args, backward)


def as_one_node(region: schema.TypedOp, args: Args, backward: Backward | None = None) -> tuple[Any, ...]:
    """Runs or records a region, so that autograd sees it as one op."""
    if not primitives.needs_autograd(args):
        return tuple(_call(region, args))
    state = primitives.random_state() if region.behaviour.is_random else None
    return tuple(RegionFunction.apply(region, backward, state, *args))  # type: ignore[no-untyped-call]


def _call(op: primitives.PrimitiveOp, args: Args) -> Any:
    active = dispatcher.innermost()
    return active.call(op, *args) if active else op.run(*args)


def call_in_forward(op: primitives.PrimitiveOp, args: Args) -> Any:
    """For the `forward` of a function. A recorded node must have gradients on, for a replay to be differentiable."""
    with torch.set_grad_enabled(dispatcher.innermost() is not None):
        return _call(op, args)


def _untracked(region: schema.TypedOp, args: Args) -> list[int]:
    """The places of the results that take no gradient on any run."""
    if not is_control_flow(region):
        return []
    states = tracked_results(region, [isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args])
    return [place for place, state in enumerate(states) if state is False]


def behind_one_node(region: schema.TypedOp, args: Args) -> tuple[Any, ...]:
    """Like `as_one_node`, on real tensors. Nothing is run again: the node hides the graph that eager would build."""
    if not primitives.needs_autograd(args):
        return tuple(_call(region, args))
    tracked = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    inner = region.run(*args)
    results = rerouted(inner, list(map(edge_of, tracked)), tracked, _untracked(region, args))
    node: Any = next((result.grad_fn for result in results if result.grad_fn), None)
    if node is not None:
        node.region = region
    return results


class RegionFunction(hooks.SelfRecording):
    """A graph must give every operand a gradient, so one that the run did not use gets zeros.

    Whoever can turn those back into None sets `reports_use` on the node, and finds a flag for each edge in its `used`.
    Or it names the `decisive` edges as well: the graph then assumes that their flags are as they were when captured.
    """

    @staticmethod
    def forward(ctx: Any, region: schema.TypedOp, backward: Any, state: Any, *args: Any) -> Any:
        ctx.region = region
        ctx.backward_of_parts = backward
        ctx.state = state
        ctx.reports_use = False
        ctx.numbers = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, torch.Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)
        ctx.decisive = set()
        ctx.saves = True  # until its backward has shown that eager saves nothing
        results = tuple(call_in_forward(region, args))
        ctx.mark_non_differentiable(*(results[place] for place in _untracked(region, args)))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if not (arrived := [place for place, grad in enumerate(grads) if grad is not None]):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.region.behaviour.writes:
            cause = "gradients cannot be captured through a branch or a loop that writes to a tensor from outside it"
            raise Unsupported(cause, "Return the new value instead.").for_user()
        args = tuple(number if tensor is None else tensor for tensor, number in zip(ctx.saved_tensors, ctx.numbers))
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        grads = tuple(grads[place] for place in arrived)
        is_recorded = dispatcher.innermost() is not None
        has_own = is_recorded and not torch.is_grad_enabled() and getattr(ctx.region, "has_own_gradient", False)
        if has_own and (own := ctx.region.gradients(args, wanted, dict(zip(arrived, grads)))):
            uses = [own.uses.get(position, False) for position in wanted]
            ctx.used = _as_flags(uses) if ctx.reports_use else None
            open_edges = {edge for edge, use in enumerate(uses) if type(use) is not bool}
            return _by_position(ctx, wanted, list(map(own.found.get, wanted)), open_edges)
        saves = list[bool]()
        doubtful = set[int]()

        def pull(function: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
            def pulled(*given: Any) -> tuple[Any, ...]:
                reports = is_recorded and ctx.reports_use
                seeds = dict(zip(arrived, given[len(args) :]))
                found, uses, has_saved = pullback(function, wanted, given[: len(args)], seeds, reports)
                if not is_recorded:
                    return found
                saves.append(has_saved)
                doubtful.update(edge for edge, use in enumerate(uses) if use is not True)
                flags = [_as_flags(uses)] if reports else []
                filled = (torch.zeros_like(given[p]) if grad is None else grad for p, grad in zip(wanted, found))
                return *(grad.contiguous() for grad in filled), *flags

            return pulled

        if ctx.backward_of_parts is not None:
            with _drawing_from(ctx.state):
                found = ctx.backward_of_parts(ctx.region, pull, args, grads)
            ctx.saves = not ctx.reports_use or any(saves)
        else:
            doubtful.update(range(len(wanted)))
            found = RegionGradient(ctx.region, pull(ctx.region.run), wanted, ctx.reports_use)(ctx.state, *args, *grads)
        ctx.used = found[-1] if ctx.reports_use else None
        return _by_position(ctx, wanted, found, doubtful)


def _by_position(ctx: Any, wanted: list[int], found: Sequence[Any], doubtful: set[int]) -> tuple[Any, ...]:
    """What `backward` returns. The `doubtful` edges may have got a filler."""
    gradients = dict(zip(wanted, found))
    for edge in _unused(ctx.used, sorted(doubtful & ctx.decisive)):
        del gradients[wanted[edge]]
    return None, None, None, *map(gradients.get, range(len(ctx.numbers)))


def _unused(flags: torch.Tensor, edges: list[int]) -> Iterator[int]:
    """Reads many flags as one number, since a capture pays for each read."""
    for start in range(0, len(edges), _FLAGS_IN_A_NUMBER):
        part = edges[start : start + _FLAGS_IN_A_NUMBER]
        bits = int(torch.stack([flags[edge].long() * 2**place for place, edge in enumerate(part)]).sum().item())
        yield from (edge for place, edge in enumerate(part) if not bits >> place & 1)


def _as_flags(uses: list[Any]) -> torch.Tensor:
    if all(type(use) is bool for use in uses):
        return torch.tensor(uses)
    return torch.stack([torch.full((), use) if type(use) is bool else use for use in uses])


def pullback(
    function: Callable[..., Any], wanted: list[int], args: Args, grads: dict[int, Any], reports: bool
) -> tuple[tuple[Any, ...], list[Any], bool]:
    """Runs the function again, and differentiates the results that `grads` has a place for.

    If it `reports`, it also says whether each gradient is eager's or a filler, and whether eager saves any tensor.
    """
    create_graph = torch.is_grad_enabled()
    given = list(args)
    with torch.enable_grad():
        for position in wanted:
            arg = args[position]
            given[position] = aten.alias(arg) if arg.requires_grad else arg.detach().requires_grad_()
        pairs = [(result, grads[place]) for place, result in enumerate(function(*given)) if place in grads]
        results, seeds = tuple(zip(*(pair for pair in pairs if pair[0].requires_grad))) or ((), ())
        inputs = tuple(given[position] for position in wanted)
        ends = [get_gradient_edge(tensor).node for tensor in inputs] if reports else []
        roots = {get_gradient_edge(result).node for result in results} if reports else set()
    callers = _callers(roots, set(ends))
    for region in filter(is_region, callers):
        region.reports_use = True
    saves = any(is_spent_by_use(node) for node in callers if not is_region(node))
    with autograd_graphs_kept() if create_graph else contextlib.nullcontext():
        found = torch_private.gradients(results, seeds, inputs, create_graph) if results else (None,) * len(wanted)
    saves = saves or any(region.saves for region in filter(is_region, callers))

    @functools.cache
    def use(node: Any) -> Any:
        ways = [_both(use(caller), caller.used[edge] if is_region(caller) else True) for caller, edge in callers[node]]
        return True if node in roots or any(way is True for way in ways) else functools.reduce(torch.logical_or, ways)

    return found, [grad is not None and (not reports or use(ends[at])) for at, grad in enumerate(found)], saves


@contextlib.contextmanager
def autograd_graphs_kept(tracing: Tracing | None = None) -> Iterator[None]:
    """Around a pass with `create_graph`. Autograd saves a result with `detach`, and then restores its node unseen.
    A replay needs that node."""
    active = dispatcher.innermost()
    tracing = tracing or (active.route.tracing if active else None)
    nodes = tracing.graph.nodes if tracing else []
    start = len(nodes)
    yield
    recorded = set(nodes[start:])
    for node in nodes[start:]:
        source = node.args[0].node if node.op is aten.detach.default else None
        if source is not None and source.op is aten.detach.default and source not in recorded:
            node.op = aten.alias.default
            node.args = source.args
        elif source is not None and source.op is aten.alias.default and source in recorded:
            node.op = aten.alias.default


def _both(first: Any, second: Any) -> Any:
    return second if first is True else first if second is True else first & second


def _callers(roots: set[Any], ends: set[Any]) -> dict[Any, list[tuple[Any, int]]]:
    """For each node of autograd's, those that lead to it, each with the number of its edge."""
    callers: dict[Any, list[tuple[Any, int]]] = {root: [] for root in roots}
    for node, edges in reachable(roots - ends, lambda edge: edge[0] in ends).items():
        for number, (following, _) in enumerate(edges):
            callers.setdefault(following, []).append((node, number))
    return callers


class RegionGradient(schema.TypedOp):
    """The gradient of a loop, as one op that runs it again. Its first argument is the random state to do that in."""

    def __init__(self, region: Any, pulled: Callable[..., Any], wanted: list[int], has_flags: bool) -> None:
        def run(state: torch.Tensor | None, *args: Any) -> Any:
            with _drawing_from(state):
                return pulled(*args)

        def type_rule(args: Args) -> tuple[TensorType, ...]:
            flags = [TensorType.dense(torch.bool, [len(wanted)])] if has_flags else []
            return *(args[1 + position].contiguous() for position in wanted), *flags

        super().__init__(run, f"{region.name}_backward", type_rule, schema.Behaviour())
        self.regions = Regions(region.regions.graphs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_region(self, args) if dispatcher.innermost() else self.run(*args)


@contextlib.contextmanager
def _drawing_from(state: torch.Tensor | None) -> Iterator[None]:
    """Through primitives, so that it holds in a graph too."""
    present = None if state is None else primitives.random_state()
    try:
        if state is not None:
            primitives.set_random_state(state)
        yield
    finally:
        if present is not None:
            primitives.set_random_state(present)
