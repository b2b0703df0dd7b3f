"""What the text and the page have in common: a graph grouped by source line, and kernels grouped by name."""

from __future__ import annotations

import itertools
import linecache
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchwick.errors import Location
from torchwick.frontend.guards.labels import plain_label
from torchwick.ir.graph import Graph, Node
from torchwick.ir.printer import Printer
from torchwick.report.findings import GraphReport, KernelTime, counted


class Passage(NamedTuple):
    """The ops that one line of source gave, one after another."""

    location: Location | None
    lines: list[str]


class _Lister(Printer):
    def located(self, graph: Graph, indent: str = "") -> Iterator[tuple[Location | None, str]]:
        for value in (*graph.inputs, *graph.constants):
            self._declare(value)
        for node in graph.nodes:
            yield node.location, plain_label(indent + self.statement(node))
            for role, subgraph in node.subgraphs.items():
                inner = list(self.located(subgraph, indent + "    "))
                yield node.location, f"{indent}  {role}({', '.join(map(self._show, subgraph.inputs))}):"
                yield from inner
                results = ", ".join(map(self._show, subgraph.outputs))
                yield inner[-1][0] if inner else node.location, f"{indent}    yield {results}"


def passages(graph: Graph) -> list[Passage]:
    grouped = itertools.groupby(_Lister().located(graph), key=lambda pair: pair[0])
    return [Passage(location, [text for _, text in pairs]) for location, pairs in grouped]


def grouped_kernels(graph: GraphReport) -> list[tuple[int, KernelTime]]:
    """Slowest first. Those of a repeated layer are added up, and come with their number."""
    groups: dict[object, list[KernelTime]] = {}
    for kernel in graph.kernels:
        groups.setdefault(kernel[:3], []).append(kernel)
    summed = [(len(same), same[0]._replace(seconds=sum(each.seconds for each in same))) for same in groups.values()]
    return sorted(summed, key=lambda pair: -pair[1].seconds)


def headline(graph: GraphReport) -> str:
    ran = f"{counted(graph.calls, 'call')} took {duration(graph.seconds)}"
    return f"{counted(len(graph.ops()), 'op')}, compiled in {duration(graph.compile_seconds)}; {ran}"


def time_of(kernel: KernelTime) -> str:
    return duration(kernel.seconds) if kernel.calls else "not run"


def source_of(location: Location | None) -> str:
    return linecache.getline(*location).strip() if location else ""


def places(locations: Iterable[Location | None]) -> str:
    """As in `net.py:11,12`."""
    lines: dict[str, list[int]] = {}
    for file, line in filter(None, locations):
        lines.setdefault(os.path.basename(file), []).append(line)
    return " ".join(f"{file}:{','.join(map(str, sorted(numbers)))}" for file, numbers in lines.items())


def type_of_result(node: Node) -> str:
    return str(node.outputs[0].type).partition("{")[0] if node.outputs else ""


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def printable(text: str) -> str:
    """A name with a newline or an escape code in it must not take over the layout, or the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
