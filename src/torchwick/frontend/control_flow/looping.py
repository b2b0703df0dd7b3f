"""A loop that a tensor decides about, as one `while_loop`. A second test or a `range` may end it too."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import torch

from torchwick.control_flow.growing import passes_made
from torchwick.control_flow.operators import growing_loop, while_loop
from torchwick.dispatch.aliasing import owners, written_inputs
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.bytecode.decoder import NULL, Bytecode, Instruction
from torchwick.frontend.bytecode.flow import Flow
from torchwick.frontend.control_flow import purity
from torchwick.frontend.control_flow.carrying import Carried, Revised
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.control_flow.paths import (
    TANGLED,
    as_tensor,
    assign,
    flow_in,
    live_variables,
    patched,
    run_path,
)
from torchwick.frontend.control_flow.snapshots import held_by_callers, ids_from
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.objects import tensors, truths
from torchwick.frontend.values import MISSING
from torchwick.ir.graph import leaves

_RANGE_ITERATOR = type(iter(range(0)))
_LEFT_OTHERWISE, _COUNTER = "<left otherwise>", "<counter>"  # variables that the program cannot name


class Exit(NamedTuple):
    position: int
    stack: list[Any]


class Fork(NamedTuple):
    """The loop has ended, and a tensor tells by which way."""

    test: FakeTensor
    exits: dict[bool, Exit]


class _Pass:
    """The program for one pass, from the test round to the test. It returns whether to go on, and the variables."""

    def __init__(self, vm: PathRunner, frame: Frame, stays: bool, targets: dict[bool, int], join: int | None) -> None:
        flow = flow_in(frame)
        here = frame.position - 1
        self._vm = vm
        self._frame = frame
        self._stays = stays
        self.own = Exit(targets[not stays], frame.stack)
        self.other = None
        self.hidden: dict[str, int] = {}
        self.reached_other = False
        cycle = flow.cycle(here, targets[stays], join)
        ways_out = sorted({end for place in cycle for end in flow.successors(place)} - cycle)
        ways_out = [end for end in ways_out if not frame.program.only_raises_from(end)]
        others = [end for end in ways_out if _destination(frame, end) != _destination(frame, self.own.position)]
        counted = _counted_by(vm, frame, cycle)
        # Where each pass comes by the test, that also looks ahead at the range. Then no pass stops halfway.
        self._range = counted[1] if counted and counted[0] not in flow.reachable([counted[0] + 1], [here]) else None
        if self._range is not None:
            self.other = Exit(targets[stays], [*frame.stack[:-1], iter(range(0))])
            self.hidden[_COUNTER] = self._range.start
            self.reached_other = True
        elif counted:
            op, end = frame.program.instructions[counted[0]]
            self.other = Exit(end, frame.stack[:-1] if op == "next_or_pop" else [*frame.stack, MISSING])
            self.hidden[_COUNTER] = counted[1].start
        elif others:
            self.other = Exit(others[0], frame.stack)
        if self.other:
            self.hidden[_LEFT_OTHERWISE] = 0
        self.names = sorted(flow.stored_in(cycle) & flow.live(here).union(*map(flow.live, ways_out)))

        self._steps = list(frame.program.instructions)
        patches: dict[Any, Instruction] = {
            place: TANGLED for place, (op, _) in enumerate(self._steps) if op == "finish"
        }
        patches |= dict.fromkeys([join, *others], TANGLED)
        patches |= dict.fromkeys({*ways_out} - {*others}, self._ending(("constant", not stays)))
        patches[here] = self._ending()
        if self.other:
            note = ("perform", self._note_other), ("constant", 1), ("store_local", _LEFT_OTHERWISE)
            leave = self._ending(*note, ("constant", not stays))
            patches |= {counted[0]: self._counting(*counted, leave[1])} if counted else {self.other.position: leave}
        offsets = frame.program.offsets
        offsets = offsets + [offsets[here]] * (len(self._steps) - len(offsets))
        self.program = patched(Bytecode(self._steps, offsets, frame.program.handlers), patches)

    def _added(self, *steps: Instruction) -> Instruction:
        """Gives a jump to them."""
        self._steps += steps
        return "jump", len(self._steps) - len(steps)

    def _ending(self, *first: Instruction) -> Instruction:
        taken = [("take_local", name) for name in (*self.names, *self.hidden)]
        result = ("build_tuple", len(taken) + 1), ("finish", None)
        return self._added(*first, ("perform", self._read_test), *taken, *result)

    def _counting(self, head: int, rest: range, leave: int) -> Instruction:
        counter = "load_local", _COUNTER
        test = counter, ("constant", rest.stop), ("compare", "lt" if rest.step > 0 else "gt"), ("jump_if_false", leave)
        advance = counter, ("constant", rest.step), ("binary", "add"), ("store_local", _COUNTER)
        return self._added(*(test if self._range is None else ()), counter, *advance, ("jump", head + 1))

    def _note_other(self, path: Frame) -> None:
        self.reached_other = True

    def _read_test(self, path: Frame) -> None:
        test = path.stack.pop()
        if any(a is not b for a, b in itertools.zip_longest(path.stack, self._frame.stack, fillvalue=self)):
            raise Unsupported(TANGLED[1])
        test = test.test if truths.is_truth(test) else test
        if type(test) not in (FakeTensor, bool):
            raise Unsupported("a loop on a tensor changes the kind of what it tests")
        path.stack.append(self.goes_on(test, path.locals))

    def goes_on(self, test: Any, variables: dict[str, Any]) -> Any:
        """Also notes among the variables whether it is the range that ends the loop."""
        stays = tensors.recorded(self._vm, _is_as, test, self._stays)
        if (rest := self._range) is None:
            return stays

        def look_ahead() -> tuple[torch.Tensor, torch.Tensor]:
            counter = as_tensor(variables[_COUNTER])
            has_more = counter < rest.stop if rest.step > 0 else counter > rest.stop
            return stays & has_more, stays & ~has_more

        stays, variables[_LEFT_OTHERWISE] = tensors.recorded(self._vm, look_ahead)
        return stays


def _is_as(test: Any, stays: bool) -> torch.Tensor:
    if type(test) is bool:
        return torch.full((), test == stays)
    return (test.bool() if stays else test.logical_not()).reshape(())  # type: ignore[no-any-return]


def _destination(frame: Frame, position: int) -> int:
    op, target = frame.program.instructions[position]
    return _destination(frame, target) if op == "jump" and target > position else position


def twin_in_a_loop(frame: Frame, targets: dict[bool, int]) -> tuple[int, dict[bool, int]] | None:
    """Up to Python 3.13, `while` has its test once before the loop, and again at its end. Gives that one's jump."""
    steps, flow = frame.program.instructions, flow_in(frame)
    wanted = [_outcome(frame, targets[truth]) for truth in (True, False)]
    for place in sorted(flow.reachable(list(targets.values()), [])):
        op, target = steps[place]
        if op.startswith("jump_if") and place > frame.position:
            own = {op == "jump_if_true": target, op != "jump_if_true": place + 1}
            if [_outcome(frame, own[truth]) for truth in (True, False)] == wanted:
                return place, own
    return None


def _outcome(frame: Frame, position: int) -> Any:
    """Equal for places from which the same follows. CPython copies a short way out."""
    steps = frame.program.instructions
    while steps[position][0] == "jump" and steps[position][1] != position:
        position = steps[position][1]
    ending = list(itertools.takewhile(lambda step: step[0] in ("load_local", "constant"), steps[position:]))
    return repr(ending) if steps[position + len(ending)][0] == "finish" else position


def _counted_by(vm: PathRunner, frame: Frame, cycle: set[int]) -> tuple[int, range] | None:
    """For a `for` over a range that nothing else can advance: its instruction, and the numbers still to come."""
    steps = frame.program.instructions
    here = frame.position - 1
    heads = [place for place in cycle if steps[place][0].startswith("next_or") and place < here < steps[place][1]]
    if len(heads) != 1 or not frame.stack or type(iterator := frame.stack[-1]) is not _RANGE_ITERATOR:
        return None
    held = [*held_by_callers(vm), *dict.values(frame.locals), *frame.stack[:-1]]
    if vm.heap.tracked(iterator) or purity.reaches(vm, held, iterator):
        return None
    reduced: Any = iterator.__reduce__()
    _, (whole,), taken = reduced
    return heads[0], whole[taken:]


def _require_no_shared_writes(vm: PathRunner, given: Any, returned: list[Any]) -> None:
    """What a pass hands on is a copy, which would miss a later write to the original, and the other way round."""
    tracing = vm.dispatcher.route.tracing
    assert tracing is not None
    if tracing is vm.tracing or not written_inputs(tracing.graph):
        return
    moved = [new for old, new in zip(given, returned) if isinstance(new, FakeTensor) and new is not old]
    values = [tracing.value_of(new) for new in moved]
    owner = owners(tracing.graph)
    if any(new.may_be_another for new in moved) or any(owner[value] in tracing.graph.inputs for value in values):
        raise Unsupported("a loop on a tensor writes in place, and carries a tensor that another name may share")


def as_loop(
    vm: PathRunner, frame: Frame, test: FakeTensor, stays: bool, targets: dict[bool, int], join: int | None
) -> Fork | None:
    """Without a fork, the frame is left after the loop."""
    one = _Pass(vm, frame, stays, targets, join)
    variables = live_variables(frame) | one.hidden
    starts = one.goes_on(test, variables)
    names = [*one.names, *one.hidden]
    looping = dataclasses.replace(frame, program=one.program, flow=Flow(frame.code, one.program))

    roots = [*variables.values(), *frame.stack]
    existing = ids_from(vm, purity.with_effects(vm, roots))
    carried = Carried(vm, [variables.get(name, MISSING) for name in names], existing)
    others = [value for name, value in variables.items() if name not in names] + frame.stack + held_by_callers(vm)

    def body(number: Any, goes_on: Any, layouts: str, *parts: Any) -> tuple[Any, ...]:
        with purity.in_subgraph(vm, roots) as before:
            first = carried.enter(parts, number)
            given = variables | {name: value for name, value in zip(names, first) if value is not MISSING}
            goes_on, *values = run_path(vm, looping, given, targets[stays], frame.stack).stack[-1]
            values = [MISSING if value is NULL else value for value in values]
            following = carried.leave(before, first, values, purity.with_effects(vm, others))
        if following is None:
            raise carried.revised()
        _require_no_shared_writes(vm, parts, following)
        return carried.packed(goes_on, following)

    def run() -> tuple[Any, ...]:
        start = carried.packed(starts)
        if (growth := carried.growth) is None:
            return None, *while_loop(lambda goes_on, *_: goes_on, functools.partial(body, None), start)
        end = growing_loop(body, start, growth)
        return passes_made(leaves(FakeTensor, start), leaves(FakeTensor, end), growth), *end

    parts = None
    while parts is None:
        with contextlib.suppress(Revised):
            passes, _, _, *parts = tensors.recorded(vm, run)
    values = carried.enter(parts, passes, unread=range(len(one.names), len(names)))
    assign(frame, one.names, values)
    if one.other and one.reached_other:
        return Fork(parts[carried.leaves_before(len(names)) - 1], {True: one.other, False: one.own})
    frame.position = one.own.position
    return None
