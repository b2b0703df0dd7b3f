"""The autograd node that stands for a segment, and behaves as eager's many nodes would.

Eager frees what a node saved, and checks it for writes, only when a pass reaches that node. It holds some tensors as
objects, and so sees their new `.data`, and others through views, which keep the old. A segment's `Link` says which.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchwick.autograd import operands
from torchwick.autograd.backward import Link
from torchwick.autograd.graph import ALL_EXITS, Edge, edge_of, leaf_behind
from torchwick.autograd.replay import SavedCall, linked_gradients
from torchwick.autograd.splitting import pruned
from torchwick.dispatch.replay import Runner, replay_subgraph
from torchwick.errors import CheckFailed
from torchwick.host import background, dump, interrupts, pyruntime, torch_private
from torchwick.ir.graph import Graph

_SPENT = (
    "Trying to backward through the graph a second time: a compiled function has freed what it saved. "
    "Give the first pass retain_graph=True."
)
_WRITTEN = (
    "one of the variables needed for the gradient of a compiled function has been modified by an inplace operation"
)


class BackwardCompiler(NamedTuple):
    """What the backward passes of one graph need of the callable that they belong to."""

    compile: Callable[[Graph], Runner]  # for a lowered graph
    note_fault: Callable[[Exception], None]  # warns or raises
    note_more_code: Callable[[], None]


class Backward:
    """The backward of one segment. It is compiled when it is first needed, which for many calls is never.

    Its node saves what the graph reads, and then whatever else eager would check for writes.
    """

    def __init__(self, number: int, link: Link, graph: Graph, read: list[int], compiler: BackwardCompiler) -> None:
        self.number = number
        self.link = link
        self.reads = len(read)
        self.saved = [*read, *sorted(set[int]().union(*link.savers.values()).difference(read))]
        self.held = sorted({*link.held, *link.checkpointed.intersection(read)})
        self.exits = [exit for exit, place in enumerate(link.exits) if place is not None]
        self.results = link.results
        self.sources = [place for place in link.exits if place is not None]
        self.part_for = functools.lru_cache(16)(functools.partial(_Part, graph, link, self.saved))
        self.spent_by = functools.lru_cache(16)(functools.partial(_spent_by, link))
        self.all_exits = sum(1 << exit for exit in self.exits)
        self._layouts = operands.layouts_of(graph)
        self._symbols = graph.outer_symbols
        self._compile = functools.partial(compiler.compile, graph)
        self._compiler = compiler
        self._run: Runner | None = None

    def compile(self) -> Runner:
        lock = pyruntime.compiling_in_background if background.is_in_a_job() else pyruntime.compiling
        with lock, pyruntime.suited_to_compiling(), dump.compile_of("backward"):
            if self._run is None:
                self._run = self._compile()
                self._compiler.note_more_code()
        return self._run

    def is_stale(self, symbols: Sequence[Any]) -> bool:
        """Whether a custom backward would now read other Python values than the graph was captured with."""
        return any(not source.is_unchanged(dict(zip(self._symbols, symbols))) for source in self.link.sources)

    def attach(self, call: SavedCall, tensors: list[Any], values: Sequence[Any]) -> None:
        """By place, `tensors` are the objects that the caller has or gets, and `values` their data after the call."""
        if torch_private.has_saving_hooks():  # then autograd checks no versions
            held = set(self.link.held)
            watched = []
            saved = [tensors[place] if place in held else values[place] for place in self.saved[: self.reads]]
        else:
            unwatched = self.link.unwatched
            saved = [values[place].data if place in unwatched else values[place] for place in self.saved]
            watched = [(place, tensors[place], values[place]) for place in self.held]
        sources = [tensors[place] for place in self.sources] or [torch.empty(0, requires_grad=True)]
        pending = _Pending(self, call, watched, len(saved))
        pending.sources = sources
        for place in self.link.unwatched.intersection(call.written) if watched and self.link.unwatched else ():
            pending.copied[place] = tensors[place], torch_private.version_of(tensors[place])
        state = pending, saved, [tensors[place] for place in self.results]
        for place, result in zip(self.results, CompiledFunction.apply(state, *sources)):  # type: ignore[no-untyped-call]
            tensors[place] = result
            pending.results.append(weakref.ref(result))

    def run(self, saved: Sequence[Any], grads: Sequence[Any], symbols: Sequence[Any], exits: int) -> list[Any] | None:
        """A gradient or None for each exit. None if the graph cannot take these tensors, or fails."""
        layouts = self._layouts(*symbols)
        saved = saved[: self.reads]
        is_whole = not torch.is_grad_enabled() and all(tensor is not None for tensor in saved)
        given = operands.fitted(saved, layouts)
        arrived = operands.fitted(grads, layouts[self.reads :], fills=True)
        if given is None or arrived is None:
            return None
        run = (self._run or self.compile()) if is_whole else self.part_for(exits).run
        try:
            with torch_private.autocast_disabled():
                computed = iter(run(*given, *arrived, *symbols))
        except CheckFailed:
            return None
        except Exception as error:
            self._compiler.note_fault(error)
            return None
        found = [None if place is None else next(computed) for place in self.link.gradients]
        if self.link.flags is not None:
            used = {exit for exit, is_used in zip(self.link.flagged_exits, next(computed).tolist()) if is_used}
            found = [gradient if exit in used else None for exit, gradient in enumerate(found)]
        return found


def _spent_by(link: Link, exits: int) -> int:
    """The exits that cannot be reached again after a pass to these."""
    return functools.reduce(int.__or__, (saver for saver in link.savers if saver & exits), 0)


class _Part:
    """What a backward pass to only some of a segment's exits needs."""

    def __init__(self, graph: Graph, link: Link, saved: list[int], exits: int) -> None:
        computed = [exit for exit, place in enumerate(link.gradients) if place is not None]
        outputs = [value if exits >> exit & 1 else None for exit, value in zip(computed, graph.outputs)]
        self._graph, read = pruned(graph, [*outputs, *graph.outputs[len(computed) :]])
        checked = {place for saver, places in link.savers.items() if saver & exits for place in places}
        self.slots = {slot for slot, place in enumerate(saved) if place in checked}
        self.slots |= {slot for slot, value in enumerate(graph.inputs[: -len(link.results)]) if value in read}

    @functools.cached_property
    def run(self) -> Runner:
        """On PyTorch's kernels, and in the caller's grad mode."""
        graph = self._graph.with_nodes(list(map(copy.copy, self._graph.nodes)))
        graph.follow_callers_grad_mode()
        return replay_subgraph(graph, is_rerun=True)


class _Pending:
    """The backward of one segment of one call."""

    def __init__(self, segment: Backward, call: SavedCall, watched: list[tuple[int, Any, Any]], slots: int) -> None:
        self._segment = segment
        self._symbols = call.symbols
        self._call: SavedCall | None = call
        self._watched = watched  # for each place that eager holds as an object: that object, and its data at first
        self._kept: dict[int, tuple[Any, int]] | None = None  # what outlived a pass, by slot, with its version
        self._spent = 0
        self.sources: list[torch.Tensor] = []
        self.copied: dict[int, tuple[Any, int]] = {}  # inputs that the call wrote to, so that it saved only a copy
        self.results: list[weakref.ref[torch.Tensor]] = []
        self._slots = slots  # how many tensors the node saved

    def backward(self, ctx: Any, grads: Sequence[Any]) -> list[Any]:
        segment = self._segment
        if all(grad is None for grad in grads):  # as behind a branch that was not taken
            if self._kept is None and not torch_private.backward_keeps_graph():
                self._pass_over(ctx)
            return [None] * len(segment.exits)
        exits = ALL_EXITS if torch_private.is_full_backward() else self._wanted(ctx)
        if exits & self._spent:
            raise RuntimeError(_SPENT)
        saved = self._unpacked(ctx, exits)
        found = self._gradients(ctx, saved, grads, exits)
        if not torch_private.backward_keeps_graph():
            self._use_up(exits if self._is_known_use(grads, found, exits) else 0, saved)
        return [found[exit] for exit in segment.exits]

    def _pass_over(self, ctx: Any) -> None:
        """Eager would not have come here, so a later pass may, if anything still holds a result."""
        if any(reference() is not None for reference in self.results):
            self._use_up(0, self._unpacked(ctx, 0))
        else:
            self._use_up(ALL_EXITS, [])

    def _is_known_use(self, grads: Sequence[Any], found: Sequence[Any], exits: int) -> bool:
        """What a pass through only a part of a branch or a loop uses up depends on the run. So it frees nothing."""
        if self._segment.link.flags is None:
            return True
        is_whole = all(exits >> exit & 1 for exit, gradient in enumerate(found) if gradient is not None)
        return is_whole and all(grad is not None for grad in grads)

    def _wanted(self, ctx: Any) -> int:
        if len(self._segment.exits) == 1:  # or this node would not run. Asking costs a C++ exception for a leaf.
            return self._segment.all_exits
        edges = zip(self._segment.exits, ctx.next_functions)
        return sum(1 << exit for exit, (node, _) in edges if node is not None and torch_private.will_run(node))

    def _unpacked(self, ctx: Any, exits: int) -> list[Any]:
        """None for what is gone, or was written to. That is an error only if these exits need it."""
        if self._kept is not None:
            saved: list[Any] = [None] * self._slots
            for slot, (tensor, version) in self._kept.items():
                saved[slot] = tensor if torch_private.version_of(tensor) == version else None
            if any(saved[slot] is None for slot in self._segment.part_for(exits).slots if slot < self._slots):
                raise RuntimeError(_WRITTEN)
            return saved
        try:
            return list(ctx.saved_tensors)
        except RuntimeError:
            if exits == ALL_EXITS:
                raise
        needed = self._segment.part_for(exits).slots
        return [_unpack(slot, at in needed) for at, slot in enumerate(torch_private.saved_slots(ctx))]

    def _use_up(self, exits: int, saved: list[Any]) -> None:
        """Autograd is about to free all that the node saved, so what the other exits need is kept here."""
        segment = self._segment
        self._spent |= segment.spent_by(exits)
        left = segment.all_exits & ~self._spent
        slots = segment.part_for(left).slots if left and saved else ()
        present = (slot for slot in slots if slot < len(saved) and saved[slot] is not None)
        self._kept = {slot: (saved[slot], torch_private.version_of(saved[slot])) for slot in present}
        if self._spent and not (left and segment.spent_by(left)):
            self._call = None
            self._watched = []
            self.sources = []

    def _gradients(self, ctx: Any, saved: list[Any], grads: Sequence[Any], exits: int) -> Sequence[Any]:
        segment, call = self._segment, self._call
        changed = {place: now for place, now, then in self._watched if not operands.is_same_data(now, then)}
        changed |= {at: now for at, (now, version) in self.copied.items() if torch_private.version_of(now) != version}
        if call is not None:
            must_repeat = torch.is_grad_enabled() or torch_private.is_intercepted() or segment.is_stale(self._symbols)
            should_repeat = not segment.link.checkpointed.issuperset(changed) or torch.is_anomaly_enabled()
            if must_repeat or (should_repeat and call.is_intact()):
                return self._repeated(ctx, call, grads, exits, changed)
        if changed:
            saved = [tensor if tensor is None else changed.get(at, tensor) for at, tensor in zip(segment.saved, saved)]
        found = segment.run(saved, grads, self._symbols, exits)
        if found is not None and not (self._may_show_fillers(grads, found) and call and call.is_intact()):
            return found
        if call is None:
            raise RuntimeError(_SPENT)
        return self._repeated(ctx, call, grads, exits, changed)  # PyTorch's kernels give the answer, or eager's error

    def _may_show_fillers(self, grads: Sequence[Any], found: list[Any]) -> bool:
        """Zeros went in for a branch's result that got no gradient, and may have come out as zeros or NaN."""
        if all(grad is not None for grad in grads) or self._segment.link.flags is None:
            return False
        return any(gradient is not None and (not gradient.any() or gradient.isnan().any()) for gradient in found)

    def _repeated(
        self, ctx: Any, call: SavedCall, grads: Sequence[Any], exits: int, changed: dict[int, Any]
    ) -> Sequence[Any]:
        given = {number: grad for number, grad in zip(self._segment.link.numbers, grads) if grad is not None}
        operands.require_memory(given.values())
        segment = call.segment(self._segment.number, changed)
        is_linked = torch.is_grad_enabled() and not torch_private.is_intercepted()
        if not (is_linked and all(map(_is_at, self.sources, ctx.next_functions))):
            return segment.pull(given, torch.is_grad_enabled(), exits)
        originals = {segment.exits[exit]: source for exit, source in zip(self._segment.exits, self.sources)}
        for place, (number, reference) in enumerate(zip(self._segment.link.numbers, self.results)):
            if (result := reference()) is not None and _is_at(result, (ctx, place)):
                originals[segment.root, number] = result
        return linked_gradients(segment, given, exits, originals)


def _is_at(tensor: torch.Tensor, edge: Edge) -> bool:
    """Whether the tensor still has the node that it had, and not a later write's."""
    return edge_of(tensor) == edge if tensor.grad_fn else leaf_behind(edge[0]) is tensor and tensor.requires_grad


def _unpack(slot: Any, is_needed: bool) -> Any:
    try:
        return slot.unpack()
    except RuntimeError:
        if is_needed:
            raise
        return None


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Any, *sources: torch.Tensor) -> Any:
        ctx.pending, saved, results = state
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)  # autograd forbids writes to a view that is made here

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        try:
            return None, *(ctx.pending.backward(ctx, grads) or [None])
        except interrupts.Interrupted as interrupted:
            raise interrupted.error from None


torch_private.hidden_from_dynamo(CompiledFunction.backward)
