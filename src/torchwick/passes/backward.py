"""Adds the backward pass to a captured graph, by running PyTorch's autograd engine over the capture's own fakes."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchwick import torch_private
from torchwick.dispatch import schema
from torchwick.dispatch.aliasing import possible_inputs
from torchwick.dispatch.differentiating import is_region
from torchwick.dispatch.dispatcher import Dispatcher
from torchwick.dispatch.fake_tensor import FakeTensor, require_strided
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.segments import Edge, Segment, edge_of, edges_from, leaf_behind, segments
from torchwick.errors import Error, Unsupported
from torchwick.ir.graph import BACKWARD, Graph, Node
from torchwick.ir.symint import for_torch
from torchwick.ir.types import TensorType


@dataclass
class Tape:
    """What is left of a capture whose results have a history."""

    dispatcher: Dispatcher
    inputs: list[FakeTensor]
    outputs: list[Any]


class Arrival(schema.Region):
    """Starts the backward of one segment. Its results are the gradients that autograd brings."""

    def __init__(self, types: list[TensorType]) -> None:
        super().__init__(NotImplementedError, "torchwick.arrival")
        self.subgraphs, self.behaviour, self.types = {}, schema.Behaviour(), lambda args: tuple(types)


@dataclass
class Link:
    """How one segment is wired. A place counts through the joint graph's inputs, and then its outputs."""

    numbers: list[int]  # the results of the root that something depends on
    results: list[int] = field(default_factory=list)  # their places
    exits: list[int | None] = field(default_factory=list)  # the places that it leads to; None where nothing flows
    gradients: list[int | None] = field(default_factory=list)  # for each exit
    flags: int | None = None  # of a branch or a loop: which of its edges this run used
    flagged_exits: list[int] = field(default_factory=list)


class View(NamedTuple):
    """A result that shares memory with an input or another result. PyTorch's own autograd must link the two."""

    place: int
    parent: int
    is_tracked: bool


@dataclass
class Joint:
    """A graph whose outputs are the capture's own, then what autograd needs besides, gradients included."""

    graph: Graph
    links: list[Link]  # in the order of their segments
    views: list[View]
    forward: Graph  # as it was captured. It gives the results from which the segments start, and then the views.


def differentiate(tape: Tape) -> Joint:
    tracing = tape.dispatcher.route.tracing
    assert tracing is not None
    require_known_offsets(tracing.graph)
    with (
        tracing.continued(Faking(folds_literals=True, scope=tracing.scope)),
        torch.inference_mode(False),
        torch.no_grad(),
        torch_private.autocast_disabled(),
    ):
        tracer = _Tracer(tape)
        forward = tracing.graph.with_nodes(list(tracing.graph.nodes))
        forward.outputs = [tracing.value_of(tracer.tensors[place]) for place in (*tracer.roots, *tracer.viewed)]
        try:
            with tape.dispatcher, tracing.in_section(BACKWARD):
                links = tracer.links()
        except (RuntimeError, Error) as error:  # a replay meets it when eager would
            raise Unsupported(f"its backward pass cannot be captured ({error})") from error
        graph = tracing.finish(tracer.tensors[len(tape.inputs) :])
    return Joint(graph, links, tracer.views, forward)


def require_known_offsets(graph: Graph) -> None:
    """`as_strided` and its kin count from the start of a storage. Their gradients take an input to begin there."""
    counting = [node for node in graph.nodes if node.grad_enabled and _has_absolute_offset(node)]
    reach = possible_inputs(graph) if counting else {}
    if any(reach[node.args[0]] for node in counting):
        cause = "a gradient depends on where an argument lies in its storage, through `as_strided`"
        raise Unsupported(cause, "Leave out `storage_offset`, or take the view of a clone.")


def _has_absolute_offset(node: Node) -> bool:
    if not torch_private.qualified_name(node.op).startswith("aten::as_strided"):
        return False
    place = len(torch_private.schema(node.op).arguments) - 1
    return schema.argument((place, "storage_offset"), node.args, node.kwargs) is not None


class _Tracer:
    def __init__(self, tape: Tape) -> None:
        self._dispatcher = tape.dispatcher
        self.tensors: list[Any] = [*tape.inputs, *tape.outputs]
        self._inputs = {id(fake): place for place, fake in enumerate(tape.inputs)}
        self.roots: list[int] = []
        self.views: list[View] = []
        families = collections.defaultdict(list)
        for place, tensor in enumerate(tape.outputs, len(tape.inputs)):
            if isinstance(tensor, FakeTensor) and tensor.requires_grad:
                families[id(_base_of(tensor))].append(place)
        for places in families.values():
            self._add_family(places, _base_of(self.tensors[places[0]]))
        self.viewed = [view.place for view in self.views]
        self._given = {edge_of(self.tensors[place]) for place in self.viewed}
        self._places = {edge_of(self.tensors[place]): place for place in (*self.roots, *self.viewed)}

    def _add(self, tensor: Any) -> int:
        require_strided(tensor)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _add_family(self, places: list[int], base: FakeTensor) -> None:
        """Results that share memory must be views to autograd too, or a later write would change only one history."""
        if base.grad_fn is None and id(base) not in self._inputs:
            raise Unsupported("it returns a leaf of its own making")
        members = {edge_of(self.tensors[place]): place for place in places if self.tensors[place].grad_fn}
        parents = {place: _nearest_ancestor(self.tensors[place], base, members) for place in places}
        orphans = [place for place in places if parents[place] is None]
        if id(base) in self._inputs:
            head = self._inputs[id(base)]
        else:
            is_alone = len(orphans) == 1 and self.tensors[orphans[0]].grad_fn is not None
            heads = orphans if is_alone else [place for place in orphans if self.tensors[place] is base]
            head = heads[0] if heads else self._add(base)
            self.roots.append(head)
        for place in (place for place in places if place != head):
            view, whole = self.tensors[place].tensor_type, self.tensors[head].tensor_type
            if (view.dtype, view.conj, view.neg) != (whole.dtype, whole.conj, whole.neg) or whole.may_overlap:
                raise Unsupported("it returns a view that takes gradients, and is no plain window")
            parent = parents[place]
            self.views.append(View(place, head if parent is None else parent, self.tensors[place].grad_fn is not None))

    def links(self) -> list[Link]:
        roots = [self.tensors[place].grad_fn for place in self.roots]
        return [self._link(segment) for segment in segments(roots, self._given)]

    def _link(self, segment: Segment) -> Link:
        link = Link(sorted(edge[1] for edge in self._places if edge[0] is segment.root and edge not in self._given))
        if not link.numbers:
            return link
        link.results = [self._places[segment.root, number] for number in link.numbers]
        types = [self.tensors[place].tensor_type for place in link.results]
        types = [type._replace(offset=0) if type.is_dense else type.contiguous() for type in types]
        arrived = self._dispatcher.call(Arrival([type._replace(conj=False, neg=False) for type in types]))
        if is_region(segment.root):
            segment.root.reports_use = True
        for edge, gradient in zip(segment.exits, segment.pull(dict(zip(link.numbers, arrived)), create_graph=False)):
            link.gradients.append(None if gradient is None else self._add(gradient))
            link.exits.append(self._place_of(edge, gradient))
        if is_region(segment.root):
            link.flags = self._add(segment.root.used)
            link.flagged_exits = [segment.exits.index(edge) for edge in edges_from(segment.root)]
        return link

    def _place_of(self, edge: Edge, gradient: Any) -> int | None:
        """A cut that the program cannot see needs no values, only something of its shape to carry the gradient."""
        if (leaf := leaf_behind(edge[0])) is not None:
            return self._inputs.get(id(leaf))
        if edge not in self._places and gradient is not None:
            shape = [for_torch(size) for size in gradient.tensor_type.shape]
            self._places[edge] = self._add(torch.zeros((), dtype=gradient.dtype).expand(shape))
        return self._places.get(edge)


def _base_of(tensor: Any) -> Any:
    base = torch_private.base_of(tensor)
    return tensor if base is None else base


def _nearest_ancestor(view: FakeTensor, base: FakeTensor, members: dict[Edge, int]) -> int | None:
    """The member that a view was taken from, directly or not."""
    edge = edge_of(view)
    while edge[0] is not None and edge != edge_of(base) and edge[0].next_functions:
        if (edge := edge[0].next_functions[0]) in members:
            return members[edge]
    return None
