"""`DTensor`, and the functional collectives that it is made of.

Its dispatch is partly C++, and so cannot be interpreted. Instead each step runs for real, on local tensors that are
fakes, and the graph gets the local ops and collectives. The step's backward is recorded in the same way, as a custom
gradient. So the graph needs no `DTensor`, and only its inputs and results are unwrapped and wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchwick.autograd.custom_gradient import staged_gradient
from torchwick.dispatch.collectives import Collective, require_first_order
from torchwick.dispatch.dispatcher import Dispatcher
from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass
from torchwick.dispatch.schema import behaviour
from torchwick.dispatch.watching import static_if_need_be
from torchwick.errors import Unsupported
from torchwick.frontend import values
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles_each
from torchwick.frontend.objects import numbers, tensors
from torchwick.frontend.objects.plain import by_value, snapshot
from torchwick.frontend.values import MISSING, UsesSubclass, name_of, natively
from torchwick.host import dtensor, torch_private
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.types import TensorType
from torchwick.ops.primitives import needs_autograd
from torchwick.ops.table import aten

_METHODS = "from_local", "to_local", "redistribute", "full_tensor"
_FUNCTIONAL = "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast"
_WRAPPED = *_FUNCTIONAL, "all_gather_tensor", "all_gather_single", "reduce_scatter_single"
_WAITS = "wait_tensor", "_wrap_tensor_autograd"


@functools.cache
def _register(module: Any) -> None:
    placements = module.Shard, module.Replicate, module.Partial
    values.ATOM_TYPES.update(placements)
    handles_each(*placements)(
        lambda kind, vm, *args, **kwargs: natively(kind, *by_value(vm, args), **by_value(vm, kwargs))
    )
    handles_each(*(getattr(module.DTensor, name) for name in _METHODS))(_call_function)


@functools.cache
def _register_functional(module: Any) -> None:
    """These ask a process group's native methods before they come to their op."""
    handles_each(*(getattr(module, name) for name in _WRAPPED if hasattr(module, name)))(_call_function)


def register_if_imported() -> None:
    if hasattr(module := sys.modules.get("torch.distributed._functional_collectives"), "all_reduce"):
        _register_functional(module)
    if module := dtensor.module():
        _register(module)


def _call_function(function: Any, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    return call(vm, function, args, kwargs) if vm.heap.traces_dtensors else MISSING


def takes(vm: CallContext, function: Any, arguments: Any) -> bool:
    """Whether an op is for `call`."""
    if not vm.plan.keeps_collectives:
        return False
    has_dtensor = vm.heap.traces_dtensors and any(map(dtensor.is_dtensor, leaves(torch.Tensor, arguments)))
    return has_dtensor or _functional_name(function) in (*_FUNCTIONAL, *_WAITS)


def _functional_name(op: Any) -> str:
    space, _, name = torch_private.qualified_name(op).partition("::")
    return name if space == "_c10d_functional" else ""


def call(vm: CallContext, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if tensors.writes_in_place(function) or "out" in kwargs:
        raise Unsupported(f"`{name_of(function)}` changes a DTensor in place", "")
    if not _functional_name(function):
        tensors.require_recordable(function)
    vm.heap.tie_to_process("a process group")
    arguments = snapshot(vm, (args, kwargs), functools.partial(_operand, vm))
    given = list({id(tensor): tensor for tensor in leaves(torch.Tensor, arguments)}.values())
    sources = [local for local in map(_local, given) if needs_autograd([local])]
    apart, result = _routed(vm, lambda: _run_apart(function, arguments, given))
    originals = {id(copy): tensor for copy, tensor in zip(apart, given)}
    made = [tensor for tensor in leaves(torch.Tensor, result) if id(tensor) not in originals]
    locals_ = [tensors.recorded(vm, _local(tensor).detach) for tensor in made]
    if places := [place for place, tensor in enumerate(made) if tensor.requires_grad]:
        backward = functools.partial(
            _gradients, vm.dispatcher, [made[place] for place in places], [x for x in apart if x.requires_grad]
        )
        op, operands = tensors.recorded(vm, staged_gradient, sources, [locals_[n] for n in places], backward, ())
        for place, tracked in zip(places, tensors.recorded(vm, op.run, *operands)):
            locals_[place] = tracked
    for tensor, local in zip(made, locals_):
        originals[id(tensor)] = vm.heap.sharded(local, dtensor.spec_of(tensor)) if dtensor.is_dtensor(tensor) else local
    return numbers.for_program(map_leaves(torch.Tensor, lambda tensor: originals[id(tensor)], result))


def _operand(vm: CallContext, value: Any) -> Any:
    """Sharding needs to know every size."""
    if numbers.is_dynamic(value):
        return numbers.fixed(value)
    if type(value) is FakeTensor and value.tensor_type.is_symbolic:
        value.retype(value.tensor_type.map_sizes(int))
    if type(value) is FakeTensor or (dtensor.is_dtensor(value) and id(value) in vm.heap.wrappers):
        return value
    if is_tensor_subclass(type(value)):
        raise UsesSubclass(type(value))
    if not vm.heap.tracked(value):
        raise Unsupported(f"a DTensor's op is given a `{type(value).__name__}` that was made during the call")
    return vm.heap.pin(value)


def _local(tensor: Any) -> Any:
    local = dtensor.local_of(tensor) if dtensor.is_dtensor(tensor) else tensor
    if type(local) is not FakeTensor:
        raise Unsupported("a DTensor's op makes a tensor in a way that cannot be recorded")
    return local


def _run_apart(function: Any, arguments: Any, given: Sequence[Any]) -> tuple[list[Any], Any]:
    """On new leaves, so that the step has an autograd graph of its own."""

    def leaf(tensor: Any) -> Any:
        is_tracked, local = needs_autograd([_local(tensor)]), _local(tensor).detach()
        if dtensor.is_dtensor(tensor):
            return dtensor.wrapped(local, dtensor.spec_of(tensor), is_tracked)
        return local.requires_grad_(is_tracked)

    apart = {id(tensor): leaf(tensor) for tensor in given}
    args, kwargs = map_leaves(torch.Tensor, lambda tensor: apart[id(tensor)], arguments)
    return list(apart.values()), static_if_need_be(function, args, kwargs, is_static=True)


def _gradients(dispatcher: Dispatcher, results: Sequence[Any], inputs: Sequence[Any], *arrived: Any) -> list[Any]:
    def placed(gradient: Any, like: Any) -> Any:
        if not dtensor.is_dtensor(gradient):
            return gradient
        return _local(gradient.redistribute(placements=dtensor.gradient_spec(dtensor.spec_of(like)).placements))

    require_first_order()
    with _routing(dispatcher):
        seeds = [
            dtensor.wrapped(local, dtensor.gradient_spec(dtensor.spec_of(result)))
            if dtensor.is_dtensor(result)
            else local
            for result, local in zip(results, arrived)
        ]
        found = torch_private.gradients(tuple(results), tuple(seeds), tuple(inputs), create_graph=False)
        return list(map(placed, found, inputs))


def _routed(vm: CallContext, step: Any) -> Any:
    def run() -> Any:
        with _routing(vm.dispatcher):
            found.append(step())

    found: list[Any] = []
    tensors.recorded(vm, run)
    return found[0]


@contextlib.contextmanager
def _routing(dispatcher: Dispatcher) -> Iterator[None]:
    with torch_private.modes_set_aside(), _Routing(dispatcher):
        yield


class _Routing(torch_private.DispatchMode):
    """Records the ops on our fakes. To choose a sharding, `DTensor` also runs ops on PyTorch's own."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def __torch_dispatch__(self, op: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = list(leaves(torch.Tensor, (args, kwargs)))
        if any(map(dtensor.is_dtensor, operands)):
            return NotImplemented
        is_ours = any(type(tensor) is FakeTensor for tensor in operands)
        if not (is_ours or torch_private.is_collective(op)) and (operands or torch_private.dispatch_modes()):
            if behaviour(op).is_random and not torch_private.dispatch_modes():
                raise Unsupported("a DTensor's op draws random numbers that cannot be recorded")
            return op(*args, **kwargs)
        with self._dispatcher:
            return _as_collective(op, args) if torch_private.is_collective(op) else op(*args, **kwargs)


def _as_collective(op: Any, args: Any) -> Any:
    """It is waited for at once."""
    name = _functional_name(op)
    if name not in (*_FUNCTIONAL, *_WAITS) or type(args[0]) is not FakeTensor:
        raise Unsupported(f"`{op}` talks to other processes, which a graph that fails could not take back")
    if name in _WAITS:
        return aten.alias.default(args[0])
    tensor, *options = args
    with torch_private.modes_set_aside():
        shape = op(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), *options).shape
    result = TensorType.dense(tensor.dtype, shape)._replace(device=tensor.device)
    return Collective(name, functools.partial(_exchange, op, options), lambda _: (result,))(tensor)[0]


def _exchange(op: Any, options: Sequence[Any], tensor: torch.Tensor) -> tuple[torch.Tensor]:
    wait = getattr(torch.ops, op.namespace).wait_tensor
    return (wait(op(tensor.contiguous(), *options)),)
