"""Interprets a repeated layer once.

Interpreting is deterministic: the same function takes the same path as long as all that it learns is the same. So a
later call only does the reads of the earlier one, on its own objects, which leaves its own guards. If each gives the
like of what it gave before, the same ops follow on its own tensors. Only inner calls that write are interpreted again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Location, Unsupported
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.journal import Entry, Journal, Seen
from torchwick.frontend.values import Raised
from torchwick.frontend.vm.hints import DataDependentHints
from torchwick.frontend.vm.records import (
    Matching,
    Record,
    Stretch,
    can_be_compared,
    is_tensors_and_atoms,
    objects_in,
    stretches_of,
)
from torchwick.frontend.vm.templates import Template, template_of
from torchwick.frontend.vm.writing_calls import Caller, WritingCalls, are_lent_dicts_intact, effects_in
from torchwick.ir.graph import leaves, map_leaves

_MOST_RECORDS = 4  # for one function and types of tensors


class Repeater(Caller, Protocol):
    hints: DataDependentHints
    generators: list[Generator]

    @property
    def may_repeat_calls(self) -> bool: ...
    @property
    def may_copy_nodes(self) -> bool: ...


class Repeats:
    def __init__(self, vm: Repeater) -> None:
        self._vm = vm
        self._records: dict[Any, list[Record]] = collections.defaultdict(list)
        self._attempts = collections.Counter[Any]()  # at recording, by the same keys
        self._hopeless: set[int] = set()  # the ids of functions whose records could not be matched
        self._cancellations = 0
        self.writing_calls = WritingCalls(vm)
        self.location: Location | None = None  # within the call that is being repeated

    @functools.cached_property
    def _journal(self) -> Journal:
        return self._vm.heap.journal

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], interpret: Callable[[], Any]) -> Any:
        if not self._journal.open_calls:
            return self._call(function, args, kwargs, interpret)
        return self.writing_calls.noting(function, args, kwargs, lambda: self._call(function, args, kwargs, interpret))

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], interpret: Callable[[], Any]) -> Any:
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
        if records:
            self._journal.drop_long_calls()
        for record in records:
            if not record.is_checked and not record.can_be_matched(self._vm.heap):
                self._records[key] = []
                self._hopeless.add(id(function))
                return interpret()
            record.is_checked = True
            matching, first = Matching(self._vm, record), record.stretches[0]
            try:
                if matching.matches(record.arguments, given) and self._reads_alike(record, first, matching):
                    return self._run_ops(record, matching)
            finally:
                self.location = None
        self._attempts[key] += 1
        least = 1 if types_given else 2  # most calls without a tensor never come again
        is_recorded = least <= self._attempts[key] <= _MOST_RECORDS
        return self._recording(records, given, interpret) if is_recorded else interpret()

    def _very_same(self, given: tuple[Any, ...]) -> list[Any] | None:
        """What equal arguments have in common, for a call such as each layer's look into one shared configuration."""
        if all(type(value) is str or self._vm.heap.tracked(value) for value in given):
            return [value if type(value) is str else id(value) for value in given]
        return None

    def _recording(self, records: list[Record], given: tuple[Any, ...], interpret: Callable[[], Any]) -> Any:
        journal, vm = self._journal, self._vm
        arguments, location = journal.seen(given), vm.user_location()
        if not can_be_compared(vm.heap, arguments):
            return interpret()
        generators, first_node = len(vm.generators), len(vm.tracing.graph.nodes)
        effects, hints = len(vm.heap.effects), vm.hints.count
        with journal.call() as entries:
            result = interpret()
        is_over = not any(generator.may_clean_up for generator in vm.generators[generators:])
        has_done_no_more = len(vm.heap.effects) - effects == effects_in(entries) and hints == vm.hints.count
        if entries and has_done_no_more and are_lent_dicts_intact(entries) and is_over and is_tensors_and_atoms(result):
            record = Record(arguments, entries, stretches_of(entries), journal.seen(result), location)
            unrepeatable = vm.plan.findings.unrepeatable
            if not (unrepeatable and any(op.location in unrepeatable for each in record.stretches for op in each.ops)):
                records.append(record)
                self._add_templates(record, first_node)
        return result

    def _add_templates(self, record: Record, first_node: int) -> None:
        if not self._vm.may_copy_nodes or torch.is_grad_enabled():
            return
        tracing = self._vm.tracing
        needed = set(map(id, _tensors_in([record.result])))
        between = [stretch.then.nodes for stretch in record.stretches if stretch.then]
        starts = [first_node, *(nodes.stop for nodes in between)]
        stops = [*(nodes.start for nodes in between), len(tracing.graph.nodes)]
        for stretch, start, stop in reversed(list(zip(record.stretches, starts, stops))):
            needed.update(map(id, _tensors_in(stretch.then.arguments if stretch.then else ())))
            operands, made = _ends_of(stretch.ops)
            if stretch.ops and not any(map(_reads_a_tensor, stretch.ops)):
                results = [tensor for tensor in made if id(tensor) in needed]
                stretch.template = template_of(
                    tracing, tracing.graph.nodes[start:stop], operands, results, record.location
                )
            needed.update(map(id, operands))

    def _go_to(self, record: Record, entry: Entry) -> None:
        self.location = None if entry.location == record.location else entry.location

    def _reads_alike(self, record: Record, stretch: Stretch, matching: Matching) -> bool:
        """Up to the first that differs, they are reads that interpreting would do too."""
        for entry in matching.reads_to_repeat(stretch):
            self._go_to(record, entry)
            if not matching.matches(entry.result, matching.read_again(entry), entry.opens):
                return False
        return True

    def _run_ops(self, record: Record, matching: Matching) -> Any:
        """From here on it is too late to interpret the call instead, so a difference costs an attempt."""
        for number, stretch in enumerate(record.stretches):
            is_alike = number == 0 or self._reads_alike(record, stretch, matching)
            if is_alike:
                self._run_stretch(record, stretch, matching)
            self.location = None
            if not is_alike or (stretch.then and not self.writing_calls.again(stretch.then, matching)):
                self._vm.plan.findings.repeats_around_writes = False
                raise Retry
        return map_leaves(FakeTensor, matching.counterpart, record.result.value)

    def _run_stretch(self, record: Record, stretch: Stretch, matching: Matching) -> None:
        if template := stretch.template:
            self.location = None
            results = self._journal.run_op(self._copy_nodes, template, *map(matching.counterpart, template.operands))
            for old, new in zip(template.results, results):
                matching.bind(old, new)
            return
        for entry in stretch.ops:
            self._go_to(record, entry)
            with contextlib.suppress(Unsupported, Raised):
                result = self._journal.run_op(entry.function, *map_leaves(FakeTensor, matching.counterpart, entry.args))
                if matching.matches(entry.result, result, opens=True):
                    continue
            self._vm.plan.findings.unrepeatable.add(entry.location)
            raise Retry

    def _copy_nodes(self, template: Template, *operands: FakeTensor) -> tuple[FakeTensor, ...]:
        self._vm.count_step(len(template.nodes))
        return template.copy(self._vm.tracing, self._vm.user_location(), *operands)


def _ends_of(ops: list[Entry]) -> tuple[list[FakeTensor], list[FakeTensor]]:
    """The tensors that they take from before, and those that they make."""
    operands: dict[int, FakeTensor] = {}
    made: dict[int, FakeTensor] = {}
    for op in ops:
        operands.update((id(tensor), tensor) for tensor in leaves(FakeTensor, op.args) if id(tensor) not in made)
        made.update((id(tensor), tensor) for tensor in _tensors_in([op.result]) if id(tensor) not in operands)
    return list(operands.values()), list(made.values())


def _reads_a_tensor(entry: Entry) -> bool:
    """Whether an op has told the program more than a type, such as a literal's value or a `grad`."""
    is_attribute = any(type(arg) is types.GetSetDescriptorType and "grad" in arg.__name__ for arg in entry.args)
    is_literal = any(tensor.memory.is_literal for tensor in leaves(FakeTensor, entry.args))
    return is_attribute or (is_literal and not _tensors_in([entry.result]))


def _tensors_in(seen: Iterable[Seen]) -> list[FakeTensor]:
    found = {id(part): part for each in seen for part in objects_in(each) if type(part) is FakeTensor}
    return list(found.values())
