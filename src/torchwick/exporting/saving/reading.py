"""Strict readers for the parts of a JSON document that nobody has vouched for."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy

Item = TypeVar("Item")

DEEPEST_JSON = 128
LARGEST_SIZE = 2**48  # of a dimension, a stride or an offset
MOST_DIMENSIONS = 64

_REQUIRED: Any = object()


class Malformed(Exception):
    """A program is outside the format. `load` and `save` each say so in their own words."""

    remedy = "Copy it again, or save the program again."


class Refused(Malformed):
    """The file is sound, but this process may not or cannot run it."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.remedy = remedy


def need(holds: object, problem: str) -> None:
    if not holds:
        raise Malformed(problem)


def shown(value: Any) -> str:
    return reprlib.repr(value)


def parsed(text: bytes) -> dict[str, Any]:
    """The nesting is measured first, since the parser recurses."""
    codes = numpy.frombuffer(re.sub(rb"\\[\\\"]", b"", text), numpy.uint8)
    marks = codes[(codes == ord('"')) | (codes | 32 == ord("{")) | (codes | 32 == ord("}"))]  # which takes in [ and ]
    is_quote = marks == ord('"')
    brackets = marks[~(numpy.logical_xor.accumulate(is_quote) | is_quote)]
    depths = numpy.where(brackets | 32 == ord("{"), numpy.int8(1), numpy.int8(-1)).cumsum(dtype=numpy.int32)
    need(depths.max(initial=0) <= DEEPEST_JSON, f"its JSON nests more than {DEEPEST_JSON} deep")
    try:
        return of_type(dict, json.loads(text.decode()))
    except ValueError as error:
        raise Malformed(f"its JSON is not valid ({error})") from None


def of_type(kind: type[Item], value: Any) -> Item:
    if type(value) is not kind:
        raise Malformed(f"it has {shown(value)} where a {kind.__name__} belongs")
    return value


def field(record: Any, key: str, kind: type[Item], default: Any = _REQUIRED) -> Item:
    value = of_type(dict, record).get(key, default)
    if value is _REQUIRED:
        raise Malformed(f"a record lacks its `{key}`")
    return of_type(kind, value)


def pick(table: Sequence[Item], position: Any) -> Item:
    if type(position) is not int or not 0 <= position < len(table):
        raise Malformed(f"it refers to entry {shown(position)} of a table that has {len(table)}")
    return table[position]


def size(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= LARGEST_SIZE:
        raise Malformed(f"it has {shown(value)} where a size belongs")
    return value


def sizes(record: Any, key: str) -> tuple[int, ...]:
    listed = field(record, key, list)
    need(len(listed) <= MOST_DIMENSIONS, f"a tensor has more than {MOST_DIMENSIONS} dimensions")
    return tuple(map(size, listed))


def names(record: Any, key: str) -> tuple[str, ...]:
    return tuple(of_type(str, name) for name in field(record, key, list, []))
