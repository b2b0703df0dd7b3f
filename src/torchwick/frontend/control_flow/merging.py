"""Keeps a branch on a tensor merged only while autograd cannot tell.

One node stands for both sides, so its results have one `requires_grad`, and are objects of their own. Where the program
or its caller could see the difference, the capture starts again, and speculates on that branch's predicate.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchwick.dispatch.aliasing import written_values
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.tracking import Sharing, Tracked, is_control_flow, tracked_values, visible_merges
from torchwick.frontend.objects.interface import Recorder


class VisibleMerge(BaseException):
    """Ends an attempt, and names the branch that the next must not merge."""

    def __init__(self, number: int) -> None:
        self.number = number


class Merges:
    """The outermost branches and loops of one capture, numbered in order of arrival."""

    def __init__(self, vm: Recorder) -> None:
        self._vm = vm
        self._count = 0
        self._numbers: dict[Any, int] = {}  # by op
        self._present: int | None = None

    def __bool__(self) -> bool:
        """Whether there is a merge to take back."""
        plan = self._vm.plan
        return (bool(self._numbers) or self._present is not None) and not (plan.is_exported or plan.is_transformed)

    @contextlib.contextmanager
    def arrival(self) -> Iterator[bool]:
        """Says whether the branch or loop that the block captures may be merged."""
        vm, number = self._vm, self._count
        if vm.is_in_subgraph:
            yield True
            return
        self._count += 1
        if number in vm.plan.speculated:
            yield False
            return
        start = len(vm.tracing.graph.nodes)
        outer = self._present
        self._present = number
        try:
            yield True
        finally:
            self._present = outer
        for node in vm.tracing.graph.nodes[start:]:
            if is_control_flow(node.op):
                self._numbers.setdefault(node.op, number)

    def undo(self, ops: Iterable[Any]) -> None:
        """Takes back the first of these merges. Anything else among them is passed over."""
        numbers = [self._present if op is self else self._numbers.get(op) for op in ops]
        if known := [number for number in numbers if number is not None]:
            raise VisibleMerge(min(known))

    def require_known_tracking(self, tensors: Iterable[FakeTensor]) -> None:
        """`requires_grad` must be the same on every run."""
        if self:
            self.undo([self._tracked(tensor) for tensor in tensors if tensor.requires_grad])

    def _tracked(self, tensor: Any) -> Tracked:
        vm = self._vm
        inner = self._vm.dispatcher.route.tracing
        assert inner is not None
        if vm.heap.tracked(tensor):
            return True
        if vm.tracing.has_seen(tensor):
            return tracked_values(vm.tracing.graph, self._tracked_inputs())(vm.tracing.value_of(tensor))
        if not inner.has_seen(tensor):
            return self
        carried = [self] * (len(inner.graph.inputs) - len(inner.lifted))  # each pass of a loop may bring another kind
        lifted = [x.requires_grad and (self._tracked(x) if vm.tracing.has_seen(x) else self) for x in inner.lifted]
        state = tracked_values(inner.graph, [*carried, *lifted])(inner.value_of(tensor))
        return state if type(state) is bool or state in self._numbers else self

    def _tracked_inputs(self) -> list[bool]:
        return [tracked.stand_in.requires_grad for tracked in self._vm.heap.inputs]

    def require_own_identity(self, tensors: Iterable[FakeTensor]) -> None:
        """None of those that take gradients may be a tensor from before the branch that gave it."""
        tracing = self._vm.tracing
        for tensor in tensors if self else ():
            if tensor.may_be_another and tensor.requires_grad and not tracing.has_seen(tensor):
                self.undo([self])
            elif tensor.may_be_another and tensor.requires_grad:
                sharing = Sharing(tracing.graph)
                value = tracing.value_of(tensor)
                self.undo([sharing.decider(value)] if sharing.passes_on(value) else [])

    def require_no_shared_writes(self) -> None:
        """Before a backward pass: autograd has followed a write only into the graphs that it knows to be linked."""
        graph = self._vm.tracing.graph
        sharing = Sharing(graph) if self else None
        earlier = [*graph.inputs]
        for node in graph.nodes if sharing else ():
            if sharing and (targets := written_values(node)):
                self.undo(sharing.deciders_between(targets, earlier))
            earlier += node.outputs

    def require_no_lost_grad_fn(self, seen: Iterable[FakeTensor], are_results: bool = False) -> None:
        """With gradients off, a merge drops the `grad_fn` of a tensor that it passes on. No op that tracks may get that
        tensor, and it may not be `seen`. As a result, an input is the caller's own object, and so has lost nothing."""
        tracing = self._vm.tracing
        graph = tracing.graph
        untracked = (
            {node.op for node in graph.nodes if is_control_flow(node.op) and not node.grad_enabled} if self else ()
        )
        if not untracked:
            return
        sharing = Sharing(graph)
        tracked = tracked_values(graph, self._tracked_inputs())
        used = [(value, False) for node in graph.nodes if node.grad_enabled for value in node.inputs]
        used += [(tracing.value_of(tensor), are_results) for tensor in seen if tracing.has_seen(tensor)]
        for value, is_result in used:
            if value.node is not None and value.node.op in untracked:
                roots = [root for root in sharing.roots(value) if root in sharing.owner]
                if any(tracked(root) and not (is_result and root.node is None) for root in roots):
                    self.undo([value.node.op])

    def check_results(self, results: Sequence[FakeTensor]) -> None:
        """At the end of the capture."""
        if self:
            tracing = self._vm.tracing
            tracked = [tracing.value_of(result) for result in results if result.requires_grad]
            self.undo(visible_merges(tracing.graph, self._tracked_inputs(), tracked))
