"""`torch.autograd.Function`: its forward is interpreted in line, and its backward becomes a subgraph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchwick.autograd.custom_gradient import staged_gradient
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.control_flow import purity
from torchwick.frontend.control_flow.snapshots import Snapshot
from torchwick.frontend.library import contexts, subclasses
from torchwick.frontend.library.autograd import is_transformed
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import numbers, protocols, tensors
from torchwick.frontend.values import name_of
from torchwick.ops import primitives

_APPLY = vars(torch.autograd.Function)["apply"]  # native from PyTorch 2.14


@handles(type(torch.autograd.Function).__init__)
def define_function(vm: CallContext, *args: Any) -> None:
    """It only prepares for backward."""


@handles(getattr(_APPLY, "__func__", _APPLY))
def apply_function(vm: CallContext, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_transformed(vm):
        raise Unsupported(f"`{name_of(cls)}` is used under `torch.func`, for which it may have rules of its own")
    subclasses.require_no_gradients([*args, *kwargs.values()])
    given = [arg for arg in args if type(arg) is FakeTensor]
    needs_gradients = primitives.needs_autograd([*given, *(arg for arg in kwargs.values() if type(arg) is FakeTensor)])
    if needs_gradients and kwargs:
        raise Unsupported(f"`{name_of(cls)}.apply` is given keywords, and gradients are needed")
    vm.has_custom_functions |= torch.is_grad_enabled()
    needed = tuple(type(arg) is FakeTensor and arg.requires_grad for arg in args)
    context, parts, is_tuple = vm.call_polyfill(_forward, cls, args, kwargs, needed)
    if needs_gradients:
        parts = _with_grad_fn(vm, cls, context, args, parts)
    return tuple(parts) if is_tuple else parts[0]


def _with_grad_fn(vm: CallContext, cls: Any, context: Any, args: tuple[Any, ...], parts: tuple[Any, ...]) -> Any:
    state = dict(vars(context))
    constant = protocols.all_items(vm, state["non_differentiable"])
    places = [
        place
        for place, part in enumerate(parts)
        if type(part) is FakeTensor and part.is_floating_point() and not any(part is other for other in constant)
    ]
    is_complex = any(type(part) is FakeTensor and part.is_complex() for part in parts)
    if state["dirty_tensors"] or is_complex or (len(places) > 1 and not state["materialize_grads"]):
        raise Unsupported(f"gradients are needed through `{name_of(cls)}`, which writes in place or skips gradients")
    if not places:
        return parts
    if purity.reaches(vm, [args, parts], context):
        raise Unsupported(f"the context of `{name_of(cls)}` is kept elsewhere too, where it may be changed")
    vm.gradients.contexts.append(Snapshot(vm, list(state.values())))
    positions = [position for position, arg in enumerate(args) if type(arg) is FakeTensor and arg.requires_grad]
    wiring = _Wiring(cls, len(args), positions, places)
    kinds = tuple((numbers.for_program(x.shape), x.dtype, x.device) if torch.is_tensor(x) else None for x in parts)

    def interpret(state: dict[str, Any], grads: Sequence[Any]) -> list[Any]:
        with purity.in_subgraph(vm, [args]):
            found = vm.call_polyfill(_backward, cls, dict(state), kinds, tuple(places), tuple(grads))
        if not wiring.fits(found):
            raise Unsupported(wiring.complaint)
        return [found[position] for position in positions]

    kept = list(contexts.parts_kept((state, kinds), vm))
    inputs, results = [args[position] for position in positions], [parts[place] for place in places]
    op, operands = tensors.recorded(vm, staged_gradient, inputs, results, lambda *g: interpret(state, g), kept)
    read = {id(operand): position for position, operand in enumerate(operands[op.places.stop :])}
    saved = protocols.all_items(vm, state["to_save"])
    op.unsaved = frozenset(read.values()).difference(read.get(id(tensor)) for tensor in saved)
    if not vm.plan.is_exported and contexts.can_be_remade(vm, kept):
        symbols = op.regions.graphs["backward"].outer_symbols
        remake = contexts.reconstructor_for(vm, (state, kinds), read)
        tests = contexts.tests_of_state(vm, [_backward_of(cls), *kept])
        op.source = contexts.PythonBackward(wiring.run, remake, symbols, tests)

    def interpret_again(now: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
        def present(value: Any) -> Any:
            return now[read[id(value)]] if type(value) is FakeTensor else value

        return interpret({name: present(x) for name, x in state.items()} | {"to_save": (*map(present, saved),)}, grads)

    vm.gradients.custom_backwards[op] = interpret_again
    tracked = dict(zip(places, tensors.recorded(vm, op.run, *operands)))
    return [tracked.get(place, part) for place, part in enumerate(parts)]


class _Wiring(NamedTuple):
    """Which of a function's arguments and results take gradients."""

    function: Any
    arguments: int
    positions: list[int]  # among the arguments
    places: list[int]  # among the results

    @property
    def complaint(self) -> str:
        return f"the backward of `{name_of(self.function)}` does not give one gradient for each argument"

    def fits(self, found: Sequence[Any]) -> bool:
        return len(found) >= self.arguments and all(extra is None for extra in found[self.arguments :])

    def run(self, state: dict[str, Any], kinds: Any, grads: Sequence[Any]) -> list[Any]:
        found = _backward(self.function, state, kinds, self.places, grads)
        if not self.fits(found):
            raise RuntimeError(self.complaint)
        return [found[position] for position in self.positions]


# These are interpreted.


def _forward(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], needed: tuple[bool, ...]) -> Any:
    """Like `function.apply`, it gives a view for an argument that is returned."""
    context: Any = torch.autograd.function.FunctionCtx()
    context.needs_input_grad = needed
    context.materialize_grads = True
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


def _backward_of(function: Any) -> Any:
    return function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp


def _backward(function: Any, state: dict[str, Any], kinds: Any, places: Any, arrived: Any) -> tuple[Any, ...]:
    """`kinds` has the shape, dtype and device of each result that is a tensor."""
    context: Any = torch.autograd.function.FunctionCtx()
    for name, value in state.items():
        setattr(context, name, value)
    context.saved_tensors = tuple(context.to_save)
    grads = [arrived[places.index(place)] if place in places else None for place in range(len(kinds))]
    for place, kind in enumerate(kinds):
        if kind is not None and grads[place] is None and context.materialize_grads:
            grads[place] = torch.zeros(kind[0], dtype=kind[1], device=kind[2])
    found = _backward_of(function)(context, *grads)
    return found if type(found) is tuple else (found,)
