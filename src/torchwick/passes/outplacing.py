"""Replaces a traced graph's in-place ops with their functional forms."""

from __future__ import annotations

import copy

from torchwick import torch_private
from torchwick.dispatch import schema
from torchwick.dispatch.dispatcher import Dispatcher, Layer, Route
from torchwick.dispatch.fake_tensor import FakeTensor, original
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.functionalizing import Functionalizing
from torchwick.dispatch.replay import replay_traced
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported
from torchwick.ir.graph import Graph, Node
from torchwick.ir.symbolic import example_of
from torchwick.ir.symint import from_torch
from torchwick.ops import own


def without_writes(graph: Graph) -> tuple[Graph, list[int]]:
    """The new graph, and which of its constants and inputs the old one changed. Their new contents end its outputs."""
    tracing = Tracing(Faking(frugal=True), lambda: None)
    functionalizing = Functionalizing(tracing)
    constants = [FakeTensor.of_constant(tensor) for tensor in graph.constants.values()]
    for value, constant in zip(graph.constants, constants):
        tracing.value_of(constant).name = value.name
    types = [value.type.map_sizes(example_of).with_symbols(tracing.scope) for value in graph.inputs]
    sources = [*constants, *(tracing.add_input(type, value.name) for type, value in zip(types, graph.inputs))]
    run = replay_traced(graph.with_nodes(list(map(_keeping_metadata, graph.nodes))))
    with Dispatcher(Route(functionalizing, (Layer.TRACE, Layer.FAKE), tracing)), torch_private.below_autograd():
        results = run(*sources)
    outputs = [functionalizing.result(r) if isinstance(r, FakeTensor) else from_torch(r) for r in results]
    changed = list(functionalizing.changed())
    places = [id(original(source)) for source in sources]
    written = [places.index(id(original(target))) for target, _ in changed]
    return tracing.finish([*outputs, *(contents for _, contents in changed)]), written


def _keeping_metadata(node: Node) -> Node:
    """Later nodes read the result of `t_`, so a view of the old tensor serves them as well."""
    if node.op is own.custom_function:
        raise Unsupported(f"`{node.args[0].__name__}` is a custom autograd function, which is kept whole")
    if not schema.behaviour(node.op).changes_metadata:
        return node
    twin = schema.functional_twin(node.op)
    if twin is None or not schema.behaviour(twin).is_view:
        raise Unsupported(f"`{node.op}` has no functional form")
    view = copy.copy(node)
    view.op = twin
    return view
