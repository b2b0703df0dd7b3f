"""The back end's entry point."""

from __future__ import annotations

from torchwick.host.target import Target
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.llvm.drawing import native_draw
from torchwick.llvm.executable import NativeCall
from torchwick.passes.masks import random_bits
from torchwick.schedule.appends import mark_appends
from torchwick.schedule.partition import Partition, split_graph
from torchwick.schedule.views import find_roots


def compile_graph(graph: Graph, target: Target, may_append: bool = False) -> Graph:
    """Replaces the primitives of a lowered graph with native calls. Views remain only where PyTorch needs them."""
    roots = find_roots(graph)
    steps = split_graph(graph, roots)
    if may_append:
        mark_appends(graph, steps, roots)
    calls = {step: NativeCall(step, roots, target) for step in steps if isinstance(step, Partition)}
    nodes: dict[Node, None] = {}

    def take_view(value: Value) -> None:
        if value is not roots[value] and value.node is not None:
            take_view(value.node.args[0])
            nodes[value.node] = None

    for step in steps:
        if isinstance(step, Partition):
            nodes[Node(calls[step], (*step.inputs, *calls[step].symbols), {}, tuple(step.outputs))] = None
        else:
            for value in step.inputs:
                take_view(value)
            step.op = (step.op is random_bits and native_draw(target)) or step.op
            nodes[step] = None
    for value in leaves(Value, graph.outputs):
        take_view(value)
    return graph.with_nodes(list(nodes))
