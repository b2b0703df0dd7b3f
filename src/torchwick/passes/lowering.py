"""From a captured graph to one of functional primitives, by sending it through more dispatch layers."""

from __future__ import annotations

import torch

from torchwick import torch_private
from torchwick.dispatch.decomposing import Lowering
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.functionalizing import Functionalizing
from torchwick.dispatch.tracing import Tracing
from torchwick.ir.checker import check_graph
from torchwick.ir.graph import Graph, Node, Value, leaves, map_leaves
from torchwick.ops.table import aten
from torchwick.passes.redundancy import merge_duplicates, remove_unused


def lower(graph: Graph) -> Graph:
    """The result writes only at its end, to its inputs. It is right only where no gradients are needed."""
    with torch.inference_mode(False), torch.no_grad(), torch_private.autocast_disabled():
        graph = remove_unused(merge_duplicates(_retrace(graph)))
    check_graph(graph)
    return graph


def _retrace(graph: Graph) -> Graph:
    node: Node | None = None
    tracing = Tracing(Faking(), lambda: node.location if node else None)
    functionalizing = Functionalizing(Lowering(tracing))
    fakes = {value: tracing.add_input(value.type, value.name) for value in graph.inputs}
    fakes |= {value: FakeTensor.of_constant(tensor) for value, tensor in graph.constants.items()}
    for node in graph.nodes:
        result = functionalizing.handle(node.op, *map_leaves(Value, fakes.__getitem__, (node.args, node.kwargs)))
        fakes.update(zip(node.outputs, leaves(FakeTensor, result), strict=True))
    node = None
    outputs: list[Value] = []
    for value in graph.outputs:
        result = functionalizing.result(fakes[value])
        if tracing.value_of(result) in (*outputs, *tracing.graph.inputs) and value not in graph.inputs:
            result = tracing.handle(aten.alias.default, (result,), {})  # eager's is an object of its own
        outputs.append(tracing.value_of(result))
    functionalizing.write_back()
    return tracing.finish(outputs)
