"""From a captured graph to one of functional primitives, by sending it through more dispatch layers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from torchwick.dispatch import schema
from torchwick.dispatch.decomposing import Lowering
from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.early_writes import sparsely_written
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.functionalizing import Functionalizing
from torchwick.dispatch.handler import Args, Kwargs
from torchwick.dispatch.inference import covers
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported
from torchwick.host import dump, torch_private
from torchwick.ir.checker import check_graph
from torchwick.ir.graph import FORWARD, Graph, Node, Value, leaves, map_leaves
from torchwick.ir.printer import format_graph
from torchwick.ir.regions import CustomBackward
from torchwick.ir.symbolic import Symbolic, substituted
from torchwick.ir.symint import for_torch
from torchwick.ir.types import TensorType
from torchwick.ops import primitives
from torchwick.ops.table import aten
from torchwick.passes.assumptions import solve_equalities
from torchwick.passes.complex_pairs import ComplexAsPairs
from torchwick.passes.copying import copy_period, periods_of
from torchwick.passes.counting import by_counting, counted_size
from torchwick.passes.cse_dce import merge_duplicates, remove_unused
from torchwick.passes.decoding import SingleQueries
from torchwick.passes.masked_writes import MaskedWrites
from torchwick.passes.masks import MasksAsBits
from torchwick.passes.sorting import SortsOfKeys
from torchwick.passes.summing import SumsInParts

# Each op passes through these in turn, in one retrace of the graph.
REWRITES: dict[str, Callable[[Any], Any]] = {
    "masks as bits": MasksAsBits,
    "masked writes": MaskedWrites,
    "single queries": SingleQueries,
    "functionalize": Functionalizing,
    "sorts of keys": SortsOfKeys,
    "complex as pairs": ComplexAsPairs,
    "decompose": Lowering,
    "sums in parts": SumsInParts,
}
# And the whole graph through these.
PASSES: dict[str, Callable[[Graph], Graph]] = {
    "cse": merge_duplicates,
    "dce": remove_unused,
}


def lower(graph: Graph, may_write_early: bool = False) -> Graph:
    """The result is right only where no gradients are needed. It writes only to its inputs, and by default last."""
    sizes = leaves(Symbolic, [(value.type.shape, value.type.strides) for value in graph.inputs])
    if not all(size.symbols.issubset(graph.outer_symbols) for size in sizes):
        raise Unsupported("the layout of an input depends on a symbol that the graph is not given")
    with torch.inference_mode(False), torch.no_grad(), torch_private.autocast_disabled():
        retrace: Callable[[Graph], Graph] = functools.partial(
            _retrace, written_early=sparsely_written(graph) if may_write_early else set()
        )
        for name, run in {"rewrites": retrace, **PASSES}.items():
            graph = run(graph)
            dump.write(f"{name}.txt", functools.partial(format_graph, graph))
    check_graph(graph)
    return graph


class _Recalling:
    """Gives a symbolic node that has no rule the result that it was captured with, and so keeps its symbols."""

    def __init__(self, graph: Graph) -> None:
        self.node: Node | None = None
        self._faking = Faking()
        self._solved = solve_equalities(graph)

    def solved(self, tree: Any) -> Any:
        if not self._solved:
            return tree
        tree = map_leaves(TensorType, lambda type: type.map_sizes(self.solved), tree)
        return map_leaves(Symbolic, lambda number: substituted(number, self._solved), tree)

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        node = self.node
        about = schema.behaviour(op)
        is_on_copies = isinstance(op, schema.OnCopies)
        is_whole_node = node and node.op is (op.op if is_on_copies else op) and not about.is_view and not about.writes
        if not (node and is_whole_node and not covers(op, args, kwargs) and _cannot_be_inferred(node)):
            return self._faking.handle(op, args, kwargs)
        result = map_leaves(Value, lambda value: FakeTensor.of_type(self.solved(value.type)), node.result)
        if not is_on_copies:
            return result
        targets = schema.written_arguments(node.op, args, kwargs)
        copies = [FakeTensor.of_type(target.tensor_type._replace(offset=0)) for target in targets]
        return schema.with_written_results(node.op, (), {}, result), copies


def _cannot_be_inferred(node: Node) -> bool:
    numbers = leaves(Symbolic, (node.args, node.kwargs, node.result))
    is_symbolic = any(True for _ in numbers) or any(value.type.is_symbolic for value in node.inputs + node.outputs)
    return is_symbolic or schema.behaviour(node.op).reads_values or schema.is_custom(node.op)


def _in_any_grad_mode(node: Node) -> Node:
    if node.op is aten.mkldnn_rnn_layer.default and node.grad_enabled:
        node = copy.copy(node)
        node.op = primitives.recurrent_layer_for_training
    return node


def _retrace(graph: Graph, written_early: set[Value]) -> Graph:
    recalling = _Recalling(graph)
    tracing = Tracing(recalling, lambda: recalling.node.location if recalling.node else None)
    tracing.graph.outer_symbols = graph.outer_symbols
    top: Any = tracing
    layers = {name: (top := layer(top)) for name, layer in reversed(REWRITES.items())}
    functionalizing = layers["functionalize"]
    fakes = {value: tracing.add_input(recalling.solved(value.type), value.name) for value in graph.inputs}
    fakes |= {value: FakeTensor.of_constant(tensor) for value, tensor in graph.constants.items()}
    for value in written_early:
        functionalizing.write_early(fakes[value])

    def bind(size: Symbolic, count: torch.Tensor) -> Any:
        tracing.record(aten._local_scalar_dense.default, (functionalizing.result(count),), size)
        return for_torch(size)

    copies: dict[Value, Value] = {}  # the lowered values that were copied, and have no fake until one is needed

    def fake_of(value: Value) -> FakeTensor:
        if value not in fakes:
            fakes[value] = tracing.fake_of(copies[value])
        return fakes[value]

    def lower_node(node: Node) -> list[Node]:
        start = len(tracing.graph.nodes)
        recalling.node = node = _in_any_grad_mode(node)
        tracing.section = node.section
        if node.op is primitives.assume:
            tracing.record(node.op, node.args, None)
            return tracing.graph.nodes[start:]
        args, kwargs = map_leaves(Value, fake_of, recalling.solved((node.args, node.kwargs)))
        if isinstance(node.regions, CustomBackward):
            result: Any = [functionalizing.handle(aten.detach.default, (x,), {}) for x in args[node.regions.results]]
        elif (size := counted_size(node)) is not None:
            with Dispatcher(Route(top), takes_every_op=True):
                result = by_counting(node.op, args, recalling.solved(node.result.type), functools.partial(bind, size))
        else:
            result = top.handle(node.op, args, kwargs)
        fakes.update(zip(node.outputs, leaves(FakeTensor, result), strict=True))
        return tracing.graph.nodes[start:]

    def lowered(value: Value) -> Value:
        return copies.get(value) or tracing.value_of(fakes[value])

    before, periods, after = periods_of(graph)
    for node in before:
        lower_node(node)
    model = [(node, lower_node(node)) for node in periods[0]]
    for period in periods[1:]:
        if copied := copy_period(model, period, lowered):
            tracing.graph.nodes += copied.nodes
            copies |= copied.values
        else:
            for node in period:
                lower_node(node)
    for node in after:
        lower_node(node)
    recalling.node = None
    tracing.section = FORWARD
    outputs: dict[Value, Value] = {}
    taken = set(tracing.graph.inputs)
    for value in dict.fromkeys(leaves(Value, graph.outputs)):
        result = functionalizing.result(fake_of(value))
        if tracing.value_of(result) in taken and value not in graph.inputs:
            result = tracing.handle(aten.alias.default, (result,), {})  # eager's is an object of its own
        outputs[value] = tracing.value_of(result)
        taken.add(outputs[value])
    functionalizing.write_back()
    return tracing.finish(map_leaves(Value, outputs.__getitem__, graph.outputs))
