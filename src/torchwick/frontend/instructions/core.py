"""What each of the decoder's instructions does. One that returns True ends the frame's turn."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.bytecode.decoder import NULL, decode
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.instructions import operations
from torchwick.frontend.instructions.interface import Executor
from torchwick.frontend.objects import attributes, lazy_imports, protocols, text
from torchwick.frontend.objects.generators import as_runtime_error
from torchwick.frontend.objects.heap import CELL_CONTENTS
from torchwick.frontend.objects.plain import as_key
from torchwick.frontend.values import MISSING, Choice, NextItem, Raised, is_frozen_class

Action = Callable[[Executor, Frame, Any], bool | None]

INSTRUCTIONS: dict[str, Action] = {}


def instruction(action: Action) -> Action:
    INSTRUCTIONS[action.__name__] = action
    return action


@instruction
def unknown(vm: Executor, frame: Frame, opcode: str) -> None:
    raise Unsupported(f"the instruction {opcode} cannot be captured")


# The stack and variables


@instruction
def constant(vm: Executor, frame: Frame, value: Any) -> None:
    frame.stack.append(value)


@instruction
def pop(vm: Executor, frame: Frame, _: None) -> None:
    value = frame.stack.pop()
    if type(value) is types.GeneratorType and (generator := vm.generator_for(value)) and generator.may_clean_up:
        raise NextItem("a generator is let go of, and only CPython knows whether that closes it")


@instruction
def copy(vm: Executor, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@instruction
def swap(vm: Executor, frame: Frame, depth: int) -> None:
    frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]


@instruction
def load_local(vm: Executor, frame: Frame, name: str) -> None:
    if name not in frame.locals:
        raise Raised(
            UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")
        )
    frame.stack.append(frame.locals[name])


@instruction
def take_local(vm: Executor, frame: Frame, name: str) -> None:
    frame.stack.append(frame.locals.pop(name, NULL))


@instruction
def store_local(vm: Executor, frame: Frame, name: str) -> None:
    frame.locals[name] = frame.stack.pop()
    if frame.locals[name] is NULL:
        del frame.locals[name]


@instruction
def delete_local(vm: Executor, frame: Frame, name: str) -> None:
    load_local(vm, frame, name)
    del frame.locals[name], frame.stack[-1]


@instruction
def make_cell(vm: Executor, frame: Frame, name: str) -> None:
    frame.locals[name] = types.CellType(frame.locals[name]) if name in frame.locals else types.CellType()


def _defined(value: Any, name: str) -> Any:
    if value is MISSING:
        raise Raised(NameError(f"name '{name}' is not defined"))
    return value


@instruction
def load_cell(vm: Executor, frame: Frame, name: str) -> None:
    value = vm.heap.read_field(frame.locals[name], CELL_CONTENTS)
    if value is MISSING and name in frame.code.co_cellvars:
        raise Raised(
            UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")
        )
    frame.stack.append(_defined(value, name))


@instruction
def store_cell(vm: Executor, frame: Frame, name: str) -> None:
    vm.heap.write_field(frame.locals[name], CELL_CONTENTS, frame.stack.pop())


@instruction
def delete_cell(vm: Executor, frame: Frame, name: str) -> None:
    load_cell(vm, frame, name)
    frame.stack[-1] = MISSING
    store_cell(vm, frame, name)


@instruction
def load_global(vm: Executor, frame: Frame, name: str) -> None:
    lazy_imports.resolve_global(vm.heap, frame.globals, name)
    value = vm.shadows.get(frame.globals, name)
    frame.stack.append(_defined(vm.shadows.get(frame.builtins, name), name) if value is MISSING else value)


@instruction
def store_global(vm: Executor, frame: Frame, name: str) -> None:
    vm.shadows.put(frame.globals, name, frame.stack.pop())


@instruction
def delete_global(vm: Executor, frame: Frame, name: str) -> None:
    _defined(vm.shadows.get(frame.globals, name), name)
    vm.shadows.put(frame.globals, name, MISSING)


# The namespace of a class statement


@instruction
def load_name(vm: Executor, frame: Frame, name: str) -> None:
    if name in frame.namespace:
        frame.stack.append(frame.namespace[name])
    else:
        load_global(vm, frame, name)


@instruction
def store_name(vm: Executor, frame: Frame, name: str) -> None:
    frame.namespace[name] = frame.stack.pop()


@instruction
def load_namespace(vm: Executor, frame: Frame, _: None) -> None:
    frame.stack.append(frame.namespace)


@instruction
def delete_name(vm: Executor, frame: Frame, name: str) -> None:
    try:
        protocols.invoke(vm, frame.namespace, "__delitem__", name)
    except Raised:
        raise Raised(NameError(f"name '{name}' is not defined")) from None


def _load_entry_or(fallback: Action, vm: Executor, frame: Frame, name: str) -> None:
    try:
        frame.stack.append(protocols.get_item(vm, frame.stack.pop(), name))
    except Raised as raised:
        if not isinstance(raised.error, KeyError):
            raise
        fallback(vm, frame, name)


@instruction
def load_entry_or_cell(vm: Executor, frame: Frame, name: str) -> None:
    _load_entry_or(load_cell, vm, frame, name)


@instruction
def load_entry_or_global(vm: Executor, frame: Frame, name: str) -> None:
    _load_entry_or(load_global, vm, frame, name)


# Imports


@instruction
def import_module(vm: Executor, frame: Frame, name: str) -> None:
    level, wanted = frame.pop(2)
    frame.stack.append(vm.perform(operations.IMPORT, name, frame.globals, None, wanted, level))


@instruction
def import_from(vm: Executor, frame: Frame, name: str) -> None:
    frame.stack.append(vm.perform(operations.IMPORT_FROM, frame.stack[-1], name))


# Attributes, items and operators


@instruction
def get_attribute(vm: Executor, frame: Frame, name: str) -> None:
    frame.stack.append(vm.perform(operations.GET_ATTRIBUTE, frame.stack.pop(), name))


@instruction
def set_attribute(vm: Executor, frame: Frame, name: str) -> None:
    value, owner = frame.pop(2)
    vm.perform(operations.SET_ATTRIBUTE, owner, name, value)


@instruction
def delete_attribute(vm: Executor, frame: Frame, name: str) -> None:
    vm.perform(operations.DELETE_ATTRIBUTE, frame.stack.pop(), name)


@instruction
def special(vm: Executor, frame: Frame, name: str) -> None:
    frame.stack.append(vm.perform(operations.CONTEXT_METHOD, frame.stack.pop(), name))


@instruction
def call_super(vm: Executor, frame: Frame, has_arguments: bool) -> None:
    function, *arguments = frame.pop(3)
    frame.stack.append(vm.call(function, *(arguments if has_arguments else ())))


@instruction
def get_item(vm: Executor, frame: Frame, _: None) -> None:
    frame.stack.append(vm.perform(operations.GET_ITEM, *frame.pop(2)))


@instruction
def set_item(vm: Executor, frame: Frame, _: None) -> None:
    value, owner, key = frame.pop(3)
    vm.perform(operations.SET_ITEM, owner, key, value)


@instruction
def delete_item(vm: Executor, frame: Frame, _: None) -> None:
    vm.perform(operations.DELETE_ITEM, *frame.pop(2))


@instruction
def unary(vm: Executor, frame: Frame, name: str) -> None:
    frame.stack.append(vm.perform(operations.UNARY, name, frame.stack.pop()))


@instruction
def to_bool(vm: Executor, frame: Frame, _: None) -> None:
    if not decode(frame.code).instructions[frame.position][0].startswith("jump_if"):  # which asks by itself
        frame.stack.append(vm.perform(operations.TO_BOOL, frame.stack.pop()))


@instruction
def logical_not(vm: Executor, frame: Frame, _: None) -> None:
    frame.stack.append(vm.perform(operations.NOT, frame.stack.pop()))


@instruction
def binary(vm: Executor, frame: Frame, name: str) -> None:
    frame.stack.append(vm.perform(operations.BINARY, name, *frame.pop(2)))


@instruction
def in_place(vm: Executor, frame: Frame, name: str) -> None:
    frame.stack.append(vm.perform(operations.IN_PLACE, name, *frame.pop(2)))


@instruction
def compare(vm: Executor, frame: Frame, name: str) -> None:
    frame.stack.append(vm.perform(operations.COMPARE, name, *frame.pop(2)))


@instruction
def identical(vm: Executor, frame: Frame, negated: int) -> None:
    frame.stack.append(vm.heap.identical(*frame.pop(2)) != negated)


@instruction
def contains(vm: Executor, frame: Frame, negated: int) -> None:
    item, container = frame.pop(2)
    frame.stack.append(vm.perform(operations.CONTAINS, container, item, bool(negated)))


@instruction
def apply(vm: Executor, frame: Frame, builtin: Any) -> None:
    operand = frame.stack.pop()
    if builtin is not iter or not vm.roll(frame, iter, [operand], frame.position - 1):
        frame.stack.append(vm.perform(operations.CALL_BUILTIN, builtin, operand))


@instruction
def format_value(vm: Executor, frame: Frame, _: None) -> None:
    frame.stack.append(vm.perform(operations.FORMAT, *frame.pop(2)))


# Building and unpacking


@instruction
def build_tuple(vm: Executor, frame: Frame, count: int) -> None:
    frame.stack.append(tuple(frame.pop(count)))


@instruction
def build_list(vm: Executor, frame: Frame, count: int) -> None:
    frame.stack.append(frame.pop(count))


@instruction
def build_set(vm: Executor, frame: Frame, count: int) -> None:
    frame.stack.append(vm.perform(operations.BUILD_SET, frame.pop(count)))


@instruction
def build_dict(vm: Executor, frame: Frame, count: int) -> None:
    flat = frame.pop(2 * count)
    frame.stack.append(vm.perform(operations.BUILD_DICT, zip(flat[::2], flat[1::2])))


@instruction
def build_keyed_dict(vm: Executor, frame: Frame, count: int) -> None:
    *values, keys = frame.pop(count + 1)
    frame.stack.append(dict(zip(keys, values)))


@instruction
def build_slice(vm: Executor, frame: Frame, count: int) -> None:
    frame.stack.append(slice(*frame.pop(count)))


@instruction
def build_string(vm: Executor, frame: Frame, count: int) -> None:
    frame.stack.append(text.joined(frame.pop(count)))


@instruction
def collect(vm: Executor, frame: Frame, how: tuple[Any, int, int]) -> None:
    method, count, depth = how
    values = frame.pop(count)
    vm.perform(operations.CALL_CONTAINER_METHOD, method, frame.stack[-depth], *values)


@instruction
def merge(vm: Executor, frame: Frame, how: tuple[int, bool]) -> None:
    depth, must_be_new = how
    source = frame.stack.pop()
    vm.perform(operations.MERGE, frame.stack[-depth], source, must_be_new)


@instruction
def unpack(vm: Executor, frame: Frame, count: int) -> None:
    frame.stack += reversed(vm.perform(operations.UNPACK, frame.stack.pop(), count))


@instruction
def unpack_starred(vm: Executor, frame: Frame, counts: tuple[int, int]) -> None:
    frame.stack += reversed(vm.perform(operations.UNPACK_STARRED, frame.stack.pop(), *counts))


# Jumps and loops


@instruction
def jump(vm: Executor, frame: Frame, target: int) -> None:
    if target < frame.position:
        vm.count_step()
    frame.position = target


def _jump_if(wanted: bool, vm: Executor, frame: Frame, target: int) -> bool | None:
    test = frame.stack.pop()
    if type(test) is FakeTensor or type(test) is Choice:
        has_returned = vm.branch(frame, test, {wanted: target, not wanted: frame.position})
        if has_returned is not None:
            return has_returned
    truth = test if type(test) is bool else vm.perform(operations.TRUTH, test)
    if truth == wanted:
        jump(vm, frame, target)
    return None


@instruction
def jump_if_true(vm: Executor, frame: Frame, target: int) -> bool | None:
    return _jump_if(True, vm, frame, target)


@instruction
def jump_if_false(vm: Executor, frame: Frame, target: int) -> bool | None:
    return _jump_if(False, vm, frame, target)


@instruction
def arrive(vm: Executor, frame: Frame, _: None) -> bool:
    """Takes the place of the instruction at which one path of a branch on a tensor ends."""
    frame.stack.append(None)
    return True


@instruction
def perform(vm: Executor, frame: Frame, action: Callable[[Frame], None]) -> None:
    """A step that is added to a pass of a loop on a tensor."""
    action(frame)


@instruction
def jump_if_none(vm: Executor, frame: Frame, target: int) -> None:
    if frame.stack.pop() is None:
        jump(vm, frame, target)


@instruction
def jump_if_not_none(vm: Executor, frame: Frame, target: int) -> None:
    if frame.stack.pop() is not None:
        jump(vm, frame, target)


@instruction
def next_or_pad(vm: Executor, frame: Frame, target: int) -> None:
    frame.receive(vm.perform(operations.ADVANCE, frame.stack[-1]))


@instruction
def next_or_pop(vm: Executor, frame: Frame, target: int) -> None:
    next_or_pad(vm, frame, target)  # `Frame.receive` tells them apart


# Calls and generators


@instruction
def call(vm: Executor, frame: Frame, shape: tuple[int, tuple[str, ...]]) -> None:
    """Under the arguments lie the callable, and NULL or a first argument."""
    count, names = shape
    kwargs = dict(zip(names, frame.pop(len(names))))
    args = frame.pop(count - len(names))
    function, *first = (slot for slot in frame.pop(2) if slot is not NULL)
    if function is not range or first or kwargs or not vm.roll(frame, range, args, frame.position):
        frame.stack.append(vm.tail_call(function, (*first, *args), kwargs))


@instruction
def call_with_names(vm: Executor, frame: Frame, count: int) -> None:
    call(vm, frame, (count, frame.stack.pop()))


@instruction
def call_unpacked(vm: Executor, frame: Frame, _: None) -> None:
    *callee, args, kwargs = frame.pop(4)
    function = next(slot for slot in callee if slot is not NULL)
    frame.stack.append(vm.perform(operations.CALL_UNPACKED, function, args, {} if kwargs is NULL else kwargs))


@instruction
def make_function(vm: Executor, frame: Frame, _: None) -> None:
    code = frame.stack.pop()
    frame.stack.append(
        types.FunctionType(code, frame.globals, closure=tuple(types.CellType() for _ in code.co_freevars))
    )


@instruction
def set_function_part(vm: Executor, frame: Frame, name: str) -> None:
    part, function = frame.pop(2)
    if name == "__closure__":  # read-only, but always the first part to be set
        function = types.FunctionType(function.__code__, frame.globals, closure=part)
    elif name == "__annotations__":
        function.__annotations__ = dict(zip(part[::2], part[1::2]))
    else:
        setattr(function, name, part)
    frame.stack.append(function)


@instruction
def finish(vm: Executor, frame: Frame, _: None) -> bool:
    frame.finished = True
    return True


@instruction
def suspend(vm: Executor, frame: Frame, _: None) -> bool:
    return True


@instruction
def make_generator(vm: Executor, frame: Frame, _: None) -> bool:
    if not frame.code.co_flags & inspect.CO_GENERATOR:
        raise Unsupported("coroutines cannot be captured")
    frame.stack.append(vm.new_generator(frame))
    return True


@instruction
def send(vm: Executor, frame: Frame, target: int) -> None:
    """One step of `yield from`."""
    value = frame.stack.pop()
    frame.receive(vm.perform(operations.SEND, frame.stack[-1], value))


@instruction
def send_or_pop(vm: Executor, frame: Frame, target: int) -> None:
    send(vm, frame, target)  # `Frame.receive` tells them apart


@instruction
def forbidden(vm: Executor, frame: Frame, cause: str) -> None:
    """Takes the place of code that must not be reached."""
    raise Unsupported(cause, "")


@instruction
def forbid_stop_iteration(vm: Executor, frame: Frame, _: None) -> None:
    if isinstance(frame.stack[-1], StopIteration):
        frame.stack.append(as_runtime_error(frame.stack.pop()))


# Exceptions


def _exception(vm: Executor, raised: Any) -> BaseException:
    error = vm.call(raised) if isinstance(raised, type) and issubclass(raised, BaseException) else raised
    if not isinstance(error, BaseException):
        raise Raised(TypeError("exceptions must derive from BaseException"))
    if vm.heap.tracked(error):
        raise Unsupported("the program raises an exception object from outside the call")
    return error


@instruction
def throw(vm: Executor, frame: Frame, count: int) -> None:
    if count == 0:
        if vm.handling is None:
            raise Unsupported("a bare `raise` refers to an exception from outside the call")
        raise Raised(vm.handling)
    raised, *cause = frame.pop(count)
    error = _exception(vm, raised)
    if cause:
        error.__cause__ = None if cause[0] is None else _exception(vm, cause[0])
    raise Raised(error)


@instruction
def rethrow(vm: Executor, frame: Frame, _: None) -> None:
    raise Raised(frame.stack.pop())


@instruction
def begin_handler(vm: Executor, frame: Frame, _: None) -> None:
    frame.stack.insert(-1, vm.handling)
    vm.handling = frame.stack[-1]


@instruction
def end_handler(vm: Executor, frame: Frame, _: None) -> None:
    vm.handling = frame.stack.pop()


@instruction
def match_exception(vm: Executor, frame: Frame, _: None) -> None:
    wanted = frame.stack.pop()
    classes = wanted if isinstance(wanted, tuple) else (wanted,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise Raised(TypeError("catching classes that do not inherit from BaseException is not allowed"))
    frame.stack.append(any(vm.classes.is_subclass(type(frame.stack[-1]), cls) for cls in classes))


@instruction
def exit_with_exception(vm: Executor, frame: Frame, depth: int) -> None:
    error = frame.stack[-1]
    traceback = vm.perform(operations.TRACEBACK, error)
    frame.stack.append(vm.tail_call(frame.stack[-depth], (type(error), error, traceback), {}))


# `match` statements. The instructions that take a subject apart give a tuple of its parts, or None.


# Bits of a class's `__flags__`.
_KINDS = {"sequence": 1 << 5, "mapping": 1 << 6}
_MATCHES_ITSELF = 1 << 22  # as in `case int(number)`


def _has_flag(cls: type, flag: int) -> bool:
    return bool(vars(type)["__flags__"].__get__(cls) & flag)


@instruction
def match_kind(vm: Executor, frame: Frame, kind: str) -> None:
    cls = vm.classes.type_of(frame.stack[-1])
    # Registering a class with `Sequence` or `Mapping` changes its flags, and those of its subclasses.
    for ancestor in vm.classes.order(cls):
        if not is_frozen_class(ancestor) and vm.heap.tracked(ancestor):
            vm.heap.query(_has_flag, ancestor, _KINDS[kind])
    frame.stack.append(_has_flag(cls, _KINDS[kind]))


@instruction
def match_keys(vm: Executor, frame: Frame, _: None) -> None:
    frame.stack.append(_values_at(vm, *frame.stack[-2:]))


def _values_at(vm: Executor, mapping: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Through `get`, so that a `defaultdict` gains no entries."""
    found: dict[Any, Any] = {}
    absent = object()
    get = attributes.get_attribute(vm, mapping, "get")
    for key in keys:
        if as_key(vm, key) in found:
            raise Raised(ValueError("mapping pattern checks duplicate key"))
        found[key] = vm.call(get, key, absent)
        if found[key] is absent:
            return None
    return tuple(found.values())


@instruction
def match_class(vm: Executor, frame: Frame, positional: int) -> None:
    subject, cls, keywords = frame.pop(3)
    if not issubclass(type(cls), type):
        raise Raised(TypeError("called match pattern must be a class"))
    is_instance = protocols.truth(vm, vm.call(isinstance, subject, cls))
    frame.stack.append(_parts_of(vm, subject, cls, positional, keywords) if is_instance else None)


def _parts_of(
    vm: Executor, subject: Any, cls: type, positional: int, keywords: tuple[str, ...]
) -> tuple[Any, ...] | None:
    found: dict[Any, Any] = {}
    for name in (*_positional_names(vm, cls, positional), *keywords):
        if name is not MISSING and type(name) is not str:
            raise Raised(TypeError("__match_args__ elements must be strings"))
        if name in found:
            raise Raised(TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}"))
        found[name] = subject if name is MISSING else attributes.find_attribute(vm, subject, name)
        if found[name] is MISSING:
            return None
    return tuple(found.values())


def _positional_names(vm: Executor, cls: type, count: int) -> tuple[Any, ...]:
    """The attributes that the first `count` sub-patterns stand for. MISSING stands for the subject itself."""
    names = attributes.find_attribute(vm, cls, "__match_args__") if count else ()
    if names is MISSING:
        names = (MISSING,) if _has_flag(cls, _MATCHES_ITSELF) else ()
    if type(names) is not tuple:
        raise Raised(TypeError(f"{cls.__name__}.__match_args__ must be a tuple"))
    if count > len(names):
        raise Raised(TypeError(f"{cls.__name__}() accepts {len(names)} positional sub-patterns ({count} given)"))
    return names[:count]
