"""Keeps whole the composite ops whose C++ would fix every size. A call opens them, when it knows the sizes."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from torchwick.errors import Unsupported
from torchwick.frontend.library.registry import handles_each
from torchwick.frontend.objects import tensors
from torchwick.frontend.values import MISSING
from torchwick.frontend.vm.interpreter import Interpreter
from torchwick.host import torch_private
from torchwick.ir.graph import leaves
from torchwick.ops import primitives

_RESAMPLERS = [
    getattr(space, name)
    for space in torch_private.OPERATOR_NAMESPACES
    for name in dir(space)
    if name.lstrip("_").startswith("upsample_")
]


@handles_each(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, *_RESAMPLERS)
def _keep_whole(function: Any, vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    if not vm.plan.is_exported:
        return MISSING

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
