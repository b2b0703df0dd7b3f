"""Cuts autograd's graph into segments, each of which can stand behind one node.

A segment starts at every result, and at every node that two segments lead to. So no gradient is computed that eager
would not compute, one result can be differentiated with respect to another, and each frees only what it saved itself.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from torchwick import torch_private
from torchwick.dispatch.differentiating import is_region

Edge = tuple[Any, int]  # a node of autograd's, and one of the results of its op


@dataclass(eq=False)
class Segment:
    root: Any
    exits: list[Edge] = field(default_factory=list)  # to leaves, to other segments, and those that are given

    def pull(self, gradients: Mapping[int, torch.Tensor], create_graph: bool) -> Sequence[torch.Tensor | None]:
        """From the gradients of the root's results to those of the exits, with no way round through another exit."""
        blocks = [node.register_prehook(functools.partial(_withheld, number)) for node, number in self.exits]
        try:
            roots = tuple(GradientEdge(self.root, number) for number in gradients)
            exits = tuple(GradientEdge(*edge) for edge in self.exits)
            return torch_private.gradients(roots, tuple(gradients.values()), exits, create_graph, keep_graph=True)
        finally:
            for block in blocks:
                block.remove()


def _withheld(number: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:number], None, *gradients[number + 1 :])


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


def segments(roots: Sequence[Any], given: Collection[Edge]) -> list[Segment]:
    """What lies beyond a leaf, or an edge that is `given`, is PyTorch's business.

    Each comes before those that it leads to. Graphs of one shape give their segments and exits in one order.
    """

    def is_end(edge: Edge) -> bool:
        return edge in given or leaf_behind(edge[0]) is not None

    edges = reachable(roots, is_end)
    inner = {node: [edge[0] for edge in leaving if not is_end(edge)] for node, leaving in edges.items()}
    waiting = collections.Counter(node for following in inner.values() for node in following)
    # What a branch or a loop gives a gradient to is known only when it runs, so it is a segment by itself.
    cuts = {*roots, *(cut for node in filter(is_region, inner) for cut in (node, *inner[node]))}
    owner: dict[Any, Segment] = {}
    found, ready = [], [node for node in dict.fromkeys(roots) if not waiting[node]]
    while ready:
        node = ready.pop()
        if node in cuts:
            owner[node] = Segment(node)
            found.append(owner[node])
        for following in inner[node]:
            if owner.setdefault(following, owner[node]) is not owner[node]:
                cuts.add(following)
            waiting[following] -= 1
            ready += [] if waiting[following] else [following]
    for node, leaving in edges.items():
        owner[node].exits += [edge for edge in leaving if edge[0] in cuts or is_end(edge)]
    for segment in found:
        segment.exits = list(dict.fromkeys(segment.exits))
    return found
