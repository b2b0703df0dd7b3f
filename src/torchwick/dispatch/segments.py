"""Cuts autograd's graph into segments, each of which can stand behind one node.

A segment starts at every result, and at every node that two segments lead to. So no gradient is computed that eager
would not compute, one result can be differentiated with respect to another, and each frees only what it saved itself.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    exits: list[Edge] = field(default_factory=list)  # to inputs, and to the roots of other segments

    def pull(self, gradients: Mapping[int, torch.Tensor], create_graph: bool) -> Sequence[torch.Tensor | None]:
        """From the gradients of the root's results to those of the exits, with no way round through another exit."""
        blocks = [node.register_prehook(_withheld) for node in {node for node, _ in self.exits}]
        try:
            roots = tuple(GradientEdge(self.root, number) for number in gradients)
            exits = tuple(GradientEdge(*edge) for edge in self.exits)
            return torch_private.gradients(roots, tuple(gradients.values()), exits, create_graph, keep_graph=True)
        finally:
            for block in blocks:
                block.remove()


def _withheld(gradients: tuple[Any, ...]) -> tuple[None, ...]:
    return (None,) * len(gradients)


def edges_from(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def reachable(roots: Iterable[Any], is_end: Callable[[Any], bool] = lambda node: False) -> dict[Any, list[Edge]]:
    """Each node with its edges. An end is included, without them."""
    found: dict[Any, list[Edge]] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = [] if is_end(node) else edges_from(node)
            pending += [following for following, _ in found[node]]
    return found


def segments(roots: Sequence[Any], is_input: Callable[[Any], bool]) -> list[Segment]:
    """Each comes before those that it leads to. Graphs of one shape give their segments and exits in one order."""
    edges = reachable(roots, is_input)
    waiting = collections.Counter(node for leaving in edges.values() for node, _ in leaving)
    # What a branch or a loop gives a gradient to is known only when it runs, so it is a segment by itself.
    cuts = {*roots, *(n for node in filter(is_region, edges) for n in (node, *(n for n, _ in edges[node])))}
    owner: dict[Any, Segment] = {}
    found, ready = [], [node for node in dict.fromkeys(roots) if not waiting[node]]
    while ready:
        node = ready.pop()
        if node in cuts:
            owner[node] = Segment(node)
            found.append(owner[node])
        for following, _ in edges[node]:
            if owner.setdefault(following, owner[node]) is not owner[node]:
                cuts.add(following)
            waiting[following] -= 1
            if not waiting[following] and not is_input(following):
                ready.append(following)
    for node, leaving in edges.items():
        owner[node].exits += [edge for edge in leaving if edge[0] in cuts or is_input(edge[0])]
    for segment in found:
        segment.exits = list(dict.fromkeys(segment.exits))
    return found
