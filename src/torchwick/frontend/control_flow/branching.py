"""A plain `if`, `while`, `and`, `or` or `assert` on a tensor, kept in the graph.

Each path runs on a copy of the frame, up to the instruction where they meet again. If the copies then differ only in
tensors and numbers, one `cond` or `while_loop` gives the frame its new values. Anything else is left to a break.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from torchwick.control_flow.operators import cond
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import BranchMismatch, NeedsData, Unsupported
from torchwick.frontend.bytecode.decoder import decode
from torchwick.frontend.control_flow import purity
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.control_flow.looping import Exit, as_loop, twin_in_a_loop
from torchwick.frontend.control_flow.paths import (
    TANGLED,
    NonTensor,
    as_number,
    as_tensor,
    assign,
    flow_in,
    is_whole,
    layouts_of,
    live_variables,
    number_kind,
    patched,
    run_path,
)
from torchwick.frontend.control_flow.snapshots import held_by_callers, ids_from
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.objects import protocols, tensors
from torchwick.frontend.values import MISSING
from torchwick.ir.structure import flatten


def branch(vm: PathRunner, frame: Frame, test: FakeTensor, targets: dict[bool, int]) -> bool:
    """`targets` says where each truth leads. True means that the frame has returned."""
    passing = [truth for truth, target in targets.items() if not frame.program.only_raises_from(target)]
    if len(passing) == 1:
        tensors.assume_truth(vm, test, passing[0])
        frame.position = targets[passing[0]]
        return False
    with vm.merges.arrival() as may_merge:
        if may_merge:
            return _merge(vm, frame, test, targets)
    frame.position = targets[protocols.truth(vm, test)]
    return False


def _merge(vm: PathRunner, frame: Frame, test: FakeTensor, targets: dict[bool, int]) -> bool:
    if (frame.code, frame.position) in vm.plan.findings.entered_as_loops and (twin := twin_in_a_loop(frame, targets)):
        frame.position, targets = twin[0] + 1, twin[1]
    flow = flow_in(frame)
    here = frame.position - 1
    join = flow.join(here)
    looping = [truth for truth, target in targets.items() if here in flow.reachable([target], [here, join])]
    try:
        if len(looping) != 1:
            return _as_cond_or_otherwise(vm, frame, test, targets, join)
        fork = as_loop(vm, frame, test, looping[0], targets, join)
        return fork is not None and _as_cond(vm, frame, *fork, join)
    except BranchMismatch as mismatch:
        raise NeedsData("a branch whose sides differ in more than tensors and numbers") from mismatch


def _as_cond_or_otherwise(
    vm: PathRunner, frame: Frame, test: FakeTensor, targets: dict[bool, int], join: int | None
) -> bool:
    """If the paths differ too much where they meet, the next attempt has two other ways.

    The first test of a `while` becomes that of the loop, which can carry more than a branch. And since an exported
    program has no breaks, there each path goes on to the function's end.
    """
    place, findings = (frame.code, frame.position), vm.plan.findings
    sides = {truth: Exit(end, frame.stack) for truth, end in targets.items()}
    if place in findings.joined_at_return:
        return _as_cond(vm, frame, test, sides, None)
    try:
        return _as_cond(vm, frame, test, sides, join)
    except (Unsupported, BranchMismatch):
        is_whole_function = frame.program == decode(frame.code) and frame.generator is None
        comes_once = frame.position - 1 not in flow_in(frame).reachable(list(targets.values()), [])
        if place not in findings.entered_as_loops and twin_in_a_loop(frame, targets):
            findings.entered_as_loops.add(place)
        elif vm.plan.is_exported and join is not None and is_whole_function and comes_once:
            findings.joined_at_return.add(place)
        else:
            raise
        raise Retry from None


def _as_cond(vm: PathRunner, frame: Frame, test: FakeTensor, sides: dict[bool, Exit], join: int | None) -> bool:
    flow = flow_in(frame)
    here = frame.position - 1
    variables = live_variables(frame)
    branching = dataclasses.replace(frame, program=patched(frame.program, {here: TANGLED, join: ("arrive", None)}))
    stored = flow.stored_in(flow.reachable([side.position for side in sides.values()], [join]))
    names = [] if join is None else sorted(stored & flow.live(join))
    cells = *frame.code.co_cellvars, *frame.code.co_freevars
    stacks: dict[bool, list[bool]] = {}  # which slots each path left alone
    endings: dict[bool, tuple[list[Any], Any]] = {}
    merged: dict[int, type] = {}  # the leaves that are numbers, and differ

    def run_side(truth: bool) -> Any:
        with purity.in_subgraph(vm, [*variables.values(), *frame.stack]) as before:
            path = run_path(vm, branching, variables, *sides[truth])
            if path.finished != (join is None):
                raise Unsupported("an exception changes the course of a branch on a tensor")
            stack = path.stack[-1:] if join is None else path.stack[:-1]
            stacks[truth] = [old is new for old, new in zip([*frame.stack, *[MISSING] * len(stack)], stack)]
            kept = list(map(all, zip(*stacks.values())))
            state = [path.locals.get(name, MISSING) for name in names], [v for v, k in zip(stack, kept) if not k]
            leaves, structure = endings[truth] = flatten(state, lambda part: is_whole(vm, part, before.ids))
            # What the program cannot reach any more may have changed.
            later = [] if join is None else [path.locals.get(name) for name in (*flow.live(join), *cells)]
            before.restore_but(ids_from(vm, purity.with_effects(vm, [state, stack, later, held_by_callers(vm)])))
        parts = [as_tensor(leaf) if place in merged else leaf for place, leaf in enumerate(leaves)]
        return (
            (repr(structure), layouts_of(vm, parts)),
            kept,
            [part if isinstance(part, FakeTensor) else NonTensor(part) for part in parts],
        )

    # What differs is known only once both paths have run. They have no effects, so they may run again.
    for attempts_left in (2, 1, 0):
        try:
            _, kept, parts = tensors.recorded(vm, cond, test, lambda: run_side(True), lambda: run_side(False))
            break
        except BranchMismatch:
            if not attempts_left or len(endings) < 2:
                raise
            if endings[True][1] == endings[False][1]:
                pairs = enumerate(zip(endings[True][0], endings[False][0]))
                merged = {
                    n: kind
                    for n, (a, b) in pairs
                    if (kind := number_kind(a)) and kind is number_kind(b) and NonTensor(a) != NonTensor(b)
                }
                if not merged and stacks[True] == stacks[False]:
                    raise
    leaves = [as_number(vm, part, merged[place]) if place in merged else part for place, part in enumerate(parts)]
    values, fresh = endings[True][1].rebuilt(leaf.value if type(leaf) is NonTensor else leaf for leaf in leaves)
    assign(frame, names, values)
    frame.stack = [frame.stack[place] if is_kept else fresh.pop(0) for place, is_kept in enumerate(kept)]
    frame.position = join or here
    frame.finished = join is None
    return frame.finished
