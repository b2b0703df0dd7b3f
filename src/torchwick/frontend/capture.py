"""The front end's entry point: interprets a call up to its end or its first break, and returns what stands for that."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchwick.dispatch.aliasing import owners, written_inputs
from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass
from torchwick.dispatch.inference import is_covered
from torchwick.dispatch.schema import behaviour
from torchwick.errors import Unsupported
from torchwick.frontend.frames import Suspension
from torchwick.frontend.guards import Source
from torchwick.frontend.interpreter import Interpreter, Plan, Stopped
from torchwick.frontend.rebuilding import Finish, Rebuilder
from torchwick.frontend.resuming import Call, Resumption
from torchwick.frontend.shortcuts import Check
from torchwick.frontend.values import NeedsText, Raised, Uncapturable, UsesSubclass
from torchwick.ir.checker import check_graph
from torchwick.ir.graph import BACKWARD, Graph, Node, Value, leaves
from torchwick.ir.symbolic import Symbolic
from torchwick.passes.backward import Tape, require_known_offsets

Start = Call | Resumption


@dataclass
class Captured:
    """A piece of a call in three parts: check and fetch, compute, and write back."""

    make_check: Callable[
        [], Check
    ]  # once the back end has added its guards; gives the graph's arguments, and `finish`'s
    graph: Graph
    finish: Finish  # returns the call's result, or a `Suspension`
    tape: Tape | None  # None unless gradients may be asked for later
    autocast: bool
    speculates: bool  # the graph assumes things about its own results, so another variant may do when it fails
    catches: bool  # the program may be counting on an op to fail
    trains: bool  # it changes weights or their gradients, which must not be left half done
    vm: Interpreter
    broken_by: Unsupported | None = None


@dataclass
class GivenUp:
    check: Check  # passes for the calls that would get as far
    reason: Unsupported
    exits: list[int] = dataclasses.field(default_factory=list)
    spell_from: int | None = None


@dataclass
class Raises(GivenUp):
    """The program ends in an exception. Eager will raise it, in its own words and after the right effects."""


def capture(start: Start, plan: Plan, *, may_break: bool, trusts_errors: bool = True) -> Captured | GivenUp:
    """Changes nothing that existed before.

    Interpreting is repeatable. So no instruction is ever undone: to break, a second attempt stops just before it.
    """
    try:
        outcome = _attempt(start, plan)
        if isinstance(outcome, GivenUp) and isinstance(outcome.reason, NeedsText):
            outcome = _attempt(start, plan := dataclasses.replace(plan, defers_text=False))
        if isinstance(outcome, Captured) or not may_break or (isinstance(outcome, Raises) and trusts_errors):
            return outcome
        if isinstance(outcome.reason, Uncapturable):
            return outcome
        if outcome.spell_from is not None:
            spelled_out = dataclasses.replace(plan, spell_from=outcome.spell_from)
            nearer = _attempt(start, spelled_out)
            if piece := nearer if isinstance(nearer, Captured) else _stopping_short(start, spelled_out, nearer):
                return piece
        return _stopping_short(start, plan, outcome) or outcome
    finally:
        plan.history.end_capture()


def _stopping_short(start: Start, plan: Plan, failure: GivenUp) -> Captured | None:
    for time in failure.exits:
        if isinstance(piece := _attempt(start, dataclasses.replace(plan, stop_at=time)), Captured):
            piece.broken_by = failure.reason.without_frames()
            return piece
    return None


def _attempt(start: Start, plan: Plan) -> Captured | GivenUp:
    vm = Interpreter(plan)
    try:
        with vm.modes.borrowed():
            try:
                result = start.interpret(vm)
            except Stopped as stopped:
                result = Suspension(stopped.frames, stopped.handling)
        return _finish(vm, result)
    except Unsupported as unsupported:
        return GivenUp(_check(vm), vm.tensor_error or unsupported, vm.exits or [], vm.spell_from)
    except Raised as raised:
        reason = Unsupported(f"while it was captured it raised {type(raised.error).__name__}{_text_of(raised.error)}")
        reason.location = raised.frame.location if raised.frame else None
        return Raises(_check(vm), vm.tensor_error or reason, vm.exits or [], vm.spell_from)


def _text_of(error: BaseException) -> str:
    """Without `str`, which could run the program's code."""
    return "".join(f": {part}" for part in error.args if type(part) is str)


def _check(vm: Interpreter, *fetched: list[Source]) -> Check:
    for guard in vm.tracing.graph.guards:
        vm.heap.guards.require(guard.text)
    vm.tracing.scope.on_guard = lambda condition: None
    return vm.heap.guards.build(*fetched)


def _finish(vm: Interpreter, result: Any) -> Captured:
    if vm.tensor_error:
        raise vm.tensor_error
    rebuilder = Rebuilder(vm)
    finish = rebuilder.build(result)
    for generator in vm.generators:
        if not rebuilder.keeps(generator):
            generator.drop()
    graph = vm.tracing.finish(rebuilder.outputs)
    vm.tracing.scope.on_guard = lambda condition: _add_late_guard(graph, condition)
    if any(isinstance(tensor, FakeTensor) for tensor in graph.constants.values()):
        raise Unsupported("a tensor was made in a way that cannot be recorded")
    for kind in filter(is_tensor_subclass, map(type, graph.constants.values())):
        raise UsesSubclass(kind)
    if any(node.section == BACKWARD for node in graph.nodes):
        require_known_offsets(graph)
    check_graph(graph)
    vm.heap.guard_aliasing()
    arguments = [
        *(older.source for older in vm.heap.inputs),
        *(Source(symbol.text, "") for symbol in graph.outer_symbols),
    ]
    inputs = [older.stand_in for older in vm.heap.inputs]
    return Captured(
        lambda: _check(vm, arguments, rebuilder.sources),
        graph,
        finish,
        Tape(vm.dispatcher, inputs, rebuilder.outputs) if _needs_autograd(vm, graph, rebuilder) else None,
        vm.modes.autocast,
        speculates=bool(vm.peeking.count) or any(map(_has_guessed_sizes, graph.nodes)),
        catches=vm.catches,
        trains=_trains(graph, inputs),
        vm=vm,
    )


def _trains(graph: Graph, inputs: list[FakeTensor]) -> bool:
    weights = {value for value, fake in zip(graph.inputs, inputs) if fake.requires_grad}
    return any(node.section == BACKWARD for node in graph.nodes) or not weights.isdisjoint(written_inputs(graph))


def _has_guessed_sizes(node: Node) -> bool:
    """An op without a rule shows its result's sizes only for the example."""
    about = behaviour(node.op)
    varies = any(value.type.is_symbolic for value in node.inputs) or any(
        True for _ in leaves(Symbolic, (node.args, node.kwargs))
    )
    return varies and bool(node.outputs) and not (about.is_view or about.writes or node.subgraphs or is_covered(node))


def _add_late_guard(graph: Graph, condition: Symbolic) -> None:
    if not condition.symbols <= set(graph.outer_symbols):
        raise Unsupported(f"native code would need to know that {condition}")
    graph.guards[condition] = None


def _needs_autograd(vm: Interpreter, graph: Graph, rebuilder: Rebuilder) -> bool:
    """Whether anything that outlives the call has a history, or is a view of something that may have one."""
    fakes = dict(zip(graph.inputs, (older.stand_in for older in vm.heap.inputs)))
    if any(fakes[value].grad_fn is not None for value in written_inputs(graph)):
        raise Unsupported("an argument is changed in place by an op that needs gradients", "Change a clone of it.")
    owner = owners(graph)
    views = [fakes[owner[value]] for value in leaves(Value, graph.outputs) if owner[value] in fakes]
    return any(tensor.requires_grad for tensor in (*leaves(FakeTensor, rebuilder.outputs), *views))
