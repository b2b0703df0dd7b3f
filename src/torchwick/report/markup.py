"""HTML in which whatever is not an element is text."""

from __future__ import annotations

import html
from collections.abc import Iterable

from torchwick.report.listing import printable


class Markup(str):
    """Safe to include as it is."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: object) -> Markup:
    """`name` may have classes, as in "div.card.wide". An underscore in an attribute's name stands for a hyphen."""
    name, *classes = name.split(".")
    attributes["class"] = " ".join(filter(None, classes))
    listed = "".join(f' {key.replace("_", "-")}="{_text(str(value))}"' for key, value in attributes.items() if value)
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    return Markup(f"<{name}{listed}>{''.join(p if isinstance(p, Markup) else _text(p) for p in parts)}</{name}>")


def _text(text: str) -> str:
    return html.escape(printable(text))
