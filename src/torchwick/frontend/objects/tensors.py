"""Calls into PyTorch. They run for real, on fakes, and the dispatch layers record what they do."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import warnings
from typing import Any, cast

import torch

from torchwick.dispatch.dispatcher import PRIVATE_READERS
from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass, require_strided
from torchwick.dispatch.literals import FROM_DATA, with_static_data
from torchwick.dispatch.watching import static_if_need_be
from torchwick.errors import BranchMismatch, Unsupported
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.plain import snapshot
from torchwick.frontend.values import Raised, UsesSubclass, name_of
from torchwick.host import torch_private
from torchwick.ir.graph import leaves
from torchwick.ir.symint import HashableSize, from_torch
from torchwick.ops import primitives

# These reach a tensor's memory, autograd graph or identity without passing the dispatcher.
_UNRECORDED = frozenset(
    """tolist numpy data_ptr const_data_ptr untyped_storage storage_offset is_set_to set_ apply_ map_ map2_ as_subclass
    detach_ is_inference is_pinned pin_memory record_stream rename_ from_numpy frombuffer
    from_file _make_subclass _make_wrapper_subclass _is_view _use_count _fix_weakref _from_blob _view_func
    _view_func_unsafe _rev_view_func_unsafe _lazy_clone _dtensor__new__ _version __delitem__""".split()  # noqa: SIM905
)
_UNRECORDED_ATTRIBUTES = frozenset(["grad_dtype", "output_nr", "retains_grad", "volatile"])
# With a tensor in place of the number, these would read its value.
_SCALED = {"addcmul": "value", "addcdiv": "value", "add": "alpha", "sub": "alpha"}
_IN_PLACE_METHODS = (
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__idiv__",
    "__itruediv__",
    "__ifloordiv__",
    "__imod__",
)
_DIFFERENTIABLE_WRITE = "an argument is changed in place by an op that needs gradients", "Change a clone of it."


@functools.cache
def _operator_ids() -> dict[int, Any]:
    found = [
        getattr(space, name) for space in torch_private.OPERATOR_NAMESPACES for name in {*dir(space)} - {*dir(object)}
    ]
    return {id(function): function for function in found if type(function) is type(len)}


def is_operator(function: Any) -> bool:
    return id(function) in _operator_ids() or getattr(function, "__objclass__", None) is torch_private.TensorBase


def require_recordable(function: Any) -> None:
    if (name := function.__name__) in _UNRECORDED:
        raise Unsupported(f"`{name}` reaches a tensor's memory or autograd graph, which a graph cannot record")
    if torch_private.is_collective(function):
        raise Unsupported(f"`{function}` talks to other processes, which a graph that fails could not take back")


def operands(vm: ObjectSpace, function: Any, args: Any, kwargs: Any, takes_wrappers: bool = False) -> Any:
    """The arguments, as PyTorch can be given them."""

    def leaf(value: Any) -> Any:
        if isinstance(value, FakeTensor):
            require_strided(value)
            return value
        if numbers.is_dynamic(value) or (takes_wrappers and id(value) in vm.heap.wrappers):
            return value
        if is_tensor_subclass(type(value)):
            raise UsesSubclass(type(value))
        if isinstance(value, torch.Generator | enum.Enum | type):
            return vm.heap.pin(value)
        raise Unsupported(f"`{name_of(function)}` is given a `{type(value).__name__}` object")

    return snapshot(vm, (args, kwargs), leaf)


def call_operator(vm: ObjectSpace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if name == "tolist" and len(args) == 1 and type(args[0]) is FakeTensor and args[0].memory.is_literal:
        vm.heap.journal.cancel()
        return cast(torch.Tensor, args[0].payload).tolist()
    require_recordable(function)
    if kwargs.get("requires_grad") is True:
        made = call_operator(vm, function, *args, **(kwargs | {"requires_grad": False}))
        vm.gradients.require(made, True)
        return made
    return vm.heap.journal.run_op(_apply, vm, function, *operands(vm, function, args, kwargs))


def _apply(vm: ObjectSpace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if name in FROM_DATA and _lists_tensors([*args, *kwargs.values()], indexing=name.startswith("__")):
        raise Unsupported("a tensor is made from a list that holds tensors", "Use torch.stack.")
    args, kwargs = with_static_data(name, args, kwargs)
    if _is_scaled_by_tensor(args, kwargs.get(_SCALED.get(name.removesuffix("_"), ""))):
        factor = (kwargs := dict(kwargs)).pop(_SCALED[name.removesuffix("_")])
        return recorded(vm, lambda: function(args[0], _scaled(args[1], factor), *args[2:], **kwargs))
    if name in ("__getitem__", "__setitem__") and type(args[1]) in (tuple, HashableSize):
        return recorded(vm, lambda: function(*_with_dynamic_selected(vm, args[0], args[1]), *args[2:]))
    if torch_private.qualified_name(function).partition("::")[0] not in ("", "aten") and primitives.needs_autograd(
        args
    ):
        return _call_custom_op(vm, function, args, kwargs)
    return recorded(vm, function, *args, **kwargs)


def _call_custom_op(vm: ObjectSpace, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its autograd kernel may turn gradients off and attach a backward, which only the op itself would repeat."""
    tracing = vm.dispatcher.route.tracing
    name = torch_private.qualified_name(op)
    assert tracing is not None
    start = len(tracing.graph.nodes)
    result = recorded(vm, op, *args, **kwargs)
    nodes = tracing.graph.nodes[start:]
    whole = [node for node in nodes if torch_private.qualified_name(node.op) == name]
    if primitives.needs_autograd(result) and not whole and not all(node.grad_enabled for node in nodes):
        raise Unsupported(f"`{name}` is made of other ops, and has a gradient of its own")
    for node in whole:
        node.grad_enabled = True
    return result


def _is_scaled_by_tensor(args: tuple[Any, ...], factor: Any) -> bool:
    if type(factor) is not FakeTensor or factor.ndim or factor.requires_grad or len(args) < 2:
        return False
    if factor.is_complex() or factor.dtype == torch.bool:
        return False
    return all(type(arg) is FakeTensor and arg.dtype == args[0].dtype and arg.ndim for arg in args) and (
        args[0].dtype in (torch.float32, torch.float64)
    )


def _scaled(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    if factor.dtype == torch.float64 != x.dtype:  # eager refuses a number that overflows
        primitives.check(~((factor.abs() > torch.finfo(x.dtype).max) & (factor.abs() < math.inf)))
    return x * factor


def _with_dynamic_selected(vm: ObjectSpace, tensor: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """Indexing fixes a dynamic position, and `select` does not."""
    parts = list(key) if type(key) is tuple else [key]
    if not all(part is None or part is ... or type(part) in (slice, int, HashableSize) for part in parts):
        return tensor, key
    for place in reversed(range(len(parts))):
        if type(parts[place]) is HashableSize:
            before, after = parts[:place], parts[place:]
            from_end = any(part is ... for part in before)
            counted = sum(part is not None for part in (after if from_end else before))
            select = vm.selectors[-1] if vm.selectors else torch.Tensor.select
            tensor = select(tensor, -counted if from_end else counted, parts.pop(place))
    return tensor, tuple(parts)


def _lists_tensors(arguments: list[Any], indexing: bool) -> bool:
    parts = [
        part for argument in arguments for part in (argument if indexing and type(argument) is tuple else [argument])
    ]
    return any(type(part) is not FakeTensor and any(True for _ in leaves(FakeTensor, part)) for part in parts)


def recorded(vm: ObjectSpace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    vm.count_step()
    vm.heap.journal.cancel()  # unless this is part of an op that it knows
    for kind in filter(is_tensor_subclass, map(type, leaves(torch.Tensor, (args, kwargs)))):
        raise UsesSubclass(kind)
    whole = function in PRIVATE_READERS and not primitives.needs_autograd((args, kwargs))
    was_interpreting, vm.tracing.is_interpreting = vm.tracing.is_interpreting, False
    try:
        with vm.dispatcher, torch_private.below_autograd() if whole else contextlib.nullcontext():
            result = static_if_need_be(function, args, kwargs)
    except (BranchMismatch, Unsupported):  # `Unavailable` is also an Exception
        raise
    except Exception as error:
        if args and writes_in_place(function) and _only_seems_a_leaf(vm, args[0]):
            raise Unsupported(*_DIFFERENTIABLE_WRITE) from None
        vm.note_tensor_error(error)
        if getattr(error, "refuses_number", False) and vm.can_stop_short:
            # The number is guarded, so later calls can reuse the piece before the op, which then raises for real.
            raise Unsupported(f"`{name_of(function)}` refuses a number that it is given") from None
        raise Raised(error.with_traceback(None)) from None
    finally:
        vm.tracing.is_interpreting = was_interpreting
    if args and type(args[0]) is FakeTensor and args[0].memory.belongs_to_caller and _gained_grad_fn(vm, args[0]):
        raise Unsupported(*_DIFFERENTIABLE_WRITE)
    vm.heap.journal.cancel()
    vm.gradients.check_hooks()
    if not all(map(disguise_wrapper, leaves(torch.Tensor, result))):
        raise Unsupported(f"`{name_of(function)}` makes a tensor in a way that cannot be recorded")
    return numbers.for_program(result)


def disguise_wrapper(tensor: Any) -> bool:
    """Lets a transform's wrapper of a fake pass for one. Says whether the tensor is now a fake."""
    if type(tensor) is torch.Tensor and type(inner := torch_private.unwrapped(tensor)) is FakeTensor:
        shape, strides = (tuple(map(from_torch, sizes)) for sizes in (tensor.shape, tensor.stride()))
        tensor.tensor_type = inner.tensor_type._replace(shape=shape, strides=strides)  # type: ignore[attr-defined]
        # Being traced, it is refused if it ever reaches the layers itself.
        vars(tensor).update(memory=inner.memory, is_traced=True)
        tensor.__class__ = FakeTensor
    return isinstance(tensor, FakeTensor)


def writes_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    return name in _IN_PLACE_METHODS if name.endswith("__") else name.endswith("_")


def _only_seems_a_leaf(vm: ObjectSpace, tensor: Any) -> bool:
    """A fake input is always a leaf, so autograd refuses a write to it that the real one allows."""
    if not primitives.needs_autograd([tensor]):
        return False
    base = torch_private.base_of(tensor) if type(tensor) is FakeTensor else None
    whole = tensor if base is None else base
    return type(whole) is FakeTensor and vm.heap.tracked(whole) is not None and not vm.gradients.read(whole, "is_leaf")


def _gained_grad_fn(vm: ObjectSpace, tensor: FakeTensor) -> bool:
    """A failed graph could not take that back. Only a write gives an input, or its view's base, a `grad_fn`."""
    base = torch_private.base_of(tensor)
    return (tensor if base is None else base).grad_fn is not None and vm.heap.tracked(
        tensor if base is None else base
    ) is not None


def holds_one_number(value: Any) -> bool:
    return type(value) is FakeTensor and value.numel() == 1 and not value.is_complex() and value.dtype != torch.bool


def read_attribute(vm: ObjectSpace, tensor: FakeTensor, field: Any) -> Any:
    if field.__name__ in ("shape", "dtype", "device", "ndim"):
        return numbers.for_program(field.__get__(tensor))
    return vm.heap.journal.run_op(_computed_attribute, vm, tensor, field)


def _computed_attribute(vm: ObjectSpace, tensor: FakeTensor, field: Any) -> Any:
    name = field.__name__
    if name in ("grad", "grad_fn", "is_leaf", "requires_grad"):
        return vm.gradients.read(tensor, name)
    if name in _UNRECORDED_ATTRIBUTES or name.startswith("_"):
        raise Unsupported(f"the program reads a tensor's `{name}`, which a graph does not track")
    if name == "data":  # below autograd this would look like `detach`
        return vm.dispatcher.call(primitives.data, tensor)
    if not vm.heap.query(torch.is_warn_always_enabled):  # then PyTorch warns once per process, and so may do it now
        return recorded(vm, field.__get__, tensor)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = recorded(vm, field.__get__, tensor)
    for warning in caught:
        vm.call(warnings.warn, str(warning.message), warning.category)
    return result


def write_attribute(vm: ObjectSpace, tensor: FakeTensor, name: str, value: Any) -> None:
    vm.heap.journal.cancel()
    if name == "grad":
        vm.gradients.set_grad(tensor, value)
    elif name == "data":  # `weight.data -= step` ends by assigning what is there already
        if (
            type(value) is not FakeTensor
            or value.memory is not tensor.memory
            or value.tensor_type != tensor.tensor_type
        ):
            raise Unsupported("the program gives a tensor other memory through `.data`", "Use `.copy_()`.")
    elif type(value) is bool and vm.gradients.read(tensor, "is_leaf"):
        vm.gradients.require(tensor, value)
    else:
        raise Unsupported("the program sets `requires_grad` on a tensor that has a `grad_fn`")


def assume_truth(vm: ObjectSpace, tensor: FakeTensor, truth: bool) -> None:
    """The graph fails if the tensor turns out otherwise."""
    recorded(vm, lambda: primitives.check((tensor.bool() if truth else tensor.logical_not()).view(())))
