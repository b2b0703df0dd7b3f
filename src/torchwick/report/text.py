"""A report as plain text."""

from __future__ import annotations

from collections.abc import Iterator

from torchwick.report.findings import GraphReport, Observations, counted
from torchwick.report.listing import grouped_kernels, headline, passages, places, printable, source_of, time_of

_MOST_LINES = 80
_MOST_ROWS = 12
_MOST_CAUSES = 4


def report_text(report: Observations) -> str:
    lines = [repr(report)]
    for kind, group in report.findings():
        place = f"{places([group[0].location])}   {source_of(group[0].location)}".strip()
        details = place, *dict.fromkeys(finding.remedy for finding in group[:_MOST_CAUSES])
        lines += ["", *_cut([f"{kind}: {finding.cause}" for finding in group], _MOST_CAUSES)]
        lines += [f"  {detail}" for detail in details if detail]
    for number, graph in enumerate(report.graphs, 1):
        lines += ["", f"Graph {number}: {headline(graph)}", *(f"  {line}" for line in _graph_lines(graph))]
    return "\n".join(printable(line).rstrip() for line in lines)


def _graph_lines(graph: GraphReport) -> Iterator[str]:
    listing = []
    for location, lines in passages(graph.ir):
        listing += [f"{places([location])}   {source_of(location)}", *(f"    {line}" for line in lines)]
    yield from _cut(listing, _MOST_LINES)
    kernels = [
        f"{time_of(kernel):>9}  {f'{count} x ' * (count > 1)}{kernel.name}  {places(kernel.locations)}"
        for count, kernel in grouped_kernels(graph)
    ]
    fallbacks = [f"{op}  {places([location])}" for op, location in graph.fallbacks]
    guards = _cut(list(dict.fromkeys(guard.text for guard in graph.guards if not guard.is_routine)), _MOST_ROWS)
    routine = sum(guard.is_routine for guard in graph.guards)
    guards.append(f"({counted(routine, 'routine guard')} on classes, code, hooks and modes)")
    sections = {"Kernels": _cut(kernels, _MOST_ROWS), "On PyTorch's kernels": fallbacks, "Guards": guards}
    for title, rows in sections.items():
        if rows:
            yield f"{title}:"
            yield from (f"  {row}" for row in rows)


def _cut(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], f"... and {len(lines) - most:,} more, in .to_html()"]
