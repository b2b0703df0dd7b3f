"""A plain `if`, `while`, `and`, `or` or `assert` on a tensor, kept in the graph.

Each path runs on a copy of the frame, up to the instruction where they meet again. If the copies then differ only in
tensors and numbers, one `cond` or `while_loop` gives the frame its new values. Anything else is left to a break.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from torchwick.dispatch.control_flow import cond, while_loop
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import BranchMismatch, NeedsData, Unsupported
from torchwick.frontend import numbers, purity, tensors
from torchwick.frontend.flow import flow_of
from torchwick.frontend.frames import Frame
from torchwick.frontend.values import MISSING, is_atom
from torchwick.ir.structure import flatten, is_same_constant
from torchwick.ir.symbolic import example_of
from torchwick.ir.symint import for_torch, from_torch
from torchwick.ops.table import aten

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

_TANGLED = ("forbidden", "a loop on a tensor has more than one way out")
_YIELDS = ("forbidden", "a generator yields inside a branch on a tensor")
_DTYPES = {bool: torch.int64, int: torch.int64, float: torch.float64}


def is_undecided(subject: Any) -> bool:
    return type(subject) is FakeTensor and subject.numel() == 1 and not subject.memory.is_literal


def branch(vm: Interpreter, frame: Frame, test: FakeTensor, targets: dict[bool, int]) -> bool:
    """`targets` says where each truth leads. True means that the frame has returned."""
    flow, here = flow_of(frame.code), frame.position - 1
    passing = [truth for truth, target in targets.items() if not frame.program.only_raises_from(target)]
    if len(passing) == 1:
        tensors.assume_truth(vm, test, passing[0])
        frame.position = targets[passing[0]]
        return False
    join = flow.join(here)
    looping = [truth for truth, target in targets.items() if here in flow.reachable([target], [here, join])]
    try:
        if len(looping) == 1:
            _as_loop(vm, frame, test, looping[0], targets, join)
            return False
        return _as_cond(vm, frame, test, targets, join)
    except BranchMismatch as mismatch:
        raise NeedsData("a branch whose sides differ in more than tensors and numbers") from mismatch


def _run_path(vm: Interpreter, frame: Frame, variables: dict[str, Any], start: int, patches: dict[Any, Any]) -> Frame:
    """The copy ends with its result, or None, on top of its stack."""
    steps = [_YIELDS if step[0] == "suspend" else step for step in frame.program.instructions]
    steps = [patches.get(position, step) for position, step in enumerate(steps)]
    program = dataclasses.replace(frame.program, instructions=steps)
    path = Frame(frame.code, program, frame.globals, frame.builtins, dict(variables), list(frame.stack), start)
    result = vm.run(path)
    path.stack.append(result)
    return path


def _variables(frame: Frame) -> dict[str, Any]:
    live = flow_of(frame.code).live(frame.position - 1)
    return {name: frame.locals[name] for name in sorted(live) if name in frame.locals}


class _Fixed:
    """Something other than a tensor that a path ends with. Both must end with the same."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        mine, theirs = from_torch(self.value), from_torch(other.value)
        return mine is theirs or ((is_atom(mine) or numbers.is_varying(self.value)) and is_same_constant(mine, theirs))


def _taken_apart(vm: Interpreter, state: Any, existing: set[int]) -> tuple[list[Any], Any]:
    """Whatever could be told from a copy of itself stays whole."""

    def is_leaf(part: Any) -> bool:
        return not isinstance(part, tuple) and (
            id(part) in existing or vm.heap.older(part) is not None or numbers.is_varying(part)
        )

    return flatten(state, is_leaf)


def _layouts(parts: list[Any]) -> str:
    """These must agree too. `cond` would copy where they do not, and a copy is not what eager has."""
    types = [part.tensor_type.map_sizes(example_of) for part in parts if isinstance(part, FakeTensor)]
    return repr([[step for size, step in zip(type.shape, type.strides) if size > 1] for type in types])


def _as_tensor(number: Any) -> torch.Tensor:
    return torch.full((), number, dtype=_DTYPES[numbers.kind_of(number)])


def _as_number(vm: Interpreter, tensor: FakeTensor, kind: type) -> Any:
    tracing = vm.dispatcher.route.tracing
    assert tracing is not None
    if tracing is vm.tracing:
        number = tensors.recorded(vm, tensor.item)
    else:
        symbol = vm.tracing.scope.symbol(1.0 if kind is float else 1)
        vm.tracing.inner_symbols.add(symbol)
        tracing.record(aten._local_scalar_dense.default, (tensor,), symbol)
        number = for_torch(symbol)
    return numbers.operate("ne", number, 0) if kind is bool else number


def _kind(leaf: Any) -> type | None:
    return numbers.kind_of(leaf) if numbers.is_number(leaf) or type(leaf) is bool else None


def _as_cond(vm: Interpreter, frame: Frame, test: FakeTensor, targets: dict[bool, int], join: int | None) -> bool:
    flow, here, variables = flow_of(frame.code), frame.position - 1, _variables(frame)
    patches = {here: _TANGLED, join: ("arrive", None)}
    stored = flow.stored_in(flow.reachable(list(targets.values()), [join]))
    names = [] if join is None else sorted(stored & flow.live(join))
    stacks: dict[bool, list[bool]] = {}  # which slots each path left alone
    endings: dict[bool, tuple[list[Any], Any]] = {}
    merged: dict[int, type] = {}  # the leaves that are numbers, and differ

    def run_side(truth: bool) -> Any:
        with purity.in_subgraph(vm, [*variables.values(), *frame.stack]) as existing:
            path = _run_path(vm, frame, variables, targets[truth], patches)
            if path.finished != (join is None):
                raise Unsupported("an exception changes the course of a branch on a tensor")
            stack = path.stack[-1:] if join is None else path.stack[:-1]
            stacks[truth] = [old is new for old, new in zip([*frame.stack, *[MISSING] * len(stack)], stack)]
            kept = list(map(all, zip(*stacks.values())))
            state = [path.locals.get(name, MISSING) for name in names], [v for v, k in zip(stack, kept) if not k]
            leaves, structure = endings[truth] = _taken_apart(vm, state, existing)
        parts = [_as_tensor(leaf) if place in merged else leaf for place, leaf in enumerate(leaves)]
        return (
            (repr(structure), _layouts(parts)),
            kept,
            [part if isinstance(part, FakeTensor) else _Fixed(part) for part in parts],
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
                    n: kind for n, (a, b) in pairs if (kind := _kind(a)) and kind is _kind(b) and _Fixed(a) != _Fixed(b)
                }
                if not merged and stacks[True] == stacks[False]:
                    raise
    leaves = [_as_number(vm, part, merged[place]) if place in merged else part for place, part in enumerate(parts)]
    values, fresh = endings[True][1].rebuilt(leaf.value if type(leaf) is _Fixed else leaf for leaf in leaves)
    _assign(frame, names, values)
    frame.stack = [frame.stack[place] if is_kept else fresh.pop(0) for place, is_kept in enumerate(kept)]
    frame.position, frame.finished = join or here, join is None
    return frame.finished


def _assign(frame: Frame, names: list[str], values: list[Any]) -> None:
    for name, value in zip(names, values):
        frame.locals[name] = value
        if value is MISSING:
            del frame.locals[name]


def _as_loop(
    vm: Interpreter, frame: Frame, test: FakeTensor, stays: bool, targets: dict[bool, int], join: int | None
) -> None:
    flow, here, variables = flow_of(frame.code), frame.position - 1, _variables(frame)
    patches = {join: _TANGLED, here: ("arrive", None)}
    names = sorted(flow.stored_in(flow.reachable([targets[stays]], [here, join])) & flow.live(here))

    def carried(variables: dict[str, Any]) -> tuple[list[Any], Any]:
        return flatten(tuple(variables.get(name, MISSING) for name in names), lambda part: not isinstance(part, tuple))

    start, structure = carried(variables)
    kinds = list(map(_kind, start))

    def packed(test: Any, leaves: list[Any]) -> tuple[Any, ...]:
        if type(test) is not FakeTensor or list(map(_kind, leaves)) != kinds:
            raise Unsupported("a loop on a tensor changes the kind of what it carries")
        parts = [_as_tensor(leaf) if kind else leaf for leaf, kind in zip(leaves, kinds)]
        if not all(part.tensor_type.is_dense for part in parts if isinstance(part, FakeTensor)):
            raise Unsupported("a loop on a tensor carries a view with gaps")
        goes_on = (test.bool() if stays else test.logical_not()).reshape(())
        return goes_on, _layouts(parts), *(part if isinstance(part, FakeTensor) else _Fixed(part) for part in parts)

    def unpacked(parts: Any) -> list[Any]:
        leaves = [_as_number(vm, part, kind) if kind else part for part, kind in zip(parts, kinds)]
        values: list[Any] = structure.rebuilt(leaf.value if type(leaf) is _Fixed else leaf for leaf in leaves)
        return values

    def body(goes_on: Any, layouts: str, *parts: Any) -> tuple[Any, ...]:
        with purity.in_subgraph(vm, [*variables.values(), *frame.stack]):
            given = variables | {name: value for name, value in zip(names, unpacked(parts)) if value is not MISSING}
            path = _run_path(vm, frame, given, targets[stays], patches)
            leaves, ending = carried(path.locals)
            if path.finished or ending != structure:
                raise Unsupported(_TANGLED[1])
        return packed(path.stack[-2], leaves)

    _, _, *parts = tensors.recorded(vm, lambda: while_loop(lambda goes_on, *_: goes_on, body, packed(test, start)))
    _assign(frame, names, unpacked(parts))
    frame.position = targets[not stays]
