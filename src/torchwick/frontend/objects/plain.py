"""Makes the program's values safe to hand to native code, which could otherwise run Python code or read tracked state
without the interpreter knowing."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.dynamic_keys import DynamicKey
from torchwick.frontend.objects.interface import HeapView
from torchwick.frontend.objects.shadows import MAPPINGS, container_kind
from torchwick.frontend.values import (
    ATOM_TYPES,
    MISSING,
    NATIVE_METHOD_TYPES,
    Choice,
    LazyString,
    Raised,
    from_parts,
    parts_of,
)
from torchwick.host import torch_private

DICT_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_TEXT_METHODS = ("__repr__", "__str__", "__format__")


def snapshot(vm: HeapView, value: Any, leaf: Callable[[Any], Any]) -> Any:
    """A deep copy of builtin containers. `leaf` decides about every other object."""
    kind = type(value)
    if kind in ATOM_TYPES and kind is not torch.Size:
        vm.heap.note_use(value)
        return value
    if kind is Choice:
        value.demand()
    if kind is DynamicKey:
        return value.fixed()
    if kind is slice or (issubclass(kind, tuple) and type(kind.__eq__) in NATIVE_METHOD_TYPES):
        return from_parts(kind, [snapshot(vm, part, leaf) for part in parts_of(value)])
    if issubclass(kind, DICT_VIEWS) and not vm.heap.tracked(value):
        copies = [snapshot(vm, item, leaf) for item in value]
        return (
            value
            if issubclass(kind, DICT_VIEWS[0])
            else dict(copies).items()
            if issubclass(kind, DICT_VIEWS[2])
            else copies
        )
    if container_kind(value) is not kind:
        return leaf(value)
    contents = vm.shadows.contents(value)
    note_order(vm, value)
    if kind in MAPPINGS:
        copied = {snapshot(vm, key, leaf): snapshot(vm, item, leaf) for key, item in contents.items()}
        return kind(copied)
    copies = [snapshot(vm, item, leaf) for item in contents]
    return contents.copy() if kind in (set, frozenset) else kind(copies)


def note_order(vm: HeapView, container: Any) -> None:
    """The guards see the order of a set from before the call. That of a new one rests on this process's hashes."""
    if issubclass(type(container), set | frozenset):
        members = vm.shadows.contents(container)
        is_guarded = vm.heap.tracked(container) and not vm.heap.has_written(container)
        if not is_guarded and len(members) > 1:
            vm.heap.note_use(*members)
            if not all(type(member) is int for member in members):
                vm.heap.tie_to_process("the order of a set")


def by_value(vm: HeapView, value: Any) -> Any:
    """For native code that may compare, print or compute with everything inside the value."""

    def leaf(found: Any) -> Any:
        kind = vm.classes.type_of(found) if type(found) is LazyString else type(found)
        if numbers.is_dynamic(found):
            return numbers.fixed(found)
        if kind is TorchVersion:  # it compares in Python, but only by its text
            return vm.heap.pin(found)
        if issubclass(kind, enum.Enum) or (issubclass(kind, int | float | str) and _inherits_natively(vm, kind)):
            return vm.heap.pin(found)
        if issubclass(kind, type) or kind in (types.BuiltinFunctionType, types.FunctionType, types.UnionType):
            return vm.heap.pin(found)
        if issubclass(kind, BaseException) and not vm.heap.tracked(found) and _inherits_natively(vm, kind):
            by_value(vm, found.args)
            return found
        if kind is FakeTensor:
            raise Unsupported("the program needs a tensor's values in Python", "Keep the computation in tensors.")
        raise Unsupported(f"native code is given a `{kind.__name__}` object, and what it does with it is unknown")

    return snapshot(vm, value, leaf)


def is_plain(vm: HeapView, value: Any) -> bool:
    """A dynamic number is not, since `by_value` would fix it."""

    def leaf(found: Any) -> Any:
        if numbers.is_dynamic(found):
            raise Unsupported("it is dynamic")
        return by_value(vm, found)

    try:
        snapshot(vm, value, leaf)
    except Unsupported:
        return False
    return True


def _inherits_natively(vm: HeapView, kind: type) -> bool:
    methods = (vm.classes.lookup(kind, name) for name in (*_TEXT_METHODS, "__eq__", "__hash__", "__lt__"))
    return all(type(method) in NATIVE_METHOD_TYPES for method in methods)


def as_key(vm: HeapView, key: Any) -> Any:
    """For native code that hashes the key and compares it."""
    kind = type(key)
    if numbers.is_dynamic(key) or kind in (torch.Size, LazyString, Choice, DynamicKey):
        return by_value(vm, key)
    if kind in ATOM_TYPES or issubclass(kind, type):
        return key
    if kind is FakeTensor:
        if tracked := vm.heap.tracked(key):
            vm.heap.rely_on_identity(tracked)
        return key
    if kind is types.MethodType and key.__func__ is types.GetSetDescriptorType.__get__:  # ours for `field.__get__`
        return vm.heap.pin(key.__self__).__get__
    if kind in (torch_private.OpOverload, torch_private.OpOverloadPacket):  # each hashes as the op that it wraps
        return vm.heap.pin(key)
    hasher, comparer = vm.classes.lookup(kind, "__hash__"), vm.classes.lookup(kind, "__eq__")
    if hasher is torch.Tensor.__hash__ and id(key) in vm.heap.wrappers:  # by its identity
        return vm.heap.pin(key)
    if hasher is None or hasher is MISSING:
        raise Raised(TypeError(f"unhashable type: '{kind.__name__}'"))
    if not issubclass(kind, enum.Enum) and not (type(hasher) is type(comparer) is types.WrapperDescriptorType):
        raise Unsupported(f"a `{kind.__name__}` is used as a key, and it hashes or compares in Python")
    if issubclass(kind, tuple):
        for part in parts_of(key):
            as_key(vm, part)
    else:
        (vm.heap.single_out if hasher is object.__hash__ else vm.heap.pin)(key)
    return key
