"""Adds the backward pass to a captured graph, by running PyTorch's autograd engine over the capture's own fakes."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchwick.autograd.custom_gradient import BackwardSource, is_custom
from torchwick.autograd.graph import (
    Edge,
    edge_of,
    edges_from,
    is_region,
    is_spent_by_use,
    leaf_behind,
    saved_by,
)
from torchwick.autograd.segments import Segment, segments
from torchwick.dispatch import schema
from torchwick.dispatch.aliasing import possible_inputs
from torchwick.dispatch.dispatcher import Dispatcher
from torchwick.dispatch.fake_tensor import FakeTensor, Memory, require_strided
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.tracing import Tracing
from torchwick.dispatch.tracking import Sharing, visible_merges
from torchwick.errors import Error, Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import BACKWARD, Graph, Node, Value, leaves
from torchwick.ir.symint import for_torch


@dataclass
class Tape:
    """What is left of a capture whose results take gradients."""

    dispatcher: Dispatcher
    inputs: list[FakeTensor]
    outputs: list[Any]


@dataclass
class Link:
    """How one segment is wired. A place counts through the joint graph's inputs, and then its outputs."""

    numbers: list[int]  # the results of the root that something depends on
    results: list[int] = field(default_factory=list)  # their places
    exits: list[int | None] = field(default_factory=list)  # the places that it leads to; None where nothing flows
    gradients: list[int | None] = field(default_factory=list)  # for each exit
    flags: int | None = None  # of a branch or a loop: which of its edges this run used
    flagged_exits: list[int] = field(default_factory=list)
    savers: dict[int, set[int]] = field(default_factory=dict)  # see `_Tracer._note_savers`
    held: list[int] = field(default_factory=list)  # the places that eager holds as objects, and not through a view
    unwatched: set[int] = field(default_factory=set)  # the places that eager reads with no check of their versions
    checkpointed: set[int] = field(default_factory=set)  # the inputs from which `checkpoint` rematerialises
    sources: list[BackwardSource] = field(default_factory=list)  # of the custom functions in it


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
    forward: Graph  # as it was captured
    forward_places: list[int]  # of its outputs
    roots: list[int]  # the places from which the segments start
    tracked: list[bool]  # which inputs take gradients
    passed_on: list[int]  # the roots that a branch may have had from before, and so has saved


def differentiate(tape: Tape) -> Joint:
    tracing = tape.dispatcher.route.tracing
    assert tracing is not None
    require_known_offsets(tracing.graph)
    tracked = [fake.requires_grad for fake in tape.inputs]
    results = [tracing.value_of(fake) for fake in leaves(FakeTensor, tape.outputs) if fake.requires_grad]
    if visible_merges(tracing.graph, tracked, results):
        raise Unsupported("a branch or a loop decides whether a result takes gradients, or which tensor it is")
    with (
        tracing.continued(Faking(folds_literals=True, scope=tracing.scope)),
        torch.inference_mode(False),
        torch.no_grad(),
        torch_private.autocast_disabled(),
    ):
        tracer = _Tracer(tape, tracing)
        forward = tracing.graph.with_nodes(list(tracing.graph.nodes))
        places = [place for place in tracer.exposed.values() if place >= len(tape.inputs)]
        forward.outputs = [tracing.value_of(tracer.tensors[place]) for place in places]
        try:
            with tape.dispatcher, tracing.in_section(BACKWARD):
                links = tracer.links()
        except (RuntimeError, Error) as error:  # a replay meets it when eager would
            raise Unsupported(f"its backward pass cannot be captured ({error})") from error
        graph = tracing.finish(tracer.tensors[len(tape.inputs) :])
    sharing = Sharing(forward)
    passed_on = [place for place, value in zip(places, forward.outputs) if sharing.passes_on(value)]
    passed_on = [place for place in passed_on if place in tracer.roots]
    return Joint(graph, links, tracer.views, forward, places, tracer.roots, tracked, passed_on)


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
    def __init__(self, tape: Tape, tracing: Tracing) -> None:
        self._dispatcher = tape.dispatcher
        self._tracing = tracing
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
        self.exposed: dict[Value, int] = {}  # what the caller can reach between the passes, and its place
        self._sharing: dict[Memory, list[int]] = collections.defaultdict(list)
        for place, tensor in enumerate(self.tensors):
            if isinstance(tensor, FakeTensor):
                self.exposed[tracing.value_of(tensor)] = place
                self._sharing[tensor.memory].append(place)

    def _add(self, tensor: Any) -> int:
        require_strided(tensor)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _add_family(self, places: list[int], base: FakeTensor) -> None:
        """Results that share memory must be views to autograd too, or a later write would reach only one."""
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
        found = segments(roots, self._given)
        rematerialised = (value for node in self._tracing.graph.nodes if node.section > 0 for value in node.inputs)
        checkpointed = {self.exposed[value] for value in rematerialised if value.node is None and value in self.exposed}
        links = [self._link(segment) for segment in found]
        for segment, link in zip(found, links):
            link.checkpointed = checkpointed
            self._note_savers(segment, link)
        return links

    def _note_savers(self, segment: Segment, link: Link) -> None:
        """Finds the nodes that a backward pass uses up. Each is known by the exits that it leads to, as bits, and has
        the places that it must find unchanged. This spoils the fakes' versions, so it comes last."""
        watched: set[int] = set()
        for node, exits in segment.leads_to().items():
            saved = [tensor for tensor in saved_by(node) if isinstance(tensor, FakeTensor)]
            for tensor in (*saved, *getattr(node, "unsaved", ())):
                link.unwatched.update(self._sharing.get(getattr(tensor, "memory", None), ()))  # type: ignore[arg-type]
            if is_spent_by_use(node):
                places = {place for tensor in saved for place in self._sharing_version(tensor)}
                link.savers.setdefault(exits, set()).update(places)
                watched |= places
        link.unwatched -= watched

    def _sharing_version(self, tensor: FakeTensor) -> list[int]:
        places = self._sharing.get(tensor.memory, [])
        before = [torch_private.version_of(self.tensors[place]) for place in places]
        if places:
            torch_private.increment_versions([tensor])
        return [place for place, old in zip(places, before) if torch_private.version_of(self.tensors[place]) != old]

    def _link(self, segment: Segment) -> Link:
        link = Link(sorted(edge[1] for edge in self._places if edge[0] is segment.root and edge not in self._given))
        if not link.numbers:
            return link
        link.results = [self._places[segment.root, number] for number in link.numbers]
        types = [self.tensors[place].tensor_type for place in link.results]
        types = [type._replace(offset=0) if type.is_dense else type.contiguous() for type in types]
        start = len(self._tracing.graph.nodes)
        arrived = self._dispatcher.call(schema.Arrival([type._replace(conj=False, neg=False) for type in types]))
        customs = [node.op for node in segment.nodes if is_custom(node)]
        link.sources = [op.source for op in customs if op.source is not None]
        if is_region(segment.root):
            segment.root.reports_use = True
        for edge, gradient in zip(segment.exits, segment.pull(dict(zip(link.numbers, arrived)), create_graph=False)):
            link.gradients.append(None if gradient is None else self._add(gradient))
            link.exits.append(self._place_of(edge, gradient))
        if is_region(segment.root):
            link.flags = self._add(segment.root.used)
            link.flagged_exits = [segment.exits.index(edge) for edge in edges_from(segment.root)]
        read = {value for node in self._tracing.graph.nodes[start:] for value in node.inputs}
        link.held = sorted(self.exposed[value] for value in read if value in self.exposed)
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
