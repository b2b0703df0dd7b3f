"""Cuts a lowered graph into partitions of native code, and the nodes between them that PyTorch runs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

from torchwick.dispatch.collectives import Collective
from torchwick.dispatch.early_writes import written
from torchwick.dispatch.inference import is_covered
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.symbolic import Symbolic, example_of
from torchwick.ir.types import Size
from torchwick.ops.table import PRIMITIVES, aten
from torchwick.schedule.views import Roots

WRITES = aten.copy_.default, aten.index_put_.default  # a lowered graph has no others. Each is last in its partition.
_MOST_HELD_BYTES = 16_000_000
LEAST_COPIED = 2  # rows, as kernels take any symbolic size to be. In place, they are copied onto themselves.


class Appends(NamedTuple):
    """Concatenations of one type, whose results may already hold their first parts. Each call sets the two symbols."""

    dim: int
    starts: dict[Value, Value]  # for each result
    capacity: Size  # the size along `dim` that the results' strides allow
    copied: Size  # how many of the last rows of each start they lack


@dataclass(eq=False)
class Partition:
    """Nodes that run in one native call. Views are not among them, and its inputs and outputs are never views."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    appends: list[Appends] = field(default_factory=list)


def split_graph(graph: Graph, roots: Roots) -> list[Node | Partition]:
    steps: list[Node | Partition] = []
    partition = Partition()
    pending = set()
    held = 0
    last = _reads_for_the_caller(graph, roots)
    for node in graph.nodes:
        if node in last or any(roots[value] is not value for value in node.outputs):
            continue
        if _is_native(node):
            partition.nodes.append(node)
            pending.update(node.outputs)
            continue
        # A node that needs nothing from the open partition goes before it, and so does not cut it. But that
        # partition then keeps alive all that it reads of such nodes.
        commits = node.op in (*WRITES, written) or type(node.op) is Collective  # so every check must have passed
        must_follow = commits or any(roots[value] in pending for value in node.inputs)
        if partition.nodes and (must_follow or held > _MOST_HELD_BYTES):
            steps.append(partition)
            partition = Partition()
            pending = set()
            held = 0
        if node.op is not written:
            held += sum(example_of(value.type.numel) * value.type.dtype.itemsize for value in node.outputs)
        steps.append(node)
    if partition.nodes:
        steps.append(partition)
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
    return (node.op in PRIMITIVES or node.op in WRITES) and is_covered(node)


def _connect(steps: list[Node | Partition], graph: Graph, roots: Roots) -> None:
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
