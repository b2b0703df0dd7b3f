"""Our own back end: from a captured graph to native calls, with a replay on PyTorch's kernels for what is left."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence

from torchwick.autograd.backward import Tape, differentiate
from torchwick.autograd.differentiable import Differentiable
from torchwick.autograd.nodes import BackwardCompiler
from torchwick.autograd.rematerialisation import rematerialised
from torchwick.control_flow.operators import ControlFlowOp
from torchwick.dispatch import collectives
from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.inference import is_covered
from torchwick.dispatch.replay import Runner, replay_compiled, replay_subgraph
from torchwick.errors import TraceWarning, Unsupported
from torchwick.host import compatibility, dump
from torchwick.host.compatibility import Feature
from torchwick.host.pysource import FunctionWriter, tuple_of
from torchwick.host.target import NoNativeCode, Target
from torchwick.ir.graph import BACKWARD, Graph, Value
from torchwick.ir.printer import format_graph
from torchwick.ir.regions import Cond, ControlFlow, GrowingLoop, Scan, WhileLoop
from torchwick.ir.symbolic import FUNCTIONS
from torchwick.ir.types import CPU
from torchwick.ops import primitives
from torchwick.passes.assumptions import inner_symbols, with_early_checks, withholding_guards
from torchwick.passes.if_conversion import with_branches_inlined
from torchwick.passes.lowering import lower
from torchwick.runtime.faults import NOT_FAULTS
from torchwick.runtime.runners import Tally, can_write_last, eager_backend, native_target, without_autograd

logger = logging.getLogger("torchwick")

_TO_INDUCTOR = "To hand them to Inductor, pass backend=lambda module, inputs: torch.compile(module)."


def native_runner(graph: Graph, tape: Tape | None, tally: Tally, may_append: bool = False) -> Runner:
    replay = functools.cache(lambda: eager_backend(graph, None, tally))
    if devices := _other_devices(graph):
        for device in devices - {"meta"}:
            tally.faults.warn_once(
                "device", f"graphs on `{device}` are not optimised, and run on PyTorch's kernels", _TO_INDUCTOR
            )
        return replay()
    run = _or_else(replay, lambda: _compile(graph, tape, tally, may_append), tally)
    written = [graph.inputs.index(value) for value in written_inputs(graph)]
    if not written:
        return run
    spans = _spans_of_inputs(graph)
    count = len(graph.inputs)
    targets = frozenset(written)
    return lambda *args: (run if can_write_last(args[:count], spans(*args[count:]), targets) else replay())(*args)


def _other_devices(graph: Graph) -> set[str]:
    """A module on the meta device that only lends its code to `functional_call` does not count."""
    elsewhere = {value for value in graph.inputs if value.type.device != CPU}
    used = (value for node in graph.nodes for value in node.inputs) if elsewhere else ()
    return {value.type.device.type for value in used if value in elsewhere}


def _or_else(replay: Callable[[], Runner], compile: Callable[[], Runner], tally: Tally) -> Runner:
    try:
        return compile()
    except NoNativeCode as reason:
        tally.faults.warn_once("system", f"compiled graphs run on PyTorch's kernels: {reason.cause}")
    except Unsupported as reason:
        logger.info("a graph runs on PyTorch's kernels: %s", reason.cause)
    except Exception as error:
        if isinstance(error, NOT_FAULTS if tally.faults.are_raised else TraceWarning):  # from a part of this graph
            raise
        tally.faults.note(error, "runs on PyTorch's kernels")
    return replay()


def _compile(graph: Graph, tape: Tape | None, tally: Tally, may_append: bool) -> Runner:
    compatibility.require(Feature.NATIVE_CODE)
    target = native_target()
    if tape is None:
        with withholding_guards(inner_symbols(graph)):
            has_backward = any(node.section == BACKWARD for node in graph.nodes)
            lowered = lower(graph, may_write_early=not has_backward)  # a backward pass may read the old contents again
            return _compile_lowered(rematerialised(lowered) if has_backward else lowered, target, tally, may_append)

    def compile_part(part: Graph) -> Runner:
        run = _or_else(lambda: eager_backend(part, None, tally), lambda: _compile_lowered(part, target, tally), tally)
        return collectives.committing(part, run)

    def note_fault(error: Exception) -> None:
        if isinstance(error, NOT_FAULTS):
            raise error
        tally.faults.note(error, "takes its gradients on PyTorch's autograd", "its compiled backward")

    def note_more_code() -> None:
        if tally.on_more_code:
            tally.on_more_code()

    compatibility.require(Feature.NATIVE_BACKWARD)
    joint = differentiate(tape)
    dump.write("joint.txt", lambda: format_graph(joint.graph))
    with withholding_guards(inner_symbols(joint.graph)):
        run = Differentiable(joint, len(graph.outputs), BackwardCompiler(compile_part, note_fault, note_more_code))
    tally.compile_backward = run.compile_backward
    return run


def _compile_lowered(graph: Graph, target: Target, tally: Tally, may_append: bool = False) -> Runner:
    with compatibility.using_llvmlite():  # it takes as long to import as the rest of the package
        from torchwick.llvm.compiler import compile_graph
        from torchwick.llvm.executable import NativeCall

    compiled = compile_graph(with_branches_inlined(graph), target, may_append)
    for node in compiled.nodes:
        if isinstance(node.regions, ControlFlow):
            node.op = _compile_regions(node.regions, target, tally)  # the captured graph keeps its own op, for reruns
        else:
            tally.count(nested for part in node.subgraphs.values() for nested in part.all_nodes())
    tally.count(compiled.nodes)
    run = replay_compiled(with_early_checks(compiled, inner_symbols(graph)))
    if all(isinstance(node.op, NativeCall) for node in compiled.nodes):
        return run
    made = [value.node.op if isinstance(value, Value) and value.node else None for value in compiled.outputs]
    return without_autograd(run, [place for place, op in enumerate(made) if op and not isinstance(op, NativeCall)])


def _compile_regions(regions: ControlFlow, target: Target, tally: Tally) -> primitives.PrimitiveOp:
    """A loop is native if its pass can be. Otherwise Python takes the decisions, between compiled regions."""
    op = ControlFlowOp(regions)
    if isinstance(regions, GrowingLoop):
        op.runners = [_compile_growing_pass(regions, tally)]
        return op
    if not isinstance(regions, Scan | WhileLoop) or not (loop := _as_native_loop(regions, op, target)):
        op.runners = [native_runner(part, None, tally) for part in regions.graphs.values()]
        return op
    if isinstance(regions, WhileLoop):
        test = native_runner(regions.graphs["while"], None, tally)
        run_passes = loop.run
        loop.run = lambda *args: run_passes(*args) if test(*args)[0] else args[: regions.carried]
    return loop


def _compile_growing_pass(loop: GrowingLoop, tally: Tally) -> Runner:
    """Native code rests on what was assumed about the number of the pass, such as that no size is 1 in it. A pass for
    which that fails is replayed."""
    body, counter = loop.body, loop.counter
    with withholding_guards({counter}):
        native = native_runner(body, None, tally)
    replay = functools.cache(lambda: replay_subgraph(body, is_rerun=True))
    symbols = set(body.outer_symbols)
    facts = [fact.text for fact in counter.scope.facts.values() if counter in fact.symbols and fact.symbols <= symbols]
    writer = FunctionWriter("holds", FUNCTIONS)
    writer.lines.append(f"return all({tuple_of(facts)})")
    holds, count = writer.build(map(repr, body.outer_symbols)), len(body.inputs)
    return lambda *args: (native if holds(*args[count:]) else replay())(*args)


def _as_native_loop(loop: Scan | WhileLoop, op: ControlFlowOp, target: Target) -> primitives.PrimitiveOp | None:
    from torchwick.llvm.loops import native_loop

    nodes = [node for graph in loop.graphs.values() for node in graph.nodes]
    if op.behaviour.writes or not all(is_covered(node) or isinstance(node.regions, Cond) for node in nodes):
        return None
    try:
        lowered = lower(loop.body if isinstance(loop, Scan) else loop.body_then_test())
    except Unsupported:
        return None
    return native_loop(loop, with_branches_inlined(lowered, is_in_a_loop=True), target, op.run)


def _spans_of_inputs(graph: Graph) -> Callable[..., Sequence[int]]:
    """In bytes, as a function of the graph's symbols."""
    writer = FunctionWriter("spans", FUNCTIONS)
    writer.lines.append(f"return {tuple_of(repr(v.type.span * v.type.dtype.itemsize) for v in graph.inputs)}")
    return writer.build(map(repr, graph.outer_symbols))
