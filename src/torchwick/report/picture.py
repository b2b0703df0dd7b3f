"""A graph as an SVG picture: each op lies below those that feed it."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from torchwick.dispatch.schema import behaviour
from torchwick.errors import Location
from torchwick.frontend.guards.labels import plain_label
from torchwick.ir.graph import Graph, Value, leaves
from torchwick.report.findings import Fallback, op_name
from torchwick.report.listing import places, source_of, type_of_result
from torchwick.report.markup import Markup, tag

MOST_OPS = 1000
_WIDTH = 124
_HEIGHT = 34
_COLUMN = 138
_ROW = 52
_MARGIN = 40
_LETTERS = 17


@dataclass(eq=False)
class _Box:
    title: str
    detail: str
    kind: str
    location: Location | None = None
    sources: list[_Box] = field(default_factory=list)
    row: int = 0
    column: float = 0.0


def picture(graph: Graph, fallbacks: Collection[Fallback], key_of: Callable[[Location | None], str]) -> Markup:
    boxes = _boxes(graph, fallbacks)
    rows = _arranged(boxes)
    width = round(max(box.column for box in boxes) * _COLUMN) + _WIDTH + 2 * _MARGIN
    height = max(box.row for box in boxes) * _ROW + _HEIGHT + 16
    edges = [_edge(source, box, rows) for box in boxes for source in box.sources]
    drawn = [_drawn(box, key_of(box.location)) for box in boxes]
    return tag("svg", edges, drawn, width=width, height=height, role="img", aria_label="The graph's data flow")


def _boxes(graph: Graph, fallbacks: Collection[Fallback]) -> list[_Box]:
    """Views and a module's weights would double the picture and say little. They are left out."""
    made = {
        value: _Box(plain_label(value.name) or "input", str(value.type), "input")
        for value in graph.inputs
        if plain_label(value.name) == value.name
    }
    boxes = []
    slow_lines = {location for _, location in fallbacks}
    inputs = list(made.values())
    slow_ops = {op.split(".")[min(1, op.count("."))] for op, _ in fallbacks}
    for node in graph.nodes[:MOST_OPS]:
        sources = [made[value] for value in node.inputs if value in made]
        is_view = behaviour(node.op).is_view
        if is_view:
            made.update({value: source for value in node.outputs for source in sources[:1]})
        else:
            is_slow = node.location in slow_lines and op_name(node) in slow_ops
            kind = "fallback" if is_slow else "op"
            boxes.append(_Box(op_name(node), type_of_result(node), kind, node.location, list(dict.fromkeys(sources))))
            made.update(dict.fromkeys(node.outputs, boxes[-1]))
    results = list(dict.fromkeys(made[value] for value in leaves(Value, graph.outputs) if value in made))
    if (left_out := len(graph.nodes) - MOST_OPS) > 0:
        boxes.append(_Box("and so on", f"{left_out:,} more ops", "input", None, boxes[-1:]))
    elif results or not boxes:
        boxes.append(_Box("result", "", "input", None, results))
    used = {source for box in boxes for source in box.sources}
    return [box for box in inputs if box in used] + boxes


def _arranged(boxes: list[_Box]) -> list[list[_Box]]:
    readers: dict[_Box, list[_Box]] = {box: [] for box in boxes}
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
        for source in box.sources:
            readers[source].append(box)
    for box in reversed(boxes):  # as late as can be, so that side inputs stay near their readers
        box.row = min((reader.row - 1 for reader in readers[box]), default=box.row)
    rows: list[list[_Box]] = [[] for _ in range(max(box.row for box in boxes) + 1)]
    for box in boxes:
        rows[box.row].append(box)
    for row in rows:
        wishes = {box: statistics.fmean(s.column for s in box.sources) for box in row if box.sources}
        row.sort(key=lambda box: wishes.get(box, float("inf")))
        for place, box in enumerate(row):
            box.column = place - (len(row) - 1) / 2
    left = min(box.column for box in boxes)
    for box in boxes:
        box.column -= left
    return rows


def _corner(box: _Box) -> tuple[int, int]:
    return round(box.column * _COLUMN) + _MARGIN, box.row * _ROW + 8


def _edge(source: _Box, target: _Box, rows: list[list[_Box]]) -> Markup:
    x, y = _corner(source)
    u, v = _corner(target)
    if target.row - source.row > 1:  # round the outside of the rows between
        is_left = source is not rows[source.row][-1] and source.column <= target.column
        passed = [_corner(row[0 if is_left else -1])[0] for row in rows[source.row : target.row + 1] if row]
        gap = 14 + 8 * (source.row % 3)
        shift = 0 if is_left else _WIDTH
        side = min(passed) - gap if is_left else max(passed) + _WIDTH + gap
        x = x + shift
        y = y + _HEIGHT // 2
        u = u + shift
        v = v + _HEIGHT // 2
        near = side + (10 if is_left else -10)
        return tag("path", d=f"M{x} {y}H{near}Q{side} {y} {side} {y + 10}V{v - 10}Q{side} {v} {near} {v}H{u}")
    x = x + _WIDTH // 2
    y = y + _HEIGHT
    u = u + _WIDTH // 2
    return tag("path", d=f"M{x} {y}C{x} {v} {u} {y} {u} {v}")


def _drawn(box: _Box, key: str) -> Markup:
    def label(style: str, text: str, y: int) -> Markup:
        return tag(style, text if len(text) <= _LETTERS else text[: _LETTERS - 1] + "…", x=_WIDTH // 2, y=y)

    return tag(
        f"g.{box.kind}",
        tag("title", f"{box.title} {box.detail}  {places([box.location])}  {source_of(box.location)}".strip()),
        tag("rect", width=_WIDTH, height=_HEIGHT, rx=_HEIGHT // 2 if box.kind == "input" else 6),
        label("text", box.title, 15 if box.detail else 21),
        label("text.type", box.detail, 28),
        transform="translate({} {})".format(*_corner(box)),
        data_line=key,
    )
