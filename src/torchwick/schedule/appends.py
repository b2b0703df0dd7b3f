"""Finds the results that are an input with more put after it, as a decoder's caches are. See `llvm.appending`."""

from __future__ import annotations

from collections import Counter

from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.sizes import known_at_most
from torchwick.ir.symbolic import Symbolic
from torchwick.ops.table import aten
from torchwick.schedule.partition import LEAST_COPIED, Appends, Partition
from torchwick.schedule.views import Roots


def mark_appends(graph: Graph, steps: list[Node | Partition], roots: Roots) -> None:
    """Nothing else may read the input, and only the partition and the caller may see the result's strides."""
    outputs = list(leaves(Value, graph.outputs))
    uses = Counter([*(value for node in graph.nodes for value in node.inputs), *outputs])
    private = {value for value in graph.inputs if uses[value] == 1}
    by_stride = {roots[value] for value in outputs if value is not roots[value]}
    by_stride.update(roots[value] for step in steps for value in step.inputs)
    for partition in (step for step in steps if isinstance(step, Partition)):
        groups: dict[str, Appends] = {}
        for node in partition.nodes:
            if node.op is aten.cat.default and node.result in outputs and node.result not in by_stride:
                _add(node, private, groups)
        partition.appends = list(groups.values())


def _add(node: Node, private: set[Value], groups: dict[str, Appends]) -> None:
    """Those of one type share their symbols, and so their kernels."""
    start, result = node.args[0][0], node.result
    if start not in private or (start.type.ndim, start.type.dtype) != (result.type.ndim, result.type.dtype):
        return
    dim = (node.args[1] if len(node.args) > 1 else 0) % result.type.ndim
    length = start.type.shape[dim]
    if type(length) is Symbolic and known_at_most(LEAST_COPIED, length) and result.type.is_contiguous:
        if (key := repr((dim, start.type, result.type))) not in groups:
            capacity, copied = (length.scope.symbol(length.example, LEAST_COPIED) for _ in range(2))
            groups[key] = Appends(dim, {}, capacity, copied)
        groups[key].starts[result] = start
