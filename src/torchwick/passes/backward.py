"""Adds the backward pass to a captured graph, by running PyTorch's autograd engine over the capture's own fakes."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any

import torch

from torchwick import torch_private
from torchwick.dispatch import schema
from torchwick.dispatch.differentiating import is_region
from torchwick.dispatch.dispatcher import Dispatcher
from torchwick.dispatch.fake_tensor import FakeTensor, require_strided
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.segments import Edge, Segment, edges_from, segments
from torchwick.errors import Error, Unsupported
from torchwick.ir.graph import BACKWARD, Graph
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


@dataclass
class Joint:
    """A graph whose outputs are the capture's own, then what autograd needs besides, gradients included."""

    graph: Graph
    links: list[Link]  # in the order of their segments
    roots: list[int]  # the places of the results from which the segments were found
    views: list[tuple[int, int, bool]]  # a result, what it must be a view of, and whether gradients flow between them
    forward: Graph  # as it was captured, with the roots as its outputs


def differentiate(tape: Tape) -> Joint:
    tracing = tape.dispatcher.route.tracing
    assert tracing is not None
    with (
        tracing.continued(Faking(folds_literals=True, scope=tracing.scope)),
        torch.inference_mode(False),
        torch.no_grad(),
        torch_private.autocast_disabled(),
    ):
        tracer = _Tracer(tape)
        forward = tracing.graph.with_nodes(list(tracing.graph.nodes))
        forward.outputs = [tracing.value_of(tracer.tensors[place]) for place in tracer.roots]
        try:
            with tape.dispatcher, tracing.in_section(BACKWARD):
                links = tracer.links()
        except (RuntimeError, Error) as error:  # a replay meets it when eager would
            raise Unsupported(f"its backward pass cannot be captured ({error})") from error
        graph = tracing.finish(tracer.tensors[len(tape.inputs) :])
    return Joint(graph, links, tracer.roots, tracer.views, forward)


class _Tracer:
    def __init__(self, tape: Tape) -> None:
        self._dispatcher = tape.dispatcher
        self.tensors: list[Any] = [*tape.inputs, *tape.outputs]
        self._inputs = {id(fake): place for place, fake in enumerate(tape.inputs)}
        self.roots: list[int] = []
        self.views: list[tuple[int, int, bool]] = []
        self._find_roots()
        self._places: dict[Edge, int] = {_edge_of(self.tensors[place]): place for place in self.roots}

    def _add(self, tensor: Any) -> int:
        require_strided(tensor)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _find_roots(self) -> None:
        """Results that share memory must be views to autograd too, or a later write would change only one history."""
        families = collections.defaultdict(list)
        for place, tensor in list(enumerate(self.tensors))[len(self._inputs) :]:
            if isinstance(tensor, FakeTensor) and tensor.requires_grad:
                families[id(_base_of(tensor))].append(place)
        for identity, places in families.items():
            base = _base_of(self.tensors[places[0]])
            heads = [p for p in places if self.tensors[p].grad_fn and (places == [p] or _fills(self.tensors[p], base))]
            if identity in self._inputs:
                head = self._inputs[identity]
            elif base.grad_fn is None:
                raise Unsupported("it returns a leaf of its own making")
            else:
                head = heads[0] if heads else self._add(base)
                self.roots.append(head)
            for place in (place for place in places if place != head):
                view, whole = self.tensors[place].tensor_type, self.tensors[head].tensor_type
                if (view.dtype, view.conj, view.neg) != (whole.dtype, whole.conj, whole.neg) or whole.may_overlap:
                    raise Unsupported("it returns a view that takes gradients, and is no plain window")
                self.views.append((place, head, self.tensors[place].grad_fn is not None))

    def links(self) -> list[Link]:
        roots = [self.tensors[place].grad_fn for place in self.roots]
        return [self._link(segment) for segment in segments(roots, lambda node: hasattr(node, "variable"))]

    def _link(self, segment: Segment) -> Link:
        link = Link(sorted(number for node, number in self._places if node is segment.root))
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
        if hasattr(edge[0], "variable"):
            if id(edge[0].variable) not in self._inputs:
                raise Unsupported("its results depend on a leaf of its own making")
            return self._inputs[id(edge[0].variable)]
        if edge not in self._places and gradient is not None:
            shape = [for_torch(size) for size in gradient.tensor_type.shape]
            self._places[edge] = self._add(torch.zeros((), dtype=gradient.dtype).expand(shape))
        return self._places.get(edge)


def _edge_of(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _base_of(tensor: Any) -> Any:
    base = torch_private.base_of(tensor)
    return tensor if base is None else base


def _fills(view: FakeTensor, base: FakeTensor) -> bool:
    mine, whole = view.tensor_type, base.tensor_type
    return view is base or (mine.is_dense and mine.numel == whole.numel and mine.dtype == whole.dtype)
