"""Captures the functions that an operator is given as subgraphs, and lifts what they close over to operands."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchwick.dispatch import aliasing, schema
from torchwick.dispatch.decomposing import Decomposing
from torchwick.dispatch.dispatcher import Args, Dispatcher, Handler, Layer, Route
from torchwick.dispatch.fake_tensor import as_fake
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.replay import Runner, replay_subgraph
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported, calling_location
from torchwick.ir.graph import Graph, Value, leaves
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import for_torch, from_torch
from torchwick.ir.types import TensorType

Invoke = Callable[[Sequence[Runner], Args], tuple[Any, ...]]


class Subgraph:
    """One function being captured. It runs on fakes, whatever the outer graph runs on."""

    def __init__(self, dispatcher: Dispatcher, parameters: Sequence[TensorType] = ()) -> None:
        outer, self._dispatcher = dispatcher.route, dispatcher
        locate = outer.tracing.locate if outer.tracing else calling_location
        self.tracing = Tracing(Faking(frugal=dispatcher.public), locate, is_subgraph=True)
        top: Handler = Decomposing(self.tracing, outer.decompositions) if outer.decompositions else self.tracing
        self._route = Route(top, (Layer.TRACE, Layer.FAKE), self.tracing, decompositions=outer.decompositions)
        self.parameters = [self.tracing.add_input(type._replace(offset=0), "") for type in parameters]
        for parameter in self.parameters:
            parameter.may_be_another = True
        self.results: list[Any] = []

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


class Staged(schema.Region):
    """A call of a control-flow operator, with graphs in place of its functions.

    Its arguments are the operator's own, then what the functions closed over, then the symbols that they use.
    """

    def __init__(
        self,
        name: str,
        subgraphs: dict[str, Graph],
        invoke: Invoke,
        types: Sequence[TensorType],
        about: schema.Behaviour,
    ) -> None:
        super().__init__(lambda *args: self.invoke(self.runners, args), name)
        self.subgraphs, self.invoke, self.behaviour = subgraphs, invoke, about
        self.types = lambda args: tuple(type._replace(offset=0) for type in types)
        self.runners: Sequence[Runner] = [replay_subgraph(graph) for graph in subgraphs.values()]

    def with_runners(self, runners: Sequence[Runner]) -> Staged:
        twin = copy.copy(self)
        twin.runners, twin.run = runners, lambda *args: self.invoke(runners, args)
        return twin


def stage(
    name: str,
    parts: dict[str, Subgraph],
    leading: Sequence[Any],
    invoke: Invoke,
    types: Sequence[TensorType],
    passed_through: Sequence[int] = (),
) -> tuple[Staged, Args]:
    """The op and its arguments. The subgraphs' parameters stand for the last of the `leading` arguments."""
    for part in parts.values():
        for result in leaves(torch.Tensor, part.results):
            part.tracing.value_of(as_fake(result))
    lifted = list({id(tensor): tensor for part in parts.values() for tensor in part.tracing.lifted}.values())
    graphs = {role: part.close(lifted) for role, part in parts.items()}
    symbols = sorted(set().union(*map(_symbols_in, graphs.values())), key=repr)
    for graph in graphs.values():
        graph.outer_symbols = symbols
    about = behaviour_of(graphs, len(leading) + len(lifted), passed_through)
    return Staged(name, graphs, invoke, types, about), (*leading, *lifted, *map(for_torch, symbols))


def behaviour_of(graphs: dict[str, Graph], operands: int, passed_through: Sequence[int] = ()) -> schema.Behaviour:
    """For an op with so many arguments before its symbols."""
    writes, returned = set[int](), set(passed_through)
    for graph in graphs.values():
        positions = dict(zip(graph.inputs, range(operands)[-len(graph.inputs) :]))
        writes.update(positions[value] for value in aliasing.written_inputs(graph))
        reach = aliasing.possible_inputs(graph)
        returned.update(positions[root] for value in leaves(Value, graph.outputs) for root in reach[value])
    return schema.Behaviour(
        writes=tuple((position, "") for position in sorted(writes)),
        is_random=any(schema.behaviour(node.op).is_random for graph in graphs.values() for node in graph.nodes),
        may_return=tuple(sorted(returned)),
    )


def _symbols_in(graph: Graph) -> set[Symbolic]:
    sizes = leaves(Symbolic, [(value.type.shape, value.type.strides) for value in graph.values()])
    own = leaves(Symbolic, [node.result for node in graph.nodes])
    return graph.used_symbols().union(*(size.symbols for size in sizes)).difference(own)
