"""The operations on objects that instructions are made of, each with its three ways to run."""

from __future__ import annotations

import functools
import importlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

from torchwick.frontend.execution.machine import Machine
from torchwick.frontend.instructions import desugaring
from torchwick.frontend.instructions.interface import Executor, Operation
from torchwick.frontend.library import imports
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.objects import attributes, containers, desugared, numbers, protocols, text, truths
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.plain import as_key
from torchwick.frontend.values import MISSING, Raised, natively
from torchwick.host.pysource import FunctionWriter


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda vm, *operands: vm.call(function, *operands)


def _invoking(name: str) -> Callable[..., Any]:
    return lambda vm, owner, *operands: protocols.invoke(vm, owner, name, *operands)


# Attributes and items


def _delete_attribute(vm: ObjectSpace, owner: Any, name: str) -> None:
    attributes.set_attribute(vm, owner, name, MISSING)


def _context_method_plainly(owner: Any, name: str) -> Any:
    if not hasattr(type(owner), name):
        raise TypeError(f"'{type(owner).__name__}' object does not support the context manager protocol")
    return functools.partial(getattr(type(owner), name), owner)


def _context_method(vm: ObjectSpace, owner: Any, name: str) -> Any:
    method = attributes.special_method(vm, owner, name)
    if method is MISSING:
        raise Raised(TypeError("the object does not support the context manager protocol"))
    return method


GET_ATTRIBUTE = Operation(_calling(getattr), attributes.get_attribute, desugaring.get_attribute)
SET_ATTRIBUTE = Operation(_calling(setattr), attributes.set_attribute, desugaring.change_attribute)
DELETE_ATTRIBUTE = Operation(_calling(delattr), _delete_attribute, desugaring.change_attribute)
CONTEXT_METHOD = Operation(_calling(_context_method_plainly), _context_method)
TRACEBACK = Operation(lambda vm, error: error.__traceback__, lambda vm, error: None)

GET_ITEM = Operation(_calling(operator.getitem), protocols.get_item, desugaring.get_item)
SET_ITEM = Operation(_calling(operator.setitem), _invoking("__setitem__"), desugaring.change_item)
DELETE_ITEM = Operation(_calling(operator.delitem), _invoking("__delitem__"), desugaring.change_item)


# Operators, each of which takes its name first


def _operator_plainly(vm: Machine, name: str, *operands: Any) -> Any:
    return vm.call(getattr(operator, f"__{name}__"), *operands)


def _unary(vm: ObjectSpace, name: str, operand: Any) -> Any:
    if name == "neg" and numbers.is_dynamic(operand):
        return numbers.operate("mul", operand, -1)
    return protocols.invoke(vm, operand, f"__{name}__")


UNARY = Operation(_operator_plainly, _unary, desugaring.unary)
BINARY = Operation(_operator_plainly, protocols.binary, desugaring.binary)
COMPARE = Operation(_operator_plainly, truths.compared, desugaring.binary)
IN_PLACE = Operation(
    lambda vm, name, *operands: _operator_plainly(vm, f"i{name}", *operands),
    functools.partial(protocols.binary, in_place=True),
    functools.partial(desugaring.binary, in_place=True),
)


# Truth, text and calls

TRUTH = Operation(_calling(bool), protocols.truth, desugaring.truth)
TO_BOOL = TRUTH._replace(model=truths.truth_of)  # for a result that is not needed at once
NOT = Operation(
    _calling(operator.not_),
    truths.negation_of,
    functools.partial(desugaring.truth, negated=True),
)
CONTAINS = Operation(
    lambda vm, container, item, negated: vm.call(operator.contains, container, item) != negated,
    lambda vm, container, item, negated: protocols.contains(vm, container, item) != negated,
    desugaring.contains,
)
FORMAT = Operation(_calling(format), text.formatted)


def _call(vm: Machine, function: Any, *args: Any) -> Any:
    return vm.call(function, *args)


def _call_unpacked(vm: Executor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return vm.tail_call(function, tuple(protocols.all_items(vm, args)), kwargs)


CALL_BUILTIN = Operation(_call, _call, desugaring.call_builtin)
CALL_CONTAINER_METHOD = Operation(_call, containers.call_method, desugaring.call_builtin)
CALL_UNPACKED = Operation(
    lambda vm, function, args, kwargs: vm.call(function, *vm.call(tuple, args), **kwargs),
    _call_unpacked,
    desugaring.call_unpacked,
)


# Building and unpacking


def _merge_plainly(vm: Machine, merged: dict[Any, Any], source: Any, must_be_new: bool) -> None:
    merged.update(vm.call(lambda: dict(**merged, **source) if must_be_new else {**source}))


def _merge(vm: ObjectSpace, merged: dict[Any, Any], source: Any, must_be_new: bool) -> None:
    entries = protocols.entries(vm, source)
    if entries is None:
        raise Raised(TypeError("the argument after ** must be a mapping"))
    for key, value in entries:
        if as_key(vm, key) in merged and must_be_new:
            raise Raised(TypeError(f"got multiple values for keyword argument '{key}'"))
        if must_be_new and not isinstance(key, str):
            raise Raised(TypeError("keywords must be strings"))
        merged[key] = value


@functools.cache
def _unpacker(count: int, starred: int | None = None) -> Callable[..., Any]:
    """A real assignment, so that its errors are CPython's own."""
    pattern = ", ".join(f"{'*' if place == starred else ''}v{place}" for place in range(count))
    return FunctionWriter("unpack").build(["value"], [f"[{pattern}] = value", f"return [{pattern.replace('*', '')}]"])


def _unpack(vm: ObjectSpace, iterable: Any, count: int) -> Any:
    values = natively(list, itertools.islice(protocols.items(vm, iterable), count + 1))
    return natively(desugared.unpack, values, count) if len(values) != count else values


def _unpack_starred(vm: ObjectSpace, iterable: Any, before: int, after: int) -> Any:
    return natively(desugared.unpack_starred, protocols.all_items(vm, iterable), before, after)


BUILD_SET = Operation(_calling(set), lambda vm, keys: {as_key(vm, key) for key in keys})
BUILD_DICT = Operation(_calling(dict), lambda vm, pairs: {as_key(vm, key): value for key, value in pairs})
MERGE = Operation(_merge_plainly, _merge)
UNPACK = Operation(lambda vm, iterable, count: vm.call(_unpacker(count), iterable), _unpack, desugaring.unpack)
UNPACK_STARRED = Operation(
    lambda vm, iterable, before, after: vm.call(_unpacker(before + 1 + after, before), iterable),
    _unpack_starred,
    desugaring.unpack_starred,
)


# Iteration. These give whether the iterator has ended, and what it yielded or returned.


def _as_step(item: Any) -> tuple[bool, Any]:
    return item is MISSING, item


def _send(vm: ObjectSpace, inner: Any, value: Any) -> tuple[bool, Any]:
    try:
        if value is None:
            return False, vm.call(next, inner)
        return False, vm.call(attributes.get_attribute(vm, inner, "send"), value)
    except Raised as raised:
        if not isinstance(raised.error, StopIteration):
            raise
        return True, raised.error.value


ADVANCE = Operation(
    lambda vm, iterator: _as_step(vm.call(next, iterator, MISSING)),
    lambda vm, iterator: _as_step(protocols.advance(vm, iterator)),
    desugaring.advance,
)
SEND = Operation(_calling(desugared.advance), _send, desugaring.advance)


# Imports


def _import(vm: CallContext, name: str, namespace: dict[str, Any], _: None, wanted: Any, level: int) -> Any:
    package = vm.shadows.get(namespace, "__package__") if level else None
    module = imports.import_module(vm, "." * level + name, package)
    return module if wanted else imports.import_module(vm, name.partition(".")[0])


def _import_from_plainly(vm: Machine, module: Any, name: str) -> Any:
    found = vm.call(getattr, module, name, MISSING)
    return vm.call(importlib.import_module, f"{module.__name__}.{name}") if found is MISSING else found


def _import_from(vm: CallContext, module: Any, name: str) -> Any:
    found = attributes.find_attribute(vm, module, name)
    return imports.import_module(vm, f"{module.__name__}.{name}") if found is MISSING else found


IMPORT = Operation(lambda vm, *operands: vm.call(__import__, *operands), _import)
IMPORT_FROM = Operation(_import_from_plainly, _import_from)
