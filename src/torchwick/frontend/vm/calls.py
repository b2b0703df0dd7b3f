"""Calls: finds out what kind of callable the program has, and runs it accordingly."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.bytecode.decoder import decode
from torchwick.frontend.execution.frames import Frame, bind_arguments
from torchwick.frontend.instructions import desugaring
from torchwick.frontend.library import (  # noqa: F401 (for the handlers that they register)
    attention,
    autograd,
    cached,
    class_statements,
    composites,
    constructors,
    custom_functions,
    deferred,
    distributed,
    encoder,
    iteration,
    objects,
    operators,
    optimizers,
    python,
    python_random,
    pytorch,
    quantized,
    scopes,
    signatures,
    subclasses,
    transforms,
)
from torchwick.frontend.library.methods import call_native
from torchwick.frontend.library.registry import HANDLERS, CallHandler
from torchwick.frontend.objects import attributes
from torchwick.frontend.values import MISSING, NATIVE_METHOD_TYPES, Raised, TailCall, name_of
from torchwick.frontend.vm import markers
from torchwick.frontend.vm.interface import CallRunner

_FUNCTION_FIELDS = vars(types.FunctionType)
# Each `singledispatch` function has its own copy, which only looks a class up. Its cache holds weak references.
_DISPATCH = functools.singledispatch.__code__.co_filename, "singledispatch.<locals>.dispatch"


def call(vm: CallRunner, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], resumable: bool = False) -> Any:
    while type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if vm.modes.device is not None and scopes.takes_default_device(function, kwargs):
        return vm.call_polyfill(scopes.on_device, function, vm.modes.device, args, kwargs)
    if attributes.has_constant_result(function):
        vm.heap.journal.cancel()
        result = markers.constant_result(vm, function, args, kwargs)
        if result is not MISSING:
            return result
    if markers.is_allowed_in_graph(function):
        vm.heap.journal.cancel()
        return markers.call_allowed(vm, function, args, kwargs, lambda: _call(vm, function, args, kwargs, resumable))
    return _call(vm, function, args, kwargs, resumable)


def _call(vm: CallRunner, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], resumable: bool) -> Any:
    if resumable and vm.desugars and (plain := desugaring.of_call(vm, function, args, kwargs)):
        return call(vm, *plain, resumable)
    if (handler := HANDLERS.get(id(function))) and not subclasses.is_op_on_wrapper(vm, function, args, kwargs):
        vm.heap.pin(function)
        try:
            result = _handle(vm, handler, args, kwargs)
        except Exception:
            signatures.require_fit(vm, function, args, kwargs, handler.run)
            raise
        if type(result) is TailCall:
            return call(vm, *result, resumable)
        if result is not MISSING:
            return result
    kind = type(function)
    if kind is types.FunctionType:
        return vm.repeats.call(function, args, kwargs, lambda: call_python(vm, function, args, kwargs, resumable))
    if kind is types.BuiltinFunctionType or kind in NATIVE_METHOD_TYPES:
        try:
            return call_native(vm, function, args, kwargs, resumable and vm.desugars)
        except Exception:
            signatures.require_fit(vm, function, args, kwargs)
            raise
    method = attributes.special_method(vm, function, "__call__")
    if method is MISSING:
        raise Raised(TypeError(f"'{vm.classes.type_of(function).__name__}' object is not callable"))
    return call(vm, method, args, kwargs, resumable)


def _handle(vm: CallRunner, handler: CallHandler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if handler.is_journaled:
        return handler.run(vm, *args, **kwargs)
    vm.heap.journal.cancel()
    try:
        return handler.run(vm, *args, **kwargs)
    finally:
        vm.heap.journal.cancel()


def call_python(
    vm: CallRunner,
    function: types.FunctionType,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    resumable: bool = False,
) -> Any:
    """A function is guarded by its parts, not its identity, so a closure made anew for each call compiles once."""

    def part(name: str) -> Any:
        return vm.heap.read_field(function, _FUNCTION_FIELDS[name])

    def default(name: str, from_end: int | None) -> Any:
        defaults = part("__kwdefaults__" if from_end is None else "__defaults__")
        if defaults is None:
            return MISSING
        if from_end is None:
            return vm.shadows.get(defaults, name)
        return defaults[-from_end] if from_end <= len(defaults) else MISSING

    code, namespace = part("__code__"), part("__globals__")
    if type(namespace) is not dict:
        raise Unsupported(f"the globals of `{name_of(function)}` are no plain dict")
    if handler := HANDLERS.get(id(code)):  # for every closure of one definition
        result = _handle(vm, handler, (function, *args), kwargs)
        return call(vm, *result, resumable) if type(result) is TailCall else result
    if role := markers.role_of(code):
        vm.heap.journal.cancel()
        return call(vm, markers.target(vm, function, role), args, kwargs, resumable)
    if (code.co_filename, code.co_qualname) == _DISPATCH and vm.heap.tracked(function):
        return vm.heap.query(function, *args, **kwargs)
    variables = bind_arguments(code, args, kwargs, default)
    if code.co_freevars:
        variables.update(zip(code.co_freevars, part("__closure__")))
    builtins = vm.heap.constant(_FUNCTION_FIELDS["__builtins__"].__get__(function))
    resumable &= not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    return vm.run(Frame(code, decode(code), vm.heap.single_out(namespace), builtins, variables, is_resumable=resumable))
