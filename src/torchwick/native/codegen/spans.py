"""Reads whose lanes lie close together, and writes of a vector's first lanes, without the slow general instructions."""

from __future__ import annotations

from torchwick.ir.index import Index, Quotient, Var
from torchwick.native.codegen.builder import Builder, Integer, lane_list, vector
from torchwick.native.codegen.instructions import mangle


def lane_offsets(address: Index, along: Var, lanes: int) -> list[int] | None:
    """How far each lane is from the first, if that is the same for every vector and fits in two.

    It covers a stride of two and its reverse, which are what pooling, upsampling and their gradients read with.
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
    offsets = [cell - cells[0] for cell in cells]
    return offsets if offsets == sorted(offsets) and offsets[-1] < 2 * lanes else None


def _is_plain(quotient: object, along: Var) -> bool:
    assert isinstance(quotient, Quotient)
    dividend = quotient.dividend
    return type(dividend.constant) is type(dividend.stride(along)) is int


def _width(offsets: list[int]) -> int:
    return len(offsets) * (1 + offsets[-1] // len(offsets))


def cell_mask(builder: Builder, offsets: list[int], mask: str | None) -> str:
    """The cells of the span that some lane in `mask` reads."""
    lanes, width = len(offsets), _width(offsets)
    readers = [[lane for lane in range(lanes) if offsets[lane] == cell] for cell in range(width)]
    if mask is None:
        return f"<{', '.join(f'i1 {int(cell <= offsets[-1])}' for cell in range(width))}>"
    type, wide, wanted = vector("i32", lanes), vector("i32", width), "zeroinitializer"
    mask = builder.emit(f"sext {vector('i1', lanes)} {mask} to {type}")  # booleans are slow to shuffle
    for turn in range(max(map(len, readers))):
        picks = lane_list([group[min(turn, len(group) - 1)] if group else lanes for group in readers])
        more = builder.emit(f"shufflevector {type} {mask}, {type} zeroinitializer, {picks}")
        wanted = builder.emit(f"or {wide} {wanted}, {more}")
    return builder.emit(f"icmp slt {wide} {wanted}, zeroinitializer")


def load_span(builder: Builder, element: str, first: str, offsets: list[int], cells: str) -> str:
    width = _width(offsets)
    type, name = vector(element, width), f"llvm.masked.load.{mangle(element, width)}.p0"
    span = builder.call(type, name, ("ptr", first), ("i32", 1), (vector("i1", width), cells), (type, "zeroinitializer"))
    return builder.emit(f"shufflevector {type} {span}, {type} poison, {lane_list(offsets)}")


def store_first(builder: Builder, element: str, lanes: int, value: str, target: str, count: Integer) -> None:
    """Through the stack, one cell at a time. Without mask registers, that beats a masked store."""
    cells = builder.stack(8 * lanes)
    builder.do(f"store {vector(element, lanes)} {value}, ptr {cells}")
    with builder.loop(0, count, is_entered=True) as lane:
        cell = builder.emit(f"load {element}, ptr {builder.offset(element, cells, lane.counter)}")
        builder.do(f"store {element} {cell}, ptr {builder.offset(element, target, lane.counter)}, align 1")
