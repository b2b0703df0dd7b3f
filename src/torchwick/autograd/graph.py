"""Walks the graph that PyTorch's autograd builds, and differentiates parts of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from torchwick.host import torch_private

Edge = tuple[Any, int]  # a node of autograd's, and one of the results of its op
ALL_EXITS = -1  # a set of exits has a bit for each


def edge_of(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def leaf_behind(node: Any) -> Any:
    """The tensor that this node gathers the gradient of; None if it is any other kind of node."""
    return getattr(node, "variable", None) if type(node).__name__ == "AccumulateGrad" else None


def edges_from(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def reachable(roots: Iterable[Any], is_end: Callable[[Edge], bool] = lambda edge: False) -> dict[Any, list[Edge]]:
    """Each node with its edges. An edge that is an end is not followed."""
    found: dict[Any, list[Edge]] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = edges_from(node)
            pending += [edge[0] for edge in found[node] if not is_end(edge)]
    return found


def is_region(node: Any) -> bool:
    """Whether the node stands for a branch or a loop."""
    return hasattr(node, "region")


def saved_by(node: Any) -> list[torch.Tensor]:
    return [slot.data for slot in torch_private.saved_slots(node) if slot.data is not None]


def is_spent_by_use(node: Any) -> bool:
    """Whether a second backward pass through the node needs `retain_graph`."""
    if is_region(node):
        return bool(node.saves)
    return type(node).__name__ == "CopySlices" or bool(saved_by(node))


def gradients_between(
    seeds: Mapping[Edge, torch.Tensor], exits: Sequence[Edge], create_graph: bool, wanted: int = ALL_EXITS
) -> Sequence[torch.Tensor | None]:
    """The gradient at each exit that is `wanted`, with no way round through another exit."""
    blocks = [node.register_prehook(functools.partial(_withheld, number)) for node, number in exits]
    try:
        chosen = [edge for number, edge in enumerate(exits) if wanted >> number & 1]
        roots, ends = (tuple(GradientEdge(*edge) for edge in edges) for edges in (seeds, chosen))
        found = torch_private.gradients(roots, tuple(seeds.values()), ends, create_graph, True) if ends else ()
        return list(map(dict(zip(chosen, found)).get, exits))
    finally:
        for block in blocks:
            block.remove()


def _withheld(number: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:number], None, *gradients[number + 1 :])


def rerouted(
    inner: Sequence[torch.Tensor], exits: Sequence[Edge], sources: Sequence[torch.Tensor], untracked: Sequence[int] = ()
) -> tuple[torch.Tensor, ...]:
    """The `inner` tensors behind one node. What their own graph brings to each exit goes on into that source."""
    return tuple(_Rerouted.apply((inner, exits, untracked), *sources))  # type: ignore[no-untyped-call]


class _Rerouted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Any, *sources: torch.Tensor) -> Any:
        ctx.inner, ctx.exits, untracked = state
        ctx.starts = [edge_of(tensor) if tensor.grad_fn else None for tensor in ctx.inner]
        results = tuple(tensor.detach() for tensor in ctx.inner)
        ctx.mark_non_differentiable(*(results[place] for place in untracked))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        seeds: dict[Edge, torch.Tensor] = {}
        for start, grad in zip(ctx.starts, grads):
            if start is not None and grad is not None:
                seeds[start] = seeds[start] + grad if start in seeds else grad
        exits = list(dict.fromkeys(ctx.exits))
        found = dict(zip(exits, gradients_between(seeds, exits, torch.is_grad_enabled()) if seeds else ()))
        return None, *(found.pop(exit, None) for exit in ctx.exits)
