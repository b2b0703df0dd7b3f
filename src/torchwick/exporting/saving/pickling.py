"""Pickles a graph as the data that a file would hold. Its tensors and classes are left to pickle itself."""

from __future__ import annotations

from typing import Any

from torchwick.errors import Error
from torchwick.exporting.saving.decoding import decoded_graph
from torchwick.exporting.saving.encoding import encoded_graph
from torchwick.exporting.saving.operators import ANY_REGISTERED
from torchwick.exporting.saving.programs import results_of, signature_of
from torchwick.exporting.saving.reading import Malformed
from torchwick.runtime.graph import Graph


def reduced(graph: Graph) -> Any:
    try:
        record = encoded_graph(graph._graph)
    except Malformed as problem:
        raise Error(f"the graph cannot be pickled: {problem}\n  Save its state_dict(), and capture it again.") from None
    names = [value.name for value in (*graph._graph.inputs, *graph._graph.constants)]
    rest: Any = signature_of(graph), results_of(graph), [], graph._written, graph._replaced
    return _restored, (record, graph.constants, names, rest)


def _restored(record: Any, constants: Any, names: list[str], rest: Any) -> Graph:
    graph = decoded_graph(record, constants, ANY_REGISTERED)  # a pickle can run anything
    for value, name in zip((*graph.inputs, *graph.constants), names):
        value.name = name
    return Graph(graph, *rest)
