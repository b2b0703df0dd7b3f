"""Every private PyTorch name that torchwick touches, so that a new PyTorch release needs changes here alone.

Each is found through `compatibility.py`, which says what happens when it is gone. Whatever a public name leads to is
reached that way instead.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint

from torchwick.host import compatibility, libraries, remaking
from torchwick.host.compatibility import ABSENT, Feature, find, find_all

CAPTURE = Feature.CAPTURE
SOME_STEPS = Feature.SOME_STEPS
SPEED = Feature.SPEED

with contextlib.suppress(ImportError):
    importlib.import_module("torch.utils._device")  # the only one that `import torch` leaves out


def _reader(path: str, sample: Any, feature: Feature, substitute: Any = ABSENT) -> Any:
    """A function that reads an attribute from objects like the sample."""
    if compatibility.resolve(path, sample) is ABSENT:
        return find(path, feature, substitute, root=sample)
    return operator.attrgetter(path.partition(".")[2])


def _variable(path: str, feature: Feature, substitute: Any) -> tuple[dict[str, Any], str]:
    """The namespace and the name of a global that PyTorch assigns to."""
    module, _, name = path.rpartition(".")
    if compatibility.resolve(path) is ABSENT:
        return {name: find(path, feature, substitute)}, name
    return vars(compatibility.resolve(module)), name


def _never(*args: Any) -> bool:
    return False


def _nothing(*args: Any) -> None:
    return None


_TREE_FUNCTIONS = ("tree_flatten", "tree_unflatten", "tree_leaves", "tree_map", "tree_is_leaf")
pytree: Any = types.SimpleNamespace(
    **{name: find(f"torch.utils._pytree.{name}", SOME_STEPS) for name in _TREE_FUNCTIONS}
)


# Ops

_SAMPLE_OP = torch.ops.aten.add.Tensor
if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
else:
    OpOverload, OpOverloadPacket = type(_SAMPLE_OP), type(_SAMPLE_OP.overloadpacket)


class _AtenOps:
    """`torch.ops.aten`, with a placeholder for a private op that is gone, so that our tables can still name it."""

    def __getattr__(self, name: str) -> Any:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("torchwick.")  # tools probe for anything
        is_private = is_ours and name.startswith("_")
        packet = find(f"aten.{name}", SOME_STEPS, root=torch.ops.aten) if is_private else getattr(torch.ops.aten, name)
        setattr(self, name, packet)
        return packet


aten: Any = _AtenOps()

schema: Callable[[Any], Any] = _reader("OpOverload._schema", _SAMPLE_OP, CAPTURE)
_native_callable = _reader("OpOverload._op", _SAMPLE_OP, SPEED, lambda op: op)
_caller_by_key = _reader("OpOverload._op_dk", _SAMPLE_OP, CAPTURE)
_packet_name = _reader("OpOverloadPacket._qualified_op_name", _SAMPLE_OP.overloadpacket, CAPTURE)
_has_kernel = find("torch._C._dispatch_has_kernel_for_dispatch_key", CAPTURE)
_COMPOSITE_KEY = find("torch._C.DispatchKey.CompositeImplicitAutograd", CAPTURE)
_META_KEY = find("torch._C.DispatchKey.Meta", CAPTURE)


def fast_callable(op: Any) -> Any:
    """An op without its Python wrapper."""
    return remaking.made_by(_native_callable(op), fast_callable, op) if isinstance(op, OpOverload) else op


def is_composite(op: Any) -> bool:
    """Whether PyTorch defines the op only in terms of other ops."""
    return bool(_has_kernel(op.name(), "CompositeImplicitAutograd") and not _has_kernel(op.name(), "CPU"))


def call_composite(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs the C++ definition of a composite op, bypassing Python decompositions, which would load sympy."""
    return _caller_by_key(op)(_COMPOSITE_KEY, *args, **kwargs)


def has_meta_kernel(op: Any) -> bool:
    return bool(_has_kernel(op.name(), "Meta"))


def call_meta_kernel(op: Any, args: Any, kwargs: Any) -> Any:
    """Also for an op that has no tensor to dispatch on."""
    return _caller_by_key(op)(_META_KEY, *args, **kwargs)


def qualified_name(op: Any) -> str:
    """Such as "aten::add" for an op or any of its overloads, and empty for any other callable."""
    packet = op.overloadpacket if isinstance(op, OpOverload) else op
    return str(_packet_name(packet)) if isinstance(packet, OpOverloadPacket) else ""


def is_collective(op: Any) -> bool:
    """For any callable."""
    return qualified_name(op).lstrip("_").startswith(("c10d", "dtensor", "symm_mem"))


# Tensors

TensorBase: type = torch.Tensor.__mro__[-2]


def _bit_setter(path: str) -> Callable[[torch.Tensor, bool], None]:
    """It is only given new tensors, whose bits are clear."""
    set_bit = find(path, SOME_STEPS)
    return lambda tensor, value: set_bit(tensor, value) if value else None


make_wrapper_subclass: Callable[..., Any] = find("torch.Tensor._make_wrapper_subclass", CAPTURE)
disabled_torch_function: Any = find("torch._C._disabled_torch_function_impl", CAPTURE)
set_conj, set_neg = _bit_setter("torch._C._set_conj"), _bit_setter("torch._C._set_neg")
increment_versions: Callable[[Any], None] = find("torch._C._increment_version", Feature.NATIVE_CODE)
read_only_address: Callable[[torch.Tensor], int] = find("torch.Tensor.const_data_ptr", SPEED, torch.Tensor.data_ptr)
share_storage: Callable[[torch.Tensor, torch.Tensor], None] = find("torch._functionalize_unsafe_set", Feature.TOOLKIT)
swap_contents: Callable[[torch.Tensor, torch.Tensor], None] = find("torch._C._swap_tensor_impl", Feature.TOOLKIT)
dispatch_keys: Callable[[torch.Tensor], Any] = find("torch._C._dispatch_keys", CAPTURE, _nothing)
address_of: Callable[[torch.Tensor], int] = _reader("Tensor._cdata", torch.Tensor, SPEED)  # of its C++ object
_storage_use_count = find("torch._C._storage_Use_Count", SPEED, None)
_storage_address = _reader("UntypedStorage._cdata", torch.UntypedStorage, SPEED, None)
base_of: Callable[[torch.Tensor], torch.Tensor | None] = _reader("Tensor._base", torch.Tensor, CAPTURE)
_version = _reader("Tensor._version", torch.Tensor, CAPTURE)
_is_functional = find("torch._is_functional_tensor", CAPTURE)
_is_zero = find("torch.Tensor._is_zerotensor", CAPTURE)


def has_its_storage_alone(tensor: torch.Tensor) -> bool:
    """False where that cannot be known. The storage's Python object is the other user."""
    storage = tensor.untyped_storage()
    return bool(_storage_use_count and _storage_address and _storage_use_count(_storage_address(storage)) == 2)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else _version(tensor)


def quantized_tensor(codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor) -> Any:
    """With one scale, or one for each row."""
    if scales.ndim:
        return aten._make_per_channel_quantized_tensor(codes, scales, zero_points, 0)
    return aten._make_per_tensor_quantized_tensor(codes, scales.item(), zero_points.item())


def mark_as_parameter(tensor: torch.Tensor) -> None:
    tensor._is_param = True


def is_nested(tensor: torch.Tensor) -> bool:
    """Asks no subclass."""
    with functions_disabled():
        return tensor.is_nested


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether a plain `Tensor` object stands for something other than its memory."""
    return bool(_is_transformed(tensor) or _is_functional(tensor) or _is_zero(tensor))


# The C interface

C_EMPTY_STRIDED, C_RELEASE = "aoti_torch_empty_strided", "aoti_torch_delete_tensor_object"
C_WRAP = (
    "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z"
    if sys.platform == "win32"
    else "_Z16THPVariable_WrapRKN2at10TensorBaseE"
)
C_ALLOCATION = C_EMPTY_STRIDED, C_WRAP, C_RELEASE


@functools.cache
def c_dtype(dtype: torch.dtype) -> int | None:
    code = getattr(libraries.pytorch(), str(dtype).replace("torch.", "aoti_torch_dtype_"), None)
    return None if code is None else int(code())


# Modes

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


def _autocasting_devices() -> list[str]:
    return list(filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES))


@contextlib.contextmanager
def _each_autocast_disabled() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in _autocasting_devices():
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


autocast_disabled: Callable[[], Any] = find("torch._C._DisableAutocast", SPEED, _each_autocast_disabled)
any_autocast_enabled: Callable[[], bool] = find(
    "torch._C._is_any_autocast_enabled", SPEED, lambda: bool(_autocasting_devices())
)
set_grad_enabled: Callable[[bool], None] = find("torch._C._set_grad_enabled", CAPTURE)
dispatch_disabled: Callable[[], Any] = find("torch._C._DisableTorchDispatch", CAPTURE)
functions_disabled: Callable[[], Any] = find("torch._C.DisableTorchFunction", CAPTURE)
overrides_disabled: Callable[[], Any] = find("torch._C.DisableTorchFunctionSubclass", CAPTURE)
overrides_enabled: Callable[[], bool] = find("torch._C._is_torch_function_enabled", SOME_STEPS)
OVERRIDE_SWITCHES: list[Any] = [each for each in (functions_disabled, overrides_disabled) if isinstance(each, type)]
ALIASING_CORRECTORS = find_all(SOME_STEPS, "torch.utils._python_dispatch.return_and_correct_aliasing")
below_autograd: Callable[[], Any] = find("torch._C._AutoDispatchBelowAutograd", SOME_STEPS)
profiled: Callable[[str], Any] = find(
    "torch._C._profiler._RecordFunctionFast", Feature.PROFILING, contextlib.nullcontext
)
PROFILER_STATE, IS_PROFILING = _variable("torch.autograd.profiler._is_profiler_enabled", Feature.PROFILING, False)

# Each call asks these before it finds out that nothing can be captured, so they need substitutes.
_mode_count = find("torch._C._len_torch_dispatch_stack", CAPTURE, lambda: 0)
_has_function_mode = find("torch._C._is_torch_function_mode_enabled", CAPTURE, _never)
_is_tracing = find("torch._C._is_tracing", CAPTURE, _never)
transforms_active: Callable[[], bool] = find("torch._C._are_functorch_transforms_active", CAPTURE, _never)
_FORWARD_AD, _LEVEL = _variable("torch.autograd.forward_ad._current_level", CAPTURE, -1)

_push_mode = find("torch._C._push_on_torch_dispatch_stack", CAPTURE)
_pop_mode = find("torch._C._pop_torch_dispatch_stack", CAPTURE)
_mode_at = find("torch._C._get_dispatch_stack_at", CAPTURE)
_excluding_key = find("torch._C._SetExcludeDispatchKeyGuard", SOME_STEPS)
_AUTOGRAD_KEY = find("torch._C.DispatchKey.AutogradFunctionality", CAPTURE)
_VIEW_KEY = find("torch._C.DispatchKey.ADInplaceOrView", CAPTURE)
_DEVICES, _CURRENT_DEVICE = _variable("torch.utils._device.CURRENT_DEVICE", Feature.TOOLKIT, None)
device_constructors: Callable[[], Any] = find("torch.utils._device._device_constructors", Feature.TOOLKIT)

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = find("torch.utils._python_dispatch.TorchDispatchMode", CAPTURE, object)


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not load Dynamo, and that leaves the process-wide mode flags alone."""

    def __init__(self) -> None:
        pass

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        compatibility.require(CAPTURE)
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode(None)


def dispatch_modes() -> list[Any]:
    """This thread's, innermost first."""
    return [_mode_at(place) for place in reversed(range(_mode_count()))]


@contextlib.contextmanager
def modes_set_aside(count: int | None = None) -> Iterator[None]:
    """Takes the innermost dispatch modes off this thread's stack for a while; all of them by default."""
    taken = [_pop_mode(getattr(mode, "_mode_key", None)) for mode in dispatch_modes()[:count]]
    try:
        yield
    finally:
        for mode in reversed(taken):
            _push_mode(mode)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """For running a whole graph from inside a dispatch mode."""
    with _excluding_key(_AUTOGRAD_KEY, False), _excluding_key(_VIEW_KEY, False):
        yield


def is_intercepted() -> bool:
    """Whether a mode, transform or tracer is watching this thread's ops, and so must see each one."""
    return bool(
        _mode_count() or _has_function_mode() or transforms_active() or _is_tracing() or _FORWARD_AD[_LEVEL] >= 0
    )


def is_only_transformed() -> bool:
    """Whether all that watches this thread's ops is `torch.func`, or forward-mode autograd."""
    return not (_mode_count() or _has_function_mode() or _is_tracing())


def default_device_for(function: Any) -> torch.device | None:
    """The device that `with torch.device(...)` will give to a factory function."""
    device: torch.device | None = _DEVICES[_CURRENT_DEVICE]
    return device if device is not None and function in device_constructors() else None


# torch.func

_is_transformed = find("torch._C._functorch.is_functorch_wrapped_tensor", Feature.TRANSFORMS, _never)
_unwrap = find("torch._C._functorch.get_unwrapped", Feature.TRANSFORMS)
_pop_transform = find("torch._C._functorch.pop_dynamic_layer_stack", Feature.TRANSFORMS)
_push_transform = find("torch._C._functorch.push_dynamic_layer_stack", Feature.TRANSFORMS)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What lies under all the wrappers of `torch.func`."""
    while _is_transformed(tensor):
        tensor = _unwrap(tensor)
    return tensor


@contextlib.contextmanager
def transforms_set_aside() -> Iterator[None]:
    taken = []
    while transforms_active():
        compatibility.require(Feature.TRANSFORMS)
        taken.append(_pop_transform())
    try:
        yield
    finally:
        for layer in reversed(taken):
            _push_transform(layer)


# Autograd


def _refuses_to_disable_hooks(*args: Any) -> bool | None:
    """The public way to learn that there are hooks for saved tensors. It cannot say which."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return True


_top_hooks = find(
    "torch._C._autograd._top_saved_tensors_default_hooks", Feature.SAVING_HOOKS, _refuses_to_disable_hooks
)
_pop_hooks = find("torch._C._autograd._pop_saved_tensors_default_hooks", Feature.SAVING_HOOKS)
_push_hooks = find("torch._C._autograd._push_saved_tensors_default_hooks", Feature.SAVING_HOOKS)
RecomputedEnough: type[Exception] = find(
    "torch.utils.checkpoint._StopRecomputationError", Feature.SAVING_HOOKS, type("NeverRaised", (Exception,), {})
)
backward_keeps_graph: Callable[[], bool] = find(
    "torch._C._autograd._get_current_graph_task_keep_graph", SPEED, lambda: True
)
_run_backward = find("torch.autograd.Variable._execution_engine.run_backward", SPEED, None)
# No `inputs` limit the running pass.
is_full_backward: Callable[[], bool] = find("torch.autograd._is_checkpoint_valid", Feature.NATIVE_BACKWARD)
_will_run = find("torch._C._will_engine_execute_node", Feature.NATIVE_BACKWARD)
find("torch._C._functions.MulBackward0._raw_saved_self", Feature.NATIVE_BACKWARD)


def has_saving_hooks() -> bool:
    """Whether `checkpoint`, `save_on_cpu` or the like is handed each tensor that autograd saves."""
    return _top_hooks(True) is not None


@contextlib.contextmanager
def saving_hooks_set_aside() -> Iterator[None]:
    taken = []
    while hooks := _top_hooks(True):
        compatibility.require(Feature.SAVING_HOOKS)
        taken.append(hooks)
        _pop_hooks()
    try:
        yield
    finally:
        for hooks in reversed(taken):
            _push_hooks(*hooks)


def gradients(outputs: Any, grads: Any, inputs: Any, create_graph: bool, keep_graph: bool = False) -> tuple[Any, ...]:
    """`torch.autograd.grad`, without its checks, which load sympy. An unused input gets None."""
    keep_graph = keep_graph or create_graph
    if _run_backward is None:
        return tuple(torch.autograd.grad(outputs, inputs, grads, keep_graph, create_graph, allow_unused=True))
    return tuple(_run_backward(outputs, grads, keep_graph, create_graph, inputs, True, False))


_set_creation_meta = find("torch._C._autograd._set_creation_meta", SPEED, _nothing)
_ORDINARY_VIEW = find("torch._C._autograd.CreationMeta.DEFAULT", SPEED, None)


def as_if_taken_with_gradients(view: torch.Tensor) -> None:
    """Autograd refuses to track a write to a view that was taken with gradients off."""
    if _ORDINARY_VIEW is not None and not view.requires_grad and base_of(view) is not None:
        _set_creation_meta(view, _ORDINARY_VIEW)


def will_run(node: Any) -> bool:
    """Whether the running backward pass goes to this node of autograd's, or takes the gradient that arrives there."""
    try:
        return bool(_will_run(node))
    except RuntimeError:  # it refuses to answer for a leaf whose gradient `autograd.grad` takes
        return True


@functools.cache
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_slots(node: Any) -> list[Any]:
    """The `SavedTensor`s of a node of autograd's. Each has `unpack()`, and `data`, which is None if it is empty."""
    kind: Any = type(node)
    fields = [getattr(node, name) for name in _saved_fields(kind)]
    return [slot for field in fields for slot in (field if isinstance(field, tuple | list) else [field])]


# Composites

native_stft: Any = find("torch._VF.stft", SPEED)
SEQUENCE_PACKERS = find("torch._pack_padded_sequence", SPEED), find("torch._pad_packed_sequence", SPEED)


# Custom functions and ops

native_apply: Any = [vars(cls)["apply"] for cls in torch.autograd.Function.__mro__ if "apply" in vars(cls)][-1]
# Where a custom function finds the native `apply`. From PyTorch 2.14 `Function` has it itself.
has_native_apply = vars(torch.autograd.Function).get("apply") is native_apply
FunctionBase: Any = torch.autograd.Function if has_native_apply else torch.autograd.Function.__base__
FunctionContext: Any = find("torch.autograd.function.BackwardCFunction", Feature.TOOLKIT)
_OP_AUTOGRAD: str = find("torch._library.autograd.__file__", Feature.CUSTOM_OPS, "<none>")


def function_of(context: Any) -> Any:
    """None if PyTorch does not say."""
    return getattr(context, "_forward_cls", None)


def is_autograd_of_op(function: Any) -> bool:
    """Whether `torch.library` made this `autograd.Function`."""
    return getattr(getattr(function.forward, "__code__", None), "co_filename", "") == _OP_AUTOGRAD


def is_inside_own_autograd(op: Any) -> bool:
    """Whether gradients are off only because such a function is running its op."""
    if getattr(op, "namespace", "aten") == "aten":
        return False
    compatibility.require(Feature.CUSTOM_OPS)
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_filename != _OP_AUTOGRAD:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "forward" and frame.f_locals.get("op") is op


# Modules

_SAMPLE_MODULE = torch.nn.Module()


def _module_attributes(feature: Feature, *names: str) -> tuple[str, ...]:
    """Those that a module has."""
    return tuple(name for name in names if find(f"Module.{name}", feature, False, root=_SAMPLE_MODULE) is not False)


transient_buffer_names: Callable[[torch.nn.Module], set[str]] = _reader(
    "Module._non_persistent_buffers_set", _SAMPLE_MODULE, Feature.EXPORT
)
MODULE_MEMBER_TABLES = _module_attributes(CAPTURE, "_parameters", "_buffers", "_modules")
MODULE_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOK_TABLES = tuple(f"_global{name}" for name in MODULE_HOOK_TABLES)
MODULE_GLOBALS: dict[str, Any] = vars(torch.nn.modules.module)
MODULE_COMPILED_CALL = "_compiled_call_impl"
MODULE_CALL_BODY: tuple[str, Any] = "_call_impl", find("torch.nn.Module._call_impl", SPEED)

_call_state = (
    *_module_attributes(SPEED, *MODULE_HOOK_TABLES),
    *find_all(SPEED, *(f"torch.nn.modules.module.{name}" for name in GLOBAL_HOOK_TABLES)),
    *_module_attributes(SPEED, MODULE_COMPILED_CALL, MODULE_CALL_BODY[0]),
)
# The interpreter's short cut for this call would miss the hooks in a table that has moved.
MODULE_CALL: Any = torch.nn.Module.__call__ if len(_call_state) == 2 * len(MODULE_HOOK_TABLES) + 2 else object()


# Dynamo, which is loaded only if the program uses it

_set_strategy = find("torch._C._dynamo.eval_frame.set_code_exec_strategy", Feature.DYNAMO)
_Strategy = find("torch._C._dynamo.eval_frame._FrameExecStrategy", Feature.DYNAMO)
_SKIP = find("torch._C._dynamo.eval_frame._FrameAction.SKIP", Feature.DYNAMO)


def hidden_from_dynamo(function: Any) -> None:
    """Under `torch.compile`, neither it nor anything that it calls is traced. Unlike `disable`, this loads nothing."""
    with contextlib.suppress(compatibility.Unavailable, TypeError):
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    function._torchdynamo_disable = True  # or else it would be traced as a part of its caller


def is_allowed_in_graph(function: Any) -> bool:
    """Only Dynamo can have marked it, so nothing is marked until that is loaded."""
    marked = getattr(sys.modules.get("torch._dynamo.trace_rules"), "_allowed_callable_ids", None)
    return marked is not None and id(function) in marked


def has_constant_result(function: Any) -> bool:
    """Whether it is marked with `torch.compiler.assume_constant_result`."""
    return getattr(function, "_dynamo_marked_constant", False) is True


def dynamos_backends() -> dict[int, Any] | None:
    """Those whose `reset` is called, once, by `torch.compiler.reset`. None until Dynamo's import has got that far."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", None)
    return backends if isinstance(backends, dict) else None


def pytorchs_stance_setting() -> Any:
    """What `torch.compiler.set_stance` has set, with the fields `stance` and `backend`. None if it was never called."""
    setting = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return setting if setting is not None and hasattr(setting, "stance") and hasattr(setting, "backend") else None


# What the bytecode interpreter must recognise. A call of something that it does not is a break.

_SAMPLE_OPERATORS: tuple[Any, ...] = (torch.nn.functional.linear, torch.linalg.norm, torch.fft.fft, torch.special.erf)
OPERATOR_NAMESPACES = (
    *find_all(CAPTURE, "torch._C._VariableFunctions"),
    *(function.__self__ for function in _SAMPLE_OPERATORS if inspect.isbuiltin(function)),
)
TORCH_FUNCTION_TESTS: tuple[Any, ...] = (
    torch.overrides.has_torch_function,
    torch.overrides.has_torch_function_unary,
    torch.overrides.has_torch_function_variadic,
)
STATE_QUERIES = (
    *(transforms_active, _has_function_mode, _is_tracing, _mode_count),
    *find_all(
        SOME_STEPS,
        "torch._C._get_cudnn_enabled",
        "torch._C._get_default_device",
        "torch._C._get_deterministic_algorithms",
        "torch._C._get_tracing_state",
        "torch._C._is_autocast_available",
        "torch._C._get_privateuse1_backend_name",
        "torch._C._len_torch_function_stack",
    ),
)
# The switches that decide which ops a composite such as attention turns into.
KERNEL_SWITCHES = find_all(
    SOME_STEPS, "torch._C._get_flash_sdp_enabled", "torch._C._get_math_sdp_enabled", "torch._C._get_mkldnn_enabled"
)
OPERATOR_RESOLVERS = tuple(cls.__getattr__ for cls in (type(torch.ops), type(torch.ops.aten), OpOverloadPacket))
PURE_FUNCTIONS = find_all(SOME_STEPS, "torch._C._infer_size", "torch._C._log_api_usage_once")

GRADIENT_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
find_all(SOME_STEPS, f"torch.Tensor.{GRADIENT_HOOKS}", f"torch.Tensor.{ACCUMULATION_HOOKS}")

_FOLDER = os.path.dirname(torch.__file__)
OPTIMIZERS_FOLDER = os.path.join(_FOLDER, "optim", "")
OPTIMIZER_READS_NUMBER: Any = find("torch.optim.optimizer._get_value", SOME_STEPS)
SGD_GATHERS: Any = find("torch.optim.SGD._init_group", SPEED, None)
# Of those whose first state follows from a weight's type and a group's switches. AdamW has Adam's.
OPTIMIZERS_GATHER = find_all(
    SPEED,
    *(f"torch.optim.{name}._init_group" for name in ("Adam", "Adamax", "NAdam", "RAdam", "Adadelta", "RMSprop", "SGD")),
)
FUSED_ADAM: Any = find("torch._fused_adam_", SOME_STEPS)
FUSED_ADAMW: Any = find("torch._fused_adamw_", SOME_STEPS)
FUSED_SGD: Any = find("torch._fused_sgd_", SOME_STEPS)
GROUPS_TENSORS: Any = find("torch._C._group_tensors_by_device_and_dtype", SOME_STEPS)
DATA_PARALLEL_STAGES = find_all(
    SOME_STEPS,
    "torch.nn.parallel.DistributedDataParallel._pre_forward",
    "torch.nn.parallel.DistributedDataParallel._post_forward",
)

# Each is a module, and the names that one of its functions has had.
_late_functions: list[tuple[str, tuple[str, ...]]] = []


def _markers(module: str, *qualified_names: str) -> list[tuple[str, str]]:
    """The file and the name of a function's code, by which it is known without loading its module."""
    _late_functions.append((module, qualified_names))
    return [(os.path.join(_FOLDER, *module.split(".")[1:]) + ".py", name) for name in qualified_names]


(BREAK_MARKER,) = _markers("torch._dynamo.decorators", "graph_break")
(DISABLE_MARKER,) = _markers("torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn")
(DYNAMO_WRAPPER,) = _markers("torch._dynamo.eval_frame", "_TorchDynamoContext.__call__.<locals>.compile_wrapper")
MODULE_TAGGERS = _markers("torch._dynamo.mutation_guard", "GenerationTracker.tag", "_GenerationTracker.tag")
(STATIC_MARKER,) = _markers("torch._dynamo.decorators", "mark_static")
(FLEX_ATTENTION,) = _markers("torch._higher_order_ops.flex_attention", "FlexAttentionHOP.__call__")
(ASSOCIATIVE_SCAN,) = _markers("torch._higher_order_ops.associative_scan", "associative_scan")
(INTERNAL_DISABLE_MARKER,) = _markers("torch._compile", "_disable_dynamo.<locals>.inner")

_LATE_VARIABLES = {
    "torch._dynamo.eval_frame": ("_stance.stance", "_stance.backend", "cached_backends"),
    "torch._dynamo.trace_rules": ("_allowed_callable_ids",),
}


def _defines(module: str, qualified_name: str) -> bool:
    outer = compatibility.resolve(f"{module}.{qualified_name.partition('.<locals>')[0]}")
    code = getattr(inspect.unwrap(outer), "__code__", None)
    codes = (code, *code.co_consts) if code else ()
    return any(getattr(found, "co_qualname", None) == qualified_name for found in codes)


def _is_loaded(module: str) -> bool:
    """Not while it is being imported, by this thread or another."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def check_before_capture() -> None:
    """Warns of all that has been found missing, and raises `Unavailable` if nothing can be captured."""
    for module, names in _late_functions:
        if _is_loaded(module) and not any(_defines(module, name) for name in names):
            compatibility.note_missing(f"{module}.{names[-1]}", SOME_STEPS)
    for module, names in _LATE_VARIABLES.items():
        if _is_loaded(module):
            find_all(Feature.DYNAMO, *(f"{module}.{name}" for name in names))
    compatibility.warn_of_losses()
    compatibility.require(CAPTURE)
