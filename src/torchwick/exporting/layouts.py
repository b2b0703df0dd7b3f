"""Records the steps whose outcome depends on a tensor's strides, so that each call can take them afresh.

`x.contiguous()` is `x` or a copy. The ops that it runs show only what it was for the example.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchwick.dispatch import checks
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.tracing import Tracing
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import tensors
from torchwick.frontend.objects.plain import snapshot
from torchwick.frontend.values import MISSING
from torchwick.frontend.vm.interpreter import Interpreter
from torchwick.host import torch_private
from torchwick.ir.graph import Node, leaves, map_leaves
from torchwick.ir.symbolic import Symbolic, example_of, substituted
from torchwick.ir.symint import TORCH_NUMBERS, for_torch, from_torch
from torchwick.ops.table import aten

Tensor = torch.Tensor


@dataclass
class StrideUses:
    """What one capture did with strides, and with the identities that they decide."""

    arguments: list[Tensor]
    denies_contiguity: bool = False  # `is_contiguous` gives False, to show what the program would then do
    was_contiguous: bool = False  # it gave True
    is_asked: bool = False  # Python read something about strides
    # By the id of each result of `contiguous` or `to`: the result, and the object that it is in eager.
    originals: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    strides: dict[Symbolic, Any] = field(default_factory=dict)  # what each one that Python read is in the example
    compared: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # by `is`, of the arguments and weights
    windows: set[Node] = field(default_factory=set)  # the program's own calls of `as_strided`

    def original_of(self, tensor: Tensor) -> Tensor:
        return self.originals.get(id(tensor), (tensor, tensor))[1]


of_capture: weakref.WeakKeyDictionary[Interpreter, StrideUses] = weakref.WeakKeyDictionary()


def _is_followed(vm: Interpreter, args: tuple[Any, ...]) -> bool:
    """A weight's strides are the same in every call."""
    if vm not in of_capture or not args or type(args[0]) is not FakeTensor or not args[0].ndim:
        return False
    if not vm.dispatcher.route.tracing or torch_private.transforms_active():
        return False
    tracked = vm.heap.tracked(args[0])
    if tracked:  # a repeated call could have an argument in the place of a weight
        vm.heap.journal.cancel()
    return tracked is None or any(tracked.value is argument for argument in of_capture[vm].arguments)


def _input_first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return (kwargs.pop("input"),) if not args and "input" in kwargs else args


def _tracing(vm: Interpreter) -> Tracing:
    assert vm.dispatcher.route.tracing is not None
    return vm.dispatcher.route.tracing


def _replace_nodes(vm: Interpreter, start: int, op: Any, args: Any, result: Tensor, **kwargs: Any) -> None:
    """The nodes from `start` on made `result`. One takes their place, after what they assumed about sizes."""
    tracing = _tracing(vm)
    tracing.graph.nodes[start:] = [node for node in tracing.graph.nodes[start:] if not node.outputs]
    tracing.record(op, map_leaves(TORCH_NUMBERS, from_torch, args), result)
    tracing.graph.nodes[-1].kwargs = kwargs


# Views or copies


def _as_one_op(take: Callable[..., Any], function: Any, vm: Interpreter, args: Any, kwargs: Any) -> Any:
    """So a repeated call takes the whole step again."""
    if not _is_followed(vm, args):
        return MISSING
    return vm.heap.journal.run_op(take, function, vm, *tensors.operands(vm, function, args, kwargs))


@handles_each(Tensor.reshape, Tensor.reshape_as, Tensor.flatten, torch.reshape, torch.flatten)
@handles_each(aten.reshape, aten.reshape.default, aten.flatten, aten.flatten.using_ints)
def _reshape(function: Any, vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    return _as_one_op(_reshaped, function, vm, _input_first(args, kwargs), kwargs)


def _reshaped(function: Any, vm: Interpreter, args: Any, kwargs: Any) -> Any:
    start = len(_tracing(vm).graph.nodes)
    result = tensors.call_operator(vm, function, *args, **kwargs)
    if result is not args[0]:
        _replace_nodes(vm, start, aten.reshape.default, (args[0], list(result.tensor_type.shape)), result)
    return result


@handles_each(Tensor.ravel, torch.ravel)
def _ravel(function: Any, vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    return _as_one_op(_raveled, function, vm, _input_first(args, kwargs), kwargs)


def _raveled(function: Any, vm: Interpreter, args: Any, kwargs: Any) -> Any:
    start = len(_tracing(vm).graph.nodes)
    result = tensors.call_operator(vm, function, *args, **kwargs)
    _replace_nodes(vm, start, aten.ravel.default, args, result)
    return result


@handles_each(Tensor.contiguous, aten.contiguous, aten.contiguous.default)
def _contiguous(function: Any, vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    return _as_one_op(_made_contiguous, function, vm, args, kwargs)


def _made_contiguous(function: Any, vm: Interpreter, args: Any, kwargs: Any) -> Any:
    start = len(_tracing(vm).graph.nodes)
    result = _distinct(vm, args[0], tensors.call_operator(vm, function, *args, **kwargs))
    _replace_nodes(vm, start, aten.contiguous.default, args, result, **kwargs)
    return result


@handles_each(Tensor.to, Tensor.cpu, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16, Tensor.long, Tensor.int)
def _convert(function: Any, vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("memory_format") in (None, torch.preserve_format) or kwargs.get("copy"):
        return MISSING
    return _as_one_op(_converted, function, vm, args, kwargs)


def _converted(function: Any, vm: Interpreter, args: Any, kwargs: Any) -> Any:
    start = len(_tracing(vm).graph.nodes)
    source = args[0]
    result = tensors.call_operator(vm, function, *args, **kwargs)
    if (result.dtype, result.device) == (source.dtype, source.device):
        result = _distinct(vm, source, result)
        _replace_nodes(vm, start, aten.to.dtype, (source, source.dtype, False, False, kwargs["memory_format"]), result)
    return result


def _distinct(vm: Interpreter, source: Tensor, result: Tensor) -> Tensor:
    """The graph needs two values, since in another call they are two tensors."""
    layouts = of_capture[vm]
    distinct: Tensor = tensors.recorded(vm, aten.alias.default, source) if result is source else result
    layouts.originals[id(distinct)] = distinct, layouts.original_of(result)
    return distinct


# Questions


def _is_asked(vm: Interpreter, args: tuple[Any, ...]) -> bool:
    if is_followed := _is_followed(vm, args):
        vm.heap.journal.cancel()
    return is_followed


@handles(Tensor.is_contiguous)
def _is_contiguous(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_asked(vm, args):
        return MISSING
    layouts = of_capture[vm]
    answer = tensors.call_operator(vm, Tensor.is_contiguous, *args, **kwargs)
    if answer and layouts.denies_contiguity:
        return False
    layouts.was_contiguous |= answer
    layouts.is_asked = True
    memory_format = kwargs.get("memory_format", torch.contiguous_format)
    _tracing(vm).record(checks.expect_contiguous, (args[0], memory_format, answer), None)
    return answer


@handles(Tensor.stride)
def _stride(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    """Each stride is a symbol, so that only a decision about it needs a check."""
    if not _is_asked(vm, args):
        return MISSING
    layouts, tensor = of_capture[vm], args[0]
    layouts.is_asked = True

    def symbol_for(dim: Any, stride: Any) -> Any:
        symbol = vm.tracing.scope.symbol(example_of(from_torch(stride)), low=0)
        layouts.strides[symbol] = from_torch(stride)
        _tracing(vm).record(checks.stride, (tensor, int(dim)), symbol)
        return for_torch(symbol)

    answer = tensors.call_operator(vm, Tensor.stride, *args, **kwargs)
    if type(answer) is tuple:
        return tuple(symbol_for(dim, stride) for dim, stride in enumerate(answer))
    return symbol_for(kwargs["dim"] if kwargs else args[1], answer)


@handles_each(Tensor.as_strided, torch.as_strided)
def _as_strided(function: Any, vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    """The result's type has the example's strides, or else later ops would assume things about the symbols."""
    args = _input_first(args, kwargs)
    if not _is_asked(vm, args):
        return MISSING
    layouts = of_capture[vm]
    nodes = _tracing(vm).graph.nodes
    args, kwargs = snapshot(vm, (args, kwargs), lambda leaf: leaf)

    def as_in_example(number: Any) -> Any:
        return for_torch(substituted(from_torch(number), layouts.strides))

    start = len(nodes)
    fixed_args, fixed_kwargs = map_leaves(TORCH_NUMBERS, as_in_example, (args, kwargs))
    result = tensors.call_operator(vm, function, *fixed_args, **fixed_kwargs)
    given = dict(zip(("input", "size", "stride", "storage_offset"), args)) | kwargs
    if not any(True for _ in leaves(Tensor, [*args[1:], kwargs])):  # a tensor may stand for a number
        shape = list(result.tensor_type.shape)
        offset = given.get("storage_offset")
        _replace_nodes(vm, start, aten.as_strided.default, (args[0], shape, list(given["stride"]), offset), result)
    layouts.windows.add(nodes[-1])
    return result
