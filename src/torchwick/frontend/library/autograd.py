"""The program's own calls into autograd: backward passes, hooks and checkpoints."""

from __future__ import annotations

import collections.abc
import itertools
from typing import Any

import torch
import torch.utils.checkpoint

from torchwick.dispatch import aliasing
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import protocols, tensors
from torchwick.frontend.values import MISSING, Raised
from torchwick.host import torch_private
from torchwick.ir.graph import Graph
from torchwick.ops import primitives

_checkpoints = itertools.count(1)


def _listed(vm: CallContext, given: Any) -> list[Any]:
    if isinstance(given, collections.abc.Mapping):
        raise Unsupported("a backward pass is given a mapping")
    items = [] if given is None else [given] if type(given) is FakeTensor else protocols.all_items(vm, given)
    if not all(item is None or type(item) is FakeTensor for item in items):
        raise Unsupported("a backward pass is given something other than tensors")
    return items


def _seeded(vm: CallContext, outputs: Any, given: Any) -> tuple[list[Any], list[Any]]:
    """The tensors that a backward pass starts from, and their gradients."""
    roots, seeds = _listed(vm, outputs), _listed(vm, given)
    seeds = seeds or [None] * len(roots)
    for root, seed in itertools.zip_longest(roots, seeds):
        fits = root is not None and (root.numel() == 1 if seed is None else seed.shape == root.shape)
        if len(roots) != len(seeds) or not fits or not root.is_floating_point():
            raise Unsupported("a backward pass is given gradients that do not fit its tensors")
    return roots, [tensors.recorded(vm, torch.ones_like, r) if seed is None else seed for r, seed in zip(roots, seeds)]


def _options(vm: CallContext, retain_graph: Any, create_graph: Any) -> dict[str, bool]:
    if vm.heap.query(torch.is_anomaly_enabled):
        raise Unsupported("anomaly detection is on")
    retains = protocols.truth(vm, create_graph if retain_graph is None else retain_graph)
    return {"retain_graph": retains, "create_graph": protocols.truth(vm, create_graph)}


@handles(torch.autograd.backward)
def backward(
    vm: CallContext,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    inputs: Any = None,
) -> None:
    targets = _listed(vm, inputs)
    if inputs is not None and not (targets and all(vm.gradients.read(target, "is_leaf") for target in targets)):
        raise Unsupported("the `inputs` of a backward pass are not all leaves")
    roots, seeds = _seeded(vm, tensors, grad_tensors)
    vm.gradients.backward(roots, seeds, targets, **_options(vm, retain_graph, create_graph))


@handles(torch.autograd.grad)
def grad(
    vm: CallContext,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    only_inputs: Any = True,
    allow_unused: Any = None,
    is_grads_batched: Any = False,
    materialize_grads: Any = False,
) -> Any:
    targets = _listed(vm, inputs)
    options = _options(vm, retain_graph, create_graph)
    if is_grads_batched is not False or only_inputs is not True:
        raise Unsupported("batched gradients cannot be captured")
    roots, seeds = _seeded(vm, outputs, grad_outputs)
    found = vm.gradients.grad(roots, seeds, targets, **options)
    if any(gradient is None for gradient in found) and (materialize_grads or not allow_unused):
        if allow_unused is False or not materialize_grads:
            raise Raised(RuntimeError("one of the differentiated tensors was not used"))
        zeros = (vm.call(torch.zeros_like, target, requires_grad=options["create_graph"]) for target in targets)
        found = tuple(zero if gradient is None else gradient for gradient, zero in zip(found, zeros))
    return found


@handles(torch.Tensor.requires_grad_)
def require_gradients(vm: CallContext, tensor: FakeTensor, requires_grad: Any = True) -> Any:
    vm.gradients.require(tensor, protocols.truth(vm, requires_grad))
    return tensor


@handles(torch.Tensor.register_hook)
def register_hook(vm: CallContext, tensor: FakeTensor, hook: Any) -> Any:
    return vm.gradients.add_hook(tensor, hook)


@handles(torch.Tensor.retain_grad)
def retain_grad(vm: CallContext, tensor: FakeTensor) -> None:
    if not (tensor.requires_grad and vm.gradients.read(tensor, "is_leaf")):
        vm.gradients.retain(tensor)


@handles(torch.utils.checkpoint.checkpoint)
def checkpoint(
    vm: CallContext,
    function: Any = None,
    *args: Any,
    use_reentrant: Any = None,
    early_stop: Any = True,
    preserve_rng_state: Any = True,
    **kwargs: Any,
) -> Any:
    """The function runs once, and the compiler repeats its ops. So whatever else it does would not be repeated."""
    is_plain = function is not None and preserve_rng_state is True
    if not is_plain or not (
        use_reentrant is False or (use_reentrant and not kwargs and primitives.needs_autograd(args))
    ):
        return MISSING
    if is_transformed(vm):
        raise Unsupported("`checkpoint` is used under `torch.func`")
    tracing = vm.dispatcher.route.tracing
    assert tracing is not None
    start = len(tracing.graph.nodes)
    with tracing.in_section(tracing.section or next(_checkpoints)):
        if not torch.is_grad_enabled():
            return vm.call(function, *args, **kwargs)
        with vm.heap.watching() as changes:
            result = vm.call(function, *args, **kwargs)
    if any(vm.heap.not_undone(changes)) or _writes_to_inputs(tracing.graph, start):
        raise Unsupported("a checkpointed function has side effects, which eager repeats in the backward pass")
    return result


def is_transformed(vm: CallContext) -> bool:
    return vm.plan.is_transformed or torch_private.transforms_active()


def _writes_to_inputs(graph: Graph, start: int) -> bool:
    written = [value for node in graph.nodes[start:] for value in aliasing.written_values(node)]
    owner = aliasing.owners(graph) if written else {}
    return any(owner[value].node is None for value in written)
