"""Small writes to a large tensor of the caller's, which are made at once and not put off to the end of the graph.

Putting one off would copy the whole tensor twice. Instead the part that it changes is saved, and is put back if the
graph fails.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from torchwick.dispatch.aliasing import owners, written_values
from torchwick.dispatch.inference import is_covered
from torchwick.dispatch.schema import Behaviour, TypedOp
from torchwick.host import torch_private
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.scalar import DTYPES
from torchwick.ir.symbolic import example_of
from torchwick.ops import primitives
from torchwick.ops.scattering import AS_PUTS

_BYTES_FOR_A_WRITE = 131_072  # copying so many twice takes as long as one more native call
_MOST_TOUCHED = 1 / 4


class Change(NamedTuple):
    whole: Tensor
    window: Sequence[Any]  # the shape, strides and offset of the view that was written to
    indices: Sequence[Tensor | None] | None  # within that view, unless all of it was
    before: Tensor
    is_counted: bool  # in autograd's version counter

    def undo(self) -> None:
        target = primitives.window(self.whole.data, *self.window)
        if self.indices is None:
            target.copy_(self.before)
        else:
            torch_private.aten.index_put_(target, self.indices, self.before)


def _log(changes: list[Change], whole: Tensor, *fields: Any) -> Tensor:
    changes.append(Change(whole, *fields))
    return whole


# Follows a write, and takes the fields of a `Change`. Later nodes read its result, and so come after the write.
written = TypedOp(_log, "torchwick.written", lambda args: args[0], Behaviour())


def undone_on_failure(run: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """`run` first takes the list for `written` to add to."""

    def run_or_undo(*arguments: Any) -> tuple[Any, ...]:
        changes: list[Change] = []
        try:
            results = run(changes, *arguments)
        except BaseException:
            for change in reversed(changes):
                change.undo()
            raise
        torch_private.increment_versions([change.whole for change in changes if change.is_counted])
        return results

    return run_or_undo


def sparsely_written(graph: Graph) -> set[Value]:
    """The inputs for which that pays. The example's sizes decide, and any others are as right."""
    owner = owners(graph)
    touched: dict[Value, list[int]] = collections.defaultdict(list)
    for node in graph.nodes:
        for value in written_values(node):
            touched[owner[value]].append(_elements_touched(node, value))

    def pays(value: Value) -> bool:
        size = example_of(value.type.numel)
        is_large = size * value.type.dtype.itemsize >= len(touched[value]) * _BYTES_FOR_A_WRITE
        return bool(is_large and sum(touched[value]) <= size * _MOST_TOUCHED and value.type.dtype in DTYPES)

    return set(filter(pays, touched.keys() & graph.inputs))


def _elements_touched(node: Node, target: Value) -> int:
    shape = list(map(example_of, target.type.shape))
    count: int = example_of(target.type.numel)
    if node.op not in AS_PUTS or not is_covered(node):
        return count
    if isinstance(node.args[1], int):
        indices = node.args[2].type
        indexed = shape if indices.ndim > 1 else [shape[node.args[1]]]
        picks = example_of(indices.numel)
    else:
        indexed = [size for size, index in zip(shape, node.args[1]) if index is not None]
        shapes = [list(map(example_of, index.type.shape)) for index in leaves(Value, node.args[1])]
        picks = math.prod(numpy.broadcast_shapes(*shapes))
    return int(count // math.prod(indexed) * picks)
