"""The machine that runs frames plainly: on real values, recording nothing, with every call left to CPython.

CPython cannot take over a frame of ours. So this runs the step at a break, finishes a call that is given up on after a
break, and drives a generator that outlives its capture.
"""

from __future__ import annotations

import functools
import importlib
import operator
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from torchwick.frontend import instructions, spelled
from torchwick.frontend.classes import Classes
from torchwick.frontend.frames import Frame, Suspension
from torchwick.frontend.heap import Heap
from torchwick.frontend.machine import Machine
from torchwick.frontend.shadows import Shadows
from torchwick.frontend.values import MISSING, Raised, natively, raising
from torchwick.pysource import FunctionWriter


class _NoHeap(Heap):
    """Nothing is older, so every read and write goes to the object itself."""

    guards: Any = None

    def __init__(self) -> None:
        self._older = {}

    def older(self, value: object) -> None:
        return None

    def constant(self, value: Any) -> Any:
        return value


class Concrete(Machine):
    def __init__(self, handling: BaseException | None = None) -> None:
        super().__init__()
        self.handling, self.heap = handling, _NoHeap()
        self.shadows = Shadows(self.heap)

    @property
    def classes(self) -> Classes:
        """A new one each time, since it remembers what it finds."""
        return Classes(self.heap, self.shadows)

    def count_step(self) -> None:
        pass

    def step(self, frame: Frame) -> bool | None:
        op, arg = frame.program.instructions[frame.position]
        frame.position += 1
        action: Any = _PLAIN.get(op) or instructions.INSTRUCTIONS[op]
        return action(self, frame, arg)  # type: ignore[no-any-return]

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = self.frame
        if frame is None:  # a generator passes an exception on to the one that it delegates to
            return natively(function, *args, **kwargs)
        if function is super and not args:
            args = frame.implicit_super_arguments(lambda cell: cell.cell_contents)
        try:
            return _while_handling(self.handling, _standing_for(frame), function, args, kwargs)
        except BaseException as error:
            raise Raised(error) from None

    def tail_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(function, *args, **kwargs)

    def unwind(self, frame: Frame, raised: Raised) -> bool:
        """Gives the exception's traceback the line that CPython would have."""
        shown = ((entry.f_code.co_filename, line) for entry, line in traceback.walk_tb(raised.error.__traceback__))
        if frame.location not in shown:
            stand_in = _standing_for(frame)(sys._getframe, (), {})
            entry = types.TracebackType(raised.error.__traceback__, stand_in, stand_in.f_lasti, frame.location.line)
            raised.error.__traceback__ = entry
        return super().unwind(frame, raised)


def _standing_for(frame: Frame) -> Callable[..., Any]:
    """A function that makes a call with the frame's file, line, name and globals, for whatever looks at its caller."""
    return types.FunctionType(_relocated(*frame.location, frame.code.co_name), frame.globals)


@functools.lru_cache(maxsize=4096)
def _relocated(file: str, line: int, name: str) -> types.CodeType:
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    # One entry without columns for each instruction, all on the first line.
    return code.replace(
        co_filename=file, co_firstlineno=line, co_name=name, co_linetable=b"\xe8\0" * (len(code.co_code) // 2)
    )


def _while_handling(error: BaseException | None, function: Callable[..., Any], *args: Any) -> Any:
    if error is None:
        return function(*args)
    history = error.__traceback__, error.__context__
    try:
        raise error
    except BaseException:
        error.__traceback__, error.__context__ = history
        return function(*args)


def finish_plainly(suspension: Suspension) -> Any:
    return raising(Concrete(suspension.handling).resume, suspension.frames)


def take_one_step(suspension: Suspension) -> None:
    """Runs the instruction at a break. If that raises, the suspension moves on to the handler."""

    def step(frames: list[Frame]) -> None:
        vm.frame = frames[-1]
        try:
            vm.step(frames[-1])
        except Raised as escaped:
            raised = escaped
            while frames and not vm.unwind(frames[-1], raised):
                generator = frames.pop().generator
                raised = generator.fail(vm, raised) if generator else raised
            if not frames:
                raise raised from None

    vm = Concrete(suspension.handling)
    raising(step, suspension.frames)
    suspension.handling = vm.handling


# The instructions that take care over older objects, done plainly.


def _applying(function: Callable[..., Any], count: int, *, takes_arg: bool = False, pushes: bool = True) -> Any:
    def action(vm: Concrete, frame: Frame, arg: Any) -> None:
        result = vm.call(function, *frame.pop(count), *([arg] if takes_arg else []))
        frame.stack += [result] if pushes else []

    return action


def _operating(pattern: str, count: int) -> Any:
    return lambda vm, frame, name: _applying(getattr(operator, pattern.format(name)), count)(vm, frame, name)


def _jumping_if(wanted: bool) -> Any:
    def action(vm: Concrete, frame: Frame, target: int) -> None:
        if vm.call(bool, frame.stack.pop()) == wanted:
            frame.position = target

    return action


def _looping(pops: int) -> Any:
    def action(vm: Concrete, frame: Frame, target: int) -> None:
        frame.stack.append(vm.call(next, frame.stack[-1], MISSING))
        if frame.stack[-1] is MISSING:
            frame.pop(pops)
            frame.position = target

    return action


def _special(owner: Any, name: str) -> Any:
    if not hasattr(type(owner), name):
        raise TypeError(f"'{type(owner).__name__}' object does not support the context manager protocol")
    return functools.partial(getattr(type(owner), name), owner)


def _collect(vm: Concrete, frame: Frame, how: tuple[Any, int, int]) -> None:
    values = frame.pop(how[1])
    vm.call(how[0], frame.stack[-how[2]], *values)


def _merge(vm: Concrete, frame: Frame, how: tuple[int, bool]) -> None:
    entries, merged = frame.stack.pop(), frame.stack[-how[0]]
    merged.update(vm.call(lambda: dict(**merged, **entries) if how[1] else {**entries}))


def _unpack(vm: Concrete, frame: Frame, count: int) -> None:
    unpacker = _unpacker(f"[{', '.join(f'v{place}' for place in range(count))}]")
    frame.stack += reversed(vm.call(unpacker, frame.stack.pop()))


def _unpack_starred(vm: Concrete, frame: Frame, counts: tuple[int, int]) -> None:
    names = [f"{'*' if place == counts[0] else ''}v{place}" for place in range(sum(counts) + 1)]
    frame.stack += reversed(vm.call(_unpacker(f"[{', '.join(names)}]"), frame.stack.pop()))


@functools.cache
def _unpacker(pattern: str) -> Callable[..., Any]:
    return FunctionWriter("unpack").build(["value"], [f"{pattern} = value", f"return {pattern.replace('*', '')}"])


def _call_unpacked(vm: Concrete, frame: Frame, _: None) -> None:
    frame.stack[-2] = vm.call(tuple, frame.stack[-2])
    instructions.INSTRUCTIONS["call_unpacked"](vm, frame, None)  # type: ignore[arg-type]


def _import_module(vm: Concrete, frame: Frame, name: str) -> None:
    level, wanted = frame.pop(2)
    frame.stack.append(vm.call(__import__, name, frame.globals, None, wanted, level))


def _import_from(vm: Concrete, frame: Frame, name: str) -> None:
    module = frame.stack[-1]
    found = vm.call(getattr, module, name, MISSING)
    frame.stack.append(vm.call(importlib.import_module, f"{module.__name__}.{name}") if found is MISSING else found)


def _delegate(vm: Concrete, frame: Frame, _: int) -> None:
    sent = frame.stack.pop()
    frame.receive(vm.call(spelled.advance, frame.stack[-1], sent))


def _exit_with_exception(vm: Concrete, frame: Frame, depth: int) -> None:
    error = frame.stack[-1]
    frame.stack.append(vm.call(frame.stack[-depth], type(error), error, error.__traceback__))


_PLAIN: dict[str, Any] = {
    "pop": lambda vm, frame, _: frame.stack.__delitem__(-1),
    "get_attribute": _applying(getattr, 1, takes_arg=True),
    "set_attribute": _applying(lambda value, owner, name: setattr(owner, name, value), 2, takes_arg=True, pushes=False),
    "delete_attribute": _applying(delattr, 1, takes_arg=True, pushes=False),
    "special": _applying(_special, 1, takes_arg=True),
    "get_item": _applying(operator.getitem, 2),
    "set_item": _applying(lambda value, owner, key: operator.setitem(owner, key, value), 3, pushes=False),
    "delete_item": _applying(operator.delitem, 2, pushes=False),
    "unary": _operating("__{}__", 1),
    "binary": _operating("__{}__", 2),
    "in_place": _operating("__i{}__", 2),
    "compare": _operating("__{}__", 2),
    "to_bool": _applying(bool, 1),
    "logical_not": _applying(operator.not_, 1),
    "contains": _applying(lambda item, container, negated: (item in container) != negated, 2, takes_arg=True),
    "format_value": _applying(format, 2),
    "build_set": lambda vm, frame, count: frame.stack.append(vm.call(set, frame.pop(count))),
    "build_dict": lambda vm, frame, count: frame.stack.append(vm.call(dict, zip(*[iter(frame.pop(2 * count))] * 2))),
    "collect": _collect,
    "merge": _merge,
    "unpack": _unpack,
    "unpack_starred": _unpack_starred,
    "jump_if_true": _jumping_if(True),
    "jump_if_false": _jumping_if(False),
    "next_or_pad": _looping(pops=0),
    "next_or_pop": _looping(pops=2),
    "send": _delegate,
    "send_or_pop": _delegate,
    "call_unpacked": _call_unpacked,
    "import_module": _import_module,
    "import_from": _import_from,
    "exit_with_exception": _exit_with_exception,
}
