"""The gradient of a `while_loop`, as three more loops: to count its passes, to keep what each was given, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick.autograd.regions import OwnGradient, pullback
from torchwick.control_flow.scan_gradient import Gradients
from torchwick.dispatch import dispatcher
from torchwick.dispatch.handler import Args
from torchwick.dispatch.subgraphs import Subgraph
from torchwick.ir.regions import WhileLoop
from torchwick.ir.sizes import typical
from torchwick.ir.symint import for_torch
from torchwick.ops.table import aten

_MOST_ELEMENTS = 200_000  # that the ops of a pass read. Beyond that, running it so often costs more than Python does.
_EXAMPLE_LENGTH = 16


class Operators(NamedTuple):
    cond: Callable[..., Any]
    while_loop: Callable[..., Any]
    scan: Callable[..., Any]


def while_gradients(
    operators: Operators, loop: WhileLoop, runners: Sequence[Any], args: Args, wanted: Sequence[int], grads: Gradients
) -> OwnGradient | None:
    """`wanted` are the operands that take gradients in any pass. If it gives None, it has recorded nothing."""
    active = dispatcher.innermost()
    assert active is not None
    tracing = active.route.tracing
    work = sum(typical(value.type.numel) for node in loop.body.nodes for value in node.inputs)
    if tracing is None or tracing.is_subgraph or work > _MOST_ELEMENTS:
        return None
    test, body = runners
    start, others = args[: loop.carried], args[loop.carried :]

    def back(state: Gradients, given: Args) -> Gradients:
        """The state has the gradients of the carried tensors, and the totals so far for the other operands."""
        seeds = {place: grad for place, grad in state.items() if place < loop.carried}
        found = zip(wanted, pullback(body, list(wanted), (*given, *others), seeds, False)[0])
        totals = {place: total for place, total in state.items() if place not in seeds}
        return totals | {at: totals[at] + grad if at in totals else grad for at, grad in found if grad is not None}

    # No zeros stand in for the gradient of a carried tensor. So all passes before the last must get the same ones.
    with Subgraph(active).recording():
        after_more = back(after_one := back(grads, start), start)
    if any(place < loop.carried for place in after_one.keys() ^ after_more.keys()):
        return None

    def filled(state: Gradients, places: Any) -> Gradients:
        return {at: (state[at] if at in state else torch.zeros_like(args[at])).contiguous() for at in sorted(places)}

    def through_the_passes() -> Gradients:
        length = tracing.scope.symbol(_EXAMPLE_LENGTH, low=2)
        tracing.inner_symbols.add(length)
        assert active.route.tracing is not None
        active.route.tracing.record(aten._local_scalar_dense.default, (passes.clamp(min=2),), length)
        steps = torch.arange(for_torch(length))
        histories = operators.scan(lambda carry, _: (tuple(body(*carry, *others)), carry), tuple(start), steps)[1]

        def step_back(left: Tensor, state: Gradients) -> tuple[Tensor, Gradients]:
            given = tuple(history.index_select(0, left - 1)[0] for history in histories)
            return left - 1, filled(back(state, given), after_more)

        state = operators.while_loop(lambda left, _: left > 0, step_back, step_back(passes, grads))[1]
        return filled(state, places)

    places = {*grads, *after_more}
    passes, *_ = operators.while_loop(
        lambda _, *carried: test(*carried, *others)[0],
        lambda count, *carried: (count + 1, *body(*carried, *others)),
        (torch.zeros((), dtype=torch.int64), *start),
    )
    found = operators.cond(passes > 0, through_the_passes, lambda: filled(grads, places))
    uses = {place: [place in state for state in (grads, after_one, after_more)] for place in places}
    return OwnGradient(
        found, {at: all(use) or torch.tensor(use)[passes.clamp(max=2)[None]][0] for at, use in uses.items()}
    )
