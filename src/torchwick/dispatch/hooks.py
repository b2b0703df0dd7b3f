"""What no dispatch mode sees: `is_compiling`, and calls of an `autograd.Function`.

They are replaced while any thread is inside an entry point, and keep their usual meaning on every other thread.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchwick.dispatch import dispatcher
from torchwick.dispatch.schema import behaviour
from torchwick.errors import calling_location, warn
from torchwick.host import compatibility, pyruntime, torch_private
from torchwick.host.compatibility import Feature
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.symint import TORCH_NUMBERS, from_torch
from torchwick.ops import primitives
from torchwick.ops.table import aten

_thread = threading.local()
_lock = pyruntime.brief_lock()
_users = 0
_restorers: list[Callable[[], None]] = []


def is_compiling() -> bool:
    """Whether this thread's code is being captured, or is running under `FakeMode`."""
    return getattr(_thread, "depth", 0) > 0


def _copy_of(function: Any) -> Any:
    """None unless its code can be swapped for ours."""
    if type(function) is not types.FunctionType or function.__closure__:
        compatibility.note_missing("torch.compiler.is_compiling.__code__", Feature.TOOLKIT)
        return None
    copy = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_pytorchs_is_compiling = torch.compiler.is_compiling
_usual_is_compiling = _copy_of(_pytorchs_is_compiling)


def _either_is_compiling(*args: Any, **kwargs: Any) -> Any:
    """Its code runs in `torch.compiler`, so that it also serves those who imported the function by name."""
    from torchwick.dispatch.hooks import _usual_is_compiling, is_compiling

    return is_compiling() or _usual_is_compiling(*args, **kwargs)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    torch_private.check_before_capture()
    compatibility.require(Feature.TOOLKIT)
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _users
    _thread.depth = getattr(_thread, "depth", 0) + change
    with _lock:
        _users += change
        if _users == 0:
            while _restorers:
                _restorers.pop()()
        elif _users == change:
            _replace(_pytorchs_is_compiling, "__code__", _either_is_compiling.__code__)
            _replace(torch_private.FunctionBase, "apply", classmethod(_apply_function))
            if torch_private.has_native_apply:
                _replace(torch_private.FunctionContext, "__init__", _initialise_context)


def _replace(owner: Any, name: str, replacement: Any) -> None:
    if not isinstance(owner, type):
        _restorers.append(functools.partial(setattr, owner, name, getattr(owner, name)))
    elif name in vars(owner):
        _restorers.append(functools.partial(setattr, owner, name, vars(owner)[name]))
    else:
        _restorers.append(functools.partial(delattr, owner, name))
    setattr(owner, name, replacement)


_usual_initialiser = getattr(torch_private.FunctionContext, "__init__")  # noqa: B009


def _initialise_context(context: Any, /, *args: Any, **kwargs: Any) -> None:
    """A native `apply` that was taken from its class beforehand passes us by. Only its new context shows the call."""
    if _usual_initialiser is not object.__init__:
        _usual_initialiser(context, *args, **kwargs)
    cls = torch_private.function_of(context)
    active = dispatcher.innermost()
    is_expected = vars(_thread).pop("applying", None) is cls or cls is None or cls.__module__.startswith("torchwick.")
    if not is_expected and active and active.route.tracing and torch.is_grad_enabled():
        cause = f"`{cls.__name__}.apply` was looked up before the capture, so a replay gives no gradient through it"
        warn(cause, calling_location(), f"Write `{cls.__name__}.apply(...)` at the call, or use torchwick.compile.")


class SelfRecording(torch.autograd.Function):
    """A function of torchwick's, which records its own node and so is not one of the program's custom functions."""


def _apply_natively(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    _thread.applying = cls
    return torch_private.native_apply.__get__(None, cls)(*args, **kwargs)


def _apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A custom function's forward is recorded with gradients off, so the graph must be told whose backward it has."""
    apply = functools.partial(_apply_natively, cls)
    active = dispatcher.innermost()
    tracing = active.route.tracing if active else None
    if active is None or tracing is None or issubclass(cls, SelfRecording) or not torch.is_grad_enabled():
        return apply(*args, **kwargs)
    if torch_private.is_autograd_of_op(cls):  # replaying the op comes back here
        return apply(*args, **kwargs)
    nodes = tracing.graph.nodes
    operands = map_leaves(torch.Tensor, tracing.value_of, map_leaves(TORCH_NUMBERS, from_torch, args))
    start = len(nodes)
    result = apply(*args, **kwargs)
    writes = any(behaviour(node.op).writes for node in nodes[start:])
    if not writes:  # a result that is an argument must get an autograd node of its own
        given = [id(tensor) for tensor in leaves(torch.Tensor, args)]
        result = map_leaves(torch.Tensor, lambda tensor: aten.alias(tensor) if id(tensor) in given else tensor, result)
    if active.route.keeps_composites:
        del nodes[start:]
        tracing.record(primitives.custom_function, (cls, None, *operands), result)
    elif writes or any(behaviour(node.op).is_random for node in nodes[start:]):
        cause = f"`{cls.__name__}` writes in place or draws random numbers, so a replay gives no gradient through it"
        warn(cause, calling_location(), "Take gradients inside the captured function, or use torchwick.trace.")
    else:
        tracing.record(primitives.custom_function, (cls, result, *operands), result)
    return result
