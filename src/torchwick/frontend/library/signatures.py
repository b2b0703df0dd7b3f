"""Tells a call that a handler was not written for from a fault in the handler.

Handlers take their arguments on trust, since nearly every call is well formed. The check is made after one has failed.
"""

from __future__ import annotations

import inspect
import types
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.objects.interface import HeapView
from torchwick.frontend.values import NATIVE_METHOD_TYPES, name_of


def require_fit(
    vm: HeapView, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], handler: Any = None
) -> None:
    """The call is left to CPython unless both the function and its handler take these arguments."""
    fits = _binds(function, args, kwargs) and (handler is None or _binds(handler, (vm, *args), kwargs))
    if not (fits and _has_receiver(vm, function, args)):
        raise Unsupported(f"`{name_of(function)}` is given arguments that cannot be captured") from None


def _binds(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # it has none to show
        return True
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _has_receiver(vm: HeapView, function: Any, args: tuple[Any, ...]) -> bool:
    """A method must be given an instance of its class first."""
    if type(function) is types.FunctionType and function.__code__.co_varnames[:1] == ("self",):
        owner = function.__globals__.get(function.__qualname__.rpartition(".")[0])
    elif type(function) is types.ClassMethodDescriptorType or getattr(function, "__name__", "") == "__new__":
        owner = type
    elif type(function) in NATIVE_METHOD_TYPES:
        owner = function.__objclass__
    else:
        owner = None
    if not isinstance(owner, type):
        return True
    return bool(args) and vm.classes.is_subclass(vm.classes.type_of(args[0]), owner)
