"""Runs a graph whose results take gradients: one native forward pass, and an autograd node for each segment."""

from __future__ import annotations

import copy
import functools
import graphlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick import pyruntime, torch_private
from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.attention import attention_as_one_node
from torchwick.dispatch.differentiating import as_one_node
from torchwick.dispatch.randomness import RandomState, draws_in
from torchwick.dispatch.replay import Runner, replay_captured
from torchwick.dispatch.segments import Segment, edge_of, segments
from torchwick.dispatch.subgraphs import Staged
from torchwick.errors import GuardFailed
from torchwick.ir.graph import Graph, Node
from torchwick.ir.symbolic import FUNCTIONS
from torchwick.ops.attention_dropout import dropout_attention
from torchwick.ops.own import OwnOp, exact_copy
from torchwick.ops.table import aten
from torchwick.passes.backward import Joint, Link, View
from torchwick.passes.lowering import lower
from torchwick.passes.splitting import split
from torchwick.pysource import FunctionWriter, tuple_of

_PLAIN_KEYS = torch_private.dispatch_keys(torch.empty(0))


class Differentiable:
    def __init__(self, joint: Joint, visible: int, compile_lowered: Callable[[Graph], Runner]) -> None:
        """The first `visible` outputs are the program's."""
        self._inputs = len(joint.graph.inputs)
        self._visible = slice(self._inputs, self._inputs + visible)
        self._count = self._inputs + len(joint.graph.outputs)
        self.replay = _Replay(joint.forward, len(joint.views))
        links = [(number, link) for number, link in enumerate(joint.links) if link.results]
        gradients = [[place for place in (*link.gradients, link.flags) if place is not None] for _, link in links]
        self._results = sorted(set(range(self._inputs, self._count)).difference(*gradients))
        positions = [[place - self._inputs for place in places] for places in (self._results, *gradients)]
        parts = split(lower(joint.graph), positions[0], positions[1:])
        self._symbols = len(parts.symbols)
        backward = [
            _Backward(*link, *part, compile_lowered) for link, part in zip(links, zip(parts.backward, parts.saved))
        ]
        if parts.symbols:  # compiling may assume more about them, which the forward pass must check
            for segment in backward:
                segment.compile()
        self._steps = _in_order([*backward, *map(_Viewing, joint.views)])
        self._forward = compile_lowered(parts.forward)

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        call = _Call(self.replay, args)
        outputs = self._forward(*args)
        tensors: list[Any] = [*args[: self._inputs], *[None] * (self._count - self._inputs)]
        for place, result in zip(self._results, outputs):
            tensors[place] = result
        call.begin(outputs[len(outputs) - self._symbols :])
        with torch.enable_grad():
            for step in self._steps:
                step.attach(call, tensors, outputs)
        return tuple(tensors[self._visible])


def _in_order(steps: list[_Backward | _Viewing]) -> list[_Backward | _Viewing]:
    maker = {place: step for step in steps for place in step.results}
    needs = {step: [maker[place] for place in step.sources if place in maker] for step in steps}
    return list(graphlib.TopologicalSorter(needs).static_order())


class _Viewing:
    def __init__(self, view: View) -> None:
        self.results, self.sources, self._is_tracked = [view.place], [view.parent], view.is_tracked

    def attach(self, call: _Call, tensors: list[Any], outputs: Sequence[Any]) -> None:
        view, parent = tensors[self.results[0]], tensors[self.sources[0]]
        with torch.set_grad_enabled(self._is_tracked):
            is_reshaped = view.numel() == parent.numel() and view.is_contiguous() and parent.is_contiguous()
            layout = view.shape, view.stride(), view.storage_offset()
            tensors[self.results[0]] = parent.view(view.shape) if is_reshaped else parent.as_strided(*layout)


class _Backward:
    """The backward of one segment. It is compiled when it is first needed, which for many calls is never."""

    def __init__(
        self, number: int, link: Link, graph: Graph, saved: list[int], compile_lowered: Callable[[Graph], Runner]
    ) -> None:
        self.number, self.link, self._saved = number, link, saved
        self._compile = functools.partial(compile_lowered, graph)
        self._run: Runner | None = None
        self.exits = [exit for exit, place in enumerate(link.exits) if place is not None]
        self.results, self.sources = link.results, [place for place in link.exits if place is not None]
        writer = FunctionWriter("layouts", FUNCTIONS)
        types = [value.type for value in graph.inputs[len(saved) :]]
        layouts = (f"({t.shape}, {t.strides}, {writer.constant(t.dtype)})" for t in types)
        self._layouts = writer.build(map(repr, graph.outer_symbols), [f"return {tuple_of(layouts)}"])

    def compile(self) -> Runner:
        with pyruntime.compiling, pyruntime.suited_to_compiling():
            self._run = self._run or self._compile()
        return self._run

    def attach(self, call: _Call, tensors: list[Any], outputs: Sequence[Any]) -> None:
        sources = [tensors[place] for place in self.sources] or [torch.empty(0, requires_grad=True)]
        state = self, call, [outputs[place] for place in self._saved], [tensors[place] for place in self.results]
        for place, result in zip(self.results, CompiledFunction.apply(state, *sources)):  # type: ignore[no-untyped-call]
            tensors[place] = result

    def natively(self, saved: Sequence[Any], grads: Sequence[Any], symbols: Sequence[Any]) -> list[Any]:
        arrived = [_laid_out(grad, *layout) for grad, layout in zip(grads, self._layouts(*symbols))]
        with torch_private.autocast_disabled():
            computed = iter((self._run or self.compile())(*saved, *arrived, *symbols))
        found = [None if place is None else next(computed) for place in self.link.gradients]
        if self.link.flags is not None:
            used = {exit for exit, is_used in zip(self.link.flagged_exits, next(computed).tolist()) if is_used}
            found = [gradient if exit in used else None for exit, gradient in enumerate(found)]
        return found


def _laid_out(grad: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if grad is not None and grad.stride() == strides:
        return grad  # type: ignore[no-any-return]
    dense = torch.empty_strided(shape, strides, dtype=dtype)
    return dense.zero_() if grad is None else dense.copy_(grad)


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Any, *sources: torch.Tensor) -> Any:
        ctx.segment, ctx.call, saved, results = state
        ctx.save_for_backward(*saved)
        ctx.layouts = _layouts_of(saved) if torch_private.has_saving_hooks() else None
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)  # autograd forbids writes to a view that is made here

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        segment, call = ctx.segment, ctx.call
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors  # raises eager's errors for what was freed, or changed in place
        if saved and not torch_private.backward_keeps_graph():
            ctx.call = None
        found = None
        is_as_saved = ctx.layouts is None or ctx.layouts == _layouts_of(saved)  # a hook may give back anything
        if (
            is_as_saved
            and not torch.is_grad_enabled()
            and not torch_private.is_intercepted()
            and all(map(_is_plain, grads))
        ):
            try:
                found = segment.natively(saved, grads, call.symbols)
            except (RuntimeError, GuardFailed):
                found = None  # PyTorch's own kernels now give the answer, or eager's error
        if found is None:
            given = {number: grad for number, grad in zip(segment.link.numbers, grads) if grad is not None}
            found = call.segments[segment.number].pull(given, create_graph=torch.is_grad_enabled())
        return None, *([found[exit] for exit in segment.exits] or [None])


torch_private.hidden_from_dynamo(CompiledFunction.backward)


def _layouts_of(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.stride(), tensor.dtype, torch_private.dispatch_keys(tensor)) for tensor in tensors]


def _is_plain(grad: torch.Tensor | None) -> bool:
    return grad is None or torch_private.dispatch_keys(grad) == _PLAIN_KEYS


class _Replay:
    """The forward pass on PyTorch's autograd, for gradients that must be differentiable themselves."""

    def __init__(self, graph: Graph, views: int) -> None:
        self._graph, self.inputs, self.roots = graph, len(graph.inputs), len(graph.outputs) - views
        self.written = [graph.inputs.index(value) for value in written_inputs(graph)]
        self.draws = draws_in(graph)

    @functools.cached_property
    def run(self) -> Runner:
        return replay_captured(self._graph.with_nodes(list(map(_as_captured, self._graph.nodes))))


def _as_captured(node: Node) -> Node:
    """Autograd's graph must have the shape that it had during the capture, where a branch or attention was one node."""
    op, node = node.op, copy.copy(node)
    if isinstance(op, Staged):
        node.op = OwnOp(lambda *args: as_one_node(op, args), op.name)
    elif op is dropout_attention:
        node.op = attention_as_one_node
    return node


class _Call:
    """What it takes to repeat one call's forward pass."""

    def __init__(self, replay: _Replay, args: tuple[Any, ...]) -> None:
        self._replay, self._args, self._grad_enabled = replay, list(args), torch.is_grad_enabled()
        self._random_state = None if replay.draws is None else RandomState.used_by(replay.draws)
        for position in replay.written:
            self._args[position] = exact_copy(args[position])

    def begin(self, symbols: Sequence[Any]) -> None:
        self.symbols, self._versions = symbols, self._present_versions()

    def _present_versions(self) -> list[int]:
        return list(map(torch_private.version_of, self._args[: self._replay.inputs]))

    @functools.cached_property
    def segments(self) -> list[Segment]:
        if self._present_versions() != self._versions:
            raise RuntimeError(
                "an input of a compiled function has been modified by an inplace operation, and its gradient must be "
                "recomputed from it. Take the gradient before the write, or write to a clone."
            )
        replay = self._replay
        with torch.enable_grad():
            args = [aten.alias(arg) if getattr(arg, "requires_grad", False) else arg for arg in self._args]
        for position in replay.written:
            args[position] = exact_copy(args[position])
        present = RandomState.used_by(replay.draws or ())
        try:
            (self._random_state or present).restore()
            with torch.set_grad_enabled(self._grad_enabled), torch_private.autocast_disabled():
                self._results = replay.run(*args)
        finally:
            present.restore()
        given = {edge_of(tensor) for tensor in (*args[: replay.inputs], *self._results[replay.roots :])}
        return segments([result.grad_fn for result in self._results[: replay.roots]], given)
