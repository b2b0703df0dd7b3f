"""The front end's entry point: interprets a call up to its end or its first break, and returns what stands for that."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from torchwick.autograd.backward import Tape, require_known_offsets
from torchwick.dispatch.aliasing import owners, written_inputs
from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.inference import is_covered
from torchwick.dispatch.schema import behaviour
from torchwick.errors import NeedsData, Unsupported
from torchwick.frontend.breaks.side_effects import SideEffects
from torchwick.frontend.breaks.starts import Start
from torchwick.frontend.bytecode import decoder
from torchwick.frontend.control_flow.merging import VisibleMerge
from torchwick.frontend.execution.frames import Suspension
from torchwick.frontend.execution.plan import CapturePlan
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.guards.fast_path import GuardCheck
from torchwick.frontend.outcomes import Captured, GivenUp, Raises
from torchwick.frontend.values import ExemptBreak, Fault, NeedsText, Raised, Uncapturable, UsesSubclass
from torchwick.frontend.vm.interpreter import Interpreter, Stopped
from torchwick.host import compatibility, pyruntime, torch_private
from torchwick.ir.checker import check_graph
from torchwick.ir.graph import BACKWARD, Graph, Node, Value, leaves
from torchwick.ir.symbolic import Symbolic


def capture(start: Start, plan: CapturePlan, *, may_break: bool, trusts_errors: bool = True) -> Captured | GivenUp:
    """Changes nothing that existed before.

    Interpreting is repeatable. So no instruction is ever undone: to break, a second attempt stops just before it.
    """
    _require_known_versions()
    try:
        while True:
            try:
                with contextlib.suppress(Retry):
                    return pyruntime.with_room_for_frames(_capture, start, plan, may_break, trusts_errors)
            except VisibleMerge as merge:  # the branches after it will arrive in another order
                earlier = (number for number in plan.speculated if number < merge.number)
                plan = dataclasses.replace(plan, speculated=frozenset([*earlier, merge.number]))
    except Fault as fault:
        raise fault.error from fault.error.__cause__
    finally:
        plan.history.end_capture()


def _require_known_versions() -> None:
    if decoder.VERSION not in decoder.SUPPORTED_VERSIONS:
        raise compatibility.unknown_bytecode(decoder.VERSION)
    torch_private.check_before_capture()


def _capture(start: Start, plan: CapturePlan, may_break: bool, trusts_errors: bool) -> Captured | GivenUp:
    outcome = _attempt(start, plan)
    if isinstance(outcome, GivenUp) and isinstance(outcome.reason, NeedsText):
        outcome = _attempt(start, plan := dataclasses.replace(plan, defers_text=False))
    if isinstance(outcome, GivenUp) and isinstance(outcome.reason, ExemptBreak):
        may_break |= not (plan.is_exported or plan.is_transformed)
    if isinstance(outcome, Captured) or not may_break or (isinstance(outcome, Raises) and trusts_errors):
        return outcome
    if isinstance(outcome.reason, Uncapturable):
        return outcome
    if outcome.desugar_from is not None:
        desugared = dataclasses.replace(plan, desugar_from=outcome.desugar_from)
        nearer = _attempt(start, desugared)
        if piece := nearer if isinstance(nearer, Captured) else _stopping_short(start, desugared, nearer):
            return piece
    if piece := _stopping_short(start, plan, outcome):
        return piece
    if isinstance(outcome.reason, UsesSubclass) and plan.traces_wrappers:  # as when a view of one outlives the piece
        return _capture(start, dataclasses.replace(plan, traces_wrappers=False), may_break, trusts_errors)
    return outcome


def _stopping_short(start: Start, plan: CapturePlan, failure: GivenUp) -> Captured | None:
    for time in failure.exits:
        if isinstance(piece := _attempt(start, dataclasses.replace(plan, stop_at=time)), Captured):
            piece.broken_by = failure.reason.without_frames()
            return piece
    return None


def _attempt(start: Start, plan: CapturePlan) -> Captured | GivenUp:
    findings = plan.findings
    findings.stacked.clear()
    outcome = _interpret(start, plan)
    if findings.dynamic_keys and not isinstance(outcome, Captured):  # they may be the cause
        findings.dynamic_keys = frozenset()
        raise Retry
    if findings.stacked and not isinstance(outcome, Captured):  # what stands for such a list cannot outlive a piece
        findings.unrolled |= findings.stacked
        raise Retry
    return outcome


def _interpret(start: Start, plan: CapturePlan) -> Captured | GivenUp:
    vm = Interpreter(plan)
    try:
        with vm.modes.borrowed():
            try:
                result = start.interpret(vm)
            except Stopped as stopped:
                result = Suspension(stopped.frames, stopped.handling)
        return _finish(vm, result)
    except Unsupported as unsupported:
        first = plan.findings.refused_branch if isinstance(unsupported, NeedsData) else None
        return GivenUp(_check(vm), vm.tensor_error or first or unsupported, vm.exits or [], vm.desugar_from)
    except Raised as raised:
        reason = Unsupported(f"while it was captured it raised {type(raised.error).__name__}{_text_of(raised.error)}")
        reason.location = raised.frame.location if raised.frame else None
        return Raises(_check(vm), vm.tensor_error or reason, vm.exits or [], vm.desugar_from)


def _text_of(error: BaseException) -> str:
    """Without `str`, which could run the program's code."""
    return "".join(f": {part}" for part in error.args if type(part) is str)


def _check(vm: Interpreter) -> GuardCheck:
    vm.tracing.scope.on_guard = lambda condition: None
    return GuardCheck(vm.heap.guards.build().assuming(vm.tracing.graph.guards))


def _finish(vm: Interpreter, result: Any) -> Captured:
    if vm.tensor_error:
        raise vm.tensor_error
    side_effects = SideEffects(vm)
    finish = side_effects.build(result)
    for generator in vm.generators:
        if not side_effects.keeps(generator):
            generator.drop()
    graph = vm.tracing.finish(side_effects.outputs)
    vm.tracing.scope.on_guard = lambda condition: _add_late_guard(graph, condition)
    if any(isinstance(tensor, FakeTensor) for tensor in graph.constants.values()):
        raise Unsupported("a tensor was made in a way that cannot be recorded")
    for kind in filter(is_tensor_subclass, map(type, graph.constants.values())):
        raise UsesSubclass(kind)
    if any(node.section == BACKWARD for node in graph.nodes):
        require_known_offsets(graph)
    check_graph(graph)
    vm.merges.require_no_lost_grad_fn(leaves(FakeTensor, side_effects.outputs), are_results=True)
    needs_autograd = _needs_autograd(vm, graph, side_effects)
    if needs_autograd:
        vm.gradients.check_results(list(leaves(FakeTensor, side_effects.outputs)))
    vm.heap.guard_aliasing()
    for constant in vm.heap.guards.constant_values() if vm.heap.addresses else ():
        vm.heap.note_use(*(constant if type(constant) is tuple else [constant]))
    arguments = [*map(vm.modes.argument_source, vm.heap.inputs), *map(vm.heap.guards.symbol, graph.outer_symbols)]
    inputs = [tracked.stand_in for tracked in vm.heap.inputs]
    # A tape's tracer goes on to record the backward pass, without the interpreter and its layers.
    vm.tracing.locate = lambda: None
    vm.tracing.below = Faking()
    return Captured(
        vm.heap.guards.build(arguments, side_effects.sources),
        graph,
        finish,
        [tracked.value for tracked in vm.heap.inputs],
        vm.tracing.scope,
        Tape(vm.dispatcher, inputs, side_effects.outputs) if needs_autograd else None,
        vm.modes.autocast,
        speculates=bool(vm.hints.count) or (vm.tracing.scope.has_symbols and any(map(_has_guessed_sizes, graph.nodes))),
        catches=vm.catches,
        trains=_trains(graph, inputs),
        provenance=vm.heap.provenance,
    )


def _trains(graph: Graph, inputs: list[FakeTensor]) -> bool:
    weights = {value for value, fake in zip(graph.inputs, inputs) if fake.requires_grad}
    return any(node.section == BACKWARD for node in graph.nodes) or not weights.isdisjoint(written_inputs(graph))


def _has_guessed_sizes(node: Node) -> bool:
    """An op without a rule shows its result's sizes only for the example."""
    about = behaviour(node.op)
    if not node.outputs or about.is_view or about.writes or node.subgraphs or is_covered(node):
        return False
    numbers = leaves(Symbolic, (node.args, node.kwargs))
    return any(value.type.is_symbolic for value in node.inputs) or any(True for _ in numbers)


def _add_late_guard(graph: Graph, condition: Symbolic) -> None:
    if not condition.symbols <= set(graph.outer_symbols):
        raise Unsupported(f"native code would need to know that {condition}")
    graph.guards[condition] = None


def _needs_autograd(vm: Interpreter, graph: Graph, side_effects: SideEffects) -> bool:
    """Whether anything that outlives the call has a `grad_fn`, or is a view of something that may have one."""
    fakes = dict(zip(graph.inputs, (tracked.stand_in for tracked in vm.heap.inputs)))
    if any(fakes[value].grad_fn is not None for value in written_inputs(graph)):
        raise Unsupported("an argument is changed in place by an op that needs gradients", "Change a clone of it.")
    owner = owners(graph)
    views = [fakes[owner[value]] for value in leaves(Value, graph.outputs) if owner[value] in fakes]
    return any(tensor.requires_grad for tensor in (*leaves(FakeTensor, side_effects.outputs), *views))
