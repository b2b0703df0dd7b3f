"""Packs the intermediates into one arena, reusing the space of those that are dead."""

from __future__ import annotations

from dataclasses import dataclass

from torchwick.host.target import CACHE_LINE
from torchwick.ir.graph import Value
from torchwick.ir.sizes import known_at_most, typical

_SHARED_AND_CACHED = range(250_000, 32_000_000)  # bytes of an arena
_MOST_GROWTH = 1.5
_MOST_UNEQUAL = 16  # the ratio of sizes in one slot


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
    fixed = {value: size for value, size in sizes.items() if type(size) is int}
    offsets, total = _pack(uses, last_use, fixed)
    if total in _SHARED_AND_CACHED and (centred := _centre(uses, last_use, fixed))[1] <= total * _MOST_GROWTH:
        offsets, total = centred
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
                offsets[value] = slot.offset
                slot.busy_until = last_use[value]
    return offsets, total


def _centre(
    uses: list[list[Value]], last_use: dict[Value, int], sizes: dict[Value, int]
) -> tuple[dict[Value, int], int]:
    """Buffers that follow one another in a slot have the same middle.

    Threads split a buffer in order, so each then writes over what it wrote before. Taking a line from a core that
    shares no cache with this one is slower than memory.
    """
    slots: list[_Slot] = []
    homes: dict[Value, _Slot] = {}
    for step, values in enumerate(uses):
        for value in (value for value in values if value in sizes and value not in homes):
            size = aligned(sizes[value])
            free = [slot for slot in slots if slot.busy_until < step]
            alike = [slot for slot in free if max(size, slot.size) <= min(size, slot.size) * _MOST_UNEQUAL]
            if not alike:
                slots += (alike := [_Slot(0, size)])
            homes[value] = home = min(alike, key=lambda slot: (max(size - slot.size, 0), slot.size))
            home.size, home.busy_until = max(home.size, size), last_use[value]
    total = 0
    for slot in slots:
        slot.offset, total = total, total + slot.size
    margins = {value: (home.size - sizes[value]) // (2 * CACHE_LINE) * CACHE_LINE for value, home in homes.items()}
    return {value: home.offset + margins[value] for value, home in homes.items()}, total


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
