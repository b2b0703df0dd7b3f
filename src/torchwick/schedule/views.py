"""Views as index arithmetic."""

from __future__ import annotations

import functools

from torchwick.dispatch.inference import is_covered
from torchwick.ir.graph import Graph, Node, Value
from torchwick.ir.index import ZERO, Point, Var, combine, locate
from torchwick.ir.sizes import known_equal
from torchwick.ir.types import TensorType
from torchwick.ops.table import PRIMITIVES, Kind

Roots = dict[Value, Value]


def is_plain_view(node: Node) -> bool:
    return node.op in PRIMITIVES and PRIMITIVES[node.op].kind is Kind.VIEW and is_covered(node)


def find_roots(graph: Graph) -> Roots:
    """For each value, the one that it is a plain view of; itself, if it is none."""
    roots = {value: value for value in graph.values()}
    for node in graph.nodes:
        if is_plain_view(node):
            roots[node.result] = roots[node.args[0]]
    return roots


def point_in_root(point: Point, view: TensorType, root: TensorType) -> Point:
    """The element of `root` that lies where this element of `view` does."""
    if known_equal(view, root):
        return point
    variables, mapped = _view_map(view, root)
    values = dict(zip(variables, point))
    return tuple(index.substitute(values) for index in mapped)


@functools.lru_cache(maxsize=4096)
def _view_map(view: TensorType, root: TensorType) -> tuple[list[Var], Point]:
    """Worked out on variables that span the view exactly, whose tight bounds let most divisions cancel."""
    variables = [Var(f"v{dim}", size) for dim, size in enumerate(view.shape)]
    point = [var.index if var.extent > 1 else ZERO for var in variables]
    return variables, locate(combine(point, view.strides, view.offset - root.offset), root.shape, root.strides)
