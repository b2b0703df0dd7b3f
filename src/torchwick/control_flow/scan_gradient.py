"""The gradient of a scan, as two more: one that keeps what each step was given, and one that goes back through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchwick.autograd.regions import pullback
from torchwick.dispatch import dispatcher
from torchwick.dispatch.handler import Args
from torchwick.ir.regions import Scan
from torchwick.ir.sizes import typical
from torchwick.ops.table import aten

Gradients = dict[int, Tensor]  # by the place of an operand or a result. One that got none is absent.

_SHORTEST = 2  # a scan over fewer steps would cost a compile of its own


def scan_gradients(
    scan: Callable[..., Any], loop: Scan, step: Callable[..., Any], args: Args, wanted: Sequence[int], grads: Gradients
) -> Gradients:
    """`wanted` are the operands that take gradients in any step.

    No zeros stand in for a gradient that did not arrive. So the last steps are done one by one, until each further
    step would get gradients for the same carried tensors.
    """
    carried, parameters = loop.carried, loop.parameters
    sequences, others = args[carried:parameters], args[parameters:]

    def keeping(carry: Args, items: Args) -> Any:
        return tuple(step(*carry, *items, *others)[:carried]), carry

    def back(state: Gradients, given: Args, of_items: Gradients, may_put_off: bool = False) -> tuple[Gradients, Any]:
        """The state has the gradients of the carried tensors, and the totals so far for the other operands."""
        seeds = {place: grad for place, grad in state.items() if place < carried} | of_items
        found = pullback(step, list(wanted), (*given, *others), seeds, False)[0]
        new = {place: grad for place, grad in zip(wanted, found) if grad is not None}
        products = {place: _factors_of(grad) for place, grad in new.items() if may_put_off and place >= parameters}
        put_off = {place: factors for place, factors in products.items() if factors}
        new = {place: grad for place, grad in new.items() if place not in put_off}
        totals = {place: total for place, total in state.items() if place >= parameters}
        totals |= {place: totals[place] + grad if place in totals else grad for place, grad in new.items()}
        items = {place: totals.pop(place) for place in range(carried, parameters) if place in totals}
        return dict(sorted(totals.items())), items | put_off

    histories = *scan(keeping, tuple(args[:carried]), tuple(sequences))[1], *sequences
    of_stacks = {place: grad for place, grad in grads.items() if place >= carried}
    state = {place: grad for place, grad in grads.items() if place < carried}
    parts: list[tuple[Any, Gradients]] = []  # last to first: a count of steps, and the gradients of their items
    left = sequences[0].shape[0]
    is_steady = False
    while left > 0 and not (is_steady and left >= _SHORTEST):
        left -= 1
        earlier, items = back(state, _at(histories, left), dict(zip(of_stacks, _at(of_stacks.values(), left))))
        is_steady = earlier.keys() == state.keys()
        state = earlier
        parts.append((1, {place: grad.unsqueeze(0) for place, grad in items.items()}))
    if left > 0:
        rest = _backwards(histories, left), dict(zip(of_stacks, _backwards(of_stacks.values(), left)))
        state, items = scan(lambda state, given: back(state, given[0], given[1], True), state, rest)
        for place in [place for place in items if place >= parameters]:
            first, second = items.pop(place)
            state[place] = state[place] + first.flatten(0, 1).T @ second.flatten(0, 1)
        parts.append((left, {place: grad.flip(0) for place, grad in items.items()}))
    for place in {place for _, items in parts for place in items}:
        zeros = torch.zeros_like(args[place], memory_format=torch.contiguous_format)
        state[place] = torch.cat([items.get(place, zeros[:count]) for count, items in reversed(parts)])
    return {place: grad.contiguous() for place, grad in state.items()}


def _factors_of(gradient: Tensor) -> tuple[Tensor, Tensor] | None:
    """If it is `first.T @ second` over a few rows, as a weight's is. One product can then serve all the steps."""
    active = dispatcher.innermost()
    assert active is not None
    tracing = active.route.tracing
    node = tracing.value_of(gradient).node if tracing else None
    is_transposed = False
    while node is not None and node.op is aten.t.default:
        node, is_transposed = node.args[0].node, not is_transposed
    if tracing is None or node is None or node.op is not aten.mm.default:
        return None
    left, right = map(tracing.fake_of, node.args)
    if sum(typical(value.type.numel) for value in node.inputs) > typical(node.result.type.numel):
        return None
    return (right, left.T) if is_transposed else (left.T, right)


def _at(sequences: Any, position: Any) -> tuple[Tensor, ...]:
    return tuple(sequence.select(0, position) for sequence in sequences)


def _backwards(sequences: Any, count: Any) -> tuple[Tensor, ...]:
    return tuple(sequence.narrow(0, 0, count).flip(0) for sequence in sequences)
