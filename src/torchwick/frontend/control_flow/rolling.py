"""A long `for` loop whose passes are alike, as one `scan`. Its compile then serves every length, and is as quick.

The first pass runs as usual, since it may be the odd one. A trial of the second finds which tensors the counter
indexes, and those become the scan's sequences. If anything shows that the passes may differ, the capture starts again
and unrolls that loop.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick.control_flow.operators import scan
from torchwick.dispatch.aliasing import owners, written_inputs
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.inference import is_covered
from torchwick.dispatch.subgraphs import Subgraph
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import BranchMismatch, Unsupported
from torchwick.frontend.bytecode.flow import Flow
from torchwick.frontend.control_flow import purity
from torchwick.frontend.control_flow.for_loops import ForLoop, loop_at
from torchwick.frontend.control_flow.indexed import Indexed, Lookups, Stacked
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.control_flow.paths import TANGLED, NonTensor, assign, layouts_of, patched, run_path
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.objects import numbers, tensors
from torchwick.frontend.values import MISSING, Raised
from torchwick.ir.graph import leaves
from torchwick.ir.structure import flatten
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import for_torch, from_torch
from torchwick.ops import primitives
from torchwick.ops.table import aten

_FEWEST_PASSES = 3  # the first, and two for a size that may vary
# Below these, a loop of fixed length is better unrolled: it fuses across passes, and its gradient repeats nothing.
_FEWEST_FIXED_PASSES = 48
_FEWEST_FIXED_OPS = 2000
_FEWEST_PASSES_IN_PYTHON = 256  # for a scan that has no native loop


class Items(NamedTuple):
    """What a loop goes through: so many numbers, or the rows of a tensor at those."""

    start: Any
    step: int
    length: Any
    rows: Tensor | None = None


def items_of(vm: PathRunner, function: Any, args: Sequence[Any]) -> Items | None:
    """For a call of `range`, or of `iter`."""
    if function is iter:
        is_plain = type(args[0]) is FakeTensor and args[0].ndim and not args[0].memory.is_literal
        return Items(0, 1, from_torch(args[0].shape[0]), args[0]) if is_plain else None
    if not 1 <= len(args) <= 3 or not all(numbers.is_number(arg) and numbers.kind_of(arg) is int for arg in args):
        return None
    start, stop, step = (0, from_torch(args[0]), 1) if len(args) == 1 else (*map(from_torch, args), 1)[:3]
    if type(step) is not int or step == 0:
        return None
    return Items(start, step, ((stop - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step))


def roll(vm: PathRunner, frame: Frame, items: Items, position: int) -> bool:
    """`position` is that of the instruction which would make the iterator. True if the frame has been moved on."""
    findings = vm.plan.findings
    if type(items.length) is int and items.length < _FEWEST_FIXED_PASSES:
        return False
    if (frame.code, position) in findings.unrolled or not (loop := loop_at(frame, position)):
        return False
    with vm.merges.arrival() as may_merge:
        if not may_merge:
            return False
        try:
            return items.length >= _FEWEST_PASSES and _Rolling(vm, frame, loop, items, position).run()
        except (Unsupported, Raised, BranchMismatch):
            findings.unrolled.add((frame.code, position))
            raise Retry from None


def _require(holds: Any) -> None:
    if not holds:
        raise Unsupported("the passes of a loop are not alike")


class _Rolling:
    def __init__(self, vm: PathRunner, frame: Frame, loop: ForLoop, items: Items, position: int) -> None:
        self._vm = vm
        self._frame = frame
        self._loop = loop
        self._items = items
        self._place = frame.code, position
        ends = {place: TANGLED for place, (op, _) in enumerate(frame.program.instructions) if op == "finish"}
        program = patched(frame.program, ends | {loop.head: ("arrive", None)})
        self._body = dataclasses.replace(frame, program=program, flow=Flow(frame.code, program))
        self._stack = [*frame.stack, *loop.below, None]
        self._number = vm.tracing.scope.symbol(1, low=0)  # of the pass, from the second on
        vm.tracing.inner_symbols.add(self._number)
        self._counter = items.start + items.step * (self._number + 1)

    def run(self) -> bool:
        vm, frame, loop, items = self._vm, self._frame, self._loop, self._items
        outer = self._tracing
        before = len(outer.graph.nodes)
        frame.locals = self._run_pass(frame.locals, items.start)
        ops = len(outer.graph.nodes) - before
        if items.rows is None and (not ops or (type(items.length) is int and ops * items.length < _FEWEST_FIXED_OPS)):
            start, length = (numbers.fixed(for_torch(number)) for number in (items.start, items.length))
            frame.stack += [*loop.below, iter(range(start + items.step, start + items.step * length, items.step))]
            frame.position = loop.head
            return True
        self._require_own_lists()
        self._start, self._structure = self._carried_in(frame.locals)
        self._tensors = list({id(leaf): leaf for leaf in self._start if isinstance(leaf, FakeTensor)}.values())
        _require(all(tensor.tensor_type.is_dense for tensor in self._tensors))
        lookups = Lookups(self._number, items.length - 1, outer, vm.selectors[-1] if vm.selectors else Tensor.select)
        tensors.recorded(vm, self._scan, lookups)
        is_padded = frame.program.instructions[loop.head][0] == "next_or_pad"
        frame.stack = [*self._stack, MISSING] if is_padded else frame.stack
        frame.position = loop.end
        return True

    @property
    def _tracing(self) -> Tracing:
        assert self._vm.dispatcher.route.tracing is not None
        return self._vm.dispatcher.route.tracing

    def _run_pass(self, variables: dict[str, Any], counter: Any) -> dict[str, Any]:
        vm, rows = self._vm, self._items.rows
        item = for_torch(counter)
        item = item if rows is None else tensors.call_operator(vm, Tensor.__getitem__, rows, item)
        path = run_path(vm, self._body, variables, self._loop.head + 1, [*self._stack, item])
        _require(not path.finished and len(path.stack) == len(self._stack) + 1)
        return path.locals

    def _require_own_lists(self) -> None:
        vm, frame = self._vm, self._frame
        for name in self._loop.appended:
            items = frame.locals.get(name)
            others = [value for other, value in frame.locals.items() if other != name]
            held = [part for each in vm.chain()[1:] for part in (*dict.values(each.locals), *each.stack)]
            _require(type(items) is list and items and not vm.heap.tracked(items))
            _require(not purity.reaches(vm, [*others, *held, *frame.stack], items))

    def _carried_in(self, variables: dict[str, Any]) -> tuple[list[Any], Any]:
        values = tuple(variables.get(name, MISSING) for name in self._loop.carried)
        return flatten(values, lambda part: not isinstance(part, tuple))

    def _with_carried(self, carried: Sequence[Tensor]) -> list[Any]:
        new = dict(zip(map(id, self._tensors), carried))
        return self._structure.rebuilt(new.get(id(leaf), leaf) for leaf in self._start)  # type: ignore[no-any-return]

    def _later_pass(self, carried: Sequence[Tensor], select: Callable[..., Tensor]) -> tuple[list[Any], list[Any]]:
        """Gives the carried tensors, and what is appended to each list."""
        vm, frame, loop = self._vm, self._frame, self._loop
        given = zip(loop.carried, self._with_carried(carried))
        variables = frame.locals | {name: value for name, value in given if value is not MISSING}
        vm.selectors.append(select)
        try:
            with purity.in_subgraph(vm, [*frame.locals.values(), *frame.stack]):
                variables = self._run_pass(variables | {name: [] for name in loop.appended}, self._counter)
        finally:
            vm.selectors.pop()
        ending, structure = self._carried_in(variables)
        _require(structure == self._structure and layouts_of(vm, ending) == layouts_of(vm, self._start))
        new = {id(old): leaf for old, leaf in zip(self._start, ending) if isinstance(old, FakeTensor)}
        for old, leaf in zip(self._start, ending):
            _require(leaf is new[id(old)] if id(old) in new else NonTensor(old) == NonTensor(leaf))
        appended = [variables[name] for name in loop.appended]
        _require(all(len(items) == 1 for items in appended))
        results = [*new.values(), *(items[0] for items in appended)]
        _require(all(type(result) is FakeTensor for result in results))
        return results[: len(new)], results[len(new) :]

    def _trial(self, lookups: Lookups) -> bool:
        """Fills the lookups. Says whether the counter is used in any other way."""
        trial = Subgraph(self._vm.dispatcher, [tensor.tensor_type for tensor in self._tensors])
        with trial.recording():
            carried, appended = self._later_pass(trial.parameters, lookups.finding(trial.tracing))
        graph = trial.tracing.graph
        owner = owners(graph)
        handed_on = [owner.get(trial.tracing.value_of(tensor)) for tensor in carried]
        parameters = graph.inputs[: len(carried)]
        _require(len(set(handed_on)) == len(carried) and all(v and (v.node or v in parameters) for v in handed_on))
        lookups.note_writes(written_inputs(graph), [*self._tensors, *trial.tracing.lifted])
        sizes = [(value.type.shape, value.type.strides, value.type.offset) for value in graph.values()]
        _require(not any(self._number in size.symbols for size in leaves(Symbolic, sizes)))

        is_counted = self._number in graph.used_symbols()
        is_native = not is_counted and all(map(is_covered, graph.nodes))
        length = self._items.length
        _require(is_native or type(length) is not int or length >= _FEWEST_PASSES_IN_PYTHON)
        takes_gradients = primitives.needs_autograd([*self._tensors, *trial.tracing.lifted, *lookups.tensors])
        _require(is_native or not takes_gradients)
        _require(carried or appended or any(found.is_written for found in lookups.found.values()))
        return is_counted

    def _scan(self, lookups: Lookups) -> None:
        is_counted = self._trial(lookups)
        indexed: list[Indexed] = list(lookups.found.values())
        views = [lookups.view(each) for each in indexed]

        def step(carried: Sequence[Tensor], given: Sequence[Tensor]) -> Any:
            if is_counted:
                self._tracing.record(aten._local_scalar_dense.default, (given[0],), self._number)
            items = [item.clone() if each.is_written else item for each, item in zip(indexed, given[1:])]
            carried, appended = self._later_pass(carried, lookups.giving(items))
            return tuple(carried), (*appended, *(item for each, item in zip(indexed, items) if each.is_written))

        sequences = (view.flip(0) if each.step < 0 else view for each, view in zip(indexed, views))
        sequences = (items.clone() if each.is_written else items for each, items in zip(indexed, sequences))
        count = torch.arange(for_torch(self._items.length - 1))
        carried, stacks = scan(step, tuple(self._tensors), (count, *sequences))
        frame, loop = self._frame, self._loop
        assign(frame, [name for name in loop.carried if name in frame.locals], self._set_values(carried))
        for name, stack in zip(loop.appended, stacks):
            frame.locals[name] = Stacked(frame.locals[name], stack)
            self._vm.plan.findings.stacked.add(self._place)
        written = itertools.compress(zip(indexed, views), (each.is_written for each in indexed))
        for (each, view), stack in zip(written, stacks[len(loop.appended) :]):
            view.copy_(stack.flip(0) if each.step < 0 else stack)

    def _set_values(self, carried: Sequence[Tensor]) -> list[Any]:
        return [value for value in self._with_carried(carried) if value is not MISSING]
