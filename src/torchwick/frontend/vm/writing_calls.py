"""The inner calls that write to Python objects, as in `cache.update(keys, values, self.number)`.

In the journal one entry takes the place of such a call, which a repeated layer then interprets anew. So that layer
can be repeated, even with another `self.number`, as long as it only hands that on.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torchwick.dispatch.schema import behaviour
from torchwick.errors import Unsupported
from torchwick.frontend.bytecode.decoder import NULL
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.library.registry import HANDLERS
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.journal import Entries, Seen, WritingCall, inner_parts
from torchwick.frontend.values import Raised, from_parts
from torchwick.frontend.vm.records import Matching, can_be_compared, is_read, is_tensors_and_atoms, lent_dicts


class Caller(ObjectSpace, Protocol):
    frame: Frame | None


class _Argument(NamedTuple):
    """The journal's last entry has read an int, which nothing sees before it is an argument of this function."""

    function: Any
    from_end: int
    frame: Frame | None
    position: int  # the frame's, during the call


class WritingCalls:
    def __init__(self, vm: Caller) -> None:
        self._vm = vm
        self._calls = 0
        self._argument: _Argument | None = None

    def reading_attribute(self, read: Callable[[], Any]) -> Any:
        journal, frame = self._vm.heap.journal, self._vm.frame
        calls, count = self._calls, len(journal.entries)
        value = read()
        is_unseen = calls == self._calls and journal.open_calls and len(journal.entries) > count
        if type(value) is int and is_unseen and is_read(last := journal.entries[-1]) and last.result.value is value:
            assert frame is not None
            self._argument = _as_argument(frame)
        return value

    def noting(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        """Makes a call within one that the journal is recording."""
        vm, journal = self._vm, self._vm.heap.journal
        self._calls += 1
        expected, self._argument = self._argument, None
        arguments = tuple(journal.seen(value, self._is_new_dict(value)) for value in (*args, *kwargs.values()))
        start, first_node, first_effect = len(journal.entries), len(vm.tracing.graph.nodes), len(vm.heap.effects)
        result = call()
        targets = self._targets_since(first_effect)
        if not (targets and journal.open_calls and vm.plan.findings.repeats_around_writes):
            return result
        hands_on = expected and expected.function is function and expected[2:] == self._place()
        if not hands_on and len(targets) == effects_in(journal.entries[start:]):  # calls inside it stand for them
            return result
        can_stand = vm.heap.tracked(function) and all(can_be_compared(vm.heap, each) for each in arguments)
        if can_stand and is_tensors_and_atoms(result) and not self._has_reshaped_since(first_node):
            read: Any = journal.entries[start - 1] if hands_on else None
            handed_on = (len(arguments) - expected.from_end, read) if expected and hands_on else None
            nodes = range(first_node, len(vm.tracing.graph.nodes))
            entry = WritingCall(function, arguments, tuple(kwargs), handed_on, journal.seen(result), targets, nodes)
            journal.entries[start - bool(handed_on) :] = [entry]
            if not are_lent_dicts_intact(journal.entries):
                journal.cancel()
        return result

    def again(self, call: WritingCall, matching: Matching) -> bool:
        """False unless the caller would go on as it did before."""
        vm, journal = self._vm, self._vm.heap.journal
        given = [_remade(each, matching) for each in call.arguments]
        if call.handed_on:
            place, read = call.handed_on
            given[place] = matching.read_again(read)
            if type(given[place]) is not int:
                return False
            self._argument = _Argument(call.function, len(given) - place, *self._place())
        count = len(given) - len(call.names)
        cancellations = journal.cancellations
        first_node, first_effect = len(vm.tracing.graph.nodes), len(vm.heap.effects)
        try:
            result = vm.call(call.function, *given[:count], **dict(zip(call.names, given[count:])))
        except (Unsupported, Raised):
            return False
        if cancellations != journal.cancellations or self._has_reshaped_since(first_node):
            return False
        is_unnoticed = matching.opened.isdisjoint(self._targets_since(first_effect)) and matching.lent_dicts_match()
        return is_unnoticed and matching.matches(call.result, result)

    def _targets_since(self, first_effect: int) -> list[int]:
        return [id(effect.args[0]) if effect.args else 0 for effect in self._vm.heap.effects[first_effect:]]

    def _place(self) -> tuple[Frame | None, int]:
        frame = self._vm.frame
        return frame, frame.position if frame else 0

    def _is_new_dict(self, value: Any) -> bool:
        return (
            type(value) is dict and not self._vm.heap.tracked(value) and all(type(key) in (str, int) for key in value)
        )

    def _has_reshaped_since(self, first_node: int) -> bool:
        """The caller reads sizes without leaving an entry."""
        return any(behaviour(node.op).changes_metadata for node in self._vm.tracing.graph.nodes[first_node:])


def _as_argument(frame: Frame) -> _Argument | None:
    """For the value that is about to be pushed, if only variables and constants follow it, and then a call."""
    instructions, position = frame.program.instructions, frame.position
    while instructions[position][0] in ("load_local", "constant"):
        position += 1
    op, shape = instructions[position]
    if op not in ("call", "call_with_names"):
        return None
    from_end = position - frame.position + (op == "call")  # the names are no argument
    earlier = (shape[0] if op == "call" else shape) - from_end
    if earlier < 0:
        return None
    function = next(slot for slot in frame.stack[-earlier - 2 :] if slot is not NULL)
    while type(function) is types.MethodType:
        function = function.__func__
    return None if id(function) in HANDLERS else _Argument(function, from_end, frame, position + 1)


def _remade(seen: Seen, matching: Matching) -> Any:
    if seen.parts is None:
        return matching.counterpart(seen.value)
    parts = [_remade(part, matching) for part in seen.parts]
    if type(seen.value) is dict:
        return matching.lend(seen, dict(zip(parts, parts[len(parts) // 2 :])))
    return types.MethodType(*parts) if type(seen.value) is types.MethodType else from_parts(type(seen.value), parts)


def effects_in(entries: Entries) -> int:
    return sum(len(entry.targets) for entry in entries if type(entry) is WritingCall)


def are_lent_dicts_intact(entries: Entries) -> bool:
    """A later call gets a copy of a dict that its caller has made, so that one must never change."""
    return all(map(_is_intact, lent_dicts(entries)))


def _is_intact(seen: Seen) -> bool:
    now, then = inner_parts(seen.value, True) or (), seen.parts or ()
    return len(now) == len(then) and all(part is old.value for part, old in zip(now, then))
