"""PyTorch's composite functions whose C++ would fix every size, read a tensor's values, or unroll a loop."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torchwick.control_flow.recurrent import CELLS, recurrent
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.control_flow.for_loops import JOINERS
from torchwick.frontend.control_flow.indexed import Stacked
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles_each
from torchwick.frontend.objects import tensors
from torchwick.frontend.objects.plain import by_value
from torchwick.frontend.values import MISSING
from torchwick.host import torch_private
from torchwick.ir.graph import leaves
from torchwick.ir.symint import TORCH_NUMBERS
from torchwick.ir.types import CPU
from torchwick.ops import primitives, sequences
from torchwick.ops.symbolic_forms import RESIZERS, SYMBOLIC_FORMS
from torchwick.ops.table import Declined, require


def _through(form: Callable[..., Any], function: Any, vm: CallContext, args: Any, kwargs: Any) -> Any:
    """Records `form` in place of the function, which gets the calls that it declines."""
    try:
        inspect.signature(form).bind(*args, **kwargs)
    except TypeError:
        return MISSING

    def run(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Declined):
            require(all(isinstance(x, FakeTensor) and x.device == CPU for x in leaves(torch.Tensor, (args, kwargs))))
            require(isinstance(args[0], FakeTensor) and not torch_private.transforms_active())
            return form(*args, **kwargs)
        return function(*args, **kwargs)

    return tensors.call_operator(vm, functools.update_wrapper(run, function, ["__name__"], []), *args, **kwargs)


@handles_each(*SYMBOLIC_FORMS)
def keep_symbolic(function: Any, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    if vm.plan.is_exported and function in RESIZERS:
        return _keep_whole(function, vm, args, kwargs)
    given = tensors.operands(vm, function, args, kwargs)
    sizes = [size for shape in leaves(torch.Size, given) for size in shape]
    varies = any(x.tensor_type.is_symbolic for x in leaves(FakeTensor, given))
    varies |= any(True for _ in leaves(TORCH_NUMBERS, (given, sizes)))
    return _through(SYMBOLIC_FORMS[function], function, vm, args, kwargs) if varies and args else MISSING


@handles_each(*CELLS)
def recur(function: Any, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    if vm.plan.is_exported:
        return _keep_whole(function, vm, args, kwargs)
    if not vm.plan.is_native or torch.is_autocast_enabled("cpu") or not args:
        return MISSING
    return _through(functools.partial(recurrent, CELLS[function]), function, vm, args, kwargs)


@handles_each(*torch_private.SEQUENCE_PACKERS)
def pack_or_pad(function: Any, vm: CallContext, /, *args: Any) -> Any:
    form = sequences.pack if function is torch_private.SEQUENCE_PACKERS[0] else sequences.pad
    return _through(form, function, vm, args, {}) if vm.plan.is_native else MISSING


@handles_each(torch.embedding_bag)
def embedding_bag(function: Any, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    """Its other results depend on the kernel that eager picks, and `F.embedding_bag` drops them.

    Without gradients that kernel is the faster.
    """
    is_dropped = vm.frame is not None and vm.frame.code is torch.nn.functional.embedding_bag.__code__
    if not is_dropped or not vm.plan.is_native or len(args) != 9 or not primitives.needs_autograd(args):
        return MISSING
    return _through(lambda *args: (sequences.embedding_bag(*args), None, None, None), function, vm, args, kwargs)


@handles_each(*JOINERS.values())
def join(function: Any, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    if not args or type(args[0]) is not Stacked:
        return MISSING
    args, kwargs = (args[0].joined, function, *by_value(vm, args[1:])), by_value(vm, kwargs)
    return tensors.recorded(vm, *args, **kwargs)


def _keep_whole(function: Any, vm: CallContext, args: Any, kwargs: Any) -> Any:
    """For a program that is exported. A call of it opens the op, when it knows the sizes."""

    def run(*args: Any, **kwargs: Any) -> Any:
        route = dataclasses.replace(vm.dispatcher.route, keeps_composites=True)
        with vm.dispatcher.rerouted(route), torch_private.below_autograd():
            result = function(*args, **kwargs)
        if not primitives.needs_autograd((args, kwargs)):
            return result
        return _Unopened.apply(lambda: result, *leaves(torch.Tensor, (args, kwargs)))  # type: ignore[no-untyped-call]

    return tensors.call_operator(vm, functools.update_wrapper(run, function, ["__name__"], []), *args, **kwargs)


class _Unopened(torch.autograd.Function):
    """The rest of the capture must see that gradients flow through the op."""

    @staticmethod
    def forward(ctx: Any, result: Any, *operands: torch.Tensor) -> Any:
        return result()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise Unsupported("it takes a gradient through a recurrent layer or an interpolation", "Take it outside.")
