"""Finds the element-wise ops that a matmul can apply to each tile while it is still in cache."""

from __future__ import annotations

import heapq
from collections import defaultdict
from typing import NamedTuple

from torchwick.ir.graph import Node, Value
from torchwick.ir.scalar import FLOATS
from torchwick.ir.sizes import known_at_most, known_equal, typical
from torchwick.ir.types import TensorType, dense_strides
from torchwick.ops.correlation import correlate, matrix_sizes
from torchwick.ops.packed import packed_product
from torchwick.ops.table import PRIMITIVES, Kind, aten
from torchwick.ops.winograd import winograd
from torchwick.schedule.partition import Partition
from torchwick.schedule.views import Roots

_LONGEST_EPILOGUE = 24
_FEW_CHANNELS = 8
_SHORTEST_ROW = 12

CHANNELS_LAST = packed_product, winograd  # their kernels read both operands from memory, as their types have them


class Epilogue(NamedTuple):
    matmul: Node
    inner: frozenset[Value]  # the results on the way, which only the epilogue reads


def is_tiled(node: Node) -> bool:
    """Register tiles pay only when both operands are reused. Any other product runs as an ordinary reduction."""
    if node.op not in PRIMITIVES or PRIMITIVES[node.op].kind is not Kind.MATMUL:
        return False
    if node.op in CHANNELS_LAST:
        return True
    result = node.result.type
    if result.dtype not in FLOATS or not all(value.type.numel for value in node.inputs):
        return False
    if node.op is correlate and _has_few_channels(node):
        return False
    is_outer_product = node.op is aten.mm.default and known_equal(node.args[0].type.shape[1], 1)
    return not is_outer_product and all(size > 1 for size in matrix_sizes(node.op, result, node.args))


def _has_few_channels(convolution: Node) -> bool:
    """Too few in a group to repay packing its pixels. Without that, vectors need long rows of an image."""
    result = convolution.result.type
    has_rows = not convolution.args[-1] and typical(result.shape[-1]) >= _SHORTEST_ROW
    return known_at_most(matrix_sizes(correlate, result, convolution.args)[0], _FEW_CHANNELS if has_rows else 2)


def find_epilogues(partition: Partition, roots: Roots) -> dict[Value, Epilogue]:
    """Maps the value that ends each tiled matmul's epilogue to that epilogue."""
    readers: dict[Value, set[int]] = defaultdict(set)
    for position, node in enumerate(partition.nodes):
        for value in node.inputs:
            readers[roots[value]].add(position)
    epilogues: dict[Value, Epilogue] = {}
    claimed: set[Value] = set()
    for node in filter(is_tiled, partition.nodes):
        members = _grow(node.result, partition, roots, readers, claimed)
        claimed.update(members)
        epilogues[members[-1]] = Epilogue(node, frozenset(members[:-1]))
    return epilogues


def _grow(
    start: Value, partition: Partition, roots: Roots, readers: dict[Value, set[int]], taken: set[Value]
) -> list[Value]:
    """Takes readers in program order, and keeps the longest run that has one result."""
    members = [start]
    closed = 1
    waiting = sorted(readers[start])
    while waiting and len(members) < _LONGEST_EPILOGUE and members[-1] not in partition.outputs:
        node = partition.nodes[heapq.heappop(waiting)]
        if not _continues(node, members, roots) or node.result in taken:
            break
        members.append(node.result)
        if not waiting:
            closed = len(members)
        waiting = sorted({*waiting, *readers[node.result]})
    return members[:closed]


def _continues(node: Node, members: list[Value], roots: Roots) -> bool:
    """Whether each element of the node depends only on the element of the epilogue with the same row-major position."""
    if node.op not in PRIMITIVES or PRIMITIVES[node.op].kind is not Kind.POINTWISE:
        return False
    for value in node.inputs:
        view = value.type
        root = roots[value].type
        if roots[value] in members:
            reshaped = _is_row_major(view) and _is_row_major(root) and known_equal(view.numel, root.numel)
            if not known_equal(view.shape, node.result.type.shape) or not (known_equal(view, root) or reshaped):
                return False
    return True


def _is_row_major(type: TensorType) -> bool:
    steps = zip(type.shape, type.strides, dense_strides(type.shape))
    return all(known_equal(size, 1) or known_equal(have, want) for size, have, want in steps)
