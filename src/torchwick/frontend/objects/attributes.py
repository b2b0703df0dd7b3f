"""Getting, setting and deleting attributes, as Python's data model defines them."""

from __future__ import annotations

import collections
import functools
import threading
import types
from typing import Any, NoReturn

from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass
from torchwick.errors import Unsupported
from torchwick.frontend.objects import lazy_imports, tensors
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.values import (
    FIELD_TYPES,
    MISSING,
    NATIVE_METHOD_TYPES,
    DeferredCall,
    Raised,
    Super,
    UsesSubclass,
    name_of,
)
from torchwick.host import torch_private

CACHED_FUNCTION = type(functools.cache(len))

_BINDS_INSTANCE = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, CACHED_FUNCTION)
_TUPLE_FIELD = type(collections.namedtuple("Sample", "field").field)  # type: ignore[attr-defined]
# C types from these modules look attributes up in the ordinary way, or in one of the ways handled below.
_ORDINARY_MODULES = ("builtins", "collections", "functools", "itertools", "operator", "re", "_thread", "_contextvars")


def get_attribute(vm: ObjectSpace, owner: Any, name: str) -> Any:
    return _present(vm, owner, name, find_attribute(vm, owner, name, raises=True))


def _present(vm: ObjectSpace, owner: Any, name: str, found: Any) -> Any:
    return absent(vm, owner, name) if found is MISSING else found


def absent(vm: ObjectSpace, owner: Any, name: str) -> NoReturn:
    raise Raised(AttributeError(f"'{vm.classes.type_of(owner).__name__}' object has no attribute '{name}'"))


def find_attribute(vm: ObjectSpace, owner: Any, name: str, raises: bool = False) -> Any:
    """The attribute, or MISSING. With `raises`, an AttributeError from the program's own code comes through."""
    if type(owner) is DeferredCall and name != "__class__":
        raise Unsupported(f"the program uses the result of `{name_of(owner.function)}`, which runs after the graph")
    cls = vm.classes.type_of(owner)
    getter = vm.classes.lookup(cls, "__getattribute__")
    failure = None
    try:
        if type(getter) is not types.WrapperDescriptorType:
            return vm.call(bind(vm, getter, owner, cls), name)
        if (found := _native_lookup(vm, getter.__objclass__, owner, name)) is not MISSING:
            return found
    except Raised as raised:
        failure = _only_attribute_error(raised)
    try:
        if (fallback := vm.classes.lookup(cls, "__getattr__")) is not MISSING:
            return vm.call(bind(vm, fallback, owner, cls), name)
    except Raised as raised:
        failure = _only_attribute_error(raised)
    if failure and raises:
        raise failure
    return MISSING


def _only_attribute_error(raised: Raised) -> Raised:
    if not isinstance(raised.error, AttributeError):
        raise raised
    return raised.with_traceback(None)  # or it would form a cycle with every frame of ours


def native_getattribute(vm: ObjectSpace, method: Any, owner: Any, name: str) -> Any:
    return _present(vm, owner, name, _native_lookup(vm, method.__objclass__, owner, name))


def _is_ordinary(definer: type) -> bool:
    return definer.__module__ in _ORDINARY_MODULES or definer in (types.SimpleNamespace, types.UnionType)


def _native_lookup(vm: ObjectSpace, definer: type, owner: Any, name: str) -> Any:
    if definer is super:
        return _super_lookup(vm, owner, name)
    if definer.__module__ == "pybind11_builtins" and issubclass(definer, type):  # as for PyTorch's native enums
        definer = type
    if not _is_ordinary(definer) and not definer.__module__.startswith(("torch", "numpy")):
        raise Unsupported(f"attributes of `{name_of(definer)}` objects come from native code")
    cls = vm.classes.type_of(owner)
    inherited = vm.classes.lookup(cls, name)
    if inherited is not MISSING and is_data_descriptor(vm, inherited):
        return bind(vm, inherited, owner, cls)
    if definer is types.ModuleType:
        lazy_imports.resolve_attribute(vm.heap, instance_dict(vm, owner), name)
    if definer is type:
        if (own := vm.classes.lookup(owner, name)) is not MISSING:
            return bind(vm, own, MISSING, owner)
    elif (namespace := instance_dict(vm, owner)) is not None and (
        own := vm.shadows.get(namespace, name)
    ) is not MISSING:
        return own
    if inherited is not MISSING:
        return bind(vm, inherited, owner, cls)
    if definer is types.MethodType:
        return find_attribute(vm, owner.__func__, name)
    if definer is types.ModuleType and (hook := vm.shadows.get(instance_dict(vm, owner), "__getattr__")) is not MISSING:
        return vm.call(hook, name)
    return MISSING


def _super_lookup(vm: ObjectSpace, proxy: Super, name: str) -> Any:
    if type(proxy) is not Super:
        raise Unsupported("a `super` object comes from outside the call")
    on_class = isinstance(proxy.instance, type) and vm.classes.is_subclass(proxy.instance, proxy.start)
    cls = proxy.instance if on_class else vm.classes.type_of(proxy.instance)
    if not vm.classes.is_subclass(cls, proxy.start):
        raise Raised(TypeError("super(type, obj): obj must be an instance or subtype of type"))
    order = vm.classes.order(cls)
    found = vm.classes.first_in(order[order.index(proxy.start) + 1 :], name)
    return found if found is MISSING else bind(vm, found, MISSING if on_class else proxy.instance, cls)


def instance_dict(vm: ObjectSpace, owner: Any) -> Any:
    """None for an object that has none."""
    cls = vm.classes.type_of(owner)
    if type(owner) is FakeTensor and not vm.heap.tracked(owner):
        return None
    if issubclass(cls, threading.local):
        return vm.heap.query(threading.local.__getattribute__, owner, "__dict__")
    if not cls.__dictoffset__:
        return None
    field = vm.classes.lookup(cls, "__dict__")
    if type(field) not in FIELD_TYPES:
        raise Unsupported(f"`{name_of(cls)}` replaces `__dict__`")
    return vm.heap.read_field(owner, field)


def is_data_descriptor(vm: ObjectSpace, attribute: Any) -> bool:
    kind = type(attribute)
    if kind in _BINDS_INSTANCE or vm.classes.lookup(kind, "__get__") is MISSING:
        return False
    return _takes_writes(vm, attribute)


def _takes_writes(vm: ObjectSpace, attribute: Any) -> bool:
    return any(vm.classes.lookup(type(attribute), name) is not MISSING for name in ("__set__", "__delete__"))


def bind(vm: ObjectSpace, attribute: Any, instance: Any, cls: type) -> Any:
    """What a class attribute becomes when it is reached through `instance`, or through the class if that is MISSING."""
    kind = type(attribute)
    if kind in _BINDS_INSTANCE:
        return attribute if instance is MISSING else _method(attribute, instance)
    if kind in NATIVE_METHOD_TYPES:
        return types.MethodType(attribute, cls)
    getter = vm.classes.lookup(vm.classes.type_of(attribute), "__get__")
    if getter is MISSING or kind is types.MethodType:
        return attribute
    if type(getter) is not types.WrapperDescriptorType:
        return vm.call(getter, attribute, None if instance is MISSING else instance, cls)
    return native_get(vm, getter.__objclass__, attribute, instance, cls)


def _method(function: Any, instance: Any) -> Any:
    return functools.partial(function, None) if instance is None else types.MethodType(function, instance)


def native_get(vm: ObjectSpace, kind: type, attribute: Any, instance: Any, cls: type) -> Any:
    if kind in (staticmethod, classmethod):
        function = vm.heap.read_field(attribute, vars(kind)["__func__"])
        return function if kind is staticmethod else types.MethodType(function, cls)
    if instance is MISSING:
        return attribute
    if kind is property:
        getter = vm.heap.read_field(attribute, vars(property)["fget"])
        return MISSING if getter is None else vm.call(getter, instance)
    if kind is _TUPLE_FIELD:
        return vm.heap.pin(attribute).__get__(instance)
    if kind in FIELD_TYPES:
        return _read_field(vm, attribute, instance)
    if kind in _BINDS_INSTANCE:
        return _method(attribute, instance)
    raise Unsupported(f"`{name_of(cls)}` has an attribute that native code computes")


def _read_field(vm: ObjectSpace, field: Any, instance: Any) -> Any:
    name = field.__name__
    if name == "__class__":
        return vm.classes.type_of(instance)
    if name == "__dict__":
        namespace = vm.classes.namespace(instance) if isinstance(instance, type) else instance_dict(vm, instance)
        return types.MappingProxyType({}) if namespace is None else namespace
    if type(instance) is FakeTensor:
        return tensors.read_attribute(vm, instance, field)
    if field.__objclass__ is torch_private.TensorBase and id(instance) in vm.heap.wrappers:
        return vm.call(types.GetSetDescriptorType.__get__, field, instance)
    if type(instance) is Generator:
        raise Unsupported(f"the program reads `{name}` of a generator")
    if type(instance) is types.MethodType and name in ("__func__", "__self__"):
        return getattr(instance, name)
    if name == "__annotations__" and not vm.heap.tracked(instance):
        lazy = vars(field.__objclass__).get("__annotate__")  # native code would run it, unguarded
        if lazy and (annotate := lazy.__get__(instance)) is not None:
            if annotate not in vm.heap.annotations:
                vm.heap.annotations[annotate] = vm.call(annotate, 1)
            return vm.heap.annotations[annotate]
    return vm.heap.read_field(instance, field)


def set_attribute(vm: ObjectSpace, owner: Any, name: str, value: Any) -> None:
    """MISSING deletes."""
    cls = vm.classes.type_of(owner)
    method = vm.classes.lookup(cls, "__delattr__" if value is MISSING else "__setattr__")
    vm.call(bind(vm, method, owner, cls), name, *([] if value is MISSING else [value]))


def native_setattr(vm: ObjectSpace, method: Any, owner: Any, name: str, value: Any = MISSING) -> None:
    if not _is_ordinary(method.__objclass__):
        raise Unsupported(f"attributes of `{name_of(method.__objclass__)}` objects are set by native code")
    cls = vm.classes.type_of(owner)
    inherited = vm.classes.lookup(cls, name)
    if inherited is not MISSING and _takes_writes(vm, inherited):
        _write_through(vm, inherited, owner, name, value)
    elif issubclass(type(owner), type):
        if value is MISSING:
            _present(vm, owner, name, vm.classes.first_in((owner,), name))
        vm.classes.assign(owner, name, value)
    elif type(owner) is FakeTensor and not vm.heap.tracked(owner):
        raise Unsupported(f"the program sets `{name}` on a tensor that it computed")
    else:
        namespace = instance_dict(vm, owner)
        if namespace is None or value is MISSING:
            _present(vm, owner, name, MISSING if namespace is None else vm.shadows.get(namespace, name))
        vm.shadows.put(namespace, name, value)


def _write_through(vm: ObjectSpace, descriptor: Any, owner: Any, name: str, value: Any) -> None:
    operands = (owner,) if value is MISSING else (owner, value)
    method = vm.classes.lookup(type(descriptor), "__delete__" if value is MISSING else "__set__")
    if getattr(descriptor, "__objclass__", None) is torch_private.TensorBase and is_tensor_subclass(type(owner)):
        raise UsesSubclass(type(owner), f"its `{name}` is set")
    if type(descriptor) in FIELD_TYPES and type(owner) is not FakeTensor and name not in ("__dict__", "__class__"):
        if value is MISSING:
            _present(vm, owner, name, vm.heap.read_field(owner, descriptor))
        vm.heap.write_field(owner, descriptor, value)
    elif type(descriptor) in FIELD_TYPES and type(owner) is FakeTensor and name in ("grad", "requires_grad", "data"):
        tensors.write_attribute(vm, owner, name, None if value is MISSING else value)
    elif getattr(method, "__objclass__", None) is property:
        function = vm.heap.read_field(descriptor, vars(property)["fdel" if value is MISSING else "fset"])
        if function is None:
            raise Raised(AttributeError(f"property '{name}' cannot be changed"))
        vm.call(function, *operands)
    elif type(method) is types.FunctionType:
        vm.call(method, descriptor, *operands)
    else:
        raise Unsupported(f"the program sets `{name}`, which native code handles")


def special_method(vm: ObjectSpace, owner: Any, name: str) -> Any:
    """A method as operators find it, on the class alone; MISSING if there is none."""
    cls = vm.classes.type_of(owner)
    found = vm.classes.lookup(cls, name)
    return MISSING if found is MISSING or found is None else bind(vm, found, owner, cls)


def has_constant_result(function: Any) -> bool:
    """Whether it carries the attribute that `assume_constant_result` sets."""
    is_function = type(function) is types.FunctionType or type(function) is CACHED_FUNCTION
    return is_function and torch_private.has_constant_result(function)
