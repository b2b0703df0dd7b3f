"""Checks the types that a file declares against the op table, at the sizes of its example.

This finds a bad file at once. Native code rests on none of it: a call captures the graph again, and so infers every
type from the tensors that it is really given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchwick.dispatch import inference
from torchwick.dispatch.aliasing import owners
from torchwick.dispatch.schema import behaviour
from torchwick.exporting.saving.reading import Malformed, need
from torchwick.ir.graph import Graph, Regions, Value, leaves, map_leaves
from torchwick.ir.regions import GrowingLoop
from torchwick.ir.symbolic import Symbolic, example_of
from torchwick.ir.types import TensorType
from torchwick.ops import primitives
from torchwick.ops.table import Call, aten
from torchwick.runtime.fitting import with_strides

_UNKNOWN: Any = object()
# Their rules make as many results as a size says, which in a bad file could be any number.
_SPLITTING = (aten.split, aten.unsafe_split, aten.unbind)


class TypeChecker:
    def __init__(self) -> None:
        self._examples: dict[int, tuple[TensorType, TensorType]] = {}

    def _example(self, type: TensorType) -> TensorType:
        if id(type) not in self._examples:
            self._examples[id(type)] = type, type.map_sizes(example_of)
        return self._examples[id(type)][1]

    def _concrete(self, tree: Any) -> Any:
        def concrete(leaf: Any) -> Any:
            return self._example(leaf.type) if type(leaf) is Value else leaf.example

        return map_leaves((Value, Symbolic), concrete, tree)

    def check_call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if getattr(op, "overloadpacket", None) in _SPLITTING:
            return
        inferred = inference.infer(Call(op, *self._concrete((args, kwargs))), lambda call: _UNKNOWN)
        if inferred is not _UNKNOWN:
            self.check_same(op, list(leaves(TensorType, inferred)), [value.type for value in leaves(Value, result)])

    def check_same(self, op: Any, found: Sequence[TensorType], declared: Sequence[TensorType]) -> None:
        """Strides are left out, since a later PyTorch may choose others."""
        kinds = [[(type.dtype, tuple(map(example_of, type.shape))) for type in types] for types in (found, declared)]
        if kinds[0] != kinds[1]:
            listed = [", ".join(map(str, types[:4])) for types in (found, declared)]
            raise Malformed(f"`{op}` has ({listed[0]}) where ({listed[1]}) is declared")

    def check_regions(
        self, op: str, regions: Regions, operands: Sequence[TensorType], results: Sequence[TensorType]
    ) -> None:
        for role, inputs, outputs in regions.region_types(operands, results):
            graph = regions.graphs[role]
            self.check_same(op, inputs, [value.type for value in graph.inputs])
            if outputs is not None:
                need(all(type(output) is Value for output in graph.outputs), f"a part of `{op}` returns a number")
                self.check_same(op, [value.type for value in graph.outputs], outputs)

    def check_kinds(self, op: str, outputs: Sequence[Any], results: Sequence[TensorType]) -> None:
        """For results whose sizes only a run can tell."""
        kinds = [(output.type.dtype, output.type.ndim) if type(output) is Value else None for output in outputs]
        need(kinds == [(type.dtype, type.ndim) for type in results], f"a part of `{op}` does not give its results")

    def check_growth(self, loop: GrowingLoop, operands: Sequence[TensorType]) -> list[TensorType]:
        """Gives the operands as they are in the example's pass."""
        self.check_kinds(loop.name, loop.body.outputs, loop.results)
        self.check_kinds(loop.name, loop.body.outputs, operands[: loop.carried])
        need(all(type(step) is int and step >= 0 for steps in loop.growth for step in steps), "a size grows unevenly")
        grown = [
            start._replace(shape=tuple(size + step * loop.counter for size, step in zip(start.shape, steps)))
            for start, steps in zip(operands, loop.growth)
        ]
        return [*grown, *operands[len(grown) :]]

    def check_views(self, graph: Graph, is_outermost: bool) -> None:
        """These name their own strides. A subgraph's input, or a composite's result, may be part of more memory."""
        free = [node for node in graph.nodes if node.op in (aten.as_strided.default, primitives.window)]
        owner = owners(graph) if free else {}
        for node in free:
            root = owner[node.args[0]]
            (_, shape, strides, *rest) = self._concrete(node.args)
            whole = self._example(root.type)
            offset = (rest and rest[0]) or 0
            is_valid = len(shape) == len(strides) and min(*shape, *strides, offset, 0) >= 0
            is_unknown = _may_be_a_copy(node.args[0], root) or not (root.node or is_outermost)
            fits = is_unknown or offset + whole.viewed(shape, strides).span <= whole.offset + whole.span
            need(is_valid and fits, f"`{node.op}` reaches outside the tensor that it views")


def _may_be_a_copy(view: Value, root: Value) -> bool:
    """Whether a composite such as `contiguous` lies on the way to the view, so that its memory is not known."""
    while view.node is not None:
        if behaviour(view.node.op).is_composite or view.node.op is with_strides:
            return True
        if view is root or not view.node.inputs:
            break
        view = view.node.inputs[0]
    return False
