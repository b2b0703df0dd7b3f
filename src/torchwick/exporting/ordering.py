"""Finds out whether a model depends on the order of its `**kwargs`, or of the dicts among its arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Collection
from typing import Any

from torchwick.errors import BranchMismatch, Unsupported
from torchwick.exporting.capturing import Whole, capture_whole
from torchwick.exporting.equivalence import are_equivalent
from torchwick.exporting.sizes import Exploration
from torchwick.runtime.patterns import Branch, Pattern, Signature, mappings_in

_MOST_TRIED_ALONE = 4  # dicts; each takes a capture


def note_what_counts(
    model: Any, signature: Signature, by_position: int, exploration: Exploration, first: Whole
) -> None:
    """Captures it again in other orders. Where that gives another graph, the signature insists on the example's."""

    def counts(patterns: dict[str, Pattern]) -> bool:
        other = dataclasses.replace(signature, patterns=patterns)
        try:
            whole = exploration.again(functools.partial(capture_whole, model, other, by_position))
        except (Unsupported, BranchMismatch):
            return True
        return not are_equivalent(first.graph, whole.graph)

    named = {*signature.positional, *_keyword_only(model)}
    keywords = {name: pattern for name, pattern in signature.patterns.items() if name not in named}
    others = {name: pattern for name, pattern in signature.patterns.items() if name in named}
    ordered = tuple(keywords) if len(keywords) > 1 and counts(others | _rotated(keywords)) else ()
    mappings = [mapping for pattern in signature.patterns.values() for mapping in mappings_in(pattern)]
    for group in [[mapping] for mapping in mappings] if len(mappings) <= _MOST_TRIED_ALONE else [mappings]:
        chosen = set(map(id, group))
        if counts({name: _reordered(pattern, chosen) for name, pattern in signature.patterns.items()}):
            for mapping in group:
                mapping.is_ordered = True
    signature.ordered = ordered


def _keyword_only(model: Any) -> list[str]:
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def _rotated(entries: dict[Any, Pattern]) -> dict[Any, Pattern]:
    """Every entry gets another place."""
    first, *rest = entries.items()
    return dict([*rest, first])


def _reordered(pattern: Pattern, chosen: Collection[int]) -> Pattern:
    if not isinstance(pattern, Branch):
        return pattern
    items = {key: _reordered(part, chosen) for key, part in pattern.items.items()}
    attributes = {name: _reordered(part, chosen) for name, part in pattern.attributes.items()}
    return dataclasses.replace(
        pattern, items=_rotated(items) if id(pattern) in chosen else items, attributes=attributes
    )
