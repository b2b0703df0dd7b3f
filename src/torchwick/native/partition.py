"""Cuts a lowered graph into stretches of native code, and the nodes between them that PyTorch runs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from torchwick.dispatch.inference import is_covered
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.symbolic import Symbolic
from torchwick.native.views import Roots, is_plain_view
from torchwick.ops.table import PRIMITIVES, aten


@dataclass(eq=False)
class Stretch:
    """Nodes that run in one native call. Views are not among them, and its inputs and outputs are never views."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


def partition(graph: Graph, roots: Roots) -> list[Node | Stretch]:
    steps: list[Node | Stretch] = []
    stretch, pending = Stretch(), set()
    last = _reads_for_the_caller(graph, roots)
    for node in graph.nodes:
        if is_plain_view(node) or node in last:
            continue
        if _is_native(node):
            stretch.nodes.append(node)
            pending.update(node.outputs)
            continue
        # A node that needs nothing from the open stretch goes before it, and so does not cut it.
        if stretch.nodes and (node.op is aten.copy_.default or any(roots[value] in pending for value in node.inputs)):
            steps.append(stretch)
            stretch, pending = Stretch(), set()
        steps.append(node)
    if stretch.nodes:
        steps.append(stretch)
    steps += last
    _connect(steps, graph, roots)
    return steps


def _reads_for_the_caller(graph: Graph, roots: Roots) -> list[Node]:
    """A `loss.item()` that the graph has no use for cannot fail, so it need not part the optimizer from its writes."""
    reads = [node for node in graph.nodes if node.op is aten._local_scalar_dense.default]
    used = dataclasses.replace(graph, outputs=[], guards={}).used_symbols() if reads else set()
    unused = (node for node in reads if type(node.result) is Symbolic and node.result not in used)
    return [node for node in unused if (maker := roots[node.args[0]].node) is not None and is_covered(maker)]


def _is_native(node: Node) -> bool:
    return (node.op in PRIMITIVES or node.op is aten.copy_.default) and is_covered(node)


def _connect(steps: list[Node | Stretch], graph: Graph, roots: Roots) -> None:
    needed = {roots[value] for value in leaves(Value, graph.outputs)}
    for step in reversed(steps):
        if isinstance(step, Node):
            needed.update(roots[value] for value in step.inputs)
            continue
        made = dict.fromkeys(value for node in step.nodes for value in node.outputs)
        read = dict.fromkeys(roots[value] for node in step.nodes for value in node.inputs)
        step.inputs = [value for value in read if value not in made]
        step.outputs = [value for value in made if value in needed]
        needed.update(step.inputs)
