"""A graph as text: one typed value a line, the same on every run."""

from __future__ import annotations

import os
from typing import Any

import torch

from torchwick.ir.graph import Graph, Node, Value


def format_graph(graph: Graph) -> str:
    names = _names(graph)

    def declare(value: Value) -> str:
        return f"{names[value]}: {value.type}"

    lines = [f"graph({', '.join(map(declare, graph.inputs))}):"]
    lines += [f"  {declare(value)} = constant" for value in graph.constants]
    for node in graph.nodes:
        targets = f"{', '.join(map(declare, node.outputs))} = " if node.outputs else ""
        lines.append(f"  {targets}{_call(node, names)}{_comment(node)}")
    lines.append(f"  return {', '.join(names.get(value, '?') for value in graph.outputs)}".rstrip())
    return "\n".join(lines)


def _names(graph: Graph) -> dict[Value, str]:
    names: dict[Value, str] = {}
    taken: set[str] = set()
    for number, value in enumerate(graph.values()):
        names[value] = value.name if value.name and value.name not in taken else f"{value.name}%{number}"
        taken.add(names[value])
    return names


def _call(node: Node, names: dict[Value, str]) -> str:
    def show(argument: Any) -> str:
        if isinstance(argument, Value):
            return names.get(argument, "?")
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(show, argument))}]"
        return "generator" if isinstance(argument, torch.Generator) else repr(argument)

    arguments = [*map(show, node.args), *(f"{key}={show(value)}" for key, value in node.kwargs.items())]
    return f"{str(node.op).removeprefix('aten.').removesuffix('.default')}({', '.join(arguments)})"


def _comment(node: Node) -> str:
    return f"  # {os.path.basename(node.location.file)}:{node.location.line}" if node.location else ""
