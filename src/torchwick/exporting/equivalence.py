"""Whether two captures of one call mean the same, though their ops may come in different orders."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torchwick.dispatch import checks
from torchwick.dispatch.schema import behaviour
from torchwick.ir import graph as ir
from torchwick.ir.symbolic import example_of
from torchwick.ops.table import aten
from torchwick.runtime.fitting import with_strides
from torchwick.runtime.graph import Graph
from torchwick.runtime.patterns import Results, Slot, tips

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def are_equivalent(first: Graph, second: Graph) -> bool:
    """For the example's strides. False may also mean that it is not known."""
    numbering = _Numbering()
    return bool(numbering.meaning_of(first) == numbering.meaning_of(second))


class _Numbering:
    """Gives one number to values that are computed in one way."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def meaning_of(self, graph: Graph) -> Any:
        assert isinstance(graph._results, Results)
        outputs, *rest = self._numbered(graph._graph)
        patterns = {"": graph._results.pattern} | {repr(each[:2]): each.pattern for each in graph._added}
        results = {
            path: outputs[tip.number] if isinstance(tip, Slot) else repr(tip)
            for name, pattern in patterns.items()
            for path, tip in tips(pattern, name)
        }
        return results, {position: outputs[output] for position, output in graph._replaced.items()}, rest

    def _numbered(self, graph: ir.Graph) -> tuple[Any, ...]:
        """The outputs, the writes and draws in order, and the checks."""
        known = {value: self._number(("input", position)) for position, value in enumerate(graph.inputs)}
        known |= {value: self._number(("constant", id(tensor))) for value, tensor in graph.constants.items()}
        effects = list[int]()
        assumed = set[Any](map(repr, graph.guards))

        def text_of(arguments: Any) -> str:
            return repr(ir.map_leaves(ir.Value, lambda value: f"%{known[value]}", arguments))

        for node in graph.nodes:
            operands = text_of((node.args, node.kwargs))
            if _changes_nothing(node):
                known.update(dict.fromkeys(node.outputs, known[node.args[0]]))
                continue
            if node.op is aten.lift_fresh_copy.default and node.args[0] in graph.constants:
                operands = repr((node.result.type, graph.constants[node.args[0]].tolist()))
            elif node.op in _RESHAPES:
                operands = text_of((node.args[0], node.result.type.shape))
            op = aten.reshape.default if node.op in _RESHAPES else node.op
            parts = tuple(map(self._numbered, node.subgraphs.values()))
            number = self._number((str(op), operands, node.grad_enabled, parts, len(effects)))
            known.update({value: self._number((number, place)) for place, value in enumerate(node.outputs)})
            if behaviour(node.op).writes or behaviour(node.op).is_random:
                effects.append(number)
            elif not node.outputs:
                assumed.add((number, text_of(node.result)))
        return tuple(map(text_of, graph.outputs)), tuple(effects), frozenset(assumed)


def _changes_nothing(node: ir.Node) -> bool:
    if node.op is aten.contiguous.default:
        before, after = (value.type.map_sizes(example_of) for value in (node.args[0], node.result))
        return bool(before.strides == after.strides)
    return node.op is with_strides or node.op is checks.expect_contiguous
