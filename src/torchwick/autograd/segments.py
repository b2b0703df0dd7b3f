"""Cuts autograd's graph into segments, each of which can stand behind one node.

A segment starts at every result, and at every node that two segments lead to. So no gradient is computed that eager
would not compute, one result can be differentiated with respect to another, and each frees only what it saved itself.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchwick.autograd.graph import (
    ALL_EXITS,
    Edge,
    edges_from,
    gradients_between,
    is_region,
    leaf_behind,
    reachable,
)


@dataclass(eq=False)
class Segment:
    root: Any
    exits: list[Edge] = field(default_factory=list)  # to leaves, to other segments, and those that are given
    nodes: list[Any] = field(default_factory=list)  # each before those that it leads to

    def pull(self, gradients: Mapping[int, torch.Tensor], create_graph: bool, wanted: int = ALL_EXITS) -> Sequence[Any]:
        """From the gradients of the root's results to those of the exits."""
        seeds = {(self.root, number): gradient for number, gradient in gradients.items()}
        return gradients_between(seeds, self.exits, create_graph, wanted)

    def leads_to(self) -> dict[Any, int]:
        """For each node, a bit for each exit that it leads to."""
        bits = {edge: 1 << number for number, edge in enumerate(self.exits)}
        found = dict[Any, int]()
        for node in reversed(self.nodes):
            found[node] = 0
            for edge in edges_from(node):
                found[node] |= bits[edge] if edge in bits else found[edge[0]]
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
    found = []
    ready = [node for node in dict.fromkeys(roots) if not waiting[node]]
    while ready:
        node = ready.pop()
        if node in cuts:
            owner[node] = Segment(node)
            found.append(owner[node])
        owner[node].nodes.append(node)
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
