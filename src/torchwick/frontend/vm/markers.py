"""What the functions with which a program steers its own capture mean, both ours and PyTorch's."""

from __future__ import annotations

import enum
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend import steering
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.library import flex
from torchwick.frontend.objects import attributes, numbers, polyfills, tensors
from torchwick.frontend.objects.plain import snapshot
from torchwick.frontend.values import MISSING, ExemptBreak, Raised, name_of
from torchwick.frontend.vm.interface import CallRunner
from torchwick.host import torch_private
from torchwick.ir.graph import leaves


class Role(enum.Enum):
    BREAK = "the program asks for a break"
    DISABLE = "the program calls a function that is marked as disabled"
    SCAN = "PyTorch's `associative_scan` calls its own compiler, so ours stands in for it"
    FLEX = "PyTorch's operator for `flex_attention` is meant for its own compiler"
    IGNORE = "PyTorch's markers inside its optimizers and `checkpoint` are meant for its own compiler"
    SKIP = "it only tells PyTorch's compiler of a new module, or of a size that is static"


# By file and name, since PyTorch's are not loaded until a program uses them.
_ROLES = {
    (steering.__file__, steering.graph_break.__qualname__): Role.BREAK,
    (steering.__file__, "disable.<locals>.disabled"): Role.DISABLE,
    torch_private.BREAK_MARKER: Role.BREAK,
    torch_private.DISABLE_MARKER: Role.DISABLE,
    **dict.fromkeys(torch_private.MODULE_TAGGERS, Role.SKIP),
    torch_private.STATIC_MARKER: Role.SKIP,
    torch_private.FLEX_ATTENTION: Role.FLEX,
    torch_private.ASSOCIATIVE_SCAN: Role.SCAN,
    torch_private.INTERNAL_DISABLE_MARKER: Role.IGNORE,
    torch_private.DYNAMO_WRAPPER: Role.IGNORE,  # what `torch.compile` was given becomes part of this capture
}


def _carry_on(*args: Any, **kwargs: Any) -> None:
    pass


def _is_of_optimizer(code: types.CodeType) -> bool:
    return code.co_filename.startswith(torch_private.OPTIMIZERS_FOLDER)


def role_of(code: types.CodeType) -> Role | None:
    return _ROLES.get((code.co_filename, code.co_qualname))


def target(vm: CallRunner, marker: types.FunctionType, role: Role) -> Any:
    """What to call in the marker's place."""
    if role is Role.SCAN:
        return vm.heap.constant(polyfills.associative_scan)
    if role is Role.FLEX:
        return vm.heap.constant(flex.flex_attention)
    if role is Role.SKIP or (role is Role.BREAK and vm.frame and _is_of_optimizer(vm.frame.code)):
        return vm.heap.constant(_carry_on)
    # Once PyTorch's compiler has run, parts of the optimizers are marked as disabled too.
    if role is Role.DISABLE and _is_of_optimizer(getattr(inspect.unwrap(marker), "__code__", marker.__code__)):
        vm.heap.pin(marker)
    elif role is not Role.IGNORE:
        raise Unsupported(role.value, "Remove the marker.")
    return attributes.get_attribute(vm, marker, "__wrapped__")


# `assume_constant_result`


def constant_result(vm: CallRunner, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It runs for real, once for each capture. Only its arguments are guarded. MISSING if it cannot."""
    try:
        args, kwargs = _for_real_call(vm, (args, kwargs))
    except Unsupported:
        return MISSING
    vm.heap.tie_to_process("a result that is assumed constant")
    results = vm.plan.findings.constant_results
    function = vm.heap.pin(function)
    if vm.constant_calls == len(results):
        try:
            if any(True for _ in leaves(FakeTensor, (args, kwargs))):
                args, kwargs = vm.hints.example(lambda *args, **kwargs: (args, kwargs), args, kwargs)
            with vm.modes.as_the_program_set_them():
                results.append(function(*args, **kwargs))
        except Exception as error:
            raise ExemptBreak(f"`{name_of(function)}` raised {type(error).__name__}", "") from error
    result = results[vm.constant_calls]
    vm.constant_calls += 1
    return vm.heap.adopt_constant(result, f"{name_of(function)}()")


def _for_real_call(vm: CallRunner, arguments: Any, fixes_numbers: bool = True) -> Any:
    def leaf(value: Any) -> Any:
        if numbers.is_dynamic(value):
            return numbers.fixed(value) if fixes_numbers else value
        if type(value) is not FakeTensor and not vm.heap.tracked(value):
            raise Unsupported(f"a marked function is given a `{type(value).__name__}` that was made during the call")
        return value if type(value) is FakeTensor else vm.heap.pin(value)

    return snapshot(vm, arguments, leaf)


# `allow_in_graph`


def is_allowed_in_graph(function: Any) -> bool:
    return torch_private.is_allowed_in_graph(function) and not issubclass(type(function), type)


def call_allowed(vm: CallRunner, function: Any, args: Any, kwargs: Any, interpret: Callable[[], Any]) -> Any:
    """It is interpreted like any other. If that fails, it runs whole on fakes, and if that fails too it has a break."""
    runs_whole = vm.plan.findings.runs_whole
    if runs_whole.get(id(function)) is False:
        return interpret()
    try:
        return _run_on_fakes(vm, function, args, kwargs) if id(function) in runs_whole else interpret()
    except (Unsupported, Raised) as failure:
        if isinstance(failure, ExemptBreak | Raised) and id(function) not in runs_whole:
            raise
    runs_whole[id(function)] = id(function) not in runs_whole
    raise Retry


def _run_on_fakes(vm: CallRunner, function: Any, args: Any, kwargs: Any) -> Any:
    """Nothing that it reads is guarded but its arguments, as the marker promises."""
    vm.heap.tie_to_process("a function that is run whole")
    args, kwargs = _for_real_call(vm, (args, kwargs), fixes_numbers=False)
    result = tensors.recorded(vm, vm.heap.pin(function), *args, **kwargs)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in vm.tracing.graph.constants.values()):
        raise Unsupported(f"`{name_of(function)}` uses a tensor that needs gradients, and that is no argument")
    return _for_real_call(vm, result, fixes_numbers=False)
