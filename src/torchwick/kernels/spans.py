"""Reads and writes of some of a vector's lanes, or of cells close together, without the slow general instructions."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.host.target import Target
from torchwick.ir.index import Index, Quotient, Var
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import INT, Integer, Type, Value

_MOST_VECTORS = 4
_SMALLEST_PAGE = 4096


def lane_offsets(address: Index, along: Var, lanes: int) -> list[int] | None:
    """How far each lane is from the lowest, if that is the same for every vector and fits in a few.

    It covers pooling and upsampling by two, their gradients, a flip, and one column of points or boxes.
    """
    spread = Index.of(term for term in address.terms if along in term[0].vars)
    if spread.vars != {along} or not all(type(factor) is int for _, factor in spread.terms):
        return None
    for atom, _ in spread.terms:
        # A vector starts at a multiple of `lanes`, so these quotients repeat with it.
        is_periodic = isinstance(atom, Quotient) and type(atom.divisor) is int and lanes % atom.divisor == 0
        if atom is not along and not (is_periodic and _is_plain(atom, along)):
            return None
    cells = [spread.substitute({along: Index((), lane)}).constant for lane in range(lanes)]
    offsets = [cell - min(cells) for cell in cells]
    return offsets if max(offsets) < _MOST_VECTORS * lanes else None


def _is_plain(quotient: object, along: Var) -> bool:
    assert isinstance(quotient, Quotient)
    dividend = quotient.dividend
    return type(dividend.constant) is type(dividend.stride(along)) is int


def _width(offsets: list[int]) -> int:
    return len(offsets) * (1 + max(offsets) // len(offsets))


def cell_mask(k: Builder, offsets: list[int], mask: Value | None, is_exact: bool = False) -> Value:
    """The cells of the span that some lane in `mask` reads. Unless it `is_exact`, those between may be among them."""
    lanes = len(offsets)
    cells = range(_width(offsets))
    if mask is None:
        return k.constant(
            [cell in offsets if is_exact else cell <= max(offsets) for cell in cells], Type(torch.bool, len(cells))
        )
    readers = [[lane for lane in range(lanes) if offsets[lane] == cell] for cell in cells]
    zeros = k.constant(0, Type(torch.int32, lanes))
    signs = k.select(mask, -1, zeros)  # booleans are slow to shuffle
    wanted: Any = 0
    for turn in range(max(map(len, readers))):
        wanted |= signs.shuffle([group[min(turn, len(group) - 1)] if group else lanes for group in readers], zeros)
    return wanted < 0  # type: ignore[no-any-return]


def load_masked(k: Builder, target: Target, place: Value, lanes: int, mask: Value | None) -> Value:
    """Where no instruction masks such narrow cells, it loads them all, if they lie in a page that is sure to exist."""
    size = place.type.dtype.itemsize
    if mask is None or target.has_mask_registers or size >= 4:
        return place.load(lanes, mask)
    is_unwanted = (~mask).all()
    is_in_one_page = (place.bits_as(INT) & (_SMALLEST_PAGE - 1)) <= _SMALLEST_PAGE - size * lanes
    spare = k.stack(lanes, place.type.dtype)
    with k.when(~is_in_one_page):
        spare.store(place.load(lanes, mask))
    return k.select(mask, k.select(is_in_one_page & ~is_unwanted, place, spare).load(lanes), 0)  # type: ignore[no-any-return]


def load_span(k: Builder, target: Target, first: Value, offsets: list[int], cells: Value) -> Value:
    return load_masked(k, target, first + -offsets[0], _width(offsets), cells).shuffle(offsets)


def store_span(first: Value, offsets: list[int], vector: Value, cells: Value) -> None:
    """`cells` must leave out those between the lanes."""
    first.store(
        vector.shuffle([offsets.index(cell) if cell in offsets else 0 for cell in range(_width(offsets))]), cells
    )


def interleaved(vectors: list[Value]) -> Value:
    """Of two to four vectors, the first lane of each, then the second of each, and so on."""
    lanes = vectors[0].type.lanes
    first, second, *rest = vectors
    if rest:
        first, second = first.shuffle(range(2 * lanes), second), rest[0].shuffle(range(2 * lanes), rest[-1])
    return first.shuffle([part * lanes + lane for lane in range(lanes) for part in range(len(vectors))], second)


def store_first(k: Builder, target: Value, vector: Value, count: Integer) -> None:
    """In narrower vectors, or else through the stack. Without mask registers, that beats a masked store."""
    if type(count) is int:
        for width in (1 << bit for bit in range(count.bit_length()) if count >> bit & 1):
            start = count & -2 * width
            target[start] = vector.shuffle(range(start, start + width)) if width > 1 else vector.lane(start)
        return
    cells = k.stack(vector.type.lanes, vector.type.dtype)
    cells.store(vector)
    with k.loop(0, count, is_entered=True, name="lane") as lane:
        target[lane] = cells[lane]
