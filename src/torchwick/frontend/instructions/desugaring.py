"""Turns an instruction or a builtin that calls into the program into a plain call, which a break can interrupt.

Ordinarily our own code makes such a call, and what that still has to do afterwards cannot be saved. So a capture that
meets a break there tries again, with the step written out as a polyfill from `desugared.py`. Each function here gives
the call to make instead, or None where no code of the program's is involved.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

from torchwick.frontend.library import signatures
from torchwick.frontend.objects import attributes, desugared, numbers, polyfills, protocols
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.iterators import Imitation
from torchwick.frontend.values import MISSING, TailCall

Desugaring = Callable[..., TailCall | None]


def _polyfill(vm: ObjectSpace, polyfill: Any, *args: Any) -> TailCall:
    return TailCall(vm.heap.constant(polyfill), args, {})


def _python_method(vm: ObjectSpace, owner: Any, name: str) -> Any:
    """Unbound, or None."""
    found = vm.classes.lookup(vm.classes.type_of(owner), name)
    return found if type(found) is types.FunctionType else None


def _special(name: str, vm: ObjectSpace, owner: Any, *args: Any) -> TailCall | None:
    method = _python_method(vm, owner, name)
    return TailCall(method, (owner, *args), {}) if method else None


def _within(vm: ObjectSpace, call: TailCall | None, polyfill: Any, *first: Any) -> TailCall | None:
    return _polyfill(vm, polyfill, *first, call.function, *call.args) if call else None


def truth(vm: ObjectSpace, value: Any, negated: bool = False) -> TailCall | None:
    name = "__len__" if vm.classes.lookup(vm.classes.type_of(value), "__bool__") is MISSING else "__bool__"
    return _within(vm, _special(name, vm, value), desugared.truth, negated)


def contains(vm: ObjectSpace, container: Any, item: Any, negated: bool = False) -> TailCall | None:
    if vm.classes.lookup(vm.classes.type_of(container), "__contains__") is MISSING and _is_lazy(vm, container):
        return _within(vm, _polyfill(vm, polyfills.contains, container, item), desugared.truth, negated)
    return _within(vm, _special("__contains__", vm, container, item), desugared.truth, negated)


def get_item(vm: ObjectSpace, owner: Any, key: Any) -> TailCall | None:
    return _special("__getitem__", vm, owner, key)


def change_item(vm: ObjectSpace, owner: Any, key: Any, *value: Any) -> TailCall | None:
    """Without a value it deletes."""
    name = "__setitem__" if value else "__delitem__"
    return _within(vm, _special(name, vm, owner, key, *value), desugared.for_effect)


def unary(vm: ObjectSpace, name: str, operand: Any) -> TailCall | None:
    return _special(f"__{name}__", vm, operand)


def binary(vm: ObjectSpace, name: str, left: Any, right: Any, in_place: bool = False) -> TailCall | None:
    attempts = protocols.operator_attempts(vm, name, left, right, in_place)
    if not any(_python_method(vm, owner, method) for owner, method, _ in attempts):
        return None
    if any(numbers.is_dynamic(owner) for owner, _, _ in attempts):
        return None
    bound = tuple((attributes.special_method(vm, owner, method), other) for owner, method, other in attempts)
    return _polyfill(vm, desugared.first_answer, bound, name, left, right)


# Objects and attributes


def _instantiate(vm: ObjectSpace, cls: type, /, *args: Any, **kwargs: Any) -> TailCall | None:
    new, init, finalizer = (vm.classes.lookup(cls, name) for name in ("__new__", "__init__", "__del__"))
    if finalizer is not MISSING or (type(init) is not types.FunctionType and type(new) is not staticmethod):
        return None
    if issubclass(cls, Imitation):
        return None
    return _polyfill(vm, desugared.instantiate, cls, args, kwargs)


def _through_descriptor(vm: ObjectSpace, owner: Any, name: str, method: str, part: str, *args: Any) -> TailCall | None:
    """`part` is the member of a property that does the work of `method`."""
    cls = vm.classes.type_of(owner)
    descriptor = MISSING if isinstance(owner, type) or cls is super else vm.classes.lookup(cls, name)
    if descriptor is MISSING:
        return None
    if type(descriptor) is property:
        function = vm.heap.read_field(descriptor, vars(property)[part])
        return None if function is None else TailCall(function, (owner, *args), {})
    if method != "__get__":
        return _special(method, vm, descriptor, owner, *args)
    namespace = None if attributes.is_data_descriptor(vm, descriptor) else attributes.instance_dict(vm, owner)
    is_hidden = namespace is not None and vm.shadows.get(namespace, name) is not MISSING
    return None if is_hidden else _special(method, vm, descriptor, owner, cls)


def get_attribute(vm: ObjectSpace, owner: Any, name: Any, *default: Any) -> TailCall | None:
    if type(name) is not str:
        return None
    call = _special("__getattribute__", vm, owner, name) or _through_descriptor(vm, owner, name, "__get__", "fget")
    fallback = _python_method(vm, owner, "__getattr__")
    if call is None and fallback is None:
        return None
    if default:
        return _polyfill(vm, desugared.attribute_or, owner, name, *default)
    call = call or TailCall(vm.classes.lookup(vm.classes.type_of(owner), "__getattribute__"), (owner, name), {})
    return _polyfill(vm, desugared.attribute, call.function, call.args, fallback, owner, name)


def _has_attribute(vm: ObjectSpace, owner: Any, name: Any) -> TailCall | None:
    return get_attribute(vm, owner, name) and _polyfill(vm, desugared.has_attribute, owner, name)


def change_attribute(vm: ObjectSpace, owner: Any, name: Any, *value: Any) -> TailCall | None:
    """Without a value it deletes."""
    hook = "__setattr__" if value else "__delattr__"
    if type(name) is not str:
        return None
    call = _special(hook, vm, owner, name, *value)
    return _within(vm, call, desugared.for_effect) or _change_natively(vm, owner, name, *value)


def _change_natively(vm: ObjectSpace, owner: Any, name: str, *value: Any) -> TailCall | None:
    method, part = ("__set__", "fset") if value else ("__delete__", "fdel")
    return _within(vm, _through_descriptor(vm, owner, name, method, part, *value), desugared.for_effect)


# Iteration


def _is_lazy(vm: ObjectSpace, iterable: Any) -> bool:
    return protocols.is_interpreted(vm, iterable) or _python_method(vm, iterable, "__iter__") is not None


def _next(vm: ObjectSpace, iterator: Any, *default: Any) -> TailCall | None:
    if not protocols.is_interpreted(vm, iterator):
        return None
    if default:
        return _polyfill(vm, desugared.next_or, iterator, *default)
    return TailCall(attributes.special_method(vm, iterator, "__next__"), (), {})


def advance(vm: ObjectSpace, iterator: Any, sent: Any = None) -> TailCall | None:
    return _polyfill(vm, desugared.advance, iterator, sent) if protocols.is_interpreted(vm, iterator) else None


def _consume(function: Any, place: int, vm: ObjectSpace, /, *args: Any, **kwargs: Any) -> TailCall | None:
    """For a function that takes all the items of its argument at `place` before it does anything else."""
    if len(args) <= place or not _is_lazy(vm, args[place]):
        return None
    if vm.classes.lookup(vm.classes.type_of(args[place]), "keys") is not MISSING:  # `dict` would not iterate over it
        return None
    return _polyfill(vm, desugared.with_list, function, args[:place], args[place], args[place + 1 :], kwargs)


def _if_lazy(vm: ObjectSpace, iterable: Any, polyfill: Any, *args: Any) -> TailCall | None:
    return _polyfill(vm, polyfill, *args) if _is_lazy(vm, iterable) else None


def _fold(whole: Any, loop: Any, vm: ObjectSpace, iterable: Any, /, *args: Any, **kwargs: Any) -> TailCall | None:
    call = _if_lazy(vm, iterable, desugared.fold_lazily, whole, vm.heap.constant(loop), iterable, *args)
    return call and call._replace(kwargs=kwargs)


def unpack(vm: ObjectSpace, iterable: Any, count: int) -> TailCall | None:
    return _if_lazy(vm, iterable, desugared.unpack, iterable, count)


def unpack_starred(vm: ObjectSpace, iterable: Any, before: int, after: int) -> TailCall | None:
    return _if_lazy(vm, iterable, desugared.unpack_starred, iterable, before, after)


def call_unpacked(vm: ObjectSpace, function: Any, args: Any, kwargs: dict[str, Any]) -> TailCall | None:
    return _if_lazy(vm, args, desugared.call_unpacked, function, args, kwargs)


# Builtins

_CONSUMERS = (list, tuple, set, frozenset, dict, sorted, collections.deque, collections.OrderedDict)
_SPECIAL = {len: "len", abs: "abs", iter: "iter", reversed: "reversed", operator.getitem: "getitem"}
_SPECIAL |= {getattr(operator, name): name for name in ("neg", "pos", "invert")}
_SPECIAL |= {kind: kind.__name__ for kind in (str, repr, int, float)}


def _by_special_method(function: Any, vm: ObjectSpace, *args: Any, **kwargs: Any) -> TailCall | None:
    fits = len(args) == (2 if function is operator.getitem else 1) and not kwargs
    return _special(f"__{_SPECIAL[function]}__", vm, *args) if fits else None


_DESUGARINGS: dict[Any, Desugaring] = {
    type.__call__: _instantiate,
    getattr: get_attribute,
    hasattr: _has_attribute,
    setattr: change_attribute,
    delattr: change_attribute,
    object.__setattr__: _change_natively,
    object.__delattr__: _change_natively,
    object.__getattribute__: lambda vm, owner, name: _through_descriptor(vm, owner, name, "__get__", "fget"),
    bool: lambda vm, value=False: truth(vm, value),
    next: _next,
    types.GeneratorType.close: lambda vm, generator: _polyfill(vm, desugared.close, generator),
    list.extend: lambda vm, items, more: _if_lazy(vm, more, desugared.extend, items, more),
    sum: functools.partial(_fold, sum, polyfills.total),
    math.prod: functools.partial(_fold, math.prod, polyfills.product),
    **{function: functools.partial(_by_special_method, function) for function in _SPECIAL},
    **{function: functools.partial(_consume, function, 0) for function in _CONSUMERS},
    **{method: functools.partial(_consume, method, 1) for method in (str.join, set.update, dict.update)},
}
_BUILTINS = {id(function): desugar for function, desugar in _DESUGARINGS.items()}


def of_call(vm: ObjectSpace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TailCall | None:
    desugar = _BUILTINS.get(id(function))
    try:
        return desugar(vm, *args, **kwargs) if desugar else None
    except Exception:
        signatures.require_fit(vm, function, args, kwargs, desugar)
        raise


def call_builtin(vm: ObjectSpace, function: Any, *args: Any) -> TailCall | None:
    return of_call(vm, function, args, {})
