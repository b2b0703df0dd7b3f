"""A record of all that interpreted calls learn from outside themselves, from which `vm.repeats` can do one again.

A call learns things in three ways: it reads a tracked object, runs a tensor op, or makes a call that writes. Whatever
else might change or reveal the interpreter's state cancels the record.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Location
from torchwick.frontend.objects.dynamic_keys import DynamicKey
from torchwick.frontend.values import is_constant_key, parts_of

_MOST_ENTRIES = 2_000  # more than a layer has. A whole model is not worth noting.

Method = TypeVar("Method", bound=Callable[..., Any])


class Seen(NamedTuple):
    """An object as it was when the call saw it."""

    value: Any
    traits: Any = None  # of a tensor: all that Python can tell without an op
    parts: tuple[Seen, ...] | None = None  # of what is read without the heap: a tuple, a method, or the program's copy


class Entry(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    result: Seen
    location: Location | None
    is_op: bool
    opens: bool  # the result is a container that the call will look into by itself


class WritingCall(NamedTuple):
    """Stands for all the entries of an inner call that has effects. It is interpreted each time."""

    function: types.FunctionType
    arguments: tuple[Seen, ...]
    names: tuple[str, ...]  # of the last of those
    handed_on: tuple[int, Entry] | None  # the place of an int that the caller has only read, and that read
    result: Seen
    targets: list[int]  # for each of its effects, the id of what that changes
    nodes: range  # its places in the graph


Entries = list[Entry | WritingCall | str]  # text is the code of a guard that no entry stands for


class Journal:
    def __init__(self, tracked: Callable[[Any], Any], locate: Callable[[], Location | None]) -> None:
        self.entries: Entries = []
        self.open_calls: dict[object, int] = {}  # where the entries of each start, outermost first
        self.cancellations = 0
        self._tracked = tracked
        self._locate = locate
        self._is_in_entry = False

    def cancel(self) -> None:
        """No call so far may be repeated."""
        if not self._is_in_entry:
            self.cancellations += 1
            self.open_calls.clear()

    @contextlib.contextmanager
    def call(self) -> Iterator[Entries]:
        """The list gets the entries of a call when that returns, unless it was cancelled or has too many."""
        self.drop_long_calls()
        if not self.open_calls:
            self.entries = []
        token = object()
        self.open_calls[token] = len(self.entries)
        entries: Entries = []
        try:
            yield entries
            if token in self.open_calls:
                entries += self.entries[self.open_calls[token] :]
        finally:
            self.open_calls.pop(token, None)

    def drop_long_calls(self) -> None:
        for outer, start in list(self.open_calls.items()):
            if len(self.entries) - start > _MOST_ENTRIES:
                del self.open_calls[outer]

    def note_again(self, reads: list[Entry]) -> None:
        """Of reads that are known to give what they gave before."""
        if self.open_calls and not self._is_in_entry:
            self.entries += reads

    def note_guard(self, code: str) -> None:
        if self.open_calls and not self._is_in_entry:
            self.entries.append(code)

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], is_op: bool, opens: bool) -> Any:
        if self._is_in_entry:
            return function(*args)
        self._is_in_entry = True
        try:
            result = function(*args)
        except BaseException:
            self._is_in_entry = False
            self.cancel()
            raise
        self._is_in_entry = False
        if self.open_calls:
            self.entries.append(Entry(function, args, self.seen(result, opens), self._locate(), is_op, opens))
        return result

    def run_op(self, function: Callable[..., Any], *args: Any) -> Any:
        """For a function that is given every tensor that it uses."""
        return self.run(function, args, True, True)

    def seen(self, value: Any, opens: bool = False) -> Seen:
        if type(value) is FakeTensor:
            return Seen(value, self.traits_of(value))
        parts = inner_parts(value, opens)
        return Seen(value, None, parts if parts is None else tuple(map(self.seen, parts)))

    def traits_of(self, tensor: FakeTensor) -> Any:
        tracked = self._tracked(tensor)
        flags = tensor.requires_grad, tensor.may_be_another, tensor.memory.is_literal
        return tensor.tensor_type, flags, tracked and type(tracked.value)


def inner_parts(value: Any, opens: bool) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind is slice or issubclass(kind, tuple):
        return parts_of(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if opens and issubclass(kind, dict):
        return (*value, *value.values())
    return tuple(value) if opens and kind in (list, set, frozenset) else None


def _is_repeatable_key(key: Any) -> bool:
    return is_constant_key(key) or type(key) is DynamicKey


def noted_read(opens: bool = False) -> Callable[[Method], Method]:
    """For a method whose first argument is read, and whose object has the heap's `journal` and `tracked`.

    With a key that is not constant, it must read the whole container through another such method.
    """

    def decorate(read: Method) -> Method:
        @functools.wraps(read)
        def method(self: Any, container: Any, *args: Any) -> Any:
            journal = self.journal
            if journal.open_calls and self.tracked(container) and all(map(_is_repeatable_key, args)):
                return journal.run(read, (self, container, *args), False, opens)
            return read(self, container, *args)

        return cast(Method, method)

    return decorate
