"""Every private PyTorch name that torchwick touches, so that a new PyTorch release needs changes here alone."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device
import torch.utils._python_dispatch
import torch.utils._pytree
import torch.utils.checkpoint

_C: Any = torch._C
_module: Any = torch.nn.modules.module

pytree: Any = torch.utils._pytree
native_apply: Any = vars(_C._FunctionBase)["apply"]
# Where a custom function finds the native `apply`. From PyTorch 2.14 `Function` has it itself.
has_native_apply = vars(torch.autograd.Function)["apply"] is native_apply
FunctionBase: Any = torch.autograd.Function if has_native_apply else torch.autograd.function._SingleLevelFunction
FunctionContext: Any = torch.autograd.function.BackwardCFunction
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
RecomputedEnough = torch.utils.checkpoint._StopRecomputationError
TensorBase: type = _C.TensorBase
EXTENSION_PATH: str = _C.__file__

make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
disabled_torch_function: Any = _C._disabled_torch_function_impl
dispatch_disabled: Callable[[], Any] = _C._DisableTorchDispatch
autocast_disabled: Callable[[], Any] = _C._DisableAutocast
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
set_conj: Callable[[torch.Tensor, bool], None] = _C._set_conj
set_neg: Callable[[torch.Tensor, bool], None] = _C._set_neg
increment_versions: Callable[[Any], None] = _C._increment_version
read_only_address: Callable[[torch.Tensor], int] = _C.TensorBase.const_data_ptr
below_autograd: Callable[[], Any] = _C._AutoDispatchBelowAutograd
functions_disabled: Callable[[], Any] = _C.DisableTorchFunction
parse_to: Callable[..., tuple[Any, ...]] = _C._nn._parse_to
share_storage: Callable[[torch.Tensor, torch.Tensor], None] = torch._functionalize_unsafe_set
swap_contents: Callable[[torch.Tensor, torch.Tensor], None] = _C._swap_tensor_impl
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
dispatch_keys: Callable[[torch.Tensor], Any] = _C._dispatch_keys
profiled: Callable[[str], Any] = _C._profiler._RecordFunctionFast
PROFILER_STATE, IS_PROFILING = vars(torch.autograd.profiler), "_is_profiler_enabled"


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """A dispatch mode that does not load Dynamo, and that leaves the process-wide mode flags alone."""

    def __init__(self) -> None:
        pass

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _C._pop_torch_dispatch_stack(None)


def dispatch_modes() -> list[Any]:
    """This thread's, innermost first."""
    return [_C._get_dispatch_stack_at(place) for place in reversed(range(_C._len_torch_dispatch_stack()))]


@contextlib.contextmanager
def modes_set_aside(count: int | None = None) -> Iterator[None]:
    """Takes the innermost dispatch modes off this thread's stack for a while; all of them by default."""
    taken = [_C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None)) for mode in dispatch_modes()[:count]]
    try:
        yield
    finally:
        for mode in reversed(taken):
            _C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """For running a whole graph from inside a dispatch mode."""
    guard, keys = _C._SetExcludeDispatchKeyGuard, _C.DispatchKey
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False):
        yield


def has_saving_hooks() -> bool:
    """Whether `checkpoint`, `save_on_cpu` or the like is handed each tensor that autograd saves."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def saving_hooks_set_aside() -> Iterator[None]:
    taken = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        taken.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(taken):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def gradients(outputs: Any, grads: Any, inputs: Any, create_graph: bool, keep_graph: bool = False) -> tuple[Any, ...]:
    """`torch.autograd.grad`, without its checks, which load sympy. An unused input gets None."""
    engine = torch.autograd.Variable._execution_engine
    return tuple(engine.run_backward(outputs, grads, keep_graph or create_graph, create_graph, inputs, True, False))


def saves_tensors(node: Any) -> bool:
    """For a node of autograd's."""
    return any(name.startswith("_raw_saved_") for name in dir(type(node)))


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_pytorch_compiling() -> bool:
    return torch.compiler._is_compiling_flag


def pytorchs_stance() -> str:
    """What `torch.compiler.set_stance` has set. It can only have been called if its module is loaded."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return "default" if stance is None else str(stance.stance)


# In the library at EXTENSION_PATH, and those that it loads.
C_EMPTY_STRIDED, C_RELEASE = "aoti_torch_empty_strided", "aoti_torch_delete_tensor_object"
C_WRAP = "_Z16THPVariable_WrapRKN2at10TensorBaseE"


@functools.cache
def c_dtype(dtype: torch.dtype) -> int | None:
    code = getattr(ctypes.CDLL(EXTENSION_PATH), str(dtype).replace("torch.", "aoti_torch_dtype_"), None)
    return None if code is None else int(code())


def address_of(tensor: torch.Tensor) -> int:
    """Of its C++ object."""
    return tensor._cdata


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def mark_as_parameter(tensor: torch.Tensor) -> None:
    tensor._is_param = True


def transient_buffer_names(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def default_device_for(function: Any) -> torch.device | None:
    """The device that `with torch.device(...)` will give to a factory function."""
    device: torch.device | None = torch.utils._device.CURRENT_DEVICE
    return device if device is not None and function in torch.utils._device._device_constructors() else None


def schema(op: Any) -> Any:
    return op._schema


def fast_callable(op: Any) -> Any:
    """An op without its Python wrapper."""
    return op._op if isinstance(op, OpOverload) else op


def is_composite(op: Any) -> bool:
    """Whether PyTorch defines the op only in terms of other ops."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU"))


def call_composite(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs the C++ definition of a composite op, bypassing Python decompositions, which would load sympy."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_intercepted() -> bool:
    """Whether a mode, transform or tracer is watching this thread's ops, and so must see each one."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether a plain `Tensor` object stands for something other than its memory."""
    return bool(
        _C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What lies under all the wrappers of `torch.func`."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def is_only_transformed() -> bool:
    """Whether all that watches this thread's ops is `torch.func`, or forward-mode autograd."""
    return not (_C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or _C._is_tracing())


@contextlib.contextmanager
def transforms_set_aside() -> Iterator[None]:
    taken = [_C._functorch.pop_dynamic_layer_stack() for _ in range(_C._functorch.get_dynamic_layer_stack_depth())]
    try:
        yield
    finally:
        for layer in reversed(taken):
            _C._functorch.push_dynamic_layer_stack(layer)


_OP_AUTOGRAD = os.path.join(os.path.dirname(torch.__file__), "_library", "autograd.py")


def function_of(context: Any) -> Any:
    return context._forward_cls


def is_autograd_of_op(function: Any) -> bool:
    """Whether `torch.library` made this `autograd.Function`."""
    return getattr(getattr(function.forward, "__code__", None), "co_filename", "") == _OP_AUTOGRAD


def is_inside_own_autograd(op: Any) -> bool:
    """Whether gradients are off only because such a function is running its op."""
    frame: Any = sys._getframe() if getattr(op, "namespace", "aten") != "aten" else None
    while frame is not None and frame.f_code.co_filename != _OP_AUTOGRAD:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "forward" and frame.f_locals.get("op") is op


def hidden_from_dynamo(function: Any) -> None:
    """Under `torch.compile`, neither it nor anything that it calls is traced. Unlike `disable`, this loads nothing."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # or else it would be traced as a part of its caller


def qualified_name(op: Any) -> str:
    """Such as "aten::add" for an op or any of its overloads, and empty for any other callable."""
    packet = op.overloadpacket if isinstance(op, OpOverload) else op
    return packet._qualified_op_name if isinstance(packet, OpOverloadPacket) else ""


def is_collective(op: Any) -> bool:
    """For any callable."""
    return qualified_name(op).lstrip("_").startswith(("c10d", "dtensor", "symm_mem"))


# What the bytecode interpreter must recognise.

OPERATOR_NAMESPACES: tuple[Any, ...] = (_C._VariableFunctions, _C._nn, _C._linalg, _C._fft, _C._special)
TORCH_FUNCTION_TESTS: tuple[Any, ...] = (
    _C._has_torch_function,
    _C._has_torch_function_unary,
    _C._has_torch_function_variadic,
)
STATE_QUERIES: tuple[Any, ...] = (
    _C._are_functorch_transforms_active,
    _C._get_cudnn_enabled,
    _C._get_default_device,
    _C._get_deterministic_algorithms,
    _C._get_mkldnn_enabled,
    _C._get_tracing_state,
    _C._is_autocast_available,
    _C._is_torch_function_mode_enabled,
    _C._is_tracing,
    _C._get_privateuse1_backend_name,
    _C._len_torch_function_stack,
    _C._len_torch_dispatch_stack,
)
# The switches that decide which ops a composite such as attention turns into.
KERNEL_SWITCHES: tuple[Callable[[], Any], ...] = (
    _C._get_flash_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_mkldnn_enabled,
)
OPERATOR_RESOLVERS = tuple(cls.__getattr__ for cls in (torch._ops._Ops, torch._ops._OpNamespace, OpOverloadPacket))
PURE_FUNCTIONS: tuple[Any, ...] = (_C._infer_size, _C._log_api_usage_once)

_FOLDER = os.path.dirname(torch.__file__)
BREAK_MARKER = os.path.join(_FOLDER, "_dynamo", "decorators.py"), "graph_break"
DISABLE_MARKER = os.path.join(_FOLDER, "_dynamo", "eval_frame.py"), "DisableContext.__call__.<locals>._fn"
DYNAMO_WRAPPER = DISABLE_MARKER[0], "_TorchDynamoContext.__call__.<locals>.compile_wrapper"
MODULE_TAGGER = os.path.join(_FOLDER, "_dynamo", "mutation_guard.py"), "GenerationTracker.tag"
ASSOCIATIVE_SCAN = os.path.join(_FOLDER, "_higher_order_ops", "associative_scan.py"), "associative_scan"
INTERNAL_DISABLE_MARKER = os.path.join(_FOLDER, "_compile.py"), "_disable_dynamo.<locals>.inner"

GRADIENT_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
OPTIMIZERS_FOLDER = os.path.join(_FOLDER, "optim", "")
_optimizers: Any = sys.modules["torch.optim.optimizer"]
OPTIMIZER_READS_NUMBER: Any = _optimizers._get_value
FUSED_ADAM, FUSED_ADAMW, FUSED_SGD = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
GROUPS_TENSORS: Any = _C._group_tensors_by_device_and_dtype
_data_parallel: Any = torch.nn.parallel.DistributedDataParallel
DATA_PARALLEL_STAGES = _data_parallel._pre_forward, _data_parallel._post_forward
MODULE_CALL: Any = _module.Module._wrapped_call_impl
MODULE_CALL_BODY: tuple[str, Any] = ("_call_impl", _module.Module._call_impl)
MODULE_COMPILED_CALL = "_compiled_call_impl"
MODULE_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOK_TABLES = tuple(f"_global{name}" for name in MODULE_HOOK_TABLES)
MODULE_GLOBALS: dict[str, Any] = vars(_module)
