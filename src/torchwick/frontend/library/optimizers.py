"""What `torch.optim` and gradient clipping need besides ordinary Python."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.autograd.profiler import record_function

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.frontend.guards.sources import Result
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import attributes, protocols, tensors
from torchwick.frontend.values import MISSING
from torchwick.host import optimizer_state, torch_private
from torchwick.ir.sizes import known_equal

Tensors = list[torch.Tensor]


@handles(torch_private.OPTIMIZER_READS_NUMBER)
def read_number(vm: CallContext, value: Any) -> Any:
    """A step count stays in the graph, with the precision that it has as a Python float."""
    return tensors.recorded(vm, value.double) if type(value) is FakeTensor else value


@handles_each(*torch_private.OPTIMIZERS_GATHER)
def gather_with_state(gather: Any, vm: CallContext, optimizer: Any, group: Any, *lists: Any) -> Any:
    """The guards make the state that a weight lacks, and the call keeps it. The method then finds it there."""
    states = attributes.get_attribute(vm, optimizer, "state")
    if not _may_add_effects(vm) or type(states) is not collections.defaultdict or vm.modes.device is not None:
        return MISSING
    if type(group) is not dict or not vm.heap.tracked(group) or vm.heap.has_written(group):
        return MISSING
    is_sgd = gather is torch_private.SGD_GATHERS
    if is_sgd and not protocols.truth(vm, vm.shadows.get(group, "momentum")):
        return MISSING
    weights = protocols.all_items(vm, vm.shadows.get(group, "params"))
    if is_sgd and len(set(map(id, weights))) < len(weights):  # its first step would copy the gradient twice
        return MISSING
    for weight in weights:
        if _has_gradient_like_it(vm, weight) and vm.shadows.can_set_default(states, weight):
            _add_state(vm, states, weight, group, gather)
    return MISSING


def _may_add_effects(vm: CallContext) -> bool:
    """Of a kind that changes nothing in most calls."""
    return not (vm.is_in_subgraph or vm.heap.watches or vm.plan.is_exported or vm.plan.is_transformed)


def _has_gradient_like_it(vm: CallContext, weight: Any) -> bool:
    """A state may take its dtype and layout from either."""
    if type(weight) is not FakeTensor or not vm.heap.tracked(weight) or not weight.dtype.is_floating_point:
        return False
    gradient = vm.gradients.read(weight, "grad")
    if type(gradient) is not FakeTensor or gradient.dtype != weight.dtype:
        return False
    steps = zip(weight.tensor_type.shape, weight.tensor_type.strides, gradient.tensor_type.strides)
    return all(known_equal(size, 1) or known_equal(ours, theirs) for size, ours, theirs in steps)


def _add_state(vm: CallContext, states: Any, weight: FakeTensor, group: Any, gather: Any) -> None:
    heap = vm.heap
    given: Any = [*map(heap.tracked, (states, weight, group, gather))]
    try:
        state = optimizer_state.present_or_first(*(each.value for each in given))
    except Exception:  # the method will raise it too, when it is interpreted
        return
    function = heap.guards.constant(optimizer_state.present_or_first)
    source = Result(function, tuple(each.source for each in given), f"{given[0].source.label}[{given[1].source.label}]")
    vm.shadows.set_default(states, weight, heap.adopt(state, source))


@handles(torch.optim.Optimizer.zero_grad)
def drop_gradients_of_groups(vm: CallContext, optimizer: Any, set_to_none: Any = True) -> Any:
    """Without asking whether they have any, which is so in every step but the first."""
    if set_to_none is not True or not _may_add_effects(vm):
        return MISSING
    return _drop_gradients(vm, vm.call_polyfill(_weights_of, optimizer))


@handles(torch.nn.Module.zero_grad)
def drop_gradients_of_module(vm: CallContext, module: Any, set_to_none: Any = True) -> Any:
    if set_to_none is not True or not _may_add_effects(vm):
        return MISSING
    return _drop_gradients(vm, vm.call(attributes.get_attribute(vm, module, "parameters")))


def _drop_gradients(vm: CallContext, weights: Any) -> Any:
    weights = protocols.all_items(vm, weights)
    if not weights or not all(type(weight) is FakeTensor and vm.heap.tracked(weight) for weight in weights):
        return MISSING
    for weight in weights:
        vm.gradients.set_grad(weight, None)
    return None


@handles(record_function.__enter__)
def enter_label(vm: CallContext, label: Any) -> Any:
    """A part of a graph has no time of its own to show in a profile."""
    attributes.set_attribute(vm, label, "run_callbacks_on_exit", False)  # after a break, it may be left for real
    return label


@handles(record_function.__exit__)
def leave_label(vm: CallContext, label: Any, *exception: Any) -> None:
    return None


@handles(torch_private.GROUPS_TENSORS)
def group_tensors(vm: CallContext, lists: Any, with_indices: Any) -> Any:
    return vm.call_polyfill(_grouped, lists, with_indices)


@handles_each(torch_private.FUSED_ADAM, torch_private.FUSED_ADAMW, torch_private.FUSED_SGD)
def fused_step(
    kernel: Any,
    vm: CallContext,
    weights: Any,
    *lists: Any,
    grad_scale: Any = None,
    found_inf: Any = None,
    **options: Any,
) -> Any:
    """These kernels take their rate as a plain float. In a polyfill it may be dynamic, and the ops fuse anyway."""
    weights = protocols.all_items(vm, weights)
    is_wide = all(type(weight) is FakeTensor and weight.dtype in (torch.float32, torch.float64) for weight in weights)
    if grad_scale is not None or found_inf is not None or not is_wide:
        return MISSING
    if kernel is torch_private.FUSED_SGD:
        return vm.call_polyfill(_sgd, weights, *lists, **options)
    return vm.call_polyfill(_adam, weights, *lists, decoupled=kernel is torch_private.FUSED_ADAMW, **options)


# The rest is interpreted.


@torch.no_grad()
def _sgd(
    weights: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    lr: float,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
) -> None:
    for place, weight in enumerate(weights):
        grad = -grads[place] if maximize else grads[place]
        if weight_decay != 0:
            grad = grad.add(weight, alpha=weight_decay)
        if momentum != 0:
            velocity = velocities[place]
            velocity.copy_(grad if is_first_step else velocity * momentum + grad * (1 - dampening))
            grad = grad + velocity * momentum if nesterov else velocity
        weight.sub_(grad * lr)


@torch.no_grad()
def _adam(
    weights: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    decoupled: bool,
) -> None:
    for place, weight in enumerate(weights):
        grad = -grads[place] if maximize else grads[place]
        step = steps[place].double()
        if weight_decay != 0 and decoupled:
            weight.mul_(1 - lr * weight_decay)
        elif weight_decay != 0:
            grad = grad.add(weight, alpha=weight_decay)
        mean = means[place].lerp_(grad, 1 - beta1)
        square = squares[place].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if amsgrad:
            square = peaks[place].copy_(torch.maximum(peaks[place], square))
        spread = square.sqrt() / (1 - beta2**step).sqrt() + eps
        weight.sub_(mean * (lr / (1 - beta1**step)) / spread)


def _weights_of(optimizer: torch.optim.Optimizer) -> Tensors:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _grouped(lists: list[list[torch.Tensor]], with_indices: bool) -> dict[Any, Any]:
    """Sorts parallel lists by the device and dtype of the first one's tensors."""
    positions: dict[Any, list[int]] = {}
    for position, tensor in enumerate(lists[0]):
        positions.setdefault((tensor.device, tensor.dtype), []).append(position)
    return {
        key: ([[part[place] for place in places] if part else [] for part in lists], places if with_indices else [])
        for key, places in positions.items()
    }
