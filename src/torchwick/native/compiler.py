"""The back end's entry point."""

from __future__ import annotations

from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.native.drawing import native_draw
from torchwick.native.executable import NativeCall
from torchwick.native.partition import Stretch, partition
from torchwick.native.target import Target
from torchwick.native.views import find_roots
from torchwick.passes.masks import random_bits


def compile_graph(graph: Graph, target: Target) -> Graph:
    """Replaces the primitives of a lowered graph with native calls. Views remain only where PyTorch needs them."""
    roots = find_roots(graph)
    steps = partition(graph, roots)
    calls = {step: NativeCall(step, roots, target) for step in steps if isinstance(step, Stretch)}
    nodes: dict[Node, None] = {}

    def take_view(value: Value) -> None:
        if value is not roots[value] and value.node is not None:
            take_view(value.node.args[0])
            nodes[value.node] = None

    for step in steps:
        if isinstance(step, Stretch):
            nodes[Node(calls[step], (*step.inputs, *calls[step].symbols), {}, tuple(step.outputs))] = None
        else:
            for value in step.inputs:
                take_view(value)
            step.op = (step.op is random_bits and native_draw(target)) or step.op
            nodes[step] = None
    for value in leaves(Value, graph.outputs):
        take_view(value)
    return graph.with_nodes(list(nodes))
