"""The ops that have regions, each with its type rule and the types that it demands of its graphs.

A region is closed: whatever its function read from outside is one more input. So a node's arguments are the op's own
operands, then those lifted tensors, then the symbols that the regions use. All the regions of a node take the same.
"""

from __future__ import annotations

import abc
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from torchwick.ir.graph import Graph, Node, Regions, RegionType, Value, leaves, map_leaves
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.types import TensorType

Types = Sequence[TensorType]


def inlined(region: Graph, operands: Sequence[Value]) -> tuple[list[Node], list[Value]]:
    """Copies of its nodes that read these operands, and its outputs among theirs."""
    values = dict(zip(region.inputs, operands))
    nodes = []
    for node in region.nodes:
        args, kwargs = map_leaves(Value, values.__getitem__, (node.args, node.kwargs))
        result = map_leaves(Value, lambda value: Value(value.type), node.result)
        nodes.append(Node(node.op, args, kwargs, result, node.grad_enabled, node.location, node.section))
        values.update(zip(node.outputs, nodes[-1].outputs))
    return nodes, map_leaves(Value, values.__getitem__, region.outputs)


class ControlFlow(Regions, abc.ABC):
    """A branch or a loop."""

    name: ClassVar[str]
    roles: ClassVar[tuple[str, ...]]

    def new_sizes(self) -> set[Symbolic]:
        """The symbols that its results define."""
        shapes = [type.shape for type in getattr(self, "results", None) or ()]
        given = next(iter(self.graphs.values())).outer_symbols
        return {size for size in leaves(Symbolic, shapes) if size.is_symbol}.difference(given)

    @abc.abstractmethod
    def result_types(self, operands: Types) -> Types:
        """The type rule."""


@dataclass(eq=False)
class Cond(ControlFlow):
    """`cond(predicate, *operands)` gives what `then` or `else` makes of the operands."""

    name = "torchwick.cond"
    roles = ("then", "else")
    first_input = 1

    results: Types | None = None  # if a side has a loop that grows one. A size that differs then has a new symbol.

    def result_types(self, operands: Types) -> Types:
        return self.results or [value.type for value in self.graphs["then"].outputs]

    def region_types(self, operands: Types, results: Types) -> list[RegionType]:
        return [RegionType(role, operands, None if self.results else results) for role in self.roles]


class WhileLoop(ControlFlow):
    """`while_loop(*carried, *others)` puts the results of `do` in place of `carried` for as long as `while` holds."""

    name = "torchwick.while_loop"
    roles: ClassVar[tuple[str, ...]] = ("while", "do")

    @property
    def body(self) -> Graph:
        return self.graphs["do"]

    @property
    def carried(self) -> int:
        return len(self.body.outputs)

    def body_then_test(self) -> Graph:
        """One graph that gives the carried tensors, and then whether there is to be another pass."""
        body = self.body
        nodes, test = inlined(self.graphs["while"], [*body.outputs, *body.inputs[self.carried :]])
        return replace(body, nodes=[*body.nodes, *nodes], outputs=[*body.outputs, *test])

    def result_types(self, operands: Types) -> Types:
        return [value.type for value in self.body.inputs[: self.carried]]

    def region_types(self, operands: Types, results: Types) -> list[RegionType]:
        return [
            RegionType("while", operands, None),
            RegionType("do", operands, results),
            RegionType("do", operands, operands[: len(results)]),
        ]


@dataclass(eq=False)
class GrowingLoop(WhileLoop):
    """`growing_loop(*carried, *others, 0)` puts the results of `do` in place of `carried` while the first is true.

    The last symbol of `do` is the number of the pass, which starts at the node's last argument. A size that grows gains
    the same in each pass, and has a new symbol among the `results`.
    """

    name = "torchwick.growing_loop"
    roles = ("do",)

    results: Types

    @property
    def counter(self) -> Symbolic:
        return self.body.outer_symbols[-1]

    @property
    def growth(self) -> list[tuple[int, ...]]:
        pairs = zip(self.body.inputs, self.body.outputs)
        return [tuple(map(operator.sub, new.type.shape, old.type.shape)) for old, new in pairs]

    def result_types(self, operands: Types) -> Types:
        return self.results

    def region_types(self, operands: Types, results: Types) -> list[RegionType]:
        return [RegionType("do", operands, None)]


@dataclass(eq=False)
class Scan(ControlFlow):
    """`scan(*carried, *sequences, *others)` gives `step` one item of each sequence at a time.

    The first results of `step` take the place of `carried`, and the rest are stacked.
    """

    name = "torchwick.scan"
    roles = ("step",)

    carried: int
    parameters: int  # the carried tensors and the sequences together

    @property
    def body(self) -> Graph:
        return self.graphs["step"]

    def result_types(self, operands: Types) -> Types:
        length = operands[self.carried].shape[0]
        items = [value.type for value in self.body.outputs[self.carried :]]
        stacked = [type._replace(shape=(length, *type.shape)).contiguous() for type in items]
        return [*(value.type for value in self.body.inputs[: self.carried]), *stacked]

    def region_types(self, operands: Types, results: Types) -> list[RegionType]:
        items = map(item_type, operands[self.carried : self.parameters])
        inputs = [*operands[: self.carried], *items, *operands[self.parameters :]]
        stacked = list(map(item_type, results[self.carried :]))
        return [RegionType("step", inputs, [*kept[: self.carried], *stacked]) for kept in (operands, results)]


def item_type(sequence: TensorType) -> TensorType:
    return sequence.viewed(sequence.shape[1:], sequence.strides[1:])


@dataclass(eq=False)
class CustomBackward(Regions):
    """`custom_gradient(*inputs, *results, *others)` gives the results of a custom `autograd.Function` again.

    `backward` takes their gradients in their place, and gives one for each of the inputs that `has_gradient`.
    """

    name: ClassVar[str] = "torchwick.custom_gradient"
    roles: ClassVar[tuple[str, ...]] = ("backward",)

    has_gradient: Sequence[bool]
    result_count: int

    def __post_init__(self) -> None:
        self.first_input = len(self.has_gradient)

    @property
    def results(self) -> slice:
        """Where they are among the arguments."""
        return slice(self.first_input, self.first_input + self.result_count)

    def region_types(self, operands: Types, results: Types) -> list[RegionType]:
        return [RegionType("backward", operands, None)]
