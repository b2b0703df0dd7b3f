"""The program's own calls into autograd: backward passes, hooks, custom functions and checkpoints."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint

from torchwick import torch_private
from torchwick.dispatch import aliasing
from torchwick.dispatch.custom_gradient import with_custom_gradient
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend import attributes, protocols, purity, tensors
from torchwick.frontend.library.registry import handles
from torchwick.frontend.values import MISSING, Raised, name_of
from torchwick.ir.graph import Graph
from torchwick.ops import own

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

_checkpoints = itertools.count(1)


def _listed(vm: Interpreter, given: Any) -> list[Any]:
    items = [] if given is None else [given] if type(given) is FakeTensor else protocols.all_items(vm, given)
    if not all(item is None or type(item) is FakeTensor for item in items):
        raise Unsupported("a backward pass is given something other than tensors")
    return items


def _seeded(vm: Interpreter, outputs: Any, given: Any) -> tuple[list[Any], list[Any]]:
    """The tensors that a backward pass starts from, and their gradients."""
    roots, seeds = _listed(vm, outputs), _listed(vm, given)
    seeds = seeds or [None] * len(roots)
    for root, seed in itertools.zip_longest(roots, seeds):
        fits = root is not None and (root.numel() == 1 if seed is None else seed.shape == root.shape)
        if len(roots) != len(seeds) or not fits or not root.is_floating_point():
            raise Unsupported("a backward pass is given gradients that do not fit its tensors")
    return roots, [tensors.recorded(vm, torch.ones_like, r) if seed is None else seed for r, seed in zip(roots, seeds)]


def _options(vm: Interpreter, retain_graph: Any, create_graph: Any) -> dict[str, bool]:
    if vm.heap.query(torch.is_anomaly_enabled):
        raise Unsupported("anomaly detection is on")
    retains = protocols.truth(vm, create_graph if retain_graph is None else retain_graph)
    return {"retain_graph": retains, "create_graph": protocols.truth(vm, create_graph)}


@handles(torch.autograd.backward)
def backward(
    vm: Interpreter,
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
    vm: Interpreter,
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
    targets, options = _listed(vm, inputs), _options(vm, retain_graph, create_graph)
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
def require_gradients(vm: Interpreter, tensor: FakeTensor, requires_grad: Any = True) -> Any:
    vm.gradients.require(tensor, protocols.truth(vm, requires_grad))
    return tensor


@handles(torch.Tensor.register_hook)
def register_hook(vm: Interpreter, tensor: FakeTensor, hook: Any) -> Any:
    return vm.gradients.add_hook(tensor, hook)


@handles(torch.Tensor.retain_grad)
def retain_grad(vm: Interpreter, tensor: FakeTensor) -> None:
    if not (tensor.requires_grad and vm.gradients.read(tensor, "is_leaf")):
        vm.gradients.retain(tensor)


@handles(torch.utils.checkpoint.checkpoint)
def checkpoint(
    vm: Interpreter,
    function: Any,
    *args: Any,
    use_reentrant: Any = None,
    preserve_rng_state: Any = True,
    **kwargs: Any,
) -> Any:
    """The function runs once, and the compiler repeats its ops. So whatever else it does would not be repeated."""
    is_plain = preserve_rng_state is True and kwargs.keys().isdisjoint(["context_fn", "debug", "determinism_check"])
    if not is_plain or not (use_reentrant is False or (use_reentrant and not kwargs and own.needs_autograd(args))):
        return MISSING
    if _is_transformed(vm):
        raise Unsupported("`checkpoint` is used under `torch.func`")
    kwargs.pop("early_stop", None)
    tracing = vm.dispatcher.route.tracing
    assert tracing is not None
    effects, start = len(vm.heap.effects), len(tracing.graph.nodes)
    with tracing.in_section(tracing.section or next(_checkpoints)):
        result = vm.call(function, *args, **kwargs)
    if torch.is_grad_enabled() and (not vm.heap.is_as_it_was(effects) or _writes_to_inputs(tracing.graph, start)):
        raise Unsupported("a checkpointed function has side effects, which eager repeats in the backward pass")
    return result


def _is_transformed(vm: Interpreter) -> bool:
    return vm.plan.is_transformed or torch_private.transforms_active()


def _writes_to_inputs(graph: Graph, start: int) -> bool:
    written = [value for node in graph.nodes[start:] for value in aliasing.written_values(node)]
    owner = aliasing.owners(graph) if written else {}
    return any(owner[value].node is None for value in written)


# Custom functions

_APPLY = vars(torch.autograd.Function)["apply"]  # native from PyTorch 2.14


@handles(type(torch.autograd.Function).__init__)
def define_function(vm: Interpreter, *args: Any) -> None:
    """It only prepares for backward."""


@handles(getattr(_APPLY, "__func__", _APPLY))
def apply_function(vm: Interpreter, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_transformed(vm):
        raise Unsupported(f"`{name_of(cls)}` is used under `torch.func`, for which it may have rules of its own")
    given = [arg for arg in args if type(arg) is FakeTensor]
    needs_gradients = own.needs_autograd([*given, *(arg for arg in kwargs.values() if type(arg) is FakeTensor)])
    if needs_gradients and kwargs:
        raise Unsupported(f"`{name_of(cls)}.apply` is given keywords, and gradients are needed")
    vm.has_custom_functions |= torch.is_grad_enabled()
    needed = tuple(type(arg) is FakeTensor and arg.requires_grad for arg in args)
    context, parts, is_tuple = vm.call_body(_forward, cls, args, kwargs, needed)
    if needs_gradients:
        parts = _with_history(vm, cls, context, args, parts)
    return tuple(parts) if is_tuple else parts[0]


def _with_history(vm: Interpreter, cls: Any, context: Any, args: tuple[Any, ...], parts: tuple[Any, ...]) -> Any:
    def noted(name: str) -> Any:
        return attributes.get_attribute(vm, context, name)

    constant = protocols.all_items(vm, noted("non_differentiable"))
    places = [
        place
        for place, part in enumerate(parts)
        if type(part) is FakeTensor and part.is_floating_point() and not any(part is other for other in constant)
    ]
    tensors_given = sum(type(part) is FakeTensor for part in parts)
    is_complex = any(type(part) is FakeTensor and part.is_complex() for part in parts)
    if noted("dirty_tensors") or is_complex or (len(places) > 1 and not noted("materialize_grads")):
        raise Unsupported(f"gradients are needed through `{name_of(cls)}`, which writes in place or skips gradients")
    positions = [position for position, arg in enumerate(args) if type(arg) is FakeTensor and arg.requires_grad]

    def run_backward(*arrived: Any) -> list[Any]:
        by_place = dict(zip(places, arrived))
        idle = tensors_given > len(places) and noted("materialize_grads")
        grads = [
            by_place[place] if place in by_place else torch.zeros_like(part) if idle and torch.is_tensor(part) else None
            for place, part in enumerate(parts)
        ]
        with purity.in_subgraph(vm, [args]):
            found = vm.call_body(_backward, cls, context, tuple(grads))
        if len(found) < len(args) or any(extra is not None for extra in found[len(args) :]):
            raise Unsupported(f"the backward of `{name_of(cls)}` does not give one gradient for each argument")
        return [found[position] for position in positions]

    if not places:
        return parts
    inputs, results = [args[position] for position in positions], [parts[place] for place in places]
    tracked = dict(zip(places, tensors.recorded(vm, with_custom_gradient, inputs, results, run_backward)))
    return [tracked.get(place, part) for place, part in enumerate(parts)]


# These two are interpreted.


def _forward(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], needed: tuple[bool, ...]) -> Any:
    """Like `function.apply`, it gives a view for an argument that is returned."""
    context: Any = torch.autograd.function.FunctionCtx()
    context.needs_input_grad, context.materialize_grads = needed, True
    context.dirty_tensors = context.non_differentiable = context.to_save = ()
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            result = function.forward(context, *args, **kwargs)
        else:
            result = function.forward(*args, **kwargs)
            if any(needed):
                function.setup_context(context, args, result)
        unchanged = [arg for arg in args if torch.is_tensor(arg) and all(arg is not t for t in context.dirty_tensors)]
        parts = result if type(result) is tuple else (result,)
        parts = tuple(part.view_as(part) if any(part is arg for arg in unchanged) else part for part in parts)
    return context, parts, type(result) is tuple


def _backward(function: Any, context: Any, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    context.saved_tensors = tuple(context.to_save)
    found = (function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp)(context, *grads)
    return found if type(found) is tuple else (found,)
