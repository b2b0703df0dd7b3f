"""The parts of PyTorch that are not operators: its modes, its queries and its modules."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchwick import torch_private
from torchwick.dispatch import hooks
from torchwick.dispatch.fake_tensor import is_tensor_subclass
from torchwick.errors import Unsupported
from torchwick.frontend import attributes, numbers, protocols, tensors
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.modes import AUTOCAST_FUNCTIONS
from torchwick.frontend.plain import by_value
from torchwick.frontend.values import MISSING, TailCall, UsesSubclass, natively

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


@handles(hooks.is_compiling, torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
def is_compiling(vm: Interpreter) -> bool:
    return True


@handles_each(
    torch.get_default_dtype,
    torch.get_num_threads,
    torch.is_anomaly_enabled,
    torch.cuda.is_available,
    *torch_private.STATE_QUERIES,
    *torch_private.KERNEL_SWITCHES,
)
def query(function: Any, vm: Interpreter, *args: Any) -> Any:
    return vm.heap.query(function, *args)


@handles_each(*torch_private.PURE_FUNCTIONS)
def pure(function: Any, vm: Interpreter, *args: Any) -> Any:
    return natively(function, *by_value(vm, args))


@handles(torch.Size)
def make_size(vm: Interpreter, sizes: Any = ()) -> Any:
    return natively(
        torch.Size,
        [size if numbers.is_varying(size) else by_value(vm, size) for size in protocols.all_items(vm, sizes)],
    )


@handles(torch.is_grad_enabled)
def is_grad_enabled(vm: Interpreter) -> bool:
    return torch.is_grad_enabled()


@handles(torch_private.set_grad_enabled)
def set_grad_enabled(vm: Interpreter, enabled: bool) -> None:
    vm.modes.set_grad_enabled(enabled)


@handles(torch.is_inference_mode_enabled)
def is_inference_mode_enabled(vm: Interpreter) -> bool:
    return vm.modes.inference


@handles_each(*AUTOCAST_FUNCTIONS)
def autocast(function: Any, vm: Interpreter, *args: Any) -> Any:
    return natively(vm.modes.call_autocast, function, *by_value(vm, args))


@handles_each(*torch_private.TORCH_FUNCTION_TESTS)
def has_torch_function(test: Any, vm: Interpreter, *args: Any) -> bool:
    for value in protocols.all_items(vm, args[0]) if test is torch_private.TORCH_FUNCTION_TESTS[0] else args:
        if is_tensor_subclass(type(value)):
            raise UsesSubclass(type(value))
        if not isinstance(value, torch.Tensor) and vm.classes.lookup(type(value), "__torch_function__") is not MISSING:
            raise Unsupported(f"a `{type(value).__name__}` overrides PyTorch's functions")
    return False


@handles(torch_private.OpOverload.__call__, torch_private.OpOverloadPacket.__call__)
def call_operator(vm: Interpreter, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tensors.call_operator(vm, vm.heap.pin(op), *args, **kwargs)


@handles(*torch_private.OPERATOR_RESOLVERS)
def resolve_operator(vm: Interpreter, namespace: Any, name: str) -> Any:
    """`torch.ops` makes its members on first use, and keeps them."""
    found = vm.heap.query(hasattr, namespace, name)
    return vm.heap.query(getattr, namespace, name) if found else attributes.absent(vm, namespace, name)


@handles(torch.backends.mha.get_fastpath_enabled)
def has_fast_path(vm: Interpreter) -> Any:
    """A layer's fast path is one op that only PyTorch can run. The encoder's stays, as it also zeroes the padding."""
    return MISSING if vm.frame and vm.frame.code is torch.nn.TransformerEncoder.forward.__code__ else False


# Nearly half of a model's instructions are these two methods. The short cuts read and guard the same things.


@handles(torch.nn.Module.__getattr__)
def module_member(vm: Interpreter, module: Any, name: str) -> Any:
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
def call_module(vm: Interpreter, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    body_name, body = torch_private.MODULE_CALL_BODY
    if vm.heap.pin(vm.classes.lookup(type(module), body_name)) is not body:
        return MISSING
    namespace, shared = attributes.instance_dict(vm, module), vm.heap.constant(torch_private.MODULE_GLOBALS)
    if any(vm.shadows.get(namespace, name) is not MISSING for name in (body_name, torch_private.MODULE_COMPILED_CALL)):
        return MISSING
    for owner, tables in ((namespace, torch_private.MODULE_HOOK_TABLES), (shared, torch_private.GLOBAL_HOOK_TABLES)):
        if not vm.shadows.all_empty(owner, tables):
            return MISSING
    return TailCall(attributes.get_attribute(vm, module, "forward"), args, kwargs)
