"""Packs the intermediates into one arena, reusing the space of those that are dead."""

from __future__ import annotations

from dataclasses import dataclass

from torchwick.ir.graph import Value
from torchwick.ir.sizes import known_at_most, typical
from torchwick.native.target import CACHE_LINE


@dataclass
class _Slot:
    offset: int
    size: int
    busy_until: int = 0


def aligned(size: int) -> int:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


def plan_arena(uses: list[list[Value]], sizes: dict[Value, int]) -> tuple[dict[Value, int], int]:
    """Byte offsets for the values in `sizes`, and the arena's size. `uses` has the values that each kernel touches."""
    last_use = {value: step for step, values in enumerate(uses) for value in values}
    offsets, total = _pack(uses, last_use, {value: size for value, size in sizes.items() if type(size) is int})
    # Symbolic sizes cannot be ordered, so they follow in slots, each of which serves values that are known to fit.
    slots: list[_Slot] = []
    for step, values in enumerate(uses):
        for value in values:
            if value in sizes and value not in offsets:
                fitting = [slot for slot in slots if slot.busy_until < step and known_at_most(sizes[value], slot.size)]
                if not fitting:
                    fitting.append(_Slot(total, sizes[value]))
                    slots += fitting
                    total += aligned(sizes[value])
                slot = min(fitting, key=lambda slot: typical(slot.size))
                offsets[value], slot.busy_until = slot.offset, last_use[value]
    return offsets, total


def _pack(uses: list[list[Value]], last_use: dict[Value, int], sizes: dict[Value, int]) -> tuple[dict[Value, int], int]:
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
