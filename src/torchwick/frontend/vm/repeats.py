"""Interprets a repeated layer once.

Interpreting is deterministic: the same function takes the same path as long as all that it learns is the same. So a
later call only does the reads of the earlier one, on its own objects, which leaves its own guards. If each gives the
like of what it gave before, the same ops follow on its own tensors.
"""

from __future__ import annotations

import collections
import functools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Location, Unsupported
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.guards.sources import Constant
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.heap import Heap
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.journal import Entry, Journal, Seen, inner_parts
from torchwick.frontend.values import MISSING, Raised, is_atom, same_atom
from torchwick.frontend.vm.hints import DataDependentHints
from torchwick.frontend.vm.templates import Template, template_of
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.sizes import known_equal
from torchwick.ir.symint import from_torch

_MOST_RECORDS = 4  # for one function and types of tensors
# What each layer has its own of. Any other object must be the very same.
_OWN = torch.nn.Module, dict, list


class Repeater(ObjectSpace, Protocol):
    hints: DataDependentHints
    generators: list[Generator]

    @property
    def may_repeat_calls(self) -> bool: ...
    @property
    def may_copy_nodes(self) -> bool: ...


@dataclass
class _Record:
    arguments: Seen
    entries: list[Entry | str]
    result: Seen
    location: Location | None  # of the call
    template: Template | None  # in place of its ops. It takes `operands`, and gives the tensors of its result.
    operands: list[FakeTensor]
    is_checked: bool = False  # most are never needed, so that waits

    @functools.cached_property
    def reads(self) -> list[Entry]:
        distinct: dict[Any, Entry] = {}
        for read in filter(_is_read, self.entries):
            distinct.setdefault((read.function, *map(id, read.args)), read)
        return list(distinct.values())

    @functools.cached_property
    def ops(self) -> list[Entry]:
        return [entry for entry in self.entries if isinstance(entry, Entry) and entry.is_op]

    @functools.cached_property
    def guarded_names(self) -> set[str]:
        """The variables that its other guards are about."""
        return set(re.findall(r"\w+", " ".join({entry for entry in self.entries if isinstance(entry, str)})))

    def can_be_matched(self, heap: Heap) -> bool:
        """Whether each op's tensors lie where they can be replaced, and every result can be compared."""
        holders: Iterator[Any] = leaves((tuple, slice, dict, list), [op.args for op in self.ops])
        hides_tensor = any(type(part) is FakeTensor for holder in holders for part in _all_parts(holder))
        return not hides_tensor and all(_can_be_compared(heap, entry.result) for entry in (*self.reads, *self.ops))


def _can_be_compared(heap: Heap, seen: Seen) -> bool:
    """An object that the capture has made cannot, since nothing notes what is read from it or written to it."""
    value = seen.value
    if seen.parts is not None:
        has_attributes = issubclass(type(value), tuple) and type(value).__dictoffset__ and not heap.tracked(value)
        return not has_attributes and all(_can_be_compared(heap, part) for part in seen.parts)
    is_plain = type(value) is FakeTensor or value is MISSING or is_atom(value) or numbers.is_dynamic(value)
    return is_plain or heap.tracked(value) is not None


def _all_parts(value: Any) -> Iterator[Any]:
    for part in inner_parts(value, True) or ():
        yield part
        yield from _all_parts(part)


class _Matching:
    """Which object of this call stands for each of an earlier call's. No two stand for one."""

    def __init__(self, vm: Repeater, record: _Record) -> None:
        self._heap = vm.heap
        self._classes = vm.classes
        self._record = record
        self._new: dict[int, Any] = {}
        self._old: dict[int, Any] = {}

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
        may_stand_in = old is new or (issubclass(kind, _OWN) and self._heap.tracked(new) and self._may_differ(old, new))
        return bool(may_stand_in) and self.bind(old, new)

    def _may_differ(self, old: Any, new: Any) -> bool:
        """Not if the call has reached the old one, or relied on it, in a way that is not done again."""
        if old is new or not (tracked := self._heap.tracked(old)):
            return True
        is_relied_on = isinstance(tracked.source, Constant) or tracked.source.code in self._record.guarded_names
        return not (is_relied_on or self._classes.has_given(old))


class Repeats:
    def __init__(self, vm: Repeater) -> None:
        self._vm = vm
        self._records: dict[Any, list[_Record]] = collections.defaultdict(list)
        self._attempts = collections.Counter[Any]()  # at recording, by the same keys
        self._hopeless: set[int] = set()  # the ids of functions whose records could not be matched
        self._cancellations = 0
        self.location: Location | None = None  # within the call that is being repeated

    @functools.cached_property
    def _journal(self) -> Journal:
        return self._vm.heap.journal

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], interpret: Callable[[], Any]) -> Any:
        given = (*args, *kwargs.values())
        if id(function) in self._hopeless or not (self._vm.heap.tracked(function) and self._vm.may_repeat_calls):
            return interpret()
        types_given = [value.tensor_type for value in given if type(value) is FakeTensor]
        if not (signature := types_given or self._very_same(given)):
            return interpret()
        if self._cancellations != self._journal.cancellations:
            self._cancellations = self._journal.cancellations
            self._records.clear()
            self._attempts.clear()
        key = id(function), tuple(kwargs), torch.is_grad_enabled(), *signature
        records = self._records[key]
        for record in records:
            if not record.is_checked and not record.can_be_matched(self._vm.heap):
                self._records[key] = []
                self._hopeless.add(id(function))
                return interpret()
            record.is_checked = True
            matching = _Matching(self._vm, record)
            try:
                if matching.matches(record.arguments, given) and self._reads_alike(record, matching):
                    return self._run_ops(record, matching)
            finally:
                self.location = None
        self._attempts[key] += 1
        first = 1 if types_given else 2  # most calls without a tensor never come again
        is_recorded = first <= self._attempts[key] <= _MOST_RECORDS
        return self._recording(records, given, interpret) if is_recorded else interpret()

    def _very_same(self, given: tuple[Any, ...]) -> list[Any] | None:
        """What equal arguments have in common, for a call such as each layer's look into one shared configuration."""
        if all(type(value) is str or self._vm.heap.tracked(value) for value in given):
            return [value if type(value) is str else id(value) for value in given]
        return None

    def _recording(self, records: list[_Record], given: tuple[Any, ...], interpret: Callable[[], Any]) -> Any:
        journal, vm = self._journal, self._vm
        arguments, location = journal.seen(given), vm.user_location()
        if not _can_be_compared(vm.heap, arguments):
            return interpret()
        generators, first_node, before = len(vm.generators), len(vm.tracing.graph.nodes), self._traces()
        with journal.call() as entries:
            result = interpret()
        is_over = not any(generator.may_clean_up for generator in vm.generators[generators:])
        if entries and before == self._traces() and is_over and _is_tensors_and_atoms(result):
            operands = _tensors_in([arguments, *(read.result for read in entries if _is_read(read))])
            nodes, results = vm.tracing.graph.nodes[first_node:], list(leaves(FakeTensor, result))
            may_copy = vm.may_copy_nodes and not any(map(_reads_a_tensor, entries))
            template = template_of(vm.tracing, nodes, operands, results, location) if may_copy else None
            records.append(_Record(arguments, entries, journal.seen(result), location, template, operands))
        return result

    def _traces(self) -> tuple[int, ...]:
        """A call that changes any of these has done more than its entries say."""
        return len(self._vm.heap.effects), self._vm.hints.count

    def _go_to(self, record: _Record, entry: Entry) -> None:
        self.location = None if entry.location == record.location else entry.location

    def _reads_alike(self, record: _Record, matching: _Matching) -> bool:
        """Up to the first that differs, they are reads that interpreting would do too."""
        for entry in record.reads:
            reader, old, *rest = entry.args
            self._go_to(record, entry)
            container = matching.counterpart(old)
            if not matching.bind(old, container):
                return False
            try:
                found = self._journal.run(entry.function, (reader, container, *rest), False, entry.opens)
            except (Unsupported, Raised):  # it will be raised again, in the right frame
                return False
            if not matching.matches(entry.result, found, entry.opens):
                return False
        return True

    def _run_ops(self, record: _Record, matching: _Matching) -> Any:
        if record.template:
            self.location = None
            operands = map(matching.counterpart, record.operands)
            results = iter(self._journal.run_op(self._copy_nodes, record.template, *operands))
            return map_leaves(FakeTensor, lambda _: next(results), record.result.value)
        for entry in record.ops:
            self._go_to(record, entry)
            try:
                result = self._journal.run_op(entry.function, *map_leaves(FakeTensor, matching.counterpart, entry.args))
            except (Unsupported, Raised):
                break
            if not matching.matches(entry.result, result, opens=True):
                break
        else:
            return map_leaves(FakeTensor, matching.counterpart, record.result.value)
        self._vm.plan.findings.repeats_calls = False
        raise Retry

    def _copy_nodes(self, template: Template, *operands: FakeTensor) -> tuple[FakeTensor, ...]:
        self._vm.count_step(len(template.nodes))
        return template.copy(self._vm.tracing, self._vm.user_location(), *operands)


def _is_read(entry: Entry | str) -> TypeGuard[Entry]:
    return isinstance(entry, Entry) and not entry.is_op


def _reads_a_tensor(entry: Entry | str) -> bool:
    """Whether an op has told the program more than a type, such as a literal's value or a `grad`."""
    if not isinstance(entry, Entry) or not entry.is_op:
        return False
    is_attribute = any(type(arg) is types.GetSetDescriptorType and "grad" in arg.__name__ for arg in entry.args)
    is_literal = any(tensor.memory.is_literal for tensor in leaves(FakeTensor, entry.args))
    return is_attribute or (is_literal and not _tensors_in([entry.result]))


def _tensors_in(seen: Iterable[Seen]) -> list[FakeTensor]:
    found: dict[int, FakeTensor] = {}
    for each in seen:
        tensors = [each.value] if type(each.value) is FakeTensor else _tensors_in(each.parts or ())
        found.update((id(tensor), tensor) for tensor in tensors)
    return list(found.values())


def _is_tensors_and_atoms(result: Any) -> bool:
    if type(result) is tuple:
        return all(map(_is_tensors_and_atoms, result))
    return type(result) is FakeTensor or is_atom(result)
