"""Tensor subclasses that wrap plain tensors. Their overrides are interpreted, so the graph gets ops on those tensors.

The program holds the real wrapper, which has no data of its own. PyTorch itself says what an override would be given:
the call is made under a mode, since modes are asked before subclasses.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass, is_wrapper_subclass
from torchwick.dispatch.schema import behaviour, written_arguments
from torchwick.errors import Unsupported
from torchwick.frontend.library import sharded
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import attributes, numbers, tensors
from torchwick.frontend.objects.plain import snapshot
from torchwick.frontend.torch_state.modes import WithBlock
from torchwick.frontend.values import MISSING, Raised, UsesSubclass, name_of, natively
from torchwick.host import dtensor, torch_private
from torchwick.ir.graph import leaves
from torchwick.ops.primitives import needs_autograd

_METADATA = frozenset("shape ndim dtype device layout requires_grad itemsize nbytes".split())  # noqa: SIM905
_METADATA |= {f"is_{kind}" for kind in "cpu cuda meta mps xpu sparse sparse_csr quantized nested mkldnn".split()}  # noqa: SIM905
_WRAPPER_OPTIONS = {"size", "strides", "storage_offset", "storage_size", "dtype", "device", "layout", "requires_grad"}
_VIEWS = "T", "mT", "H", "mH", "data"


def is_op_on_wrapper(vm: CallContext, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Then the subclass has the first word, before any handler of ours."""
    has_wrapper = bool(vm.heap.wrappers) and any(id(value) in vm.heap.wrappers for value in (*args, *kwargs.values()))
    return has_wrapper and (tensors.is_operator(function) or bool(torch_private.qualified_name(function)))


def call_operator(vm: CallContext, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With or without wrappers among the arguments."""
    given = snapshot(vm, (args, kwargs), lambda value: value) if vm.heap.wrappers else ()
    if sharded.takes(vm, function, given):
        return sharded.call(vm, function, args, kwargs)
    if not (wrappers := _wrappers_among(vm, given)):
        return tensors.call_operator(vm, function, *args, **kwargs)
    with _as_one_step(wrappers[0]):
        args, kwargs = tensors.operands(vm, function, args, kwargs, takes_wrappers=True)
        if (result := _by_torch_function(vm, wrappers, function, args, kwargs)) is not MISSING:
            return result
        if function is torch.Tensor.storage_offset:  # it is guarded
            return numbers.for_program(natively(function, *args))
        tensors.require_recordable(function)
        if function in (torch.Tensor.requires_grad_, torch.Tensor.retain_grad):
            raise Unsupported("it is to get a gradient")
        return _by_torch_dispatch(vm, function, args, kwargs)


@handles(types.GetSetDescriptorType.__get__)
def read_attribute(vm: CallContext, field: Any, instance: Any, *owner: Any) -> Any:
    if not is_tensor_subclass(type(instance)) or field.__objclass__ is not torch_private.TensorBase:
        return MISSING
    if dtensor.is_dtensor(instance) and id(instance) in vm.heap.wrappers:
        if field.__name__ in _METADATA:
            return field.__get__(instance)
        if field.__name__ in ("T", "mT"):
            return sharded.call(vm, field.__get__, (instance,), {})
        raise UsesSubclass(type(instance), f"the program reads its `{field.__name__}`")
    wrappers = _wrappers_among(vm, instance)
    with _as_one_step(instance):
        if overriding := _overriding(vm, wrappers):
            getter = types.MethodType(types.GetSetDescriptorType.__get__, field)
            return _first_answer(vm, "__torch_function__", overriding, getter, (instance,))
        if field.__name__ in _METADATA:
            return numbers.for_program(field.__get__(instance))
        tracked = vm.heap.tracked(instance)
        if field.__name__ in ("grad", "grad_fn") and _is_frozen(tracked.value if tracked else instance):
            if tracked:
                vm.heap.guards.identity(vm.heap.guards.applied(_is_frozen, tracked.source), True)
            return None
        if field.__name__ not in _VIEWS:
            raise Unsupported(f"the program reads its `{field.__name__}`")
        return _by_torch_dispatch(vm, field.__get__, (instance,), {})


def _is_frozen(wrapper: torch.Tensor) -> bool:
    with torch_private.functions_disabled():
        return not wrapper.requires_grad and wrapper.grad is None


def has_torch_function(vm: CallContext, values: Iterable[Any]) -> bool:
    found = [value for value in values if is_tensor_subclass(type(value)) and not dtensor.is_dtensor(value)]
    return bool(found and _overriding(vm, _wrappers_among(vm, found)))


@handles(handle_torch_function)
def call_override(vm: CallContext, function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (wrappers := _wrappers_among(vm, snapshot(vm, relevant, lambda value: value))):
        return MISSING
    with _as_one_step(wrappers[0]):
        return vm.call_polyfill(handle_torch_function, function, relevant, *args, **kwargs)


def _wrappers_among(vm: CallContext, tree: Any) -> list[torch.Tensor]:
    found = [tensor for tensor in leaves(torch.Tensor, tree) if is_tensor_subclass(type(tensor))]
    for tensor in found:
        if id(tensor) not in vm.heap.wrappers or dtensor.is_dtensor(tensor):
            raise UsesSubclass(type(tensor))
    require_no_gradients(found)
    return found


def require_no_gradients(values: Iterable[Any]) -> None:
    """A wrapper's gradient is a wrapper too, which only its own code could make."""
    with torch_private.functions_disabled():
        for value in values:
            if is_tensor_subclass(type(value)) and needs_autograd([value]):
                raise UsesSubclass(type(value), "it needs a gradient")


@contextlib.contextmanager
def _as_one_step(wrapper: torch.Tensor) -> Iterator[None]:
    """If any part of an override cannot be captured, all of it runs for real. So it does if it raises."""
    try:
        yield
    except UsesSubclass:
        raise
    except Unsupported as reason:
        raise UsesSubclass(type(wrapper), reason.cause) from None
    except Raised as raised:
        raise UsesSubclass(type(wrapper), f"it raised {type(raised.error).__name__}") from None


def _in_order(wrappers: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The first of each class, with a class before its bases."""
    ordered: list[torch.Tensor] = []
    for wrapper in wrappers:
        if all(type(wrapper) is not type(other) for other in ordered):
            bases = (place for place, other in enumerate(ordered) if type(other) in type(wrapper).__mro__)
            ordered.insert(next(bases, len(ordered)), wrapper)
    return ordered


def _first_answer(vm: CallContext, hook: str, wrappers: list[torch.Tensor], function: Any, *arguments: Any) -> Any:
    classes = tuple(map(type, wrappers))
    for wrapper in wrappers:
        result = vm.call(attributes.get_attribute(vm, wrapper, hook), function, classes, *arguments)
        if result is not NotImplemented:
            return result
    raise Unsupported(f"it does not implement `{name_of(function)}`")


# __torch_function__


def _overriding(vm: CallContext, wrappers: list[torch.Tensor]) -> list[torch.Tensor]:
    if not torch_private.overrides_enabled():
        return []
    disabled = torch_private.disabled_torch_function
    return [each for each in _in_order(wrappers) if vm.classes.lookup(type(each), "__torch_function__") is not disabled]


class _Asked(BaseException):
    """Holds the function, the arguments and any keywords that `__torch_function__` is given."""


class _Asking(TorchFunctionMode):
    def __torch_function__(self, function: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Asked(function, args, *([kwargs or {}] if kwargs or torch_private.qualified_name(function) else []))


def _by_torch_function(
    vm: CallContext, wrappers: list[torch.Tensor], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not (overriding := _overriding(vm, wrappers)):
        return MISSING
    try:
        with vm.dispatcher, _Asking():
            natively(function, *args, **kwargs)
    except _Asked as asked:
        public, *arguments = asked.args
    else:
        raise Unsupported(f"`{name_of(function)}` does not ask for its override")
    return _first_answer(vm, "__torch_function__", overriding, vm.heap.constant(public), *arguments)


@handles(torch_private.overrides_enabled)
def overrides_enabled(vm: CallContext) -> Any:
    """The heap guards how the call found them, and the program may have set them since."""
    return torch_private.overrides_enabled() if vm.heap.wrappers else MISSING


@handles_each(*torch_private.OVERRIDE_SWITCHES)
def make_switch(switch: Any, vm: CallContext) -> Any:
    return switch() if vm.heap.wrappers else MISSING


@handles(*(switch.__enter__ for switch in torch_private.OVERRIDE_SWITCHES))
def disable_overrides(vm: CallContext, manager: Any) -> Any:
    may_hold_a_break = vm.plan.findings.breaks_in_scope and vm.frame is not None and vm.frame.is_resumable
    if vm.heap.tracked(manager) or may_hold_a_break:
        return MISSING
    manager.__enter__()
    vm.modes.scopes.append(WithBlock(manager, functools.partial(manager.__exit__, None, None, None)))
    return None


@handles(*(switch.__exit__ for switch in torch_private.OVERRIDE_SWITCHES))
def enable_overrides(vm: CallContext, manager: Any, *exception: Any) -> Any:
    return MISSING if vm.heap.tracked(manager) else vm.modes.leave(manager)


# __torch_dispatch__


class _Interpreting(torch_private.DispatchMode):
    def __init__(self, vm: CallContext) -> None:
        self._vm = vm

    def __torch_dispatch__(self, op: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        vm = self._vm
        kwargs = kwargs or {}
        if not (wrappers := _wrappers_among(vm, (args, kwargs))):
            return op(*args, **kwargs)
        if needs_autograd(list(leaves(FakeTensor, (args, kwargs)))):
            raise Unsupported("gradients are needed through its `__torch_dispatch__`")
        if _wrappers_among(vm, written_arguments(op, args, kwargs)):
            raise Unsupported("it is changed in place")
        start = len(vm.heap.inputs)
        with torch_private.modes_set_aside():
            result = _first_answer(vm, "__torch_dispatch__", _in_order(wrappers), vm.heap.constant(op), args, kwargs)
        inner = [part for each in wrappers for part in vm.shadows.contents(attributes.instance_dict(vm, each)).values()]
        if needs_autograd([inner, [tracked.stand_in for tracked in vm.heap.inputs[start:]]]):
            raise Unsupported("it holds a tensor that needs a gradient")  # which eager, being below autograd, ignores
        return snapshot(vm, result, lambda value: value)


def _by_torch_dispatch(vm: CallContext, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In inference mode eager passes autograd by, and so a subclass gets composite ops whole."""
    results = []

    def run() -> None:
        with torch_private.below_autograd() if vm.modes.inference else contextlib.nullcontext(), _Interpreting(vm):
            results.append(function(*args, **kwargs))

    tensors.recorded(vm, run)
    if not all(isinstance(each, FakeTensor) or id(each) in vm.heap.wrappers for each in leaves(torch.Tensor, results)):
        raise Unsupported(f"`{name_of(function)}` makes a tensor in a way that cannot be recorded")
    return numbers.for_program(results[0])


@handles(torch_private.make_wrapper_subclass)
def make_wrapper(vm: CallContext, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if not (vm.heap.traces_wrappers and is_wrapper_subclass(cls)):
        return MISSING
    vm.classes.lookup(cls, "__torch_dispatch__")
    args, kwargs = tensors.operands(vm, torch_private.make_wrapper_subclass, args, kwargs)
    if kwargs.keys() - _WRAPPER_OPTIONS:
        return MISSING
    wrapper = natively(torch_private.make_wrapper_subclass, cls, *args, **kwargs)
    vm.heap.add_wrapper(wrapper)
    return wrapper


@handles(torch.Tensor.storage_offset)
def storage_offset(vm: CallContext, tensor: Any) -> Any:
    """A wrapper often takes that of the tensor inside. A fake's counts from the input whose memory it shares."""
    if type(tensor) is not FakeTensor or vm.plan.is_exported or vm.plan.is_transformed or vm.is_in_subgraph:
        return MISSING
    if any(type(each) is FakeTensor and each.may_be_another for each in (tensor, torch_private.base_of(tensor))):
        return MISSING
    offset = numbers.for_program(tensor.tensor_type.offset)
    if not tensor.memory.belongs_to_caller:
        return offset
    for tracked in vm.heap.inputs:
        if tracked.stand_in.memory is tensor.memory:
            source = vm.heap.guards.applied(
                torch.Tensor.storage_offset, tracked.source, label=f"the offset of {tracked.source.label}"
            )
            return numbers.operate("add", vm.heap.adopt(tracked.value.storage_offset(), source), offset)
    return MISSING


@handles(*torch_private.ALIASING_CORRECTORS)
def correct_aliasing(vm: CallContext, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """It would only make two wrappers share their empty storage, which shows once a view outlives the call."""
    return MISSING if behaviour(vm.heap.pin(op)).writes else result
