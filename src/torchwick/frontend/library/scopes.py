"""The `with` statements of PyTorch's that native code implements: inference mode, devices and attention's kernels."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchwick.errors import Unsupported
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import attributes, protocols
from torchwick.frontend.objects.plain import snapshot
from torchwick.frontend.torch_state.modes import WithBlock
from torchwick.frontend.values import MISSING, ExemptBreak, TailCall, natively
from torchwick.host import torch_private


def _require_no_break_inside(vm: CallContext) -> None:
    """The step at a break needs the real mode, so CPython must then enter it."""
    if vm.plan.findings.breaks_in_scope:
        raise ExemptBreak("the program enters a mode, and has a break before it leaves it", "")


@handles(torch.inference_mode.__enter__)
def enter_inference(vm: CallContext, manager: Any) -> None:
    _require_no_break_inside(vm)
    if torch_private.transforms_active() or vm.plan.is_transformed:
        raise Unsupported("the program enters inference mode under `torch.func`")
    vm.modes.enter_inference(manager, protocols.truth(vm, attributes.get_attribute(vm, manager, "mode")))


@handles(torch.device.__enter__)
def enter_device(vm: CallContext, device: torch.device) -> torch.device:
    _require_no_break_inside(vm)
    vm.modes.enter_device(device)
    return device


@handles(torch.inference_mode.__exit__, torch.device.__exit__)
def leave(vm: CallContext, manager: Any, *exception: Any) -> None:
    vm.modes.leave(manager)


def takes_default_device(function: Any, kwargs: dict[str, Any]) -> bool:
    is_factory = type(function) is types.BuiltinFunctionType and function in torch_private.device_constructors()
    return is_factory and kwargs.get("device") is None


def on_device(function: Any, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It is interpreted. `torch.tensor` would make a meta tensor behind the dispatcher's back."""
    if function is torch.tensor and device.type == "meta" and not kwargs.get("requires_grad"):
        return function(*args, **{**kwargs, "device": "cpu"}).to(device)
    return function(*args, **{**kwargs, "device": device})


@handles(torch.get_default_device)
def default_device(vm: CallContext) -> Any:
    if vm.modes.device is None:
        return vm.heap.query(torch.get_default_device)
    return vm.modes.device if vm.modes.device.type in ("cpu", "meta") or vm.modes.device.index is not None else MISSING


# `sdpa_kernel` decides which ops attention turns into, so it is set for real while those are recorded.


@handles(inspect.unwrap(sdpa_kernel))
def choose_kernels(vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    return TailCall(vm.heap.constant(_with_kernels), args, kwargs)


def _with_kernels(backends: Any, set_priority: bool = False) -> Iterator[dict[Any, Any]]:
    """It is interpreted, and so calls the handlers of the next two. They themselves run only at a break."""
    manager = _set_kernels(backends, set_priority)
    try:
        yield {}
    finally:
        _reset_kernels(manager)


def _set_kernels(backends: Any, set_priority: bool) -> Any:
    manager = sdpa_kernel(backends, set_priority)
    manager.__enter__()
    return manager


def _reset_kernels(manager: Any) -> None:
    manager.__exit__(None, None, None)


@handles(_set_kernels)
def set_kernels(vm: CallContext, backends: Any, set_priority: Any) -> object:
    def backend(value: Any) -> Any:
        if type(value) is not SDPBackend:
            raise Unsupported(f"`sdpa_kernel` is given a `{type(value).__name__}`")
        return vm.heap.pin(value)

    _require_no_break_inside(vm)
    real = natively(_set_kernels, snapshot(vm, backends, backend), protocols.truth(vm, set_priority))
    vm.modes.scopes.append(WithBlock(manager := object(), functools.partial(_reset_kernels, real)))
    return manager


handles(_reset_kernels)(leave)
