"""Two things in PyTorch that no mode sees. They are replaced while any thread is inside an entry point, and keep their
usual meaning on every other thread."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torchwick import pyruntime, torch_private
from torchwick.dispatch import dispatcher
from torchwick.dispatch.differentiating import RegionFunction
from torchwick.dispatch.schema import behaviour
from torchwick.errors import calling_location, warn
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.symint import TORCH_NUMBERS, from_torch
from torchwick.ops import own
from torchwick.ops.table import aten

_thread = threading.local()
_lock = pyruntime.brief_lock()
_users = 0
_ORIGINAL_CODE = torch.compiler.is_compiling.__code__


def is_compiling() -> bool:
    """Whether this thread's code is being captured, or is running under `FakeMode`."""
    return getattr(_thread, "depth", 0) > 0


def _pytorchs_is_compiling() -> bool:
    """Its code runs in `torch.compiler`, so that it also serves those who imported the function by name."""
    from torchwick.dispatch.hooks import is_compiling
    from torchwick.torch_private import is_pytorch_compiling

    return is_compiling() or is_pytorch_compiling()


@contextlib.contextmanager
def installed() -> Iterator[None]:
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
            torch.compiler.is_compiling.__code__ = _ORIGINAL_CODE
            torch_private.FunctionBase.apply = torch_private.native_apply
            if torch_private.has_native_apply:
                del torch_private.FunctionContext.__init__
        elif _users == change:
            torch.compiler.is_compiling.__code__ = _pytorchs_is_compiling.__code__
            torch_private.FunctionBase.apply = classmethod(_apply_function)
            if torch_private.has_native_apply:
                torch_private.FunctionContext.__init__ = _notice_application


def _notice_application(context: Any) -> None:
    """A native `apply` that was taken from its class beforehand passes us by. Only its new context shows the call."""
    cls, active = torch_private.function_of(context), dispatcher.innermost()
    is_expected = vars(_thread).pop("applying", None) is cls or cls.__module__.startswith("torchwick.")
    if not is_expected and active and active.route.tracing and torch.is_grad_enabled():
        cause = f"`{cls.__name__}.apply` was looked up before the capture, so a replay gives no gradient through it"
        warn(cause, calling_location(), f"Write `{cls.__name__}.apply(...)` at the call, or use torchwick.compile.")


def _apply_natively(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    _thread.applying = cls
    return super(torch_private.FunctionBase, cls).apply(*args, **kwargs)


def _apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """A custom function's forward is recorded with gradients off, so the graph must be told whose backward it has."""
    apply, active = functools.partial(_apply_natively, cls), dispatcher.innermost()
    tracing = active.route.tracing if active else None
    if active is None or tracing is None or cls is RegionFunction or not torch.is_grad_enabled():
        return apply(*args, **kwargs)
    if torch_private.is_autograd_of_op(cls):  # replaying the op comes back here
        return apply(*args, **kwargs)
    nodes = tracing.graph.nodes
    operands, start = (
        map_leaves(torch.Tensor, tracing.value_of, map_leaves(TORCH_NUMBERS, from_torch, args)),
        len(nodes),
    )
    result = apply(*args, **kwargs)
    writes = any(behaviour(node.op).writes for node in nodes[start:])
    if not writes:  # a result that is an argument must get a history of its own
        given = [id(tensor) for tensor in leaves(torch.Tensor, args)]
        result = map_leaves(torch.Tensor, lambda tensor: aten.alias(tensor) if id(tensor) in given else tensor, result)
    if active.route.keeps_composites:
        del nodes[start:]
        tracing.record(own.custom_function, (cls, None, *operands), result)
    elif writes or any(behaviour(node.op).is_random for node in nodes[start:]):
        cause = f"`{cls.__name__}` writes in place or draws random numbers, so a replay gives no gradient through it"
        warn(cause, calling_location(), "Take gradients inside the captured function, or use torchwick.trace.")
    else:
        tracing.record(own.custom_function, (cls, result, *operands), result)
    return result
