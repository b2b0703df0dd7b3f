"""A graph as JSON. Its values are numbered as they are defined: inputs, constants, and then results."""

from __future__ import annotations

import os
from typing import Any

import torch

from torchwick.dispatch import seeding
from torchwick.errors import Location
from torchwick.exporting.saving.constants import encoded_atom
from torchwick.exporting.saving.expressions import NumberWriter
from torchwick.exporting.saving.operators import ANY_REGISTERED, operator_named
from torchwick.exporting.saving.reading import Malformed, need
from torchwick.ir.graph import Graph, Node, Value
from torchwick.ir.regions import Cond, ControlFlow, CustomBackward, Scan
from torchwick.ir.types import CPU, TensorType
from torchwick.ops import primitives


def encoded_graph(graph: Graph) -> dict[str, Any]:
    """Without its constants."""
    writer = _Writer()
    encoded = writer.graph(graph)
    return {"numbers": writer.numbers.table, "types": writer.types, "graph": encoded}


def _place(location: Location | None) -> dict[str, str]:
    """Folders are the author's own business."""
    return {"at": f"{os.path.basename(location.file).strip('<>')}:{location.line}"} if location else {}


class _Writer:
    def __init__(self) -> None:
        self.numbers = NumberWriter()
        self.types: list[Any] = []
        self._type_numbers: dict[str, int] = {}

    def graph(self, graph: Graph) -> dict[str, Any]:
        values = {value: number for number, value in enumerate(graph.values())}
        return {
            "inputs": [self._type(value.type) for value in graph.inputs],
            "symbols": list(map(self.numbers.encoded, graph.outer_symbols)),
            "guards": [{"holds": self.numbers.encoded(guard), **_place(at)} for guard, at in graph.guards.items()],
            "grad": graph.grad_enabled,
            "nodes": [self._located_node(node, values) for node in graph.nodes],
            "outputs": [self._argument(output, values) for output in graph.outputs],
        }

    def _type(self, type: TensorType) -> int:
        key = repr(tuple(type))
        if key not in self._type_numbers:
            need(
                type.device == CPU and type.layout is torch.strided, "it has a tensor that is sparse or not on the CPU"
            )
            self._type_numbers[key] = len(self.types)
            record = encoded_atom(type.dtype) | {"offset": self.numbers.encoded(type.offset)}
            record |= {part: list(map(self.numbers.encoded, getattr(type, part))) for part in ("shape", "strides")}
            self.types.append(record | {flag: True for flag in ("conj", "neg") if getattr(type, flag)})
        return self._type_numbers[key]

    def _located_node(self, node: Node, values: dict[Value, int]) -> dict[str, Any]:
        try:
            return self._node(node, values)
        except Malformed as problem:
            raise Malformed(
                f"{problem} ({node.location})" if node.location and not node.subgraphs else problem
            ) from None

    def _node(self, node: Node, values: dict[Value, int]) -> dict[str, Any]:
        op, args = node.op, node.args
        record: dict[str, Any] = {"op": str(op)}
        if op is primitives.custom_function:
            cause = f"it calls the custom autograd function `{args[0].__name__}`, whose backward only `export` captures"
            raise Malformed(cause)
        need(op not in seeding.OPS, "it seeds a generator, which a file may not do")
        if op is primitives.assume:
            args = args[:1]
        elif op is primitives.expect:
            record |= {"value": self._argument(args[0], values), "read": str(args[1])}
            args = args[2:]
        elif isinstance(node.regions, CustomBackward):
            record["has_gradient"] = list(node.regions.has_gradient)
        elif isinstance(node.regions, Cond) and node.regions.results:
            record["new_sizes"] = True
        elif isinstance(node.regions, Scan):
            record |= {"carried": node.regions.carried, "parameters": node.regions.parameters}
        elif not isinstance(node.regions, ControlFlow):
            need(
                operator_named(str(op), ANY_REGISTERED) is op,
                f"it uses the operator `{op}`, which is defined in Python",
            )
        record["args"] = [self._argument(argument, values) for argument in args]
        optional = {
            "kwargs": {name: self._argument(argument, values) for name, argument in node.kwargs.items()},
            "graphs": {role: self.graph(part) for role, part in node.subgraphs.items()},
            "no_grad": not node.grad_enabled,
        }
        record |= {key: part for key, part in optional.items() if part}
        return record | {"result": self._argument(node.result, None), **_place(node.location)}

    def _argument(self, argument: Any, values: dict[Value, int] | None) -> Any:
        """Without `values`, it is a result, whose tensors are being defined."""
        if isinstance(argument, Value):
            return {"type": self._type(argument.type)} if values is None else {"value": values[argument]}
        if isinstance(argument, list | tuple):
            parts = [self._argument(part, values) for part in argument]
            return parts if isinstance(argument, list) else {"tuple": parts}
        return self.numbers.encoded(argument)
