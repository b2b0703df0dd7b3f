"""Autograd inside a capture. The fakes have real histories, so PyTorch's engine runs on them, and its ops are recorded.

A fake input is always a leaf. Wherever the real one being none would matter, that is guarded.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchwick import torch_private
from torchwick.dispatch.differentiating import is_region
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.segments import Edge, edge_of, edges_from, leaf_behind, reachable
from torchwick.errors import Unsupported
from torchwick.frontend import tensors
from torchwick.frontend.heap import Effect
from torchwick.frontend.values import Made, Output
from torchwick.ir.graph import BACKWARD, Node
from torchwick.ir.symint import type_of
from torchwick.ops import own
from torchwick.ops.movement import copied_as
from torchwick.ops.table import aten

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

_FIELDS: Any = vars(torch_private.TensorBase)
GRAD, IS_LEAF = _FIELDS["grad"], _FIELDS["is_leaf"]
_OUTSIDE = "Call it outside the compiled function."


class Gradients:
    def __init__(self, vm: Interpreter) -> None:
        self._vm, self._heap = vm, vm.heap
        self._of_new: dict[int, tuple[FakeTensor, Any]] = {}  # the `.grad` of tensors that the capture made
        self._retaining: list[FakeTensor] = []
        self._hooks: list[tuple[FakeTensor, Edge, Any]] = []
        self._spent: set[Any] = set()  # nodes that have freed what they saved

    # Attributes

    def read(self, tensor: FakeTensor, name: str) -> Any:
        is_leaf = self._heap.read_field(tensor, IS_LEAF)
        if name == "is_leaf":
            return is_leaf
        if name == "grad_fn" and is_leaf:
            return None
        if name == "grad" and is_leaf and self._heap.older(tensor):
            return self._heap.read_field(tensor, GRAD)
        if name == "grad" and (is_leaf or any(tensor is kept for kept in self._retaining)):
            return self._of_new.get(id(tensor), (None, None))[1]
        raise Unsupported(f"the program reads the `{name}` of a tensor that has a history")

    def set_grad(self, tensor: FakeTensor, gradient: Any) -> None:
        if gradient is not None and not (type(gradient) is FakeTensor and _is_like(gradient, tensor)):
            raise Unsupported("the program assigns something to `grad` that does not fit its tensor")
        if self._vm.dispatcher.route.tracing is not self._vm.tracing:
            raise Unsupported("a branch or a loop changes a tensor's `grad`")
        if self._heap.older(tensor):
            self._heap.replace_field(tensor, GRAD, gradient)
        else:
            self._of_new[id(tensor)] = tensor, gradient

    def require(self, tensor: FakeTensor, wanted: bool) -> None:
        if wanted != tensor.requires_grad:
            is_plain = not (self._heap.older(tensor) or tensor.may_be_another or self._vm.modes.inference)
            if not (wanted and is_plain and self._vm.dispatcher.route.tracing is self._vm.tracing):
                raise Unsupported("the program changes whether a tensor takes gradients", "Call `detach()` first.")
            tensors.recorded(self._vm, tensor.requires_grad_)
            self._vm.tracing.record(own.leaf, (tensor,), tensor)

    def add_hook(self, tensor: FakeTensor, hook: Any) -> Made:
        """It serves a backward pass inside the capture, and is registered afterwards for one outside."""
        self._hooks.append((tensor, self._own_edge(tensor), hook))
        handle = Made(torch.Tensor.register_hook, tensor, hook)
        self._heap.effects.append(Effect(id, (handle,), {}))
        return handle

    def retain(self, tensor: FakeTensor) -> None:
        if any(tensor is kept for kept in self._retaining):
            return
        self._hooks.append((tensor, self._own_edge(tensor), None))
        self._retaining.append(tensor)
        self._heap.effects.append(Effect(torch.Tensor.retain_grad, (tensor,), {}))

    def _own_edge(self, tensor: FakeTensor) -> Edge:
        if tensor.grad_fn is None or tensor.may_be_another:
            raise Unsupported("the program hooks the gradient of a tensor that the graph does not compute")
        return edge_of(tensor)

    # Running the engine

    def grad(self, roots: Sequence[Any], seeds: Sequence[Any], targets: Sequence[Any], **options: bool) -> Any:
        reached = self._leaves_under(roots)
        for target in filter(self._heap.older, targets):
            if self._heap.read_field(target, _FIELDS[torch_private.GRADIENT_HOOKS]):
                raise Unsupported("a gradient is taken for a tensor that has hooks", _OUTSIDE)
            self._require_leaves(reached if len(reached) > 1 else [])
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
        if self._vm.dispatcher.route.tracing is not self._vm.tracing:
            raise Unsupported("a backward pass runs inside a branch or a loop")
        if torch_private.transforms_active() or self._vm.plan.is_transformed:
            raise Unsupported("a backward pass runs inside a transform of `torch.func`", "Use torch.func.grad.")
        behind = map(leaf_behind, reachable(root.grad_fn for root in roots if root.grad_fn))
        return [*(leaf for leaf in behind if leaf is not None), *(root for root in roots if root.grad_fn is None)]

    def _require_leaves(self, inputs: list[FakeTensor]) -> None:
        if not all(self._heap.read_field(tensor, IS_LEAF) for tensor in inputs):
            raise Unsupported("the backward pass goes on into a history from before the graph", _OUTSIDE)

    def _run(self, roots: Any, seeds: Any, targets: Any, *, retain_graph: bool, create_graph: bool) -> Any:
        vm, start = self._vm, len(self._vm.tracing.graph.nodes)
        nodes = reachable(root.grad_fn for root in roots if root.grad_fn)
        with vm.tracing.in_section(BACKWARD), self._hooks_attached() as retained, _exact_about_use(roots, nodes):
            arguments = tuple(roots), tuple(seeds), tuple(targets), create_graph, retain_graph
            found = tensors.recorded(vm, torch_private.gradients, *arguments)
        if create_graph:
            _keep_histories(vm.tracing.graph.nodes[start:])
        if not retain_graph:
            self._spent.update(filter(torch_private.saves_tensors, _leading_to(targets, nodes)))
        self._accumulate_all(retained, create_graph)
        return found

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
        hooks = self._heap.read_field(tensor, _FIELDS[table]) if self._heap.older(tensor) else None
        return [] if hooks is None else list(self._vm.shadows.contents(hooks).values())

    # What outlives the capture

    def check_hooks(self) -> None:
        if any(edge_of(tensor) != edge for tensor, edge, _ in self._hooks):
            raise Unsupported("a tensor is changed in place after its gradient was hooked", "Change a clone of it.")

    def stand_in(self, tensor: FakeTensor) -> Made | None:
        """For a result that is more than the graph's output: its history is used up, or it has a `grad`."""
        if (gradient := self._of_new.pop(id(tensor), (None, None))[1]) is not None:
            return Made(_with_grad, self.stand_in(tensor) or Output(tensor), gradient)
        if self._spent and tensor.grad_fn and not self._spent.isdisjoint(reachable([tensor.grad_fn])):
            return Made(_with_spent_history, tensors.recorded(self._vm, tensor.detach))
        return None


def _is_like(gradient: FakeTensor, tensor: FakeTensor) -> bool:
    return (gradient.shape, gradient.dtype, gradient.device) == (tensor.shape, tensor.dtype, tensor.device)


def _laid_out_copy(gradient: FakeTensor, tensor: FakeTensor, is_dense: bool) -> Any:
    """Always a copy, since the same gradient may go to two tensors. It is fused with what computes it."""
    return copied_as(gradient, type_of(tensor)) if is_dense else gradient.clone(memory_format=torch.contiguous_format)


def _leading_to(targets: Sequence[FakeTensor], nodes: dict[Any, list[Edge]]) -> set[Any]:
    """The nodes that the engine runs."""
    callers: dict[Any, list[Any]] = {node: [] for node in nodes}
    for node, edges in nodes.items():
        for following, _ in edges:
            callers[following].append(node)
    leaves, inner = set(map(id, targets)), {target.grad_fn for target in targets}
    pending = [node for end in nodes if end in inner or id(leaf_behind(end)) in leaves for node in callers[end]]
    found: set[Any] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += callers[node]
    return found


@contextlib.contextmanager
def _exact_about_use(roots: Sequence[FakeTensor], nodes: dict[Any, list[Edge]]) -> Iterator[None]:
    """Eager leaves a gradient None when only a branch that was not taken, or a loop that never ran, leads to it.

    Zeros will do on an edge whose leaves all get a gradient by another way too.
    """
    regions = list(filter(is_region, nodes))
    certain = (
        reachable((root.grad_fn for root in roots if root.grad_fn), lambda edge: is_region(edge[0])) if regions else {}
    )
    if any(map(is_region, certain)):
        certain = {}
    for region in regions:
        below = [reachable([node]).keys() - certain.keys() for node, _ in edges_from(region)]
        region.decisive = {n for n, ends in enumerate(below) if any(leaf_behind(end) is not None for end in ends)}
        region.reports_use |= bool(region.decisive)
    try:
        yield
    finally:
        for region in regions:
            region.decisive = set()


def _keep_histories(nodes: list[Node]) -> None:
    """Autograd saves a result with `detach`, and then restores its history unseen. A replay needs that history."""
    recorded = set(nodes)
    for node in nodes:
        source = node.args[0].node if node.op is aten.detach.default else None
        if source is not None and source.op is aten.detach.default and source not in recorded:
            node.op, node.args = aten.alias.default, source.args
        elif source is not None and source.op is aten.alias.default and source in recorded:
            node.op = aten.alias.default


def _with_grad(tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    tensor.grad = gradient
    return tensor


def _with_spent_history(tensor: torch.Tensor) -> Any:
    with torch.enable_grad():
        return Spent.apply([tensor], _ANCHOR)  # type: ignore[no-untyped-call]


_ANCHOR = torch.empty(0, requires_grad=True)


class Spent(torch.autograd.Function):
    """Stands for a history that a backward pass inside the graph has used up."""

    @staticmethod
    def forward(ctx: Any, held: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time: the compiled function has freed what it saved. "
            "Give its own backward call retain_graph=True."
        )
