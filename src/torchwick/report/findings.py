"""What `explain` finds out, as data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchwick.errors import Location, describe
from torchwick.frontend.guards.explanations import Guard
from torchwick.ir.graph import Graph, Node
from torchwick.ir.printer import format_graph


class Finding(NamedTuple):
    """A break, a recompile, or a reason to run eagerly."""

    cause: str
    location: Location | None
    remedy: str

    def __str__(self) -> str:
        return describe(*self)


class Fallback(NamedTuple):
    op: str
    location: Location | None


class KernelTime(NamedTuple):
    name: str  # its kind, and the sizes of its loops
    ops: tuple[str, ...]
    locations: tuple[Location, ...]
    calls: int
    seconds: float  # over all the calls


@dataclass(eq=False, repr=False)
class GraphReport:
    """One captured graph, and how it ran."""

    ir: Graph
    guards: list[Guard] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    kernels: list[KernelTime] = field(default_factory=list)
    calls: int = 0
    seconds: float = 0.0  # over all the calls, with the ops that fell back
    compile_seconds: float = 0.0
    loops: dict[object, Callable[[], str]] = field(default_factory=dict)  # by a kernel's name, ops and locations

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self.ir.nodes)

    def ops(self) -> list[str]:
        return [str(node.op) for node in self.ir.all_nodes()]

    def __str__(self) -> str:
        return format_graph(self.ir)

    def __repr__(self) -> str:
        return f"<graph of {counted(len(self.ops()), 'op')}>"


@dataclass(eq=False, repr=False)
class Observations:
    """All that happened in the calls so far."""

    name: str
    result: Any  # of the latest call
    graphs: list[GraphReport]
    breaks: list[Finding]
    recompiles: list[Finding]
    eager: list[Finding]  # why calls ran eagerly

    @property
    def guards(self) -> list[Guard]:
        return [guard for graph in self.graphs for guard in graph.guards]

    @property
    def kernels(self) -> list[KernelTime]:
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def fallbacks(self) -> list[Fallback]:
        return list(dict.fromkeys(fallback for graph in self.graphs for fallback in graph.fallbacks))

    def counts(self) -> dict[str, int]:
        parts: dict[str, Any] = {"graph": self.graphs, "break": self.breaks, "recompile": self.recompiles}
        parts |= {"kernel": self.kernels, "fallback": self.fallbacks}
        return {noun: len(part) for noun, part in parts.items()}

    def findings(self) -> list[tuple[str, list[Finding]]]:
        """Those of one kind at one line come together."""
        kinds = {"Break": self.breaks, "Recompile": self.recompiles, "Ran eagerly": self.eager}
        groups: dict[tuple[str, Location | None], list[Finding]] = {}
        for kind, listed in kinds.items():
            for finding in listed:
                groups.setdefault((kind, finding.location), []).append(finding)
        return [(kind, group) for (kind, _), group in groups.items()]

    def __repr__(self) -> str:
        return f"{self.name}: {', '.join(counted(count, noun) for noun, count in self.counts().items())}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def op_name(node: Node) -> str:
    """`aten.add.Tensor` is `add`."""
    parts = str(node.op).split(".")
    return parts[min(1, len(parts) - 1)]
