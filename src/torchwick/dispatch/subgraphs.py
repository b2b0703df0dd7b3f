"""Captures the functions that an operator is given as regions, and lifts what they close over to operands."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchwick.dispatch import aliasing, schema
from torchwick.dispatch.decomposing import Decomposing
from torchwick.dispatch.dispatcher import Dispatcher, Layer, Route
from torchwick.dispatch.fake_mode import mark_as_computed
from torchwick.dispatch.fake_tensor import as_fake
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.handler import Args, Handler
from torchwick.dispatch.tracing import Tracing
from torchwick.dispatch.tracking import Sharing
from torchwick.errors import Unsupported, calling_location
from torchwick.ir.graph import Graph, Regions, Value, leaves
from torchwick.ir.regions import Cond, ControlFlow, WhileLoop
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import for_torch, from_torch
from torchwick.ir.types import TensorType


class Subgraph:
    """One function being captured. It runs on fakes, whatever the outer graph runs on."""

    def __init__(self, dispatcher: Dispatcher, parameters: Sequence[TensorType] = ()) -> None:
        outer = dispatcher.route
        self._dispatcher = dispatcher
        locate = outer.tracing.locate if outer.tracing else calling_location
        faking = Faking(frugal=dispatcher.public, guesses_sizes=not dispatcher.public)
        self.tracing = Tracing(faking, locate, is_subgraph=True, outer=outer.tracing)
        top: Handler = Decomposing(self.tracing, outer.decompositions) if outer.decompositions else self.tracing
        self._route = Route(top, (Layer.TRACE, Layer.FAKE), self.tracing, decompositions=outer.decompositions)
        self.parameters = [self.tracing.add_input(type._replace(offset=0), "") for type in parameters]
        for parameter in self.parameters:
            parameter.may_be_another = True
        self.results: list[Any] = []
        self.numbers: list[Symbolic] = []  # whose symbols it must be given, used or not

    def track(self, tracked: Sequence[bool]) -> None:
        """Lets parameters take gradients. Like the tensors that they stand for, they may then still be written to."""
        for parameter in itertools.compress(self.parameters, tracked if torch.is_grad_enabled() else ()):
            mark_as_computed(parameter)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._dispatcher.rerouted(self._route):
            yield

    def close(self, lifted: list[torch.Tensor]) -> Graph:
        """Its inputs are its parameters, and then all of `lifted`."""
        inputs = [*self.tracing.graph.inputs[: len(self.parameters)], *self._inputs_for(lifted)]
        graph = self.tracing.finish(
            [as_fake(r) if isinstance(r, torch.Tensor) else from_torch(r) for r in self.results]
        )
        graph.inputs = inputs
        owner = aliasing.owners(graph)
        if any(schema.behaviour(node.op).changes_metadata and owner[node.args[0]] in inputs for node in graph.nodes):
            raise Unsupported(
                "a branch or a loop changes the shape of a tensor from outside it", "Work on a view of it."
            )
        return graph

    def _inputs_for(self, lifted: list[torch.Tensor]) -> list[Value]:
        """A tensor that was written to has a later value too, but its input is the first."""
        for tensor in lifted:
            self.tracing.value_of(as_fake(tensor))
        first = dict(zip(map(id, self.tracing.lifted), self.tracing.graph.inputs[len(self.parameters) :]))
        return [first[id(tensor)] for tensor in lifted]


def closed(parts: dict[str, Subgraph], *own: Symbolic) -> tuple[dict[str, Graph], Args]:
    """The graphs, and the arguments that their node takes after its own: lifted tensors, and then symbols.

    After those the graphs take the symbols that the node itself gives them, its `own`.
    """
    for part in parts.values():
        for result in leaves(torch.Tensor, part.results):
            part.tracing.value_of(as_fake(result))
    lifted = list({id(tensor): tensor for part in parts.values() for tensor in part.tracing.lifted}.values())
    graphs = {role: part.close(lifted) for role, part in parts.items()}
    wanted = (number.symbols for part in parts.values() for number in part.numbers)
    symbols = sorted(set().union(*map(_symbols_in, graphs.values()), *wanted).difference(own), key=repr)
    for graph in graphs.values():
        graph.outer_symbols = [*symbols, *own]
    return graphs, (*lifted, *map(for_torch, symbols))


def behaviour_of(regions: Regions) -> schema.Behaviour:
    """The effects of a node are those of its regions."""
    graphs = regions.graphs
    writes = set[int]()
    returned = set(range(regions.carried) if isinstance(regions, WhileLoop) else ())  # it may make no pass
    for graph in graphs.values():
        positions = {value: position for position, value in enumerate(graph.inputs, regions.first_input)}
        writes.update(positions[value] for value in aliasing.written_inputs(graph))
        reach = aliasing.possible_inputs(graph)
        returned.update(positions[root] for value in leaves(Value, graph.outputs) for root in reach[value])
        if isinstance(regions, Cond) and _results_may_share(graph):
            returned.add(0)  # the predicate, which stands for memory that the results have in common
    return schema.Behaviour(
        writes=tuple((position, "") for position in sorted(writes)),
        is_random=any(schema.behaviour(node.op).is_random for graph in graphs.values() for node in graph.nodes),
        may_return=tuple(sorted(returned)),
    )


def _results_may_share(graph: Graph) -> bool:
    sharing = Sharing(graph)
    results = leaves(Value, graph.outputs)
    return any(sharing.roots(one) & sharing.roots(other) for one, other in itertools.combinations(results, 2))


def _symbols_in(graph: Graph) -> set[Symbolic]:
    sizes = leaves(Symbolic, [(value.type.shape, value.type.strides) for value in graph.values()])
    own = set(leaves(Symbolic, [node.result for node in graph.nodes]))
    own.update(*(node.regions.new_sizes() for node in graph.nodes if isinstance(node.regions, ControlFlow)))
    return graph.used_symbols().union(*(size.symbols for size in sizes)).difference(own)
