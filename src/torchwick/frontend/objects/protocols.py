"""Operators, truth and iteration, in terms of special methods."""

from __future__ import annotations

import operator
import types
from collections.abc import Iterator
from typing import Any

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported, is_library
from torchwick.frontend.objects import extremes, numbers, polyfills
from torchwick.frontend.objects.attributes import find_attribute, special_method
from torchwick.frontend.objects.dynamic_keys import UnreadKeys, fixed
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.plain import by_value
from torchwick.frontend.objects.shadows import CONTAINERS, container_kind
from torchwick.frontend.values import (
    ATOM_TYPES,
    MISSING,
    NATIVE_METHOD_TYPES,
    Choice,
    Counted,
    LazyString,
    Raised,
    natively,
)

_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}


def invoke(vm: ObjectSpace, owner: Any, name: str, *args: Any) -> Any:
    """Calls a special method that must exist."""
    method = special_method(vm, owner, name)
    if method is MISSING:
        raise Raised(TypeError(f"'{vm.classes.type_of(owner).__name__}' object does not support {name}"))
    return vm.call(method, *args)


def truth(vm: ObjectSpace, value: Any) -> bool:
    if type(value) in ATOM_TYPES or type(value) is tuple:
        return bool(value)
    if numbers.is_dynamic(value):
        return bool(numbers.operate("ne", value, 0))
    for name in ("__bool__", "__len__"):
        if (method := special_method(vm, value, name)) is not MISSING:
            return truth(vm, vm.call(method))
    return True


def operator_attempts(
    vm: ObjectSpace, name: str, left: Any, right: Any, in_place: bool = False
) -> list[tuple[Any, str, Any]]:
    """The left operand is asked and then the right, unless the right is a subclass, which gets the first word."""
    attempts = [(left, method, right) for method in ([f"__i{name}__"] if in_place else []) + [f"__{name}__"]]
    left_class, right_class = vm.classes.type_of(left), vm.classes.type_of(right)
    if name in _MIRRORED or left_class is not right_class:
        reflected = f"__{_MIRRORED[name]}__" if name in _MIRRORED else f"__r{name}__"
        overrides = vm.classes.lookup(right_class, reflected) is not vm.classes.lookup(left_class, reflected)
        takes_over = right_class is not left_class and vm.classes.is_subclass(right_class, left_class)
        goes_first = takes_over and (overrides or name in _MIRRORED)
        attempts.insert(-1 if goes_first else len(attempts), (right, reflected, left))
    methods = [vm.classes.lookup(vm.classes.type_of(owner), method) for owner, method, _ in attempts]
    return [
        attempt
        for attempt, method in zip(attempts, methods)
        if method is not MISSING and not _would_decline(method, attempt[2])
    ]


def _first_answer(vm: ObjectSpace, name: str, left: Any, right: Any, in_place: bool = False) -> Any:
    for owner, method, other in operator_attempts(vm, name, left, right, in_place):
        if (result := invoke(vm, owner, method, other)) is not NotImplemented:
            return result
    return NotImplemented


def _would_decline(method: Any, other: Any) -> bool:
    """The operators of builtin values know only other builtin values."""
    if type(method) not in NATIVE_METHOD_TYPES or method.__objclass__ not in (*ATOM_TYPES, *CONTAINERS, tuple):
        return False
    if method is str.__mod__ or method is list.__iadd__:
        return False
    kind = type(other)
    if kind in ATOM_TYPES or container_kind(other) or issubclass(kind, int | float | str | tuple | type):
        return False
    return kind.__module__ != "builtins"


def binary(vm: ObjectSpace, name: str, left: Any, right: Any, in_place: bool = False) -> Any:
    vm.heap.note_use(left, right)
    if name == "add" and LazyString in (kinds := {type(left), type(right)}) and kinds <= {LazyString, str}:
        return LazyString(operator.add, left, right)
    if type(left) is Choice or type(right) is Choice:
        return extremes.operate(vm, name, left, right, in_place)
    if numbers.is_dynamic(left) or numbers.is_dynamic(right):
        if numbers.stays_symbolic(name, left, right):
            return numbers.operate(name, left, right)
        left, right = _fixed_unless_for_a_tensor(left, right)
    if name == "mod" and type(left) is str:
        right = by_value(vm, right)
    if type(left) in ATOM_TYPES and type(right) in ATOM_TYPES:
        return natively(getattr(operator, f"__{name}__"), left, right)
    result = _first_answer(vm, name, left, right, in_place)
    return _no_operator(vm, name, left, right) if result is NotImplemented else result


def _fixed_unless_for_a_tensor(left: Any, right: Any) -> tuple[Any, Any]:
    return (left, right) if FakeTensor in (type(left), type(right)) else (numbers.fixed(left), numbers.fixed(right))


def compare(vm: ObjectSpace, name: str, left: Any, right: Any) -> Any:
    left, right = fixed(left), fixed(right)
    if name not in ("eq", "ne"):
        vm.heap.note_use(left, right)
    if numbers.is_dynamic(left) or numbers.is_dynamic(right):
        if numbers.is_number(left) and numbers.is_number(right):
            return numbers.operate(name, left, right)
        if name in ("eq", "ne") and {type(left), type(right)} & {type(None), str}:
            return name == "ne"
        left, right = _fixed_unless_for_a_tensor(left, right)
    if type(left) in ATOM_TYPES and type(right) in ATOM_TYPES:
        return natively(getattr(operator, name), left, right)
    result = _first_answer(vm, name, left, right)
    if result is NotImplemented and name in ("eq", "ne"):
        return vm.heap.identical(left, right) == (name == "eq")
    return _no_operator(vm, name, left, right) if result is NotImplemented else result


def _no_operator(vm: ObjectSpace, name: str, left: Any, right: Any) -> Any:
    kinds = " and ".join(repr(vm.classes.type_of(operand).__name__) for operand in (left, right))
    if name == "mul" and FakeTensor in (type(left), type(right)):
        raise Unsupported("a sequence is repeated by the value of a tensor")
    raise Raised(TypeError(f"unsupported operand type(s) for {name}: {kinds}"))


def get_item(vm: ObjectSpace, owner: Any, key: Any) -> Any:
    if type(key) is int and (type(owner) is tuple or type(owner) in ATOM_TYPES):
        return natively(operator.getitem, owner, key)
    if issubclass(type(owner), type) and special_method(vm, owner, "__getitem__") is MISSING:
        if _subscripts_itself(vm, owner):
            return vm.call(find_attribute(vm, owner, "__class_getitem__"), key)
        if type(key) is tuple and len(key) == 2 and type(key[0]) is list:  # as in `Callable[[int], str]`
            return vm.heap.query(_with_signature, owner, key[1], *vm.shadows.contents(key[0]))
        if type(key) is tuple and not vm.heap.tracked(key):  # as in `tuple[Tensor, ...]`
            return vm.heap.query(_subscripted, owner, *key)
        return vm.heap.query(operator.getitem, owner, key)
    return invoke(vm, owner, "__getitem__", key)


def _subscripts_itself(vm: ObjectSpace, cls: type) -> bool:
    """Whether `cls[key]` is the program's own code, which the guards must not run."""
    hook = vm.classes.lookup(cls, "__class_getitem__")
    function = hook.__func__ if type(hook) is classmethod else None
    return type(function) is types.FunctionType and not is_library(function.__code__.co_filename)


def _subscripted(owner: Any, *parts: Any) -> Any:
    return owner[parts]


def _with_signature(owner: Any, result: Any, *parameters: Any) -> Any:
    return owner[list(parameters), result]


def contains(vm: ObjectSpace, container: Any, item: Any) -> bool:
    if type(container) is UnreadKeys:
        return bool(vm.call(dict.__contains__, container.mapping, item))
    container = fixed(container)
    method = special_method(vm, container, "__contains__")
    return truth(
        vm, vm.call_polyfill(polyfills.contains, container, item) if method is MISSING else vm.call(method, item)
    )


def get_iterator(vm: ObjectSpace, iterable: Any) -> Any:
    if type(iterable) in (tuple, range):
        return iter(iterable)
    if (
        special_method(vm, iterable, "__iter__") is MISSING
        and special_method(vm, iterable, "__getitem__") is not MISSING
    ):
        return vm.call_polyfill(polyfills.iterate_by_index, iterable)
    return invoke(vm, iterable, "__iter__")


def is_native_iterator(vm: ObjectSpace, value: Any) -> bool:
    """An iterator that the capture made out of builtin parts, which is therefore safe to advance."""
    kind = type(value)
    if kind is Generator or kind is Driven or kind is Counted:
        return True
    return type(vars(kind).get("__next__")) in NATIVE_METHOD_TYPES and vm.heap.tracked(value) is None


def is_interpreted(vm: ObjectSpace, iterator: Any) -> bool:
    """Whether advancing it runs Python code that the interpreter can follow."""
    cls = vm.classes.type_of(iterator)
    if cls is types.GeneratorType:
        return vm.generator_for(iterator) is not None
    return type(vm.classes.lookup(cls, "__next__")) is types.FunctionType


def advance(vm: ObjectSpace, iterator: Any) -> Any:
    """The next item, or MISSING."""
    if is_native_iterator(vm, iterator):
        return natively(next, iterator, MISSING)
    try:
        return invoke(vm, iterator, "__next__")
    except Raised as raised:
        if not isinstance(raised.error, StopIteration):
            raise
        return MISSING


class Driven:
    """Lets native code advance an iterator that is written in Python."""

    def __init__(self, vm: ObjectSpace, iterator: Any) -> None:
        self._vm = vm
        self.iterator = iterator

    def __iter__(self) -> Driven:
        return self

    def __next__(self) -> Any:
        if (item := advance(self._vm, self.iterator)) is MISSING:
            raise StopIteration
        return item


def items(vm: ObjectSpace, iterable: Any) -> Iterator[Any]:
    """An iterator that host code and native code can use."""
    return for_native_code(vm, get_iterator(vm, iterable))


def for_native_code(vm: ObjectSpace, iterator: Any) -> Iterator[Any]:
    return iterator if is_native_iterator(vm, iterator) else Driven(vm, iterator)


def all_items(vm: ObjectSpace, iterable: Any) -> list[Any]:
    found = []
    iterator = get_iterator(vm, iterable)
    while (item := advance(vm, iterator)) is not MISSING:
        vm.count_step()
        found.append(item)
    return found


def entries(vm: ObjectSpace, mapping: Any) -> list[tuple[Any, Any]] | None:
    """A mapping's entries, as `**` and `dict.update` take them; None if it is no mapping."""
    if issubclass(type(mapping), dict) and vm.classes.lookup(type(mapping), "__iter__") is dict.__iter__:
        return list(dict.items(vm.shadows.contents(mapping)))
    if (keys := find_attribute(vm, mapping, "keys")) is MISSING:
        return None
    return [(key, get_item(vm, mapping, key)) for key in all_items(vm, vm.call(keys))]
