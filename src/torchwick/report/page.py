"""A report as one HTML page."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
from collections.abc import Iterable, Iterator

from torchwick.errors import Location
from torchwick.frontend.guards.explanations import Guard
from torchwick.report.findings import Finding, GraphReport, Observations, counted
from torchwick.report.listing import grouped_kernels, headline, passages, places, source_of, time_of
from torchwick.report.markup import Markup, tag
from torchwick.report.picture import picture

_MOST_ROUTINE_GUARDS = 2000
_MOST_LISTINGS = 8

# Pointing at anything lights up all else that comes from the same lines.
_SCRIPT = """
addEventListener("mouseover", event => {
  const keys = event.target.closest("[data-line]")?.dataset.line.split(" ") ?? [];
  for (const part of document.querySelectorAll(".lit")) part.classList.remove("lit");
  for (const key of keys)
    for (const part of document.querySelectorAll(`[data-line~="${key}"]`)) part.classList.add("lit");
});
"""


def page(report: Observations) -> str:
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    style = importlib.resources.files("torchwick.report").joinpath("page.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("title", f"{report.name} - torchwick"),
        tag("style", Markup(style)),
    )
    body = tag("body", _Markup().parts(report), tag("script", Markup(_SCRIPT)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _prose(text: str) -> Iterator[str]:
    """Messages put names between backticks."""
    parts = text.split("`") if text.count("`") % 2 == 0 else [text]
    return (tag("code", part) if place % 2 else part for place, part in enumerate(parts))


class _Markup:
    def __init__(self) -> None:
        self._numbers: dict[Location, int] = {}

    def _key(self, *locations: Location | None) -> str:
        return " ".join(str(self._numbers.setdefault(each, len(self._numbers))) for each in locations if each)

    def parts(self, report: Observations) -> Iterator[Markup]:
        counts = [
            tag("span.count" + ".warn" * bool(count and noun not in ("graph", "kernel")), counted(count, noun))
            for noun, count in report.counts().items()
        ]
        yield tag("header", tag("h1", report.name, tag("small", "torchwick.explain")), counts)
        yield from (self._finding(kind, group) for kind, group in report.findings())
        yield from (self._graph(number, graph) for number, graph in enumerate(report.graphs, 1))

    def _finding(self, kind: str, group: list[Finding]) -> Markup:
        (cause, location, remedy), *others = group
        items = (tag("li", _prose(each.cause), tag("div.remedy", _prose(each.remedy))) for each in others)
        return tag(
            "div.card.finding",
            tag("div", tag("b", kind), _prose(cause)),
            tag("div", tag("span.place", places([location])), tag("code", source_of(location))),
            tag("div.remedy", _prose(remedy)),
            tag("details", tag("summary", f"{len(others)} more at this line"), tag("ul", items)) if others else "",
            data_line=self._key(location),
        )

    def _graph(self, number: int, graph: GraphReport) -> Markup:
        listing = (
            tag(
                "div.passage",
                tag("div", tag("span.place", places([location])), source_of(location)),
                tag("div.ops", (tag("div", line) for line in lines)),
                data_line=self._key(location),
            )
            for location, lines in passages(graph.ir)
        )
        details = tag(
            "div", tag("div.pane", listing), self._kernels(graph), self._fallbacks(graph), self._guards(graph)
        )
        drawing = tag("div.pane.picture", picture(graph.ir, graph.fallbacks, self._key))
        title = tag("h2", f"Graph {number}", tag("small", headline(graph)))
        return tag("section.card", title, tag("div.columns", details, drawing))

    def _kernels(self, graph: GraphReport) -> list[Markup]:
        kernels = grouped_kernels(graph)
        rows = [
            tag(
                "tr",
                tag("td.time", time_of(kernel)),
                tag("td.share", tag("div.bar", style=f"width:{kernel.seconds / (kernels[0][1].seconds or 1):.1%}")),
                tag("td", f"{count} x " * (count > 1), kernel.name),
                tag("td.place", places(kernel.locations)),
                title=", ".join(kernel.ops),
                data_line=self._key(*kernel.locations),
            )
            for count, kernel in kernels
        ]
        listings = (
            tag("details", tag("summary", kernel.name), tag("pre.pane", graph.loops[kernel[:3]]()))
            for _, kernel in kernels[:_MOST_LISTINGS]
        )
        times = tag("h3", "Time per kernel"), tag("div.pane", tag("table", rows))
        return [*times, tag("h3", "Loops of the slowest kernels"), *listings] if rows else []

    def _fallbacks(self, graph: GraphReport) -> list[Markup]:
        items = self._list((f"`{op}`", location) for op, location in graph.fallbacks)
        return [tag("h3", "On PyTorch's kernels"), items] if graph.fallbacks else []

    def _guards(self, graph: GraphReport) -> list[Markup]:
        def listed(guards: list[Guard]) -> Markup:
            return tag("div.pane", self._list(guard[:2] for guard in guards))

        routine = [guard for guard in graph.guards if guard.is_routine]
        summary = f"{counted(len(routine), 'routine guard')} on classes, code, hooks and modes"
        summary += f" (the first {_MOST_ROUTINE_GUARDS:,} are listed)" * (len(routine) > _MOST_ROUTINE_GUARDS)
        folded = tag("details", tag("summary", summary), listed(routine[:_MOST_ROUTINE_GUARDS]))
        return [tag("h3", "Guards"), listed([guard for guard in graph.guards if not guard.is_routine]), folded]

    def _list(self, items: Iterable[tuple[str, Location | None]]) -> Markup:
        return tag(
            "ul",
            (
                tag("li", _prose(text), " ", tag("span.place", places([location])), data_line=self._key(location))
                for text, location in items
            ),
        )
