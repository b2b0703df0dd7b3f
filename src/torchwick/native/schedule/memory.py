"""Packs the intermediates into one arena, reusing the space of those that are dead."""

from __future__ import annotations

from torchwick.ir.graph import Value
from torchwick.native.target import CACHE_LINE


def aligned(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def plan_arena(uses: list[list[Value]], sizes: dict[Value, int]) -> tuple[dict[Value, int], int]:
    """Byte offsets for the values in `sizes`, and the arena's size. `uses` has the values that each kernel touches."""
    last_use = {value: step for step, values in enumerate(uses) for value in values}
    offsets: dict[Value, int] = {}
    live: list[Value] = []
    total = 0
    for step, values in enumerate(uses):
        live = [value for value in live if last_use[value] >= step]
        for value in values:
            if value in sizes and value not in offsets:
                start = 0
                for other in sorted(live, key=offsets.__getitem__):  # the lowest gap: it was used last, and is cached
                    if start + sizes[value] <= offsets[other]:
                        break
                    start = offsets[other] + aligned(sizes[other])
                offsets[value] = start
                live.append(value)
                total = max(total, start + aligned(sizes[value]))
    return offsets, total
