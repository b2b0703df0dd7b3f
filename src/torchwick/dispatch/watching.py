"""The function mode that catches what a program can do to a tensor without passing PyTorch's dispatcher."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from torchwick.dispatch import devices, hooks
from torchwick.dispatch.dispatcher import PRIVATE_READERS, Dispatcher
from torchwick.dispatch.fake_tensor import DisguisedTensor, FakeTensor, require_no_sparse_fakes
from torchwick.dispatch.literals import with_static_data
from torchwick.errors import NeedsData, Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.symbolic import specialised
from torchwick.ir.symint import TORCH_NUMBERS, for_torch, from_torch
from torchwick.ops import primitives
from torchwick.ops.table import aten

_REFUSALS = ("with symbolic sizes", "only concrete integers", "HashableSize", "torch.SymInt", "SymFloat")
_CASES: dict[Any, Callable[..., Any]] = {}
_FIELDS: Any = vars(torch_private.TensorBase)


def _handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(case: Callable[..., Any]) -> Callable[..., Any]:
        _CASES.update(dict.fromkeys(functions, case))
        return case

    return register


@contextlib.contextmanager
def watched(dispatcher: Dispatcher, mode: Watching | None = None) -> Iterator[None]:
    """Runs the user's own Python with its ops going to `dispatcher`."""
    with hooks.installed(), mode or Watching(dispatcher), dispatcher:
        yield


class Watching(TorchFunctionMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._gradients = WeakTensorKeyDictionary()  # the fake ones of real tensors

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            if self._dispatcher.route.is_fake:
                if DisguisedTensor in map(type, args) and function.__name__ != "__get__":
                    require_no_sparse_fakes(args)
                if device := kwargs.get("device") or torch_private.default_device_for(function):
                    kwargs["device"] = _for_cpp(device)
            args, kwargs = with_static_data(getattr(function, "__name__", ""), args, kwargs)
            case = _CASES.get(function)
            return case(self, function, *args, **kwargs) if case else static_if_need_be(function, args, kwargs)
        except Unsupported as reason:
            raise reason.for_user() from None

    # Values

    @_handles(Tensor.tolist, Tensor.numpy, Tensor.__array__)
    def _read_values(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        route = self._dispatcher.route
        is_literal = isinstance(tensor, FakeTensor) and tensor.memory.is_literal
        values = tensor.payload if isinstance(tensor, FakeTensor) else tensor
        if route.tracing is None:
            is_known = is_literal or values is tensor
        else:
            is_known = not route.tracing.is_subgraph and (is_literal or not route.is_fake)
        if values is None or not is_known:
            raise NeedsData(function.__name__)
        with torch_private.modes_set_aside():
            result = function(values, *args, **kwargs)
            if route.tracing and not is_literal:
                route.tracing.record(primitives.expect, (values.tolist(), primitives.values, tensor), None)
        if function is not Tensor.tolist and (route.tracing or is_literal):
            result.setflags(write=False)  # a write through it could not be recorded
        return result

    @_handles(Tensor.__bool__)
    def _read_truth(self, function: Any, tensor: Tensor) -> Any:
        """Only the truth must hold on replay, and not the number."""
        return function(tensor if tensor.dtype == torch.bool else tensor != 0)

    @_handles(
        Tensor.data_ptr,
        _FIELDS["const_data_ptr"],
        Tensor.untyped_storage,
        Tensor.__dlpack__,
        Tensor.apply_,
        Tensor.map_,
    )
    def _reach_memory(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        tracing = self._dispatcher.route.tracing
        only_locates = function in (Tensor.data_ptr, _FIELDS["const_data_ptr"], Tensor.untyped_storage)
        if tracing is not None:
            is_traced = tracing.has_seen(tensor) and tracing.value_of(tensor) not in tracing.graph.constants
            if is_traced or not only_locates:
                raise NeedsData(function.__name__)
        elif isinstance(tensor, FakeTensor) and not only_locates:
            raise NeedsData(function.__name__)
        return function(tensor, *args, **kwargs)

    @_handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
    def _from_data(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        data = [argument for argument in (*args, *kwargs.values()) if type(argument) in (list, tuple)]
        if any(self._dispatcher.route.tracing or isinstance(tensor, FakeTensor) for tensor in leaves(Tensor, data)):
            reason = NeedsData(f"{function.__name__} of a list of tensors")
            reason.remedy = "Use torch.stack."
            raise reason
        # A literal is first made for real, which loses a device that this machine lacks.
        device = kwargs.get("device") or (args[0].device if function is Tensor.new_tensor else None)
        result = function(*args, **(kwargs | ({"device": "cpu"} if _is_disguise(device) else {})))
        return (
            result.to(_for_cpp(device)).detach().requires_grad_(result.requires_grad)
            if _is_disguise(device)
            else result
        )

    @_handles(*PRIVATE_READERS)
    def _keep_whole(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if primitives.needs_autograd((args, kwargs)) else torch_private.below_autograd():
            return function(*args, **kwargs)

    # Sizes, layouts and devices

    @_handles(_FIELDS["shape"].__get__, Tensor.size)
    def _read_sizes(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        def hashable(size: Any) -> Any:
            return size if type(size) is int else for_torch(from_torch(size))

        sizes = function(*args, **kwargs)
        return torch.Size([*map(hashable, sizes)]) if isinstance(sizes, torch.Size) else hashable(sizes)

    @_handles(Tensor.contiguous)
    def _contiguous(self, function: Any, tensor: Tensor, **kwargs: Any) -> Any:
        """The method decides by itself whether to copy, which would tie a trace to its example's strides."""
        return (aten.contiguous.default if self._dispatcher.route.keeps_composites else function)(tensor, **kwargs)

    @_handles(Tensor.to)
    def _to(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], str | torch.device | int) and self._dispatcher.route.is_fake:
            args = (_for_cpp(args[0]), *args[1:])
        return function(tensor, *args, **kwargs)

    @_handles(Tensor.cuda)
    def _cuda(self, function: Any, tensor: Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self._dispatcher.route.is_fake or not devices.is_absent("cuda"):
            return function(tensor, device, *args, **kwargs)
        return tensor.to(_for_cpp("cuda" if device is None else device), **kwargs)

    @_handles(_FIELDS["data"].__set__)
    def _set_data(self, function: Any, tensor: Tensor, value: Tensor) -> None:
        if self._dispatcher.route.tracing or isinstance(tensor, FakeTensor) != isinstance(value, FakeTensor):
            raise Unsupported("an assignment to `.data` cannot be followed", "Use .copy_().")
        if isinstance(tensor, FakeTensor) and isinstance(value, FakeTensor):
            tensor.become(value)
            tensor.payload = value.payload
        else:
            function(tensor, value)

    # DynamicValues

    @_handles(Tensor.detach_, torch.detach_)
    def _detach_in_place(self, function: Any, tensor: Tensor) -> Tensor:
        route = self._dispatcher.route
        if not route.keeps_composites:
            function(tensor)
        if route.tracing:
            route.tracing.record(aten.detach_.default, (tensor,), tensor)
        return tensor

    @_handles(Tensor.backward, torch.autograd.backward)
    def _backward(self, function: Any, roots: Any, *args: Any, **kwargs: Any) -> None:
        """Fake gradients of real tensors are kept here, and not left in the user's objects."""
        reals = _real_leaves(roots) if self._dispatcher.route.is_fake else []
        kept = [real.grad for real in reals]
        try:
            for real in reals:
                real.grad = self._gradients.get(real)
            function(roots, *args, **kwargs)
        finally:
            for real, gradient in zip(reals, kept):
                self._gradients[real] = real.grad
                real.grad = gradient

    @_handles(_FIELDS["grad"].__get__)
    def _get_gradient(self, function: Any, tensor: Tensor) -> Any:
        return self._gradients[tensor] if tensor in self._gradients else function(tensor)

    @_handles(_FIELDS["grad"].__set__)
    def _set_gradient(self, function: Any, tensor: Tensor, gradient: Tensor | None) -> None:
        if self._dispatcher.route.is_fake and not isinstance(tensor, FakeTensor):
            self._gradients[tensor] = gradient
        else:
            function(tensor, gradient)


def static_if_need_be(function: Any, args: Any, kwargs: Any, is_static: bool = False) -> Any:
    """Some of PyTorch's C++ refuses symbolic sizes. It gets a second try with them fixed, and so guarded."""
    try:
        return function(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        if "its data is not allocated yet" in str(error):  # C++ went straight for the memory
            raise NeedsData(function.__name__) from None
        if is_static or not any(words in str(error) for words in _REFUSALS):
            raise
    for fake in leaves(FakeTensor, (args, kwargs)):
        fake.retype(fake.tensor_type.map_sizes(int))
    args, kwargs = map_leaves(torch.Size, lambda sizes: torch.Size(map(int, sizes)), (args, kwargs))
    args, kwargs = map_leaves(TORCH_NUMBERS, lambda number: specialised(from_torch(number)), (args, kwargs))
    return static_if_need_be(function, args, kwargs, is_static=True)


def _for_cpp(device: Any) -> torch.device:
    return devices.for_cpp(torch.device("cuda", device) if isinstance(device, int) else torch.device(device))


def _is_disguise(device: Any) -> bool:
    return device is not None and _for_cpp(device).type == "cpu" and bool(_for_cpp(device).index)


def _real_leaves(roots: Any) -> list[Tensor]:
    pending: list[Any] = [root.grad_fn for root in leaves(Tensor, roots)]
    seen: dict[Any, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = None
            pending += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable") and not isinstance(node.variable, FakeTensor)]
