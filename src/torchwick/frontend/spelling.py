"""Turns an instruction or a builtin that calls into the program into a plain call, which a break can interrupt.

Ordinarily our own code makes such a call, and what that still has to do afterwards cannot be saved. So a capture that
meets a break there tries again, spelling the step out with the bodies in `spelled.py`. Each function here gives the
call to make instead, or None where no code of the program's is involved.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchwick.frontend import attributes, bodies, numbers, protocols, spelled
from torchwick.frontend.decoder import NULL
from torchwick.frontend.frames import Frame
from torchwick.frontend.iterators import Imitation
from torchwick.frontend.values import MISSING, TailCall

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

Spelling = Callable[..., TailCall | None]


def _body(vm: Interpreter, body: Any, *args: Any) -> TailCall:
    return TailCall(vm.heap.constant(body), args, {})


def _python_method(vm: Interpreter, owner: Any, name: str) -> Any:
    """Unbound, or None."""
    found = vm.classes.lookup(vm.classes.type_of(owner), name)
    return found if type(found) is types.FunctionType else None


def _special(name: str, vm: Interpreter, owner: Any, *args: Any) -> TailCall | None:
    method = _python_method(vm, owner, name)
    return TailCall(method, (owner, *args), {}) if method else None


def _within(vm: Interpreter, call: TailCall | None, body: Any, *first: Any) -> TailCall | None:
    return _body(vm, body, *first, call.function, *call.args) if call else None


def _truth(vm: Interpreter, value: Any, negated: bool = False) -> TailCall | None:
    name = "__len__" if vm.classes.lookup(vm.classes.type_of(value), "__bool__") is MISSING else "__bool__"
    return _within(vm, _special(name, vm, value), spelled.truth, negated)


def _contains(vm: Interpreter, container: Any, item: Any, negated: bool = False) -> TailCall | None:
    if vm.classes.lookup(vm.classes.type_of(container), "__contains__") is MISSING and _is_lazy(vm, container):
        return _within(vm, _body(vm, bodies.contains, container, item), spelled.truth, negated)
    return _within(vm, _special("__contains__", vm, container, item), spelled.truth, negated)


def _change_item(name: str, vm: Interpreter, *args: Any) -> TailCall | None:
    return _within(vm, _special(name, vm, *args), spelled.for_effect)


def _operate(name: str, in_place: bool, vm: Interpreter, left: Any, right: Any) -> TailCall | None:
    attempts = protocols.operator_attempts(vm, name, left, right, in_place)
    if not any(_python_method(vm, owner, method) for owner, method, _ in attempts):
        return None
    if any(numbers.is_varying(owner) for owner, _, _ in attempts):
        return None
    bound = tuple((attributes.special_method(vm, owner, method), other) for owner, method, other in attempts)
    return _body(vm, spelled.first_answer, bound, name, left, right)


# Objects and attributes


def _instantiate(vm: Interpreter, cls: type, /, *args: Any, **kwargs: Any) -> TailCall | None:
    new, init, finalizer = (vm.classes.lookup(cls, name) for name in ("__new__", "__init__", "__del__"))
    if finalizer is not MISSING or (type(init) is not types.FunctionType and type(new) is not staticmethod):
        return None
    if issubclass(cls, Imitation):
        return None
    return _body(vm, spelled.instantiate, cls, args, kwargs)


def _through_descriptor(vm: Interpreter, owner: Any, name: str, method: str, part: str, *args: Any) -> TailCall | None:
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


def _get_attribute(vm: Interpreter, owner: Any, name: Any, *default: Any) -> TailCall | None:
    if type(name) is not str:
        return None
    call = _special("__getattribute__", vm, owner, name) or _through_descriptor(vm, owner, name, "__get__", "fget")
    fallback = _python_method(vm, owner, "__getattr__")
    if call is None and fallback is None:
        return None
    if default:
        return _body(vm, spelled.attribute_or, owner, name, *default)
    call = call or TailCall(vm.classes.lookup(vm.classes.type_of(owner), "__getattribute__"), (owner, name), {})
    return _body(vm, spelled.attribute, call.function, call.args, fallback, owner, name)


def _has_attribute(vm: Interpreter, owner: Any, name: Any) -> TailCall | None:
    return _get_attribute(vm, owner, name) and _body(vm, spelled.has_attribute, owner, name)


def _change_attribute(vm: Interpreter, owner: Any, name: Any, *value: Any) -> TailCall | None:
    """Without a value it deletes."""
    hook = "__setattr__" if value else "__delattr__"
    if type(name) is not str:
        return None
    call = _special(hook, vm, owner, name, *value)
    return _within(vm, call, spelled.for_effect) or _change_natively(vm, owner, name, *value)


def _change_natively(vm: Interpreter, owner: Any, name: str, *value: Any) -> TailCall | None:
    method, part = ("__set__", "fset") if value else ("__delete__", "fdel")
    return _within(vm, _through_descriptor(vm, owner, name, method, part, *value), spelled.for_effect)


# Iteration


def _is_lazy(vm: Interpreter, iterable: Any) -> bool:
    return protocols.is_interpreted(vm, iterable) or _python_method(vm, iterable, "__iter__") is not None


def _next(vm: Interpreter, iterator: Any, *default: Any) -> TailCall | None:
    if not protocols.is_interpreted(vm, iterator):
        return None
    if default:
        return _body(vm, spelled.next_or, iterator, *default)
    return TailCall(attributes.special_method(vm, iterator, "__next__"), (), {})


def _advance(vm: Interpreter, iterator: Any, sent: Any = None) -> TailCall | None:
    return _body(vm, spelled.advance, iterator, sent) if protocols.is_interpreted(vm, iterator) else None


def _consume(function: Any, place: int, vm: Interpreter, /, *args: Any, **kwargs: Any) -> TailCall | None:
    """For a function that takes all the items of its argument at `place` before it does anything else."""
    if len(args) <= place or not _is_lazy(vm, args[place]):
        return None
    if vm.classes.lookup(vm.classes.type_of(args[place]), "keys") is not MISSING:  # `dict` would not iterate over it
        return None
    return _body(vm, spelled.with_list, function, args[:place], args[place], args[place + 1 :], kwargs)


def _if_lazy(vm: Interpreter, iterable: Any, body: Any, *args: Any) -> TailCall | None:
    return _body(vm, body, *args) if _is_lazy(vm, iterable) else None


def _fold(whole: Any, loop: Any, vm: Interpreter, iterable: Any, /, *args: Any, **kwargs: Any) -> TailCall | None:
    call = _if_lazy(vm, iterable, spelled.fold_lazily, whole, vm.heap.constant(loop), iterable, *args)
    return call and call._replace(kwargs=kwargs)


def _collect(vm: Interpreter, frame: Frame, how: tuple[Any, int, int], top: Any) -> TailCall | None:
    return _BUILTINS[id(how[0])](vm, frame.stack[-1 - how[2]], top) if id(how[0]) in _BUILTINS else None


def _call_unpacked(vm: Interpreter, frame: Frame, _: None, *slots: Any) -> TailCall | None:
    *callee, args, kwargs = slots
    function = next(slot for slot in callee if slot is not NULL)
    return _if_lazy(vm, args, spelled.call_unpacked, function, args, {} if kwargs is NULL else kwargs)


_CONSUMERS = (list, tuple, set, frozenset, dict, sorted, collections.deque, collections.OrderedDict)
_SPECIAL = {len: "len", abs: "abs", iter: "iter", reversed: "reversed", operator.getitem: "getitem"}
_SPECIAL |= {getattr(operator, name): name for name in ("neg", "pos", "invert")}
_SPECIAL |= {kind: kind.__name__ for kind in (str, repr, int, float)}


def _by_special_method(function: Any, vm: Interpreter, *args: Any, **kwargs: Any) -> TailCall | None:
    fits = len(args) == (2 if function is operator.getitem else 1) and not kwargs
    return _special(f"__{_SPECIAL[function]}__", vm, *args) if fits else None


_SPELLINGS: dict[Any, Spelling] = {
    type.__call__: _instantiate,
    getattr: _get_attribute,
    hasattr: _has_attribute,
    setattr: _change_attribute,
    delattr: _change_attribute,
    object.__setattr__: _change_natively,
    object.__delattr__: _change_natively,
    object.__getattribute__: lambda vm, owner, name: _through_descriptor(vm, owner, name, "__get__", "fget"),
    bool: lambda vm, value=False: _truth(vm, value),
    next: _next,
    types.GeneratorType.close: lambda vm, generator: _body(vm, spelled.close, generator),
    list.extend: lambda vm, items, more: _if_lazy(vm, more, spelled.extend, items, more),
    sum: functools.partial(_fold, sum, bodies.total),
    math.prod: functools.partial(_fold, math.prod, bodies.product),
    **{function: functools.partial(_by_special_method, function) for function in _SPECIAL},
    **{function: functools.partial(_consume, function, 0) for function in _CONSUMERS},
    **{method: functools.partial(_consume, method, 1) for method in (str.join, set.update, dict.update)},
}
_BUILTINS = {id(function): spelling for function, spelling in _SPELLINGS.items()}

# How many slots each takes from the stack. `Frame.receive` says what becomes of the result.
_INSTRUCTIONS: dict[str, tuple[int, Spelling]] = {
    "get_attribute": (1, lambda vm, frame, name, owner: _get_attribute(vm, owner, name)),
    "set_attribute": (2, lambda vm, frame, name, value, owner: _change_attribute(vm, owner, name, value)),
    "delete_attribute": (1, lambda vm, frame, name, owner: _change_attribute(vm, owner, name)),
    "get_item": (2, lambda vm, frame, _, *operands: _special("__getitem__", vm, *operands)),
    "set_item": (3, lambda vm, frame, _, value, *operands: _change_item("__setitem__", vm, *operands, value)),
    "delete_item": (2, lambda vm, frame, _, *operands: _change_item("__delitem__", vm, *operands)),
    "unary": (1, lambda vm, frame, name, operand: _special(f"__{name}__", vm, operand)),
    "binary": (2, lambda vm, frame, name, *operands: _operate(name, False, vm, *operands)),
    "compare": (2, lambda vm, frame, name, *operands: _operate(name, False, vm, *operands)),
    "in_place": (2, lambda vm, frame, name, *operands: _operate(name, True, vm, *operands)),
    "contains": (2, lambda vm, frame, negated, item, container: _contains(vm, container, item, bool(negated))),
    "logical_not": (1, lambda vm, frame, _, value: _truth(vm, value, True)),
    **dict.fromkeys(["to_bool", "jump_if_true", "jump_if_false"], (1, lambda vm, frame, _, value: _truth(vm, value))),
    "apply": (1, lambda vm, frame, builtin, value: of_call(vm, builtin, (value,), {})),
    "collect": (1, _collect),
    "unpack": (1, lambda vm, frame, count, items: _if_lazy(vm, items, spelled.unpack, items, count)),
    "unpack_starred": (1, lambda vm, frame, counts, items: _if_lazy(vm, items, spelled.unpack_starred, items, *counts)),
    **dict.fromkeys(["next_or_pad", "next_or_pop"], (0, lambda vm, frame, _: _advance(vm, frame.stack[-1]))),
    **dict.fromkeys(["send", "send_or_pop"], (1, lambda vm, frame, _, sent: _advance(vm, frame.stack[-2], sent))),
    "call_unpacked": (4, _call_unpacked),
}


def of_call(vm: Interpreter, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TailCall | None:
    spelling = _BUILTINS.get(id(function))
    return spelling(vm, *args, **kwargs) if spelling else None


def run_instruction(vm: Interpreter, frame: Frame, op: str, arg: Any) -> bool:
    """False if it is to run in the ordinary way."""
    if op not in _INSTRUCTIONS:
        return False
    count, spelling = _INSTRUCTIONS[op]
    if (call := spelling(vm, frame, arg, *frame.stack[len(frame.stack) - count :])) is None:
        return False
    frame.pop(count)
    frame.receive(vm.tail_call(*call))
    return True
