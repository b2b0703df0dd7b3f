"""Autograd inside a capture. The fakes have real autograd graphs, so PyTorch's engine runs, and we record its ops.

A fake input is always a leaf. Wherever the real one being none would matter, that is guarded.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torchwick.autograd.custom_gradient import Backward, is_custom
from torchwick.autograd.graph import (
    Edge,
    edge_of,
    edges_from,
    is_region,
    is_spent_by_use,
    leaf_behind,
    reachable,
)
from torchwick.autograd.regions import autograd_graphs_kept
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.control_flow.snapshots import Snapshot
from torchwick.frontend.objects import tensors
from torchwick.frontend.objects.heap import Effect
from torchwick.frontend.torch_state.modes import Modes
from torchwick.frontend.values import DeferredCall, Output
from torchwick.host import torch_private
from torchwick.ir.graph import BACKWARD
from torchwick.ir.symint import type_of
from torchwick.ops import primitives
from torchwick.ops.movement import copied_as

_FIELDS: Any = vars(torch_private.TensorBase)
GRAD, IS_LEAF = _FIELDS["grad"], _FIELDS["is_leaf"]
_OUTSIDE = "Call it outside the compiled function."


class Gradients:
    def __init__(self, vm: PathRunner, modes: Modes) -> None:
        self._vm = vm
        self._heap = vm.heap
        self._merges = vm.merges
        self._modes = modes
        self._of_new: dict[int, tuple[FakeTensor, Any]] = {}  # the `.grad` of tensors that the capture made
        self._retaining: list[FakeTensor] = []
        self._hooks: list[tuple[FakeTensor, Edge, Any]] = []
        self._spent: set[Any] = set()  # nodes that have freed what they saved
        self.custom_backwards: dict[Any, Backward] = {}  # by op; each interprets the Python of one
        self.contexts: list[Snapshot] = []  # what each custom function has kept for its backward

    # Attributes

    def read(self, tensor: FakeTensor, name: str) -> Any:
        self._merges.require_known_tracking([tensor])
        if tensor.may_be_another and not tensor.requires_grad:
            self._merges.require_no_lost_grad_fn([tensor])
        if name == "requires_grad":
            return tensor.requires_grad
        self._merges.require_own_identity([tensor])
        is_leaf = self._heap.read_field(tensor, IS_LEAF)
        if name == "is_leaf":
            return is_leaf
        if name == "grad_fn" and is_leaf:
            return None
        if name == "grad" and is_leaf and self._heap.tracked(tensor):
            return self._heap.read_field(tensor, GRAD)
        if name == "grad" and (is_leaf or any(tensor is kept for kept in self._retaining)):
            return self._of_new.get(id(tensor), (None, None))[1]
        raise Unsupported(f"the program reads the `{name}` of a tensor that has a `grad_fn`")

    def set_grad(self, tensor: FakeTensor, gradient: Any) -> None:
        if gradient is not None and not (type(gradient) is FakeTensor and self._fits(gradient, tensor)):
            raise Unsupported("the program assigns something to `grad` that does not fit its tensor")
        if self._vm.is_in_subgraph:
            raise Unsupported("a branch or a loop changes a tensor's `grad`")
        if self._heap.tracked(tensor):
            self._heap.replace_field(tensor, GRAD, gradient)
        else:
            self._of_new[id(tensor)] = tensor, gradient

    def _fits(self, gradient: FakeTensor, tensor: FakeTensor) -> bool:
        dtype = self._grad_dtype(tensor) or gradient.dtype
        return (gradient.shape, gradient.dtype, gradient.device) == (tensor.shape, dtype, tensor.device)

    def _grad_dtype(self, tensor: FakeTensor) -> torch.dtype | None:
        """The fake takes it on too, so that the engine converts each gradient as eager's would."""
        if tracked := self._heap.tracked(tensor):
            dtype = _grad_dtype_of(tracked.value)
            self._heap.guards.identity(self._heap.guards.applied(_grad_dtype_of, tracked.source), dtype)
            if dtype is not tensor.grad_dtype:
                tensor.grad_dtype = dtype
        return _grad_dtype_of(tensor)

    def require(self, tensor: FakeTensor, wanted: bool) -> None:
        self._merges.require_known_tracking([tensor])
        if wanted != tensor.requires_grad:
            is_plain = not (self._heap.tracked(tensor) or tensor.may_be_another or self._modes.inference)
            if not (wanted and is_plain and self._vm.dispatcher.route.tracing is self._vm.tracing):
                raise Unsupported("the program changes whether a tensor takes gradients", "Call `detach()` first.")
            tensors.recorded(self._vm, tensor.requires_grad_)
            self._vm.tracing.record(primitives.leaf, (tensor,), tensor)

    def add_hook(self, tensor: FakeTensor, hook: Any) -> DeferredCall:
        """It serves a backward pass inside the capture, and is registered afterwards for one outside."""
        self._hooks.append((tensor, self._own_edge(tensor), hook))
        handle = DeferredCall(torch.Tensor.register_hook, tensor, hook)
        self._heap.add_effect(Effect(id, (handle,), {}))
        return handle

    def retain(self, tensor: FakeTensor) -> None:
        if any(tensor is kept for kept in self._retaining):
            return
        self._hooks.append((tensor, self._own_edge(tensor), None))
        self._retaining.append(tensor)
        self._heap.add_effect(Effect(torch.Tensor.retain_grad, (tensor,), {}))

    def _own_edge(self, tensor: FakeTensor) -> Edge:
        self._merges.require_known_tracking([tensor])
        if tensor.grad_fn is None or tensor.may_be_another:
            raise Unsupported("the program hooks the gradient of a tensor that the graph does not compute")
        return edge_of(tensor)

    # Running the engine

    def grad(self, roots: Sequence[Any], seeds: Sequence[Any], targets: Sequence[Any], **options: bool) -> Any:
        reached = self._leaves_under(roots)
        for target in filter(self._heap.tracked, targets):
            if self._heap.read_field(target, _FIELDS[torch_private.GRADIENT_HOOKS]):
                raise Unsupported("a gradient is taken for a tensor that has hooks", _OUTSIDE)
            self._require_leaves([tensor for tensor in reached if tensor is not target])
        return self._run(roots, seeds, targets, **options)

    def backward(self, roots: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any], **options: bool) -> None:
        reached = self._leaves_under(roots)
        self._require_leaves(reached)
        targets = list({id(tensor): tensor for tensor in inputs or reached}.values())
        self._accumulate_all(zip(targets, self._run(roots, seeds, targets, **options)), options["create_graph"])

    def _accumulate_all(self, pairs: Iterable[tuple[FakeTensor, Any]], create_graph: bool) -> None:
        for target, gradient in pairs:
            if gradient is not None:
                with torch.set_grad_enabled(create_graph):
                    self._accumulate(target, gradient)

    def _leaves_under(self, roots: Sequence[Any]) -> list[FakeTensor]:
        if self._vm.is_in_subgraph:
            raise Unsupported("a backward pass runs inside a branch or a loop")
        if torch_private.transforms_active() or self._vm.plan.is_transformed:
            raise Unsupported("a backward pass runs inside a transform of `torch.func`", "Use torch.func.grad.")
        behind = map(leaf_behind, reachable(root.grad_fn for root in roots if root.grad_fn))
        return [*(leaf for leaf in behind if leaf is not None), *(root for root in roots if root.grad_fn is None)]

    def _require_leaves(self, inputs: list[FakeTensor]) -> None:
        if not all(self._heap.read_field(tensor, IS_LEAF) for tensor in inputs):
            raise Unsupported("the backward pass goes on into an autograd graph from before this one", _OUTSIDE)

    def _run(self, roots: Any, seeds: Any, targets: Any, *, retain_graph: bool, create_graph: bool) -> Any:
        vm = self._vm
        nodes = reachable(root.grad_fn for root in roots if root.grad_fn)
        self._merges.require_known_tracking([*roots, *targets])
        self._merges.require_own_identity(targets)
        self._merges.require_no_shared_writes()
        self._merges.require_no_lost_grad_fn(())
        for target in targets:
            self._grad_dtype(target)
        if not retain_graph:
            self._spent.update(filter(is_spent_by_use, _leading_to(targets, nodes) - self._spent))
        with (
            vm.tracing.in_section(BACKWARD),
            autograd_graphs_kept(vm.tracing) if create_graph else contextlib.nullcontext(),
            self._hooks_attached() as retained,
            self._interpreting(nodes),
            _exact_about_use(roots, nodes),
        ):
            arguments = tuple(roots), tuple(seeds), tuple(targets), create_graph, retain_graph
            found = tensors.recorded(vm, torch_private.gradients, *arguments)
        self._accumulate_all(retained, create_graph)
        return found

    @contextlib.contextmanager
    def _interpreting(self, nodes: Iterable[Any]) -> Iterator[None]:
        """A custom backward is interpreted anew, and so sees this pass's grad mode and the present Python state."""
        customs = list(filter(is_custom, nodes))
        for node in customs:
            node.interpret = self.custom_backwards.get(node.op)
        try:
            yield
        finally:
            for node in customs:
                node.interpret = None

    @contextlib.contextmanager
    def _hooks_attached(self) -> Iterator[list[tuple[FakeTensor, Any]]]:
        """Gives a list that fills with the gradients to retain. A node's hooks see what its tensors' hooks made."""
        retained: list[tuple[FakeTensor, Any]] = []

        def interpret(hook: Any, gradient: Any) -> Any:
            with torch_private.modes_set_aside(1):
                return None if gradient is None else self._vm.call(hook, gradient)

        def retain(tensor: FakeTensor, number: int, gradients: tuple[Any, ...]) -> None:
            retained.append((tensor, gradients[number]))

        with contextlib.ExitStack() as handles:
            for tensor, (node, number), hook in self._hooks:
                if hook is None:
                    handles.enter_context(node.register_prehook(functools.partial(retain, tensor, number)))
                else:
                    handles.enter_context(torch.Tensor.register_hook(tensor, functools.partial(interpret, hook)))  # type: ignore[no-untyped-call]
            yield retained

    def _accumulate(self, tensor: FakeTensor, gradient: FakeTensor) -> None:
        vm = self._vm
        for hook in self._hooks_of(tensor, torch_private.GRADIENT_HOOKS):
            gradient = gradient if (changed := vm.call(hook, gradient)) is None else changed
        earlier = self.read(tensor, "grad")
        with vm.tracing.in_section(BACKWARD):
            if earlier is None:
                type = type_of(tensor)._replace(offset=0)
                total = tensors.recorded(vm, _laid_out_copy, gradient, tensor, type.is_dense)
            else:
                total = tensors.recorded(vm, earlier.add if torch.is_grad_enabled() else earlier.add_, gradient)
        if total is not earlier:
            self.set_grad(tensor, total)
        for hook in self._hooks_of(tensor, torch_private.ACCUMULATION_HOOKS):
            vm.call(hook, tensor)

    def _hooks_of(self, tensor: FakeTensor, table: str) -> list[Any]:
        hooks = self._heap.read_field(tensor, _FIELDS[table]) if self._heap.tracked(tensor) else None
        return [] if hooks is None else list(self._vm.shadows.contents(hooks).values())

    # What outlives the capture

    def check_hooks(self) -> None:
        if any(edge_of(tensor) != edge for tensor, edge, _ in self._hooks):
            raise Unsupported("a tensor is changed in place after its gradient was hooked", "Change a clone of it.")

    def check_results(self, results: Sequence[FakeTensor]) -> None:
        """For a capture whose results have a `grad_fn`."""
        if any(context.has_changed() for context in self.contexts):
            raise Unsupported("an object is changed after a custom function has put it on its context", "Pass a copy.")
        for tracked in self._heap.inputs:
            if (
                tracked.stand_in.requires_grad and tracked.stand_in.element_size() < 4
            ):  # for others, one conversion will do
                self._grad_dtype(tracked.stand_in)
        self._merges.check_results(results)
        if self._merges:
            self._require_no_doubtful_hooks([result for result in results if result.grad_fn])

    def _require_no_doubtful_hooks(self, roots: Sequence[FakeTensor]) -> None:
        """Eager does not call the hooks behind a branch that was not taken. One node for both sides would."""
        hooked = {edge[0] for _, edge, hook in self._hooks if hook is not None}
        certain = _certain_under(roots)
        for region in filter(is_region, reachable(root.grad_fn for root in roots)):
            for node in reachable([region], lambda edge: edge[0] in certain or is_region(edge[0])):
                leaf = leaf_behind(node)
                if node in hooked or (leaf is not None and self._hooks_of(leaf, torch_private.GRADIENT_HOOKS)):
                    self._merges.undo([region.region])

    def stand_in(self, tensor: FakeTensor) -> DeferredCall | None:
        """For a result that is more than the graph's output: its autograd graph is freed, or it has a `grad`."""
        if (gradient := self._of_new.pop(id(tensor), (None, None))[1]) is not None:
            return DeferredCall(_with_grad, self.stand_in(tensor) or Output(tensor), gradient)
        if self._spent and tensor.grad_fn and not self._spent.isdisjoint(reachable([tensor.grad_fn])):
            return DeferredCall(_with_freed_graph, tensors.recorded(self._vm, tensor.detach))
        return None


def _grad_dtype_of(tensor: Any) -> torch.dtype | None:
    """None lets a gradient have any."""
    return tensor.grad_dtype if tensor.is_leaf else tensor.dtype  # type: ignore[no-any-return]


def _laid_out_copy(gradient: FakeTensor, tensor: FakeTensor, is_dense: bool) -> Any:
    """Always a copy, since the same gradient may go to two tensors. It is fused with what computes it."""
    if is_dense:
        return copied_as(gradient, type_of(tensor)._replace(dtype=gradient.dtype))
    return gradient.clone(memory_format=torch.contiguous_format)


def _leading_to(targets: Sequence[FakeTensor], nodes: dict[Any, list[Edge]]) -> set[Any]:
    """The nodes that the engine runs."""
    callers: dict[Any, list[Any]] = {node: [] for node in nodes}
    for node, edges in nodes.items():
        for following, _ in edges:
            callers[following].append(node)
    leaves = set(map(id, targets))
    inner = {target.grad_fn for target in targets}
    pending = [node for end in nodes if end in inner or id(leaf_behind(end)) in leaves for node in callers[end]]
    found: set[Any] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += callers[node]
    return found


def _certain_under(roots: Sequence[FakeTensor]) -> set[Any]:
    """The nodes that every run reaches, whichever way its branches go."""
    starts = (root.grad_fn for root in roots if root.grad_fn and not is_region(root.grad_fn))
    return set(reachable(starts, lambda edge: is_region(edge[0])))


@contextlib.contextmanager
def _exact_about_use(roots: Sequence[FakeTensor], nodes: dict[Any, list[Edge]]) -> Iterator[None]:
    """Eager leaves a gradient None when only a branch that was not taken, or a loop that never ran, leads to it.

    Zeros will do on an edge to a node that gets a gradient by another way too. Any other could turn them into NaN.
    """
    regions = list(filter(is_region, nodes))
    certain = _certain_under(roots) if regions else set()
    for region in regions:
        region.decisive = {number for number, (node, _) in enumerate(edges_from(region)) if node not in certain}
        region.reports_use |= bool(region.decisive)
    try:
        yield
    finally:
        for region in regions:
            region.decisive = set()


def _with_grad(tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    tensor.grad = gradient
    return tensor


def _with_freed_graph(tensor: torch.Tensor) -> Any:
    with torch.enable_grad():
        return Spent.apply([tensor], _ANCHOR)  # type: ignore[no-untyped-call]


with torch.inference_mode(False):  # the program may be in any mode when this is imported
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Spent(torch.autograd.Function):
    """Stands for an autograd graph that a backward pass inside the capture has freed."""

    @staticmethod
    def forward(ctx: Any, held: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time: the compiled function has freed what it saved. "
            "Give its own backward call retain_graph=True."
        )
