"""Classes and instances: making them, testing them, and the methods that all objects inherit."""

from __future__ import annotations

import abc
import collections
import copyreg
import functools
import operator
import types
import weakref
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import attributes, containers, polyfills, protocols
from torchwick.frontend.objects.dynamic_keys import DynamicKey
from torchwick.frontend.objects.heap import CELL_CONTENTS
from torchwick.frontend.objects.iterators import Imitation
from torchwick.frontend.objects.plain import by_value
from torchwick.frontend.objects.shadows import FROZEN_DICTS
from torchwick.frontend.values import (
    ATOM_TYPES,
    MISSING,
    Raised,
    Super,
    TailCall,
    is_frozen_class,
    name_of,
    natively,
    parts_of_caller,
)

# Their `__new__` makes an empty object, whatever the arguments.
EMPTY_AT_FIRST = (object, list, dict, set, collections.OrderedDict, collections.deque, types.SimpleNamespace)


@handles(type.__call__)
def instantiate(vm: CallContext, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if vm.classes.lookup(cls, "__del__") is not MISSING:
        raise Unsupported(f"`{name_of(cls)}` has a finalizer")
    new = attributes.get_attribute(vm, cls, "__new__")
    init = vm.classes.lookup(cls, "__init__")
    if (args or kwargs) and new is object.__new__ and init is object.__init__:
        raise Raised(TypeError(f"{cls.__name__}() takes no arguments"))
    instance = vm.call(new, cls, *args, **kwargs)
    if vm.classes.is_subclass(vm.classes.type_of(instance), cls):
        vm.call(attributes.special_method(vm, instance, "__init__"), *args, **kwargs)
    return instance


def allocate(vm: CallContext, base: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """`base.__new__(cls, ...)`, or MISSING if what that does is unknown."""
    if base in EMPTY_AT_FIRST or base in (collections.defaultdict, property):
        return natively(base.__new__, cls)
    if base is tuple or base is frozenset:
        collect = protocols.all_items if base is tuple else containers.as_members
        return natively(base.__new__, cls, *(collect(vm, arg) for arg in args))
    if base in FROZEN_DICTS and cls is base:
        return natively(base, *(containers.as_entries(vm, arg) for arg in args), **kwargs)
    if issubclass(base, BaseException):
        return natively(base.__new__, cls, *args)
    if base in ATOM_TYPES:
        return natively(base.__new__, cls, *by_value(vm, args), **by_value(vm, kwargs))
    if base is functools.partial:
        return natively(base.__new__, cls, *args, **kwargs) if args and type(args[0]) is not base else MISSING
    if base in (operator.itemgetter, operator.attrgetter):
        return natively(base, *by_value(vm, args))
    if base is operator.methodcaller:
        return natively(base, *by_value(vm, args[:1]), *args[1:], **kwargs)
    if base in (types.MethodType, types.MappingProxyType) and cls is base:
        # These would look inside a tracked object, or let the program do so.
        is_safe = base is types.MethodType or not any(map(vm.heap.tracked, args))
        return natively(base, *args) if is_safe else MISSING
    return MISSING


@handles(object.__init__, object.__init_subclass__)
def do_nothing(vm: CallContext, /, *args: Any, **kwargs: Any) -> None:
    return None


@handles_each(staticmethod, classmethod, property)
def make_descriptor(kind: type, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    return MISSING if any(map(vm.heap.tracked, (*args, *kwargs.values()))) else natively(kind, *args, **kwargs)


@handles(types.GenericAlias.__call__)
def call_alias(vm: CallContext, alias: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As in `list[int]()`. An instance of any other class would be told of the alias."""
    origin = vm.heap.read_field(alias, vars(types.GenericAlias)["__origin__"])
    return TailCall(origin, args, kwargs) if origin in (tuple, list, dict, set, frozenset) else MISSING


@handles(property.__init__)
def fill_property(vm: CallContext, descriptor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a subclass. It keeps the functions themselves, so they are guarded."""
    given = *args, *kwargs.values()
    if vm.heap.tracked(descriptor) or not all(
        part is None or type(part) in (types.FunctionType, str) for part in given
    ):
        return MISSING
    return natively(
        property.__init__, descriptor, *map(vm.heap.pin, args), **{k: vm.heap.pin(v) for k, v in kwargs.items()}
    )


@handles(types.SimpleNamespace.__init__)
def fill_namespace(vm: CallContext, namespace: Any, /, **kwargs: Any) -> None:
    containers.call_method(vm, dict.update, attributes.instance_dict(vm, namespace), **kwargs)


def _visible_class(vm: CallContext, value: Any) -> type:
    cls = vm.classes.type_of(value)
    return cls.original if issubclass(cls, Imitation) else cls


@handles(type)
def type_of(vm: CallContext, value: Any, *class_body: Any) -> Any:
    return instantiate(vm, type, value, *class_body) if class_body else _visible_class(vm, value)


@handles(super)
def make_super(vm: CallContext, *args: Any) -> Super:
    if len(args) not in (0, 2):
        raise Unsupported("`super` is given a class without an object")
    assert vm.frame is not None
    return Super(*(args or vm.frame.implicit_super_arguments(lambda cell: vm.heap.read_field(cell, CELL_CONTENTS))))


@handles_each(isinstance, issubclass)
def test_class(builtin: Any, vm: CallContext, subject: Any, wanted: Any) -> bool:
    if isinstance(wanted, tuple | types.UnionType):
        options = wanted if isinstance(wanted, tuple) else wanted.__args__
        return any(
            test_class(builtin, vm, subject, vm.heap.constant(option) if options is not wanted else option)
            for option in options
        )
    if type(subject) is DynamicKey and type(wanted) is type:  # whose answer is the same for every string
        subject = subject.example
    if builtin is isinstance and vm.classes.type_of(subject) is wanted:
        return True
    hook = "__instancecheck__" if builtin is isinstance else "__subclasscheck__"
    return protocols.truth(vm, protocols.invoke(vm, wanted, hook, subject))


def _claimed_class(vm: CallContext, instance: Any) -> type:
    """A proxy or a mock may give another class as its `__class__`."""
    cls = _visible_class(vm, instance)
    if vm.classes.lookup(cls, "__class__") is vars(object)["__class__"]:
        return cls
    claimed = attributes.find_attribute(vm, instance, "__class__")
    return claimed if issubclass(type(claimed), type) else cls


@handles(type.__instancecheck__)
def is_instance(vm: CallContext, cls: type, instance: Any) -> bool:
    is_really = vm.classes.is_subclass(_visible_class(vm, instance), cls)
    return is_really or vm.classes.is_subclass(_claimed_class(vm, instance), cls)


@handles(type.__subclasscheck__)
def is_subclass(vm: CallContext, cls: type, candidate: Any) -> bool:
    if not isinstance(candidate, type):
        raise Raised(TypeError("issubclass() arg 1 must be a class"))
    return vm.classes.is_subclass(candidate, cls)


@handles(abc.ABCMeta.__instancecheck__)
def is_abstract_instance(vm: CallContext, cls: type, instance: Any) -> Any:
    candidates = _claimed_class(vm, instance), _visible_class(vm, instance)
    return any(vm.heap.query(issubclass, candidate, cls) for candidate in dict.fromkeys(candidates))


@handles(abc.ABCMeta.__subclasscheck__)
def is_abstract_subclass(vm: CallContext, cls: type, candidate: Any) -> Any:
    return vm.heap.query(abc.ABCMeta.__subclasscheck__, cls, candidate)


@handles(getattr)
def get_or_default(vm: CallContext, owner: Any, name: str, default: Any = MISSING) -> Any:
    if default is MISSING:
        return attributes.get_attribute(vm, owner, _attribute_name(name))
    found = attributes.find_attribute(vm, owner, _attribute_name(name))
    return default if found is MISSING else found


def _attribute_name(name: Any) -> str:
    if type(name) is not str:
        raise Unsupported(f"an attribute name is a `{type(name).__name__}`")
    return name


@handles(hasattr)
def has_attribute(vm: CallContext, owner: Any, name: str) -> bool:
    return attributes.find_attribute(vm, owner, _attribute_name(name)) is not MISSING


@handles(setattr, delattr)
def change_attribute(vm: CallContext, owner: Any, name: str, value: Any = MISSING) -> None:
    attributes.set_attribute(vm, owner, _attribute_name(name), value)


@handles(vars)
def namespace_of(vm: CallContext, owner: Any) -> Any:
    return attributes.get_attribute(vm, owner, "__dict__")


@handles(callable)
def is_callable(vm: CallContext, value: Any) -> bool:
    return vm.classes.lookup(vm.classes.type_of(value), "__call__") is not MISSING


@handles(id)
def identity(vm: CallContext, value: Any) -> int:
    vm.heap.addresses.add(address := id(vm.heap.single_out(value)))
    return address


@handles(object.__hash__)
def identity_hash(vm: CallContext, value: Any) -> int:
    vm.heap.tie_to_process("an address")
    return object.__hash__(vm.heap.pin(value))


@handles(object.__eq__)
def default_equals(vm: CallContext, first: Any, second: Any) -> Any:
    return vm.heap.identical(first, second) or NotImplemented


@handles(object.__ne__)
def default_differs(vm: CallContext, first: Any, second: Any) -> Any:
    return TailCall(vm.heap.constant(polyfills.differs), (first, second), {})


@handles(types.MethodType.__eq__)
def methods_equal(vm: CallContext, first: Any, second: Any) -> Any:
    if type(second) is not types.MethodType:
        return NotImplemented
    return vm.heap.identical(first.__func__, second.__func__) and vm.heap.identical(first.__self__, second.__self__)


@handles(*(vars(object)[f"__{name}__"] for name in ("lt", "le", "gt", "ge")))
def unordered(vm: CallContext, first: Any, second: Any) -> Any:
    return NotImplemented


@handles(object.__reduce_ex__)
def reduce(vm: CallContext, value: Any, protocol: int) -> Any:
    """For `copy`. It covers objects whose whole state is in their `__dict__`."""
    cls = vm.classes.type_of(value)
    if vm.classes.lookup(cls, "__reduce__") is not object.__reduce__:
        return protocols.invoke(vm, value, "__reduce__")
    is_plain = all(not is_frozen_class(base) and not vars(base).get("__slots__") for base in vm.classes.order(cls)[:-1])
    if not is_plain or any(vm.classes.lookup(cls, f"__getnewargs{kind}__") is not MISSING for kind in ("", "_ex")):
        return MISSING
    return (
        vm.heap.constant(vars(copyreg)["__newobj__"]),
        (cls,),
        protocols.invoke(vm, value, "__getstate__"),
        None,
        None,
    )


@handles(object.__getstate__)
def state_of(vm: CallContext, value: Any) -> Any:
    namespace = attributes.instance_dict(vm, value)
    if any(vars(base).get("__slots__") for base in vm.classes.order(vm.classes.type_of(value))):
        return MISSING
    return None if namespace is None else dict(vm.shadows.contents(namespace)) or None


@handles(object.__str__)
def default_text(vm: CallContext, value: Any) -> Any:
    return vm.call(repr, value)


@handles(object.__format__)
def default_format(vm: CallContext, value: Any, spec: str) -> Any:
    if by_value(vm, spec):
        raise Raised(TypeError(f"unsupported format string passed to {vm.classes.type_of(value).__name__}.__format__"))
    return vm.call(str, value)


@handles_each(type.__repr__, type.__or__, type.__ror__, types.UnionType.__or__)
def on_classes(method: Any, vm: CallContext, *args: Any) -> Any:
    return natively(method, *by_value(vm, args))


@handles(functools.cached_property.__get__)
def cached_attribute(vm: CallContext, *args: Any) -> Any:
    """Before Python 3.12 the real one takes a lock."""
    return TailCall(vm.heap.constant(polyfills.cached_attribute), args, {})


# Callable objects


@handles(functools.partial.__call__)
def call_partial(vm: CallContext, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, keywords = (
        vm.heap.read_field(partial, vars(functools.partial)[name]) for name in ("func", "args", "keywords")
    )
    return TailCall(function, (*first, *args), vm.shadows.contents(keywords) | kwargs)


@handles(staticmethod.__call__)
def call_static(vm: CallContext, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return TailCall(vm.heap.read_field(method, vars(staticmethod)["__func__"]), args, kwargs)


@handles(types.FunctionType.__call__, types.MethodType.__call__, types.BuiltinFunctionType.__call__, operator.call)
def call_function(vm: CallContext, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return TailCall(function, args, kwargs)


@handles(weakref.ref.__call__)
def follow_reference(vm: CallContext, reference: Any) -> Any:
    return (
        vm.heap.query(reference) if type(reference) is weakref.ref else vm.heap.query(weakref.ref.__call__, reference)
    )


@handles(operator.itemgetter.__call__, operator.attrgetter.__call__)
def call_getter(vm: CallContext, getter: Any, owner: Any) -> Any:
    def pick(key: Any) -> Any:
        if type(getter) is operator.itemgetter:
            return protocols.get_item(vm, owner, key)
        return functools.reduce(functools.partial(attributes.get_attribute, vm), key.split("."), owner)

    picked = [pick(key) for key in by_value(vm, vm.heap.pin(getter).__reduce__()[1])]
    return picked[0] if len(picked) == 1 else tuple(picked)


@handles(operator.methodcaller.__call__)
def call_by_name(vm: CallContext, caller: Any, owner: Any) -> Any:
    parts = vm.heap.query(parts_of_caller, caller) if vm.heap.tracked(caller) else parts_of_caller(caller)
    return TailCall(vm.heap.constant(polyfills.call_by_name), (owner, *parts), {})
