"""Calls of torchwick itself: control flow and the user's own operators, whose functions the interpreter runs."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.control_flow.operators import as_carried, cond, scan, while_loop
from torchwick.dispatch.dispatcher import Layer
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.operator import FALLTHROUGH, Operator
from torchwick.errors import Unsupported
from torchwick.frontend.control_flow import purity
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import numbers, protocols, tensors
from torchwick.frontend.objects.plain import snapshot
from torchwick.frontend.values import MISSING, is_permanent
from torchwick.host.importing import LazyNames
from torchwick.ops import primitives


@handles(LazyNames.__call__)
def fetch_public_name(vm: CallContext, names: LazyNames, name: str) -> Any:
    """A capture changes nothing, so the module does not get to keep the name."""
    return vm.heap.query(LazyNames.fetch, names, name) if name in vm.heap.pin(names).homes else MISSING


@handles(cond, torch.cond)
def call_cond(vm: CallContext, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    if type(operands) is list:
        operands = tuple(vm.shadows.contents(operands))
    with vm.merges.arrival() as may_merge:
        pred = _plain(vm, pred) if may_merge else protocols.truth(vm, pred)
        return tensors.recorded(vm, cond, pred, _callback(vm, true_fn), _callback(vm, false_fn), operands)


@handles(while_loop, torch.while_loop)
def call_while_loop(
    vm: CallContext, cond_fn: Any, body_fn: Any, carried: Any = None, carried_inputs: Any = None
) -> Any:
    carried = _plain(vm, carried_inputs if carried is None else carried)
    while True:
        with vm.merges.arrival() as may_merge:
            if may_merge:
                return tensors.recorded(vm, while_loop, _callback(vm, cond_fn), _callback(vm, body_fn), carried)
        if not protocols.truth(vm, vm.call(cond_fn, *carried)):
            return tuple(carried)
        carried = as_carried(_plain(vm, vm.call(body_fn, *carried)))


@handles(scan)
def call_scan(vm: CallContext, fn: Any, init: Any, xs: Any) -> Any:
    return tensors.recorded(vm, scan, _callback(vm, fn), _plain(vm, init), _plain(vm, xs))


def _plain(vm: CallContext, nested: Any) -> Any:
    """Something that can be taken apart without guards."""

    def leaf(value: Any) -> Any:
        if not (isinstance(value, FakeTensor) or is_permanent(value) or numbers.is_dynamic(value)):
            if vm.heap.tracked(value):
                raise Unsupported(f"a branch or a loop passes on a `{type(value).__name__}` from outside the call")
            snapshot(vm, list(getattr(value, "__dict__", {}).values()), leaf)
        return value

    return snapshot(vm, nested, leaf)


def _callback(vm: CallContext, function: Any) -> Any:
    def call(*args: Any) -> Any:
        with purity.in_subgraph(vm, [function, args]):
            return _plain(vm, vm.call(function, *args))

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call


@handles(Operator.__call__)
def call_operator(vm: CallContext, op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the route of `Operator.__call__`, but never a node's: the implementation is compiled with the rest."""
    given = (*args, *kwargs.values())
    functions = [id(argument) for argument in given if callable(argument)]
    passed = [layer for called, layer, taken in vm.operator_calls if called is op and taken == functions]
    for layer in Layer:
        if layer in passed or (
            layer is Layer.AUTOGRAD and not primitives.needs_autograd(snapshot(vm, given, lambda v: v))
        ):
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
