"""The graph: typed values, each defined once, and nodes in program order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast

import torch

from torchwick.errors import Location
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.types import TensorType

Leaf = TypeVar("Leaf")

# The sections of a training step. Each call of `checkpoint` is one too, with a positive number.
FORWARD, BACKWARD = 0, -1


@dataclass(eq=False, slots=True)
class Value:
    type: TensorType
    name: str = ""
    node: Node | None = field(default=None, repr=False)  # None for inputs and constants


@dataclass(eq=False, slots=True)
class Node:
    """One call of an ATen op or of a primitive. Arguments and result are values, plain data, or lists of them."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    grad_enabled: bool = False
    location: Location | None = None
    section: int = FORWARD
    outputs: list[Value] = field(init=False)
    _read: tuple[Any, Any, list[Value]] | None = field(init=False, default=None, repr=False)  # `inputs`, and from what
    _form: tuple[Any, Any, Hashable] | None = field(init=False, default=None, repr=False)

    def __post_init__(self) -> None:
        self.outputs = [self.result] if type(self.result) is Value else list(leaves(Value, self.result))
        for value in self.outputs:
            value.node = self

    @property
    def inputs(self) -> list[Value]:
        """The arguments may be replaced, but are never changed in place."""
        if self._read is None or self._read[0] is not self.args or self._read[1] is not self.kwargs:
            self._read = self.args, self.kwargs, list(leaves(Value, (self.args, self.kwargs)))
        return self._read[2]

    @property
    def form(self) -> Hashable:
        """Equal for nodes whose arguments differ only in which values they have."""
        if self._form is None or self._form[0] is not self.args or self._form[1] is not self.kwargs:
            self._form = self.args, self.kwargs, freeze((self.args, self.kwargs), Value)
        return self._form[2]

    def renamed_arguments(self, names: Mapping[Value, Value]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if sum([type(arg) is Value for arg in self.args]) == len(self.inputs):  # as a rule none is nested
            return tuple([names.get(arg, arg) if type(arg) is Value else arg for arg in self.args]), self.kwargs
        return map_leaves(Value, lambda value: names.get(value, value), (self.args, self.kwargs))  # type: ignore[no-any-return]

    def repeated(self, names: dict[Value, Value], location: Location | None, section: int) -> Node:
        """The same call of the renamed values. Its results are added to the names."""
        arguments = self.renamed_arguments(names)
        inputs = [names.get(value, value) for value in self.inputs]
        for value in self.outputs:
            names[value] = Value(value.type)
        result = names[self.result] if type(self.result) is Value else map_leaves(Value, names.__getitem__, self.result)
        node = Node(self.op, *arguments, result, self.grad_enabled, location, section)
        node._read = *arguments, inputs
        node._form = *arguments, self.form
        return node

    @property
    def regions(self) -> Regions | None:
        return getattr(self.op, "regions", None)

    @property
    def subgraphs(self) -> dict[str, Graph]:
        regions = self.regions
        return regions.graphs if regions else {}


class RegionType(NamedTuple):
    """What one region must take and give. Strides are left open."""

    role: str
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType] | None  # None where they are not the node's


@dataclass(eq=False)
class Regions:
    """The graphs that are nested in a node, by role. The subclasses in `regions.py` say what they mean."""

    graphs: dict[str, Graph]
    first_input = 0  # the position of the argument that the first input of each graph stands for

    def region_types(self, operands: Sequence[TensorType], results: Sequence[TensorType]) -> list[RegionType]:
        """From the types of the node's tensor arguments, starting at `first_input`, and of its results."""
        return []


@dataclass(eq=False)
class Graph:
    """A symbol is defined by the first type in which it is a whole size or stride, or by a node that returns it."""

    inputs: list[Value] = field(default_factory=list)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # values, and symbolic numbers
    guards: dict[Symbolic, Location | None] = field(default_factory=dict)  # on the inputs' sizes; later ones are nodes
    outer_symbols: list[Symbolic] = field(default_factory=list)  # of a subgraph, passed after the inputs
    grad_enabled: bool = False  # when it was captured; a node may differ

    def with_nodes(self, nodes: list[Node]) -> Graph:
        return replace(self, nodes=nodes)

    def follow_callers_grad_mode(self) -> None:
        """For a backward graph: it is recorded with gradients off, but a double backward runs it with them on."""
        self.grad_enabled = True
        for node in self.nodes:
            node.grad_enabled = True

    def all_nodes(self) -> Iterator[Node]:
        """In order, with those of its subgraphs after each node."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.all_nodes()

    def used_symbols(self) -> set[Symbolic]:
        numbers = leaves(Symbolic, [*self.guards, self.outputs, [(node.args, node.kwargs) for node in self.nodes]])
        return {symbol for number in numbers for symbol in number.symbols}

    def values(self) -> Iterator[Value]:
        yield from self.inputs
        yield from self.constants
        for node in self.nodes:
            yield from node.outputs


# What most arguments are. These walks are a good part of a compile, so they pass over them without a call.
_PLAIN = frozenset([int, bool, float, str, type(None)])


def leaves(kind: type[Leaf] | tuple[type, ...], tree: Any) -> Iterator[Leaf]:
    """The objects of one kind in nested arguments."""
    if type(tree) is kind:
        return iter((tree,))
    found: list[Leaf] = []
    _collect(kind, (tree,), found)
    return iter(found)


def _collect(kind: Any, branches: Iterable[Any], found: list[Any]) -> None:
    for branch in branches:
        container = type(branch)
        if container is tuple or container is list or container is dict:
            if branch:
                _collect(kind, branch.values() if container is dict else branch, found)
        elif container not in _PLAIN and isinstance(branch, kind):
            found.append(branch)


def map_leaves(kind: type[Leaf] | tuple[type, ...], change: Callable[[Leaf], Any], tree: Any) -> Any:
    """A copy of nested arguments in which each object of one kind is replaced."""
    container = type(tree)
    if container is dict:
        return dict(zip(tree, map_leaves(kind, change, list(tree.values())))) if tree else {}
    if container is not tuple and container is not list:
        return change(cast(Leaf, tree)) if isinstance(tree, kind) else tree
    branches = []
    for branch in tree:
        inner = type(branch)
        if inner is tuple or inner is list or inner is dict:
            branch = map_leaves(kind, change, branch) if branch else inner()
        elif inner not in _PLAIN and isinstance(branch, kind):
            branch = change(branch)  # type: ignore[arg-type]
        branches.append(branch)
    return branches if container is list else tuple(branches)


def freeze(tree: Any, anonymous: type | None = None) -> Any:
    """A hashable key for nested arguments that tells apart 1, True and 1.0, and 0.0 and -0.0.

    All objects of the `anonymous` class count as one.
    """
    container = type(tree)
    if container is tuple or container is list:
        return tuple([branch if type(branch) is int else freeze(branch, anonymous) for branch in tree])
    if container is dict:
        return tuple([(key, freeze(branch, anonymous)) for key, branch in tree.items()]) if tree else ()
    if container is anonymous:
        return anonymous
    return (container, repr(tree)) if container in (bool, float, complex) else tree
