"""The parts of PyTorch that are not operators: its modes, its queries and its modules."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.torch_version import TorchVersion

from torchwick.dispatch import hooks
from torchwick.errors import Unsupported
from torchwick.frontend.library import subclasses
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import attributes, numbers, protocols
from torchwick.frontend.objects.plain import by_value, is_plain
from torchwick.frontend.torch_state.modes import AUTOCAST_FUNCTIONS
from torchwick.frontend.values import MISSING, TailCall, natively
from torchwick.host import torch_private

_FOLDER = os.path.dirname(torch.__file__)
_AS_IN_EAGER = (
    os.path.join(_FOLDER, "nn", "modules", ""),
    os.path.join(_FOLDER, "nn", "functional.py"),
    os.path.join(_FOLDER, "_higher_order_ops", "invoke_subgraph.py"),  # `nested_compile_region`
)


@handles(hooks.is_compiling, torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
def is_compiling(vm: CallContext) -> bool:
    """PyTorch's layers ask in order to spare its own compiler, and then behave unlike eager."""
    return not (vm.frame and vm.frame.code.co_filename.startswith(_AS_IN_EAGER))


@handles_each(
    torch.get_default_dtype,
    torch.get_num_threads,
    torch.is_anomaly_enabled,
    torch.cuda.is_available,
    *torch_private.STATE_QUERIES,
)
def query(function: Any, vm: CallContext, *args: Any) -> Any:
    return vm.heap.query(function, *args)


@handles_each(*torch_private.KERNEL_SWITCHES)
def kernel_switch(function: Any, vm: CallContext) -> Any:
    """`Modes` guards how the call finds them, and the program may have set them since."""
    return function()


@handles_each(*(vars(TorchVersion)[f"__{name}__"] for name in ("lt", "le", "eq", "ge", "gt")))
def compare_version(method: Any, vm: CallContext, version: Any, other: Any) -> Any:
    return pure(method, vm, version, other) if is_plain(vm, other) else MISSING


@handles_each(*torch_private.PURE_FUNCTIONS)
def pure(function: Any, vm: CallContext, *args: Any) -> Any:
    return natively(function, *by_value(vm, args))


@handles(torch.Size)
def make_size(vm: CallContext, sizes: Any = ()) -> Any:
    return natively(
        torch.Size,
        [size if numbers.is_dynamic(size) else by_value(vm, size) for size in protocols.all_items(vm, sizes)],
    )


@handles(torch.is_grad_enabled)
def is_grad_enabled(vm: CallContext) -> bool:
    return torch.is_grad_enabled()


@handles(torch_private.set_grad_enabled)
def set_grad_enabled(vm: CallContext, enabled: bool) -> None:
    if type(enabled) is not bool:
        raise Unsupported(f"the grad mode is set to a `{type(enabled).__name__}`")
    vm.modes.set_grad_enabled(enabled)


@handles(torch.is_inference_mode_enabled)
def is_inference_mode_enabled(vm: CallContext) -> bool:
    return vm.modes.inference


@handles_each(*AUTOCAST_FUNCTIONS)
def autocast(function: Any, vm: CallContext, *args: Any) -> Any:
    return natively(vm.modes.call_autocast, function, *by_value(vm, args))


@handles_each(*torch_private.TORCH_FUNCTION_TESTS)
def has_torch_function(test: Any, vm: CallContext, first: Any, *more: Any) -> bool:
    values = protocols.all_items(vm, first) if test is torch_private.TORCH_FUNCTION_TESTS[0] else (first, *more)
    for value in values:
        if not isinstance(value, torch.Tensor) and vm.classes.lookup(type(value), "__torch_function__") is not MISSING:
            raise Unsupported(f"a `{type(value).__name__}` overrides PyTorch's functions")
    return subclasses.has_torch_function(vm, values)


@handles(torch_private.OpOverload.__call__, torch_private.OpOverloadPacket.__call__)
def call_operator(vm: CallContext, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return subclasses.call_operator(vm, vm.heap.pin(op), args, kwargs)


@handles(*torch_private.OPERATOR_RESOLVERS)
def resolve_operator(vm: CallContext, namespace: Any, name: str) -> Any:
    """`torch.ops` makes its members on first use, and keeps them."""
    found = vm.heap.query(hasattr, namespace, name)
    return vm.heap.query(getattr, namespace, name) if found else attributes.absent(vm, namespace, name)


@handles(torch.nn.ModuleDict.__getitem__)
def choose_module(vm: CallContext, modules: Any, key: Any) -> Any:
    """Where a string that the program has read picks one of several of a class, it is likely to pick another later."""
    if vm.heap.dynamic_keys.could_begin_with(key) and vm.heap.tracked(modules):
        members = object.__getattribute__(modules, torch_private.MODULE_MEMBER_TABLES[-1])
        alike = [name for name, member in members.items() if type(member) is type(members.get(key))]
        if len(alike) > 1:
            vm.heap.dynamic_keys.begin(alike)
    return MISSING


# Nearly half of a model's instructions are these two methods. The short cuts read and guard the same things.


@handles(torch.nn.Module.__getattr__)
def module_member(vm: CallContext, module: Any, name: str) -> Any:
    namespace = attributes.instance_dict(vm, module)
    for table in torch_private.MODULE_MEMBER_TABLES:
        members = vm.shadows.get(namespace, table)
        if members is MISSING:
            continue
        if type(members) is not dict:
            return MISSING
        if (found := vm.shadows.get(members, name)) is not MISSING:
            return found
    return MISSING


@handles(torch_private.MODULE_CALL)
def call_module(vm: CallContext, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    body_name, body = torch_private.MODULE_CALL_BODY
    if vm.heap.pin(vm.classes.lookup(type(module), body_name)) is not body:
        return MISSING
    namespace = attributes.instance_dict(vm, module)
    shared = vm.heap.constant(torch_private.MODULE_GLOBALS)
    if any(vm.shadows.get(namespace, name) is not MISSING for name in (body_name, torch_private.MODULE_COMPILED_CALL)):
        return MISSING
    has_no_hooks = vm.shadows.has_no_hooks(namespace, torch_private.MODULE_HOOK_TABLES)
    if not (has_no_hooks and vm.shadows.all_empty(shared, torch_private.GLOBAL_HOOK_TABLES)):
        return MISSING
    return TailCall(attributes.get_attribute(vm, module, "forward"), args, kwargs)
