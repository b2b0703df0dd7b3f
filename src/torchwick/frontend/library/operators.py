"""Control flow and the user's own operators, whose functions the interpreter runs."""

from __future__ import annotations

import gc
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from torchwick import torch_private
from torchwick.dispatch.control_flow import cond, scan, while_loop
from torchwick.dispatch.dispatcher import Layer
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.operator import FALLTHROUGH, Operator
from torchwick.errors import Unsupported
from torchwick.frontend import tensors
from torchwick.frontend.generators import Generator
from torchwick.frontend.library.registry import handles
from torchwick.frontend.plain import snapshot
from torchwick.frontend.values import Raised, is_atom, is_permanent
from torchwick.ops import own

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


@handles(cond, torch.cond)
def call_cond(vm: Interpreter, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    if type(operands) is list:
        operands = tuple(vm.shadows.contents(operands))
    return tensors.recorded(vm, cond, _plain(vm, pred), _callback(vm, true_fn), _callback(vm, false_fn), operands)


@handles(while_loop, torch.while_loop)
def call_while_loop(
    vm: Interpreter, cond_fn: Any, body_fn: Any, carried: Any = None, carried_inputs: Any = None
) -> Any:
    carried = _plain(vm, carried_inputs if carried is None else carried)
    return tensors.recorded(vm, while_loop, _callback(vm, cond_fn), _callback(vm, body_fn), carried)


@handles(scan)
def call_scan(vm: Interpreter, fn: Any, init: Any, xs: Any) -> Any:
    return tensors.recorded(vm, scan, _callback(vm, fn), _plain(vm, init), _plain(vm, xs))


def _plain(vm: Interpreter, nested: Any) -> Any:
    """Something that can be taken apart without guards."""

    def leaf(value: Any) -> Any:
        if not isinstance(value, FakeTensor) and not is_permanent(value):
            if vm.heap.older(value):
                raise Unsupported(f"a branch or a loop passes on a `{type(value).__name__}` from outside the call")
            snapshot(vm, list(getattr(value, "__dict__", {}).values()), leaf)
        return value

    return snapshot(vm, nested, leaf)


def _callback(vm: Interpreter, function: Any) -> Any:
    """A subgraph repeats only a function's tensor ops, so it must have no other effect."""

    def call(*args: Any) -> Any:
        with torch_private.modes_set_aside(1):
            if vm.dispatcher.route.tracing is vm.tracing:
                return vm.call(function, *args)
            effects, before = len(vm.heap.effects), list(_new_objects(vm, [function, args]))
            try:
                result = _plain(vm, vm.call(function, *args))
            except Raised as raised:
                raise Unsupported(f"a branch or a loop raises {type(raised.error).__name__}") from None
            if len(vm.heap.effects) > effects or any(_state(value) != state for value, state, _ in before):
                raise Unsupported("a branch or a loop has a side effect in Python", "Return the value instead.")
            return result

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call


def _state(value: Any) -> list[int]:
    if type(value) is Generator:
        return [value.resumptions]
    is_native = type(value).__module__ in ("builtins", "collections", "itertools")
    return [operator.length_hint(value) if is_native else 0, *map(id, gc.get_referents(value))]


def _new_objects(vm: Interpreter, pending: list[Any]) -> Iterator[tuple[Any, list[int], list[Any]]]:
    """What the capture has made so far and the function might reach, each with its state and what keeps that valid."""
    pending += [(effect.args, effect.kwargs) for effect in vm.heap.effects]
    seen: dict[int, Any] = {id(vm): vm}
    while pending:
        value = pending.pop()
        if id(value) in seen or is_atom(value) or isinstance(value, FakeTensor) or vm.heap.older(value):
            continue
        seen[id(value)], parts = value, [] if type(value) is Generator else gc.get_referents(value)
        pending += parts
        yield value, _state(value), parts


@handles(Operator.__call__)
def call_operator(vm: Interpreter, op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the route of `Operator.__call__`, but never a node's: the implementation is compiled with the rest."""
    given = (*args, *kwargs.values())
    functions = [id(argument) for argument in given if callable(argument)]
    passed = [layer for called, layer, taken in vm.operator_calls if called is op and taken == functions]
    for layer in Layer:
        if layer in passed or (layer is Layer.AUTOGRAD and not own.needs_autograd(snapshot(vm, given, lambda v: v))):
            continue
        implementation = vm.heap.query(Operator.implementation, op, vm.heap.constant(layer))
        if implementation is None:
            raise Unsupported(*op.missing(layer))
        if implementation is FALLTHROUGH or layer is Layer.FAKE:
            continue
        if layer is Layer.BACKEND:
            break
        vm.operator_calls.append((op, layer, functions))
        try:
            return vm.call(implementation, *args, **kwargs)
        finally:
            vm.operator_calls.pop()
    return vm.call(implementation, *args, **kwargs)
