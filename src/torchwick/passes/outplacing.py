"""Replaces a traced graph's in-place ops with their functional forms."""

from __future__ import annotations

import copy

from torchwick.dispatch import checks, schema, seeding
from torchwick.dispatch.dispatcher import Dispatcher, Layer, Route
from torchwick.dispatch.fake_tensor import FakeTensor, original
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.functionalizing import Functionalizing
from torchwick.dispatch.replay import replay_traced
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import Graph, Node, Value
from torchwick.ir.symbolic import example_of
from torchwick.ir.symint import from_torch
from torchwick.ops import primitives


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
    if node.op is primitives.custom_function:
        raise Unsupported(f"`{node.args[0].__name__}` is a custom autograd function, which is kept whole")
    if node.op in (*seeding.OPS, checks.expect_offset):
        raise Unsupported("it seeds a generator or reads a storage offset, which only real tensors can repeat")
    if not schema.behaviour(node.op).changes_metadata:
        return node
    if _may_be_the_callers(node.args[0]):
        raise Unsupported(f"`{node.op}` changes the shape of an argument or a buffer")
    twin = schema.functional_twin(node.op)
    if twin is None or not schema.behaviour(twin).is_view:
        raise Unsupported(f"`{node.op}` has no functional form")
    view = copy.copy(node)
    view.op = twin
    return view


def _may_be_the_callers(value: Value) -> bool:
    """A write gives its own operand back, and so may a composite view such as `contiguous`."""
    while value.node is not None:
        about = schema.behaviour(value.node.op)
        if not (about.writes or (about.is_composite and about.is_view)):
            return False
        value = value.node.inputs[0]
    return True
