"""The transforms of `torch.func`. Each runs for real, above the dispatch layers, on a function that we interpret.

The layers so see only plain ops on plain fakes. The program sees the transform's wrappers, which pass for fakes.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import attributes, numbers, tensors
from torchwick.frontend.objects.heap import CELL_CONTENTS
from torchwick.frontend.objects.plain import by_value, snapshot
from torchwick.frontend.values import is_permanent
from torchwick.host import compatibility, torch_private

_func: Any = torch.func
_MAKERS = (_func.grad, _func.grad_and_value, _func.vmap, _func.jacrev, _func.jacfwd)


@handles(*(make(abs).__code__ for make in _MAKERS))
def call_transformed(vm: CallContext, transformed: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What a transform returns is a closure over the user's function and the options."""

    def cell_for(name: str, cell: Any) -> Any:
        value = vm.heap.read_field(cell, CELL_CONTENTS)
        if name == "func":
            return types.CellType(_interpreted(vm, value))
        return types.CellType(value if is_permanent(value) else by_value(vm, value))

    code = transformed.__code__
    cells = tuple(map(cell_for, code.co_freevars, attributes.get_attribute(vm, transformed, "__closure__")))
    return _run(vm, types.FunctionType(code, transformed.__globals__, closure=cells), args, kwargs)


@handles(_func.jvp)
def jvp(vm: CallContext, func: Any, *args: Any, **kwargs: Any) -> Any:
    return _run(vm, lambda *args, **kwargs: _func.jvp(_interpreted(vm, func), *args, **kwargs), args, kwargs)


@handles(_func.vjp)
def vjp(vm: CallContext, func: Any, *args: Any, **kwargs: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        results, pull, *others = _func.vjp(_interpreted(vm, func), *args, **kwargs)
        return results, Pullback(pull), *others

    return _run(vm, run, args, kwargs)


class Pullback:
    """The function that `vjp` returns. It holds fakes, so it cannot outlive the capture."""

    def __init__(self, pull: Callable[..., Any]) -> None:
        self.pull = pull

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.pull(*args, **kwargs)


@handles(Pullback.__call__)
def pull_back(vm: CallContext, pullback: Pullback, *args: Any, **kwargs: Any) -> Any:
    return _run(vm, pullback, args, kwargs)


def _run(vm: CallContext, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    compatibility.require(compatibility.Feature.TRANSFORMS)
    if vm.dispatcher.route.tracing is not vm.tracing:
        raise Unsupported("a transform of `torch.func` is used inside a branch or a loop")
    args, kwargs = _plain(vm, (args, kwargs))
    return tensors.recorded(vm, lambda: _for_program(function(*args, **kwargs)))


def _interpreted(vm: CallContext, function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _for_program((args, kwargs))
        with torch_private.modes_set_aside(1):
            return _plain(vm, vm.call(function, *args, **kwargs))

    return call


def _for_program(nested: Any) -> Any:
    for leaf in torch_private.pytree.tree_leaves(nested):
        if isinstance(leaf, torch.Tensor):
            tensors.disguise_wrapper(leaf)
    return nested


def _plain(vm: CallContext, nested: Any) -> Any:
    """A transform takes apart whatever PyTorch knows as a container, so each must be the capture's own."""

    def leaf(value: Any) -> Any:
        if isinstance(value, FakeTensor) or numbers.is_dynamic(value):
            return value
        if vm.heap.tracked(value) and not torch_private.pytree.tree_is_leaf(value):
            raise Unsupported(f"a transform is given a `{type(value).__name__}` from outside the call", "Pass a dict.")
        return value

    return snapshot(vm, nested, leaf)
