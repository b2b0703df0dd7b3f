"""Calls: finds out what kind of callable the program has, and runs it accordingly."""

from __future__ import annotations

import functools
import inspect
import types
from typing import TYPE_CHECKING, Any

from torchwick.errors import Unsupported
from torchwick.frontend import attributes, markers, spelling
from torchwick.frontend.decoder import decode
from torchwick.frontend.frames import Frame, bind_arguments
from torchwick.frontend.library import HANDLERS, call_native
from torchwick.frontend.values import MISSING, NATIVE_METHOD_TYPES, Raised, TailCall, name_of

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

_FUNCTION_FIELDS = vars(types.FunctionType)
# Each `singledispatch` function has its own copy, which only looks a class up. Its cache holds weak references.
_DISPATCH = functools.singledispatch.__code__.co_filename, "singledispatch.<locals>.dispatch"


def call(vm: Interpreter, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], resumable: bool = False) -> Any:
    while type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if resumable and vm.spells_out and (plain := spelling.of_call(vm, function, args, kwargs)):
        return call(vm, *plain, resumable)
    if handler := HANDLERS.get(id(function)):
        vm.heap.pin(function)
        result = handler.run(vm, *args, **kwargs)
        if type(result) is TailCall:
            return call(vm, *result, resumable)
        if result is not MISSING:
            return result
    kind = type(function)
    if kind is types.FunctionType:
        return call_python(vm, function, args, kwargs, resumable)
    if kind is types.BuiltinFunctionType or kind in NATIVE_METHOD_TYPES:
        return call_native(vm, function, args, kwargs, resumable and vm.spells_out)
    method = attributes.special_method(vm, function, "__call__")
    if method is MISSING:
        raise Raised(TypeError(f"'{vm.classes.type_of(function).__name__}' object is not callable"))
    return call(vm, method, args, kwargs, resumable)


def call_python(
    vm: Interpreter,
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
        result = handler.run(vm, function, *args, **kwargs)
        return call(vm, *result, resumable) if type(result) is TailCall else result
    if role := markers.role_of(code):
        return call(vm, markers.target(vm, function, role), args, kwargs, resumable)
    if (code.co_filename, code.co_qualname) == _DISPATCH and vm.heap.older(function):
        return vm.heap.query(function, *args, **kwargs)
    variables = bind_arguments(code, args, kwargs, default)
    if code.co_freevars:
        variables.update(zip(code.co_freevars, part("__closure__")))
    builtins = vm.heap.constant(_FUNCTION_FIELDS["__builtins__"].__get__(function))
    resumable &= not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    return vm.run(Frame(code, decode(code), vm.heap.pin(namespace), builtins, variables, is_resumable=resumable))
