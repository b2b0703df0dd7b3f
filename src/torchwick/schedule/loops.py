"""Makes one pass of a loop into a partition whose every result has a buffer of its own, if it can be one."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch

from torchwick.ir.graph import Graph, Node, Value
from torchwick.ir.sizes import known_equal
from torchwick.ops.table import aten
from torchwick.schedule.partition import WRITES, Partition, split_graph
from torchwick.schedule.views import Roots, find_roots


class Pass(NamedTuple):
    graph: Graph
    partition: Partition
    roots: Roots
    hands_on: bool  # some carried tensor takes the place of another

    @property
    def outputs(self) -> list[Value]:
        return self.graph.outputs


def plan_pass(graph: Graph, carried: int, is_scan: bool) -> Pass | None:
    """The first outputs take the place of the first inputs. The rest are a scan's items, or else the next test."""
    if not all(isinstance(value, Value) for value in graph.outputs):
        return None
    if not is_scan and graph.outputs[-1].type.dtype != torch.bool:
        return None
    roots = find_roots(graph)
    sources = [roots[value] for value in graph.outputs[:carried]]
    if len(set(sources)) < carried or not {*graph.inputs[carried:], *graph.constants}.isdisjoint(sources):
        return None  # the results would share memory
    if any(_goes_round(value, dict(zip(graph.inputs, sources))) for value in graph.inputs[:carried]):
        return None
    nodes = list(graph.nodes)
    outputs: list[Value] = []
    hands_on = False
    for place, value in enumerate(graph.outputs):
        wanted = graph.inputs[place].type if place < carried else value.type.contiguous()
        is_own = roots[value] is value and value.node is not None and value not in outputs
        stays = place < carried and value is graph.inputs[place]
        if not stays and not (is_own and known_equal(value.type, wanted)):
            if place < carried and roots[value] is graph.inputs[place]:
                return None  # a view, which each pass takes of the last
            hands_on |= place < carried and roots[value].node is None
            options = {} if place < carried else {"memory_format": torch.contiguous_format}
            nodes.append(Node(aten.clone.default, (value,), options, value := Value(wanted)))
        outputs.append(value)
    graph = dataclasses.replace(graph, nodes=nodes, outputs=outputs)
    roots = find_roots(graph)
    match split_graph(graph, roots):
        case [Partition() as partition] if not any(node.op in WRITES for node in partition.nodes):
            return Pass(graph, partition, roots, hands_on)
    return None


def _goes_round(start: Value, sources: dict[Value, Value]) -> bool:
    """Whether carried tensors only change places, so that the results are those that the loop was given."""
    value = sources[start]
    while value in sources and value is not start:  # no two have one source
        value = sources[value]
    return value is start and sources[start] is not start
