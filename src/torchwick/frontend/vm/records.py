"""What is kept of one call, and which objects of a later call stand for its own."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Location, Unsupported
from torchwick.frontend.guards.sources import Constant
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.dynamic_keys import DynamicKey
from torchwick.frontend.objects.heap import Heap
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.journal import Entries, Entry, Seen, WritingCall, inner_parts
from torchwick.frontend.values import MISSING, Raised, is_atom, same_atom
from torchwick.frontend.vm.templates import Template
from torchwick.ir.graph import leaves
from torchwick.ir.sizes import known_equal
from torchwick.ir.symint import from_torch

# What each layer has its own of. Any other object must be the very same.
_OWN = torch.nn.Module, dict, list, DynamicKey
_VARYING = FakeTensor, DynamicKey
_FAILED = type("Failed", (), {})()


class Sharing:
    """Half of a layer's reads are from what every layer shares, such as code, classes and globals. Until one of those
    is written to, they need not be done again."""

    def __init__(self, reads: list[Entry], heap: Heap) -> None:
        self.own_reads: list[Entry] = []
        self.shared_reads: list[Entry] = []
        self.containers: set[int] = set()  # the ids of those that the latter read
        self.found: dict[int, Any] = {}  # by id, what they gave that a layer could otherwise have its own of
        for read in reads:
            container, parts = read.args[1], list(objects_in(read.result))
            is_shared = id(container) in self.found or not issubclass(type(container), (*_OWN, torch.Tensor, tuple))
            may_vary = read.opens or any(type(each) in _VARYING for each in (*read.args[2:], *parts))
            looks_further = tuple(map(type, read.args[2:])) == (tuple,)  # into the tables that it finds by those names
            if is_shared and not (may_vary or looks_further) and heap.has_left_alone({id(container)}):
                self.shared_reads.append(read)
                self.containers.add(id(container))
                self.found.update((id(part), part) for part in parts if issubclass(type(part), _OWN))
            else:
                self.own_reads.append(read)


def objects_in(seen: Seen) -> Iterator[Any]:
    yield seen.value
    for part in seen.parts or ():
        yield from objects_in(part)


@dataclass
class Stretch:
    """What a call does up to its next writing call, or its end. No read depends on an op, so the reads go first."""

    entries: list[Entry]
    then: WritingCall | None = None
    template: Template | None = None  # in place of its ops
    sharing: Sharing | None = None

    @functools.cached_property
    def reads(self) -> list[Entry]:
        distinct: dict[Any, Entry] = {}
        for read in filter(is_read, self.entries):
            distinct.setdefault((read.function, *map(id, read.args)), read)
        return list(distinct.values())

    @functools.cached_property
    def ops(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_op]


def stretches_of(entries: Entries) -> list[Stretch]:
    found = [Stretch([])]
    for entry in entries:
        if isinstance(entry, WritingCall):
            found[-1].then = entry
            found.append(Stretch([]))
        elif isinstance(entry, Entry):
            found[-1].entries.append(entry)
    return found


@dataclass
class Record:
    arguments: Seen
    entries: Entries
    stretches: list[Stretch]
    result: Seen
    location: Location | None  # of the call
    is_checked: bool = False  # most are never needed, so that waits

    @functools.cached_property
    def guarded_names(self) -> set[str]:
        """The variables that its other guards are about."""
        return set(re.findall(r"\w+", " ".join({entry for entry in self.entries if isinstance(entry, str)})))

    def can_be_matched(self, heap: Heap) -> bool:
        """Whether each op's tensors lie where they can be replaced, and every result can be compared."""
        reads = [read for stretch in self.stretches for read in stretch.reads]
        written = {target for stretch in self.stretches if stretch.then for target in stretch.then.targets}
        if any(read.opens and id(read.args[1]) in written for read in reads):  # an iterator would see that unnoted
            return False
        ops = [op for stretch in self.stretches for op in stretch.ops]
        holders: Iterator[Any] = leaves((tuple, slice, dict, list), [op.args for op in ops])
        hides_tensor = any(type(part) is FakeTensor for holder in holders for part in _all_parts(holder))
        lent = {id(each.value) for each in lent_dicts(self.entries)}
        results = (entry.result for entry in (*reads, *ops) if id(entry.result.value) not in lent)
        return not hides_tensor and all(can_be_compared(heap, result) for result in results)


def lent_dicts(entries: Entries) -> list[Seen]:
    """Those that the call has made, and given to calls that write."""
    arguments = (each for entry in entries if type(entry) is WritingCall for each in entry.arguments)
    return [each for each in arguments if type(each.value) is dict and each.parts is not None]


def can_be_compared(heap: Heap, seen: Seen) -> bool:
    """An object that the capture has made cannot, since nothing notes what is read from it or written to it."""
    value = seen.value
    if seen.parts is not None:
        has_attributes = issubclass(type(value), tuple) and type(value).__dictoffset__ and not heap.tracked(value)
        return not has_attributes and all(can_be_compared(heap, part) for part in seen.parts)
    is_plain = type(value) is FakeTensor or value is MISSING or is_atom(value) or numbers.is_dynamic(value)
    return is_plain or heap.tracked(value) is not None


def _all_parts(value: Any) -> Iterator[Any]:
    for part in inner_parts(value, True) or ():
        yield part
        yield from _all_parts(part)


class Matching:
    """Which object of this call stands for each of an earlier call's. No two stand for one."""

    def __init__(self, vm: ObjectSpace, record: Record) -> None:
        self._heap = vm.heap
        self._classes = vm.classes
        self._record = record
        self._new: dict[int, Any] = {}
        self._old: dict[int, Any] = {}
        self.opened: set[int] = set()  # the ids of the containers that the call may go on looking into
        self._lent: dict[int, tuple[Seen, dict[str, Any]]] = {}

    def counterpart(self, old: Any) -> Any:
        return self._new.get(id(old), old)

    def bind(self, old: Any, new: Any) -> bool:
        return self._new.setdefault(id(old), new) is new and self._old.setdefault(id(new), old) is old

    def matches(self, seen: Seen, new: Any, opens: bool = False) -> bool:
        old, traits, parts = seen
        kind = type(old)
        if kind is not type(new):
            return False
        if kind is FakeTensor:
            is_alike = known_equal(traits, self._heap.journal.traits_of(new))
            return is_alike and self.bind(old, new) and self._may_differ(old, new)
        if parts is not None:
            now = inner_parts(new, opens) or ()
            is_alike = len(parts) == len(now) and all(map(self.matches, parts, now))
            return is_alike and (kind in (tuple, types.MethodType) or opens or is_atom(old) or self.bind(old, new))
        if old is MISSING or is_atom(old):
            return old is new or same_atom(old, new)
        if numbers.is_dynamic(old):
            return known_equal(from_torch(old), from_torch(new))
        if id(old) in self._lent:
            return new is self._lent[id(old)][1]
        may_stand_in = old is new or (issubclass(kind, _OWN) and self._heap.tracked(new) and self._may_differ(old, new))
        return bool(may_stand_in) and self.bind(old, new)

    def reads_to_repeat(self, stretch: Stretch) -> list[Entry]:
        if not (sharing := stretch.sharing) or not self._heap.has_left_alone(sharing.containers):
            sharing = stretch.sharing = Sharing(stretch.reads, self._heap)
        if not all(self.bind(shared, shared) for shared in sharing.found.values()):
            return stretch.reads
        self._heap.journal.note_again(sharing.shared_reads)
        return sharing.own_reads

    def read_again(self, entry: Entry) -> Any:
        """From the counterpart of what it read. Gives something that matches nothing if that fails."""
        reader, old, *rest = entry.args
        container = self.counterpart(old)
        if not self.bind(old, container):
            return _FAILED
        if rest and type(rest[0]) is DynamicKey:
            rest = [self.counterpart(rest[0])]
            if not self.bind(entry.args[2], *rest):
                return _FAILED
        if entry.opens:
            self.opened.add(id(container))
        try:
            return self._heap.journal.run(entry.function, (reader, container, *rest), False, entry.opens)
        except (Unsupported, Raised):  # it will be raised again, in the right frame
            return _FAILED

    def lend(self, seen: Seen, copy: dict[str, Any]) -> dict[str, Any]:
        """One copy stands for each of the `lent_dicts`."""
        return self._lent.setdefault(id(seen.value), (seen, copy))[1]

    def lent_dicts_match(self) -> bool:
        return all(self.matches(seen, copy, opens=True) for seen, copy in self._lent.values())

    def _may_differ(self, old: Any, new: Any) -> bool:
        """Not if the call has reached the old one, or relied on it, in a way that is not done again."""
        if old is new or not (tracked := self._heap.tracked(old)):
            return True
        is_relied_on = isinstance(tracked.source, Constant) or tracked.source.code in self._record.guarded_names
        return not (is_relied_on or self._classes.has_given(old))


def is_read(entry: object) -> TypeGuard[Entry]:
    return isinstance(entry, Entry) and not entry.is_op


def is_tensors_and_atoms(result: Any) -> bool:
    if type(result) is tuple:
        return all(map(is_tensors_and_atoms, result))
    return type(result) is FakeTensor or is_atom(result)
