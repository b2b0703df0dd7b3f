"""Native functions and methods that are recognised by their owner or their name, and not one by one."""

from __future__ import annotations

import math
import re
import threading
import types
from typing import Any

import torch

from torchwick.errors import Unsupported
from torchwick.frontend.library import objects, subclasses
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.objects import attributes, containers, extremes, numbers, polyfills, protocols, tensors, truths
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.iterators import Imitation
from torchwick.frontend.objects.plain import DICT_VIEWS, as_key, by_value
from torchwick.frontend.values import ATOM_TYPES, MISSING, Counted, NextItem, name_of, natively
from torchwick.host import compatibility

_LOCK = type(threading.Lock())
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_GENERATOR_ARGUMENTS = {"__next__": (0,), "send": (1,), "throw": (1, 2, 3), "close": (0,)}  # how many each takes
_GENERATOR_METHODS = [vars(types.GeneratorType)[name] for name in _GENERATOR_ARGUMENTS]
_PURE_MODULES = ("math", "math.integer", "cmath", "unicodedata")


def call_native(vm: CallContext, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], resumable: bool) -> Any:
    if tensors.is_operator(function):
        if function is torch.Tensor.item and len(args) == 1 and truths.would_be_one(vm, args[0]):
            return truths.truth_of(vm, args[0])
        if truths.fills_with_one(function.__name__, args):
            return truths.filled(vm, function, args, kwargs)
        args = extremes.as_operands(vm, function.__name__, args)
        return subclasses.call_operator(vm, function, args, kwargs)
    result = MISSING
    if function in _GENERATOR_METHODS and args and (generator := vm.generator_for(args[0])):
        result = _call_on_generator(vm, generator, function.__name__, args[1:], resumable)
    elif type(function) is not types.BuiltinFunctionType:
        result = _call_method(vm, function, *args, **kwargs)
    elif function.__name__ == "__new__":
        result = objects.allocate(vm, function.__self__, *args, **kwargs)
    elif getattr(function.__self__, "__name__", None) in _PURE_MODULES:
        result = natively(function, *by_value(vm, args), **by_value(vm, kwargs))
    if result is MISSING:
        if str(getattr(function, "__module__", "")).startswith("torch"):  # it may be one that we knew by another name
            compatibility.require(compatibility.Feature.SOME_STEPS)
        raise Unsupported(f"`{name_of(function)}` is native code whose effects are unknown")
    return result


def _call_method(vm: CallContext, method: Any, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, name = method.__objclass__, method.__name__
    if name == "__hash__":
        vm.heap.tie_to_process("a hash")
    if name in ("__getattribute__", "__setattr__", "__delattr__") and not (args and isinstance(args[0], str)):
        return MISSING
    if name == "__getattribute__":
        return attributes.native_getattribute(vm, method, receiver, *args)
    if name in ("__setattr__", "__delattr__"):
        attributes.native_setattr(vm, method, receiver, *args)
        return None
    if name == "__get__" and args:
        instance = MISSING if args[0] is None else args[0]
        return attributes.native_get(
            vm, owner, receiver, instance, args[1] if args[1:] else vm.classes.type_of(instance)
        )
    if owner is torch.Size and name in _COMPARISONS:  # on some versions it has its own copies of a tuple's
        return vm.call(getattr(tuple, name), receiver, *args)
    if owner in containers.OWNERS:
        return containers.call_method(vm, method, receiver, *args, **kwargs)
    if owner in ATOM_TYPES or owner is slice:
        return _call_on_atom(vm, method, receiver, args, kwargs)
    if issubclass(type(receiver), Imitation) and name in ("__iter__", "__next__", "__copy__"):
        return protocols.invoke(vm, receiver, name)
    if vm.heap.tracked(receiver):
        if name == "__next__":
            raise NextItem(f"the program advances a `{type(receiver).__name__}` from outside the call", "Pass a list.")
        return receiver if name == "__iter__" and hasattr(owner, "__next__") else MISSING
    if owner is _LOCK:
        return natively(method, receiver, *args)
    if type(receiver) in (Generator, Counted):
        return natively(getattr(receiver, name)) if name in ("__iter__", "__next__") else MISSING
    if issubclass(owner, BaseException) and name in ("__init__", "with_traceback"):
        return natively(method, receiver, *args, **kwargs)
    if issubclass(owner, BaseException) and name in ("__str__", "__repr__"):
        return natively(method, by_value(vm, receiver))
    if issubclass(owner, DICT_VIEWS):
        return _call_on_view(vm, method, receiver, args)
    if owner is re.Match or (name in ("__iter__", "__next__") and protocols.is_native_iterator(vm, receiver)):
        return natively(method, receiver, *by_value(vm, args))
    return MISSING


def _call_on_atom(vm: CallContext, method: Any, receiver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    if name in ("__enter__", "__exit__"):
        return MISSING
    if name in ("join", "__getitem__") and len(args) != 1:
        return MISSING
    if name == "join":
        args = (protocols.all_items(vm, *args),)
    elif name == "__getitem__":
        args = (containers.as_position(vm, *args),)
    if type(receiver) is torch.Size and name in ("__getitem__", "__add__", "__radd__", "numel"):
        parts = list(receiver)
        return numbers.for_program(math.prod(parts) if name == "numel" else natively(method, receiver, *args))
    return natively(method, by_value(vm, receiver), *by_value(vm, args), **by_value(vm, kwargs))


def _call_on_generator(vm: CallContext, generator: Generator, name: str, args: tuple[Any, ...], resumable: bool) -> Any:
    if len(args) not in _GENERATOR_ARGUMENTS[name]:
        return MISSING
    if name == "throw":
        error = args[1] if args[1:] and args[1] is not None else args[0]
        error = vm.call(error) if isinstance(error, type) else error
        return (
            generator.throw(error, resumable)
            if isinstance(error, BaseException) and not vm.heap.tracked(error)
            else MISSING
        )
    if name == "close":
        generator.close()
        return None
    (value,) = args if name == "send" else (None,)
    return generator.send(value, resumable)


def _call_on_view(vm: CallContext, method: Any, view: Any, args: tuple[Any, ...]) -> Any:
    name = method.__name__
    if name in ("__iter__", "__reversed__", "__len__"):
        return natively(method, view)
    if name == "__contains__" and len(args) == 1:
        is_keys = isinstance(view, DICT_VIEWS[0])
        return (
            natively(method, view, as_key(vm, *args)) if is_keys else vm.call_polyfill(polyfills.contains, view, *args)
        )
    return natively(getattr(by_value(vm, view), name), *by_value(vm, args))
