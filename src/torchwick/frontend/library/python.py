"""Builtins, and the native parts of the standard library."""

from __future__ import annotations

import bisect
import collections
import contextlib
import contextvars
import functools
import heapq
import importlib
import math
import operator
import re
import sys
import threading
from typing import Any

import numpy

from torchwick.errors import Unsupported
from torchwick.frontend.library import imports
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import (
    attributes,
    containers,
    desugared,
    extremes,
    numbers,
    polyfills,
    protocols,
    tensors,
    truths,
)
from torchwick.frontend.objects.plain import as_key, by_value, is_plain
from torchwick.frontend.values import ATOM_TYPES, MISSING, Raised, TailCall, Token, is_atom, natively
from torchwick.host import pyruntime
from torchwick.ir.symint import from_torch


@handles_each(chr, ord, bin, hex, oct, ascii, divmod, re.compile, re.match, re.search, re.fullmatch, re.escape)
def pure(function: Any, vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    return natively(function, *by_value(vm, args), **by_value(vm, kwargs))


@handles(sys.getrecursionlimit)
def recursion_limit(vm: CallContext) -> Any:
    return vm.heap.query(pyruntime.recursion_limit)


handles(importlib.import_module)(imports.import_module)

# Conversions, and other builtins that only call a special method

_SPECIAL_METHODS = {len: "len", abs: "abs", repr: "repr", round: "round", operator.index: "index"}
_SPECIAL_METHODS |= {getattr(operator, name): name for name in ("abs", "neg", "pos", "invert", "setitem", "delitem")}


@handles_each(*_SPECIAL_METHODS)
def through_special_method(function: Any, vm: CallContext, owner: Any, *args: Any) -> Any:
    if numbers.is_dynamic(owner) and function in (abs, operator.abs):
        return numbers.operate("abs", owner)
    if numbers.is_dynamic(owner) and function is round and not args:
        return numbers.operate("round", owner) if numbers.kind_of(owner) is float else owner
    if numbers.is_dynamic(owner) and function is operator.index and numbers.kind_of(owner) is int:
        return owner
    return protocols.invoke(vm, owner, f"__{_SPECIAL_METHODS[function]}__", *args)


@handles_each(int, float, str)
def convert(kind: type, vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and kind is not str and tensors.holds_one_number(args[0]):
        args = (tensors.recorded(vm, args[0].item),)
    if len(args) == 1 and not kwargs and kind is not str and numbers.is_dynamic(args[0]):
        return (
            args[0] if numbers.kind_of(args[0]) is kind else numbers.operate("trunc" if kind is int else "float", *args)
        )
    if len(args) == 1 and not kwargs and type(args[0]) not in ATOM_TYPES:
        method = attributes.special_method(vm, args[0], f"__{kind.__name__}__")
        if method is not MISSING:
            return vm.call(method)
    return pure(kind, vm, *args, **kwargs)


@handles_each(math.floor, math.ceil, math.trunc)
def to_whole(function: Any, vm: CallContext, number: Any) -> Any:
    return numbers.operate(function.__name__, number) if numbers.is_dynamic(number) else MISSING


@handles_each(*numbers.DOMAINS)
def real_function(function: Any, vm: CallContext, *args: Any) -> Any:
    stays = len(args) == 1 and numbers.is_dynamic(args[0]) and numbers.DOMAINS[function](from_torch(args[0]))
    return numbers.operate(function.__name__, *args) if stays else MISSING


@handles(math.pow)
def real_power(vm: CallContext, *args: Any) -> Any:
    if len(args) != 2 or not all(map(numbers.is_number, args)) or not any(map(numbers.is_dynamic, args)):
        return MISSING
    floats = [convert(float, vm, number) for number in args]
    return numbers.operate("pow", *floats) if numbers.stays_symbolic("pow", *floats) else MISSING


@handles(numpy.ufunc.__call__)
def call_ufunc(vm: CallContext, ufunc: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On numbers it is pure. Arrays are left to a break."""
    is_scalar = all(numbers.is_number(arg) or isinstance(arg, numpy.generic) for arg in args)
    return pure(vm.heap.pin(ufunc), vm, *args) if is_scalar and not kwargs else MISSING


@handles(threading.Lock)
def make_lock(vm: CallContext) -> Any:
    return threading.Lock()


@handles(bool, operator.truth)
def to_bool(vm: CallContext, value: Any = False) -> Any:
    return truths.truth_of(vm, value)


@handles(format)
def format_value(vm: CallContext, value: Any, spec: str = "") -> Any:
    return (
        natively(format, *by_value(vm, (value, spec)))
        if type(value) in ATOM_TYPES
        else protocols.invoke(vm, value, "__format__", spec)
    )


@handles(vars(contextlib).get("_lookup_special", MISSING))
def special_method_or(vm: CallContext, owner: Any, name: str, default: Any) -> Any:
    """From Python 3.15 `ExitStack` finds methods with this, by way of weak references."""
    found = attributes.special_method(vm, owner, name)
    return default if found is MISSING else found


@handles(hash)
def hash_of(vm: CallContext, value: Any) -> Any:
    return protocols.invoke(vm, value, "__hash__")


@handles(slice)
def make_slice(vm: CallContext, *parts: Any) -> Any:
    return natively(slice, *parts)


@handles(range)
def make_range(vm: CallContext, *bounds: Any) -> Any:
    return natively(range, *(containers.as_position(vm, bound) for bound in bounds))


# Operators


def _register_operators() -> None:
    for name in "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split():  # noqa: SIM905
        handles(getattr(operator, f"__{name}__"))(lambda vm, a, b, name=name: protocols.binary(vm, name, a, b))
        handles(getattr(operator, f"__i{name}__"))(lambda vm, a, b, name=name: protocols.binary(vm, name, a, b, True))
    for name in ("lt", "le", "eq", "ne", "gt", "ge"):
        handles(getattr(operator, name))(lambda vm, a, b, name=name: protocols.compare(vm, name, a, b))
    handles(pow)(lambda vm, *args: protocols.binary(vm, "pow", *args) if len(args) == 2 else pure(pow, vm, *args))
    handles(operator.getitem)(protocols.get_item)
    handles(operator.contains)(protocols.contains)
    handles(operator.not_)(lambda vm, value: not protocols.truth(vm, value))
    handles(operator.is_)(lambda vm, a, b: vm.heap.identical(a, b))
    handles(operator.is_not)(lambda vm, a, b: not vm.heap.identical(a, b))


_register_operators()

# Consuming iterables


@handles(tuple)
def make_tuple(vm: CallContext, iterable: Any = ()) -> Any:
    return iterable if type(iterable) is tuple else tuple(protocols.all_items(vm, iterable))


_POLYFILLS = {
    any: polyfills.any_of,
    all: polyfills.all_of,
    min: polyfills.minimum,
    max: polyfills.maximum,
    functools.reduce: polyfills.fold,
    vars(collections).get("_count_elements"): polyfills.count_elements,
}


@handles_each(*_POLYFILLS)
def through_polyfill(function: Any, vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    are_floats = len(args) == 2 and all(numbers.is_number(arg) and numbers.kind_of(arg) is float for arg in args)
    if function in (min, max) and are_floats and not kwargs and any(map(numbers.is_dynamic, args)):
        return numbers.operate(function.__name__, *args)  # one capture then serves both sides of a clamp
    return TailCall(vm.heap.constant(_POLYFILLS[function]), args, kwargs)


handles(polyfills.better)(extremes.better)


@handles_each(sum, math.prod)
def fold_numbers(function: Any, vm: CallContext, iterable: Any, *start: Any, **named_start: Any) -> Any:
    """Numbers go to the real function, which may round less than a plain loop."""
    loop = vm.heap.constant(polyfills.total if function is sum else polyfills.product)
    if protocols.is_interpreted(vm, iterable):  # it may change an item after handing it over
        return vm.call_polyfill(desugared.fold_lazily, function, loop, iterable, *start, **named_start)
    values = protocols.all_items(vm, iterable)
    if all(type(value) in ATOM_TYPES for value in (*values, *start, *named_start.values())):
        vm.heap.note_use(*values)
        return natively(function, values, *start, **named_start)
    return vm.call(loop, values, *start, **named_start)


@handles(bisect.bisect_right)
def bisect_right(vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    """Schedulers find their phase with it."""
    return vm.call_polyfill(polyfills.place_after, *args) if len(args) == 2 and not kwargs else MISSING


@handles(sorted)
def sort(vm: CallContext, iterable: Any, *, key: Any = None, reverse: Any = False) -> list[Any]:
    values = protocols.all_items(vm, iterable)
    ranks = values if key is None else [vm.call(key, value) for value in values]
    if not is_plain(vm, ranks):
        ranks = list(
            map(functools.cmp_to_key(lambda a, b: -protocols.truth(vm, protocols.compare(vm, "lt", a, b))), ranks)
        )
    else:
        ranks = by_value(vm, ranks)
    order = natively(sorted, range(len(values)), key=ranks.__getitem__, reverse=protocols.truth(vm, reverse))
    return [values[position] for position in order]


@handles_each(heapq.heapify, heapq.heappush, heapq.heappop, heapq.heapreplace, heapq.heappushpop)
def on_heap(function: Any, vm: CallContext, heap: Any, *item: Any) -> Any:
    """Only where comparing the items can reach neither tensors nor tracked objects."""
    is_safe = type(heap) is list and not vm.heap.tracked(heap) and all(map(is_atom, (*heap, *item)))
    return natively(function, heap, *item) if is_safe else MISSING


# Exceptions in flight


@handles(sys.exc_info)
def exception_info(vm: CallContext) -> Any:
    if vm.handling is not None:
        return type(vm.handling), vm.handling, None
    vm.heap.guards.is_handling(vm.caller_is_handling)
    if vm.caller_is_handling:
        raise Unsupported("the program asks for an exception from outside the call")
    return None, None, None


@handles(sys.exception)
def handled_exception(vm: CallContext) -> Any:
    return exception_info(vm)[1]


# Context variables. What the program sets is kept aside, and is set for real only if it outlasts the capture.


@handles(contextvars.ContextVar.get)
def get_variable(vm: CallContext, variable: Any, default: Any = MISSING) -> Any:
    vm.heap.journal.cancel()
    if as_key(vm, variable) in vm.context:
        return vm.context[variable].value
    if vm.heap.query(_has_value, variable, default is MISSING):
        return vm.heap.query(contextvars.ContextVar.get, variable)
    if default is MISSING:
        raise Raised(LookupError(variable))
    return default


def _has_value(variable: Any, counting_default: bool) -> bool:
    try:
        return (variable.get() if counting_default else variable.get(MISSING)) is not MISSING
    except LookupError:
        return False


@handles(contextvars.ContextVar.set)
def set_variable(vm: CallContext, variable: Any, value: Any) -> Any:
    vm.heap.journal.cancel()
    token = vm.context[variable] = Token(variable, value, vm.context.get(as_key(vm, variable)), vm.user_location())
    return token


@handles(contextvars.ContextVar.reset)
def reset_variable(vm: CallContext, variable: Any, token: Any) -> None:
    vm.heap.journal.cancel()
    if type(token) is not Token:
        raise Unsupported("a context variable is reset with a token from outside the call")
    vm.context[variable] = token.earlier
    if token.earlier is None:
        del vm.context[variable]
