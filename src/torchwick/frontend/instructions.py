"""What each of the decoder's instructions does. One that returns True ends the frame's turn."""

from __future__ import annotations

import inspect
import itertools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchwick.errors import Unsupported
from torchwick.frontend import attributes, branching, containers, imports, numbers, paths, protocols, text
from torchwick.frontend.decoder import NULL, decode
from torchwick.frontend.frames import Frame
from torchwick.frontend.generators import Generator, as_runtime_error
from torchwick.frontend.heap import CELL_CONTENTS
from torchwick.frontend.plain import as_key
from torchwick.frontend.values import MISSING, NextItem, Raised, natively

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

Action = Callable[["Interpreter", Frame, Any], bool | None]

INSTRUCTIONS: dict[str, Action] = {}


def instruction(action: Action) -> Action:
    INSTRUCTIONS[action.__name__] = action
    return action


@instruction
def unknown(vm: Interpreter, frame: Frame, opcode: str) -> None:
    raise Unsupported(f"the instruction {opcode} cannot be captured")


# The stack and variables


@instruction
def constant(vm: Interpreter, frame: Frame, value: Any) -> None:
    frame.stack.append(value)


@instruction
def pop(vm: Interpreter, frame: Frame, _: None) -> None:
    value = frame.stack.pop()
    if type(value) is types.GeneratorType and (generator := vm.generator_for(value)) and generator.may_clean_up:
        raise NextItem("a generator is let go of, and only CPython knows whether that closes it")


@instruction
def copy(vm: Interpreter, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@instruction
def swap(vm: Interpreter, frame: Frame, depth: int) -> None:
    frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]


@instruction
def load_local(vm: Interpreter, frame: Frame, name: str) -> None:
    if name not in frame.locals:
        raise Raised(
            UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")
        )
    frame.stack.append(frame.locals[name])


@instruction
def take_local(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.stack.append(frame.locals.pop(name, NULL))


@instruction
def store_local(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.locals[name] = frame.stack.pop()
    if frame.locals[name] is NULL:
        del frame.locals[name]


@instruction
def delete_local(vm: Interpreter, frame: Frame, name: str) -> None:
    load_local(vm, frame, name)
    del frame.locals[name], frame.stack[-1]


@instruction
def make_cell(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.locals[name] = types.CellType(frame.locals[name]) if name in frame.locals else types.CellType()


def _defined(value: Any, name: str) -> Any:
    if value is MISSING:
        raise Raised(NameError(f"name '{name}' is not defined"))
    return value


@instruction
def load_cell(vm: Interpreter, frame: Frame, name: str) -> None:
    value = vm.heap.read_field(frame.locals[name], CELL_CONTENTS)
    if value is MISSING and name in frame.code.co_cellvars:
        raise Raised(
            UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")
        )
    frame.stack.append(_defined(value, name))


@instruction
def store_cell(vm: Interpreter, frame: Frame, name: str) -> None:
    vm.heap.write_field(frame.locals[name], CELL_CONTENTS, frame.stack.pop())


@instruction
def delete_cell(vm: Interpreter, frame: Frame, name: str) -> None:
    load_cell(vm, frame, name)
    frame.stack[-1] = MISSING
    store_cell(vm, frame, name)


@instruction
def load_global(vm: Interpreter, frame: Frame, name: str) -> None:
    value = vm.shadows.get(frame.globals, name)
    frame.stack.append(_defined(vm.shadows.get(frame.builtins, name), name) if value is MISSING else value)


@instruction
def store_global(vm: Interpreter, frame: Frame, name: str) -> None:
    vm.shadows.put(frame.globals, name, frame.stack.pop())


@instruction
def delete_global(vm: Interpreter, frame: Frame, name: str) -> None:
    _defined(vm.shadows.get(frame.globals, name), name)
    vm.shadows.put(frame.globals, name, MISSING)


@instruction
def load_name(vm: Interpreter, frame: Frame, name: str) -> None:
    if name in frame.namespace:
        frame.stack.append(frame.namespace[name])
    else:
        load_global(vm, frame, name)


@instruction
def store_name(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.namespace[name] = frame.stack.pop()


@instruction
def import_module(vm: Interpreter, frame: Frame, name: str) -> None:
    level, wanted = frame.pop(2)
    module = imports.import_module(
        vm, "." * level + name, vm.shadows.get(frame.globals, "__package__") if level else None
    )
    frame.stack.append(module if wanted else imports.import_module(vm, name.partition(".")[0]))


@instruction
def import_from(vm: Interpreter, frame: Frame, name: str) -> None:
    found = attributes.find_attribute(vm, frame.stack[-1], name)
    frame.stack.append(imports.import_module(vm, f"{frame.stack[-1].__name__}.{name}") if found is MISSING else found)


# Attributes, items and operators


@instruction
def get_attribute(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.stack.append(attributes.get_attribute(vm, frame.stack.pop(), name))


@instruction
def set_attribute(vm: Interpreter, frame: Frame, name: str) -> None:
    value, owner = frame.pop(2)
    attributes.set_attribute(vm, owner, name, value)


@instruction
def delete_attribute(vm: Interpreter, frame: Frame, name: str) -> None:
    attributes.set_attribute(vm, frame.stack.pop(), name, MISSING)


@instruction
def special(vm: Interpreter, frame: Frame, name: str) -> None:
    method = attributes.special_method(vm, frame.stack.pop(), name)
    if method is MISSING:
        raise Raised(TypeError("the object does not support the context manager protocol"))
    frame.stack.append(method)


@instruction
def call_super(vm: Interpreter, frame: Frame, has_arguments: bool) -> None:
    function, *arguments = frame.pop(3)
    frame.stack.append(vm.call(function, *(arguments if has_arguments else ())))


@instruction
def get_item(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.append(protocols.get_item(vm, *frame.pop(2)))


@instruction
def set_item(vm: Interpreter, frame: Frame, _: None) -> None:
    value, owner, key = frame.pop(3)
    protocols.invoke(vm, owner, "__setitem__", key, value)


@instruction
def delete_item(vm: Interpreter, frame: Frame, _: None) -> None:
    owner, key = frame.pop(2)
    protocols.invoke(vm, owner, "__delitem__", key)


@instruction
def unary(vm: Interpreter, frame: Frame, name: str) -> None:
    operand = frame.stack.pop()
    negates = name == "neg" and numbers.is_varying(operand)
    frame.stack.append(numbers.operate("mul", operand, -1) if negates else protocols.invoke(vm, operand, f"__{name}__"))


@instruction
def to_bool(vm: Interpreter, frame: Frame, _: None) -> None:
    if not decode(frame.code).instructions[frame.position][0].startswith("jump_if"):  # which asks by itself
        frame.stack.append(protocols.truth(vm, frame.stack.pop()))


@instruction
def logical_not(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.append(not protocols.truth(vm, frame.stack.pop()))


@instruction
def binary(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.stack.append(protocols.binary(vm, name, *frame.pop(2)))


@instruction
def in_place(vm: Interpreter, frame: Frame, name: str) -> None:
    left, right = frame.pop(2)
    frame.stack.append(protocols.binary(vm, name, left, right, in_place=True))


@instruction
def compare(vm: Interpreter, frame: Frame, name: str) -> None:
    operands = frame.pop(2)
    if paths.needs_a_branch(vm, frame, operands):
        frame.stack.append(paths.compared_as_tensors(vm, name, *operands))
    else:
        frame.stack.append(protocols.compare(vm, name, *operands))


@instruction
def identical(vm: Interpreter, frame: Frame, negated: int) -> None:
    frame.stack.append(vm.heap.identical(*frame.pop(2)) != negated)


@instruction
def contains(vm: Interpreter, frame: Frame, negated: int) -> None:
    item, container = frame.pop(2)
    frame.stack.append(protocols.contains(vm, container, item) != negated)


@instruction
def apply(vm: Interpreter, frame: Frame, builtin: Any) -> None:
    frame.stack.append(vm.call(builtin, frame.stack.pop()))


@instruction
def format_value(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.append(text.formatted(vm, *frame.pop(2)))


# Building and unpacking


@instruction
def build_tuple(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(tuple(frame.pop(count)))


@instruction
def build_list(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(frame.pop(count))


@instruction
def build_set(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append({as_key(vm, key) for key in frame.pop(count)})


@instruction
def build_dict(vm: Interpreter, frame: Frame, count: int) -> None:
    flat = frame.pop(2 * count)
    frame.stack.append({as_key(vm, key): value for key, value in zip(flat[::2], flat[1::2])})


@instruction
def build_keyed_dict(vm: Interpreter, frame: Frame, count: int) -> None:
    *values, keys = frame.pop(count + 1)
    frame.stack.append(dict(zip(keys, values)))


@instruction
def build_slice(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(slice(*frame.pop(count)))


@instruction
def build_string(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(text.joined(frame.pop(count)))


@instruction
def collect(vm: Interpreter, frame: Frame, how: tuple[Any, int, int]) -> None:
    method, count, depth = how
    values = frame.pop(count)
    containers.call_method(vm, method, frame.stack[-depth], *values)


@instruction
def merge(vm: Interpreter, frame: Frame, how: tuple[int, bool]) -> None:
    depth, must_be_new = how
    entries = protocols.entries(vm, frame.stack.pop())
    if entries is None:
        raise Raised(TypeError("the argument after ** must be a mapping"))
    for key, value in entries:
        if as_key(vm, key) in frame.stack[-depth] and must_be_new:
            raise Raised(TypeError(f"got multiple values for keyword argument '{key}'"))
        frame.stack[-depth][key] = value


@instruction
def unpack(vm: Interpreter, frame: Frame, count: int) -> None:
    values = natively(list, itertools.islice(protocols.items(vm, frame.stack.pop()), count + 1))
    if len(values) != count:
        raise Raised(ValueError(f"{'too many' if len(values) > count else 'not enough'} values to unpack"))
    frame.stack += reversed(values)


@instruction
def unpack_starred(vm: Interpreter, frame: Frame, counts: tuple[int, int]) -> None:
    values = protocols.all_items(vm, frame.stack.pop())
    if len(values) < sum(counts):
        raise Raised(ValueError("not enough values to unpack"))
    start, stop = counts[0], len(values) - counts[1]
    frame.stack += reversed([*values[:start], values[start:stop], *values[stop:]])


# Jumps and loops


@instruction
def jump(vm: Interpreter, frame: Frame, target: int) -> None:
    if target < frame.position:
        vm.count_step()
    frame.position = target


def _jump_if(wanted: bool, vm: Interpreter, frame: Frame, target: int) -> bool | None:
    subject = frame.stack.pop()
    if branching.is_undecided(subject):
        return branching.branch(vm, frame, subject, {wanted: target, not wanted: frame.position})
    if protocols.truth(vm, subject) == wanted:
        jump(vm, frame, target)
    return None


@instruction
def jump_if_true(vm: Interpreter, frame: Frame, target: int) -> bool | None:
    return _jump_if(True, vm, frame, target)


@instruction
def jump_if_false(vm: Interpreter, frame: Frame, target: int) -> bool | None:
    return _jump_if(False, vm, frame, target)


@instruction
def arrive(vm: Interpreter, frame: Frame, _: None) -> bool:
    """Takes the place of the instruction at which one path of a branch on a tensor ends."""
    frame.stack.append(None)
    return True


@instruction
def perform(vm: Interpreter, frame: Frame, action: Callable[[Frame], None]) -> None:
    """A step that is added to a pass of a loop on a tensor."""
    action(frame)


@instruction
def jump_if_none(vm: Interpreter, frame: Frame, target: int) -> None:
    if frame.stack.pop() is None:
        jump(vm, frame, target)


@instruction
def jump_if_not_none(vm: Interpreter, frame: Frame, target: int) -> None:
    if frame.stack.pop() is not None:
        jump(vm, frame, target)


@instruction
def next_or_pad(vm: Interpreter, frame: Frame, target: int) -> None:
    frame.stack.append(protocols.advance(vm, frame.stack[-1]))
    if frame.stack[-1] is MISSING:
        frame.position = target


@instruction
def next_or_pop(vm: Interpreter, frame: Frame, target: int) -> None:
    next_or_pad(vm, frame, target)
    if frame.stack[-1] is MISSING:
        frame.pop(2)


# Calls and generators


def _call(vm: Interpreter, frame: Frame, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Under the arguments lie the callable, and NULL or a first argument."""
    function, *first = (slot for slot in frame.pop(2) if slot is not NULL)
    frame.stack.append(vm.tail_call(function, (*first, *args), kwargs))


@instruction
def call(vm: Interpreter, frame: Frame, shape: tuple[int, tuple[str, ...]]) -> None:
    count, names = shape
    kwargs = dict(zip(names, frame.pop(len(names))))
    args = frame.pop(count - len(names))
    _call(vm, frame, args, kwargs)


@instruction
def call_with_names(vm: Interpreter, frame: Frame, count: int) -> None:
    call(vm, frame, (count, frame.stack.pop()))


@instruction
def call_unpacked(vm: Interpreter, frame: Frame, _: None) -> None:
    args, kwargs = frame.pop(2)
    args, kwargs = protocols.all_items(vm, args), {} if kwargs is NULL else kwargs
    _call(vm, frame, args, kwargs)


@instruction
def make_function(vm: Interpreter, frame: Frame, _: None) -> None:
    code = frame.stack.pop()
    frame.stack.append(
        types.FunctionType(code, frame.globals, closure=tuple(types.CellType() for _ in code.co_freevars))
    )


@instruction
def set_function_part(vm: Interpreter, frame: Frame, name: str) -> None:
    part, function = frame.pop(2)
    if name == "__closure__":  # read-only, but always the first part to be set
        function = types.FunctionType(function.__code__, frame.globals, closure=part)
    elif name == "__annotations__":
        function.__annotations__ = dict(zip(part[::2], part[1::2]))
    else:
        setattr(function, name, part)
    frame.stack.append(function)


@instruction
def finish(vm: Interpreter, frame: Frame, _: None) -> bool:
    frame.finished = True
    return True


@instruction
def suspend(vm: Interpreter, frame: Frame, _: None) -> bool:
    return True


@instruction
def make_generator(vm: Interpreter, frame: Frame, _: None) -> bool:
    if not frame.code.co_flags & inspect.CO_GENERATOR:
        raise Unsupported("coroutines cannot be captured")
    vm.generators.append(Generator(vm, frame))
    frame.stack.append(vm.generators[-1])
    return True


def _delegate(vm: Interpreter, frame: Frame, target: int) -> bool:
    """One step of `yield from`. Says whether the inner iterator has finished."""
    value, inner = frame.stack.pop(), frame.stack[-1]
    try:
        step = vm.call(next, inner) if value is None else vm.call(attributes.get_attribute(vm, inner, "send"), value)
    except Raised as raised:
        if not isinstance(raised.error, StopIteration):
            raise
        frame.stack.append(raised.error.value)
        frame.position = target
        return True
    frame.stack.append(step)
    return False


@instruction
def send(vm: Interpreter, frame: Frame, target: int) -> None:
    _delegate(vm, frame, target)


@instruction
def send_or_pop(vm: Interpreter, frame: Frame, target: int) -> None:
    if _delegate(vm, frame, target):
        del frame.stack[-2]


@instruction
def forbidden(vm: Interpreter, frame: Frame, cause: str) -> None:
    """Takes the place of code that must not be reached."""
    raise Unsupported(cause, "")


@instruction
def forbid_stop_iteration(vm: Interpreter, frame: Frame, _: None) -> None:
    if isinstance(frame.stack[-1], StopIteration):
        frame.stack.append(as_runtime_error(frame.stack.pop()))


# Exceptions


def _exception(vm: Interpreter, raised: Any) -> BaseException:
    error = vm.call(raised) if isinstance(raised, type) and issubclass(raised, BaseException) else raised
    if not isinstance(error, BaseException):
        raise Raised(TypeError("exceptions must derive from BaseException"))
    if vm.heap.older(error):
        raise Unsupported("the program raises an exception object from outside the call")
    return error


@instruction
def throw(vm: Interpreter, frame: Frame, count: int) -> None:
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
def rethrow(vm: Interpreter, frame: Frame, _: None) -> None:
    raise Raised(frame.stack.pop())


@instruction
def begin_handler(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.insert(-1, vm.handling)
    vm.handling = frame.stack[-1]


@instruction
def end_handler(vm: Interpreter, frame: Frame, _: None) -> None:
    vm.handling = frame.stack.pop()


@instruction
def match_exception(vm: Interpreter, frame: Frame, _: None) -> None:
    wanted = frame.stack.pop()
    classes = wanted if isinstance(wanted, tuple) else (wanted,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise Raised(TypeError("catching classes that do not inherit from BaseException is not allowed"))
    frame.stack.append(any(vm.classes.is_subclass(type(frame.stack[-1]), cls) for cls in classes))


@instruction
def exit_with_exception(vm: Interpreter, frame: Frame, depth: int) -> None:
    error = frame.stack[-1]
    frame.stack.append(vm.tail_call(frame.stack[-depth], (type(error), error, None), {}))
