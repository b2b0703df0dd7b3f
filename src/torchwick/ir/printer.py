"""A graph as text: one typed value a line, the same on every run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch

from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.symbolic import Symbolic


def format_graph(graph: Graph) -> str:
    return "\n".join(Printer().lines(graph, "graph"))


class Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        self._numbers = itertools.count()

    def lines(self, graph: Graph, title: str) -> Iterator[str]:
        yield f"{title}({', '.join([*map(self._declare, graph.inputs), *map(repr, graph.outer_symbols)])}):"
        yield from (f"  assume {guard}" for guard in graph.guards)
        yield from (f"  {self._declare(value)} = constant" for value in graph.constants)
        for node in graph.nodes:
            yield f"  {self.statement(node)}{_comment(node)}"
            for role, subgraph in node.subgraphs.items():
                yield from (f"    {line}" for line in self.lines(subgraph, role))
        yield f"  return {', '.join(map(self._show, graph.outputs))}".rstrip()

    def statement(self, node: Node) -> str:
        targets = [*map(self._declare, node.outputs), *map(repr, leaves(Symbolic, node.result))]
        return f"{', '.join(targets)}{' = ' if targets else ''}{self._call(node)}"

    def _declare(self, value: Value) -> str:
        name = value.name if value.name and value.name not in self._taken else f"{value.name}%{next(self._numbers)}"
        self._names[value] = name
        self._taken.add(name)
        return f"{name}: {value.type}"

    def _show(self, argument: Any) -> str:
        if isinstance(argument, Value):
            return self._names.get(argument, "?")
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._show, argument))}]"
        if callable(argument):
            return str(getattr(argument, "__name__", type(argument).__name__))
        return "generator" if isinstance(argument, torch.Generator) else repr(argument)

    def _call(self, node: Node) -> str:
        arguments = [*map(self._show, node.args), *(f"{key}={self._show(value)}" for key, value in node.kwargs.items())]
        name = str(node.op).removeprefix("aten.").removeprefix("torchwick.").removesuffix(".default")
        return f"{name}({', '.join(arguments)})"


def _comment(node: Node) -> str:
    return f"  # {os.path.basename(node.location.file)}:{node.location.line}" if node.location else ""
