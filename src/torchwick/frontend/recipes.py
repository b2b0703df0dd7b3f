"""How to remake the objects whose state Python does not show: iterators, generators, and our own stand-ins."""

from __future__ import annotations

import contextvars
import gc
import itertools
import operator
import threading
import types
from typing import TYPE_CHECKING, Any, NamedTuple

from torchwick.errors import is_library
from torchwick.frontend import iterators, protocols, relays
from torchwick.frontend.concrete import Concrete
from torchwick.frontend.flow import flow_of
from torchwick.frontend.frames import Frame, Suspension
from torchwick.frontend.generators import Generator, Progress, Snapshot
from torchwick.frontend.plain import DICT_VIEWS
from torchwick.frontend.resuming import Unread
from torchwick.frontend.values import Counted, Later, Super, Token, parts_of_caller

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


class Recipe(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    state: Any = None  # for `__setstate__`


def _same(value: Any) -> Any:
    return value


def _set_after(earlier: Any, variable: contextvars.ContextVar[Any], value: Any) -> Any:
    return variable.set(value)


def _suspension(frames: list[Frame], handling: BaseException | None, running: Any) -> Suspension:
    """Making the generators that are running ties them to their frames."""
    return Suspension(frames, handling)


def _frame(*parts: Any) -> Frame:
    return Frame(*parts[:-1], finished=parts[-1])  # type: ignore[misc]


def _state_of(frame: Frame) -> tuple[Any, ...]:
    if frame.finished:
        return {}, [], frame.position, True
    flow, last = flow_of(frame.code), frame.position - 1
    live = flow.live(frame.position)
    if frame.program.instructions[last][0].startswith(("jump_if", "next_or", "send")):  # it may still jump
        live |= flow.live(last)
    if handler := frame.program.handler_at(last):  # or raise
        live |= flow.live(handler.target)
    if not is_library(frame.code.co_filename):  # letting go of a generator would close it
        live |= {name for name, held in dict.items(frame.locals) if _is_real_generator(held)}
    return {name: held for name, held in dict.items(frame.locals) if name in live}, frame.stack, frame.position, False


def _is_real_generator(held: Any) -> bool:
    return type(held.value if type(held) is Unread else held) is types.GeneratorType


def _real_generator(frame: Frame, progress: Progress) -> Any:
    return relays.real_generator(Concrete(), frame, progress)


def _advanced(kind: Any, taken: int, args: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> Any:
    iterator = kind(*args, **dict(options))
    next(itertools.islice(iterator, taken, taken), None)
    return iterator


def _method_caller(name: str, args: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> Any:
    return operator.methodcaller(name, *args, **dict(options))


def _zip(sources: tuple[Any, ...], strict: bool) -> Any:
    return zip(*sources, strict=strict)


_ORIGINALS: dict[type, Any] = {
    iterators.Enumerate: lambda it: (enumerate, (it.source, it.count)),
    iterators.Zip: lambda it: (_zip, (it.sources, it.strict)),
    iterators.Map: lambda it: (map, (it.function, *it.sources)),
    iterators.Filter: lambda it: (filter, (it.test, it.source)),
}


def recipe_for(vm: Interpreter, value: Any) -> Recipe | None:
    kind = type(value)
    if kind is Suspension:
        running = tuple(frame.generator for frame in value.frames if frame.generator in vm.generators)
        return Recipe(_suspension, (value.frames, value.handling, running))
    if kind is Frame:
        return Recipe(_frame, (value.code, value.program, value.globals, value.builtins, *_state_of(value)))
    if kind is Generator:
        return Recipe(_real_generator, (value.frame, value.progress))
    if kind is Snapshot:
        return Recipe(_same, ((value.generator.frame, value.generator.progress),))
    if kind is Counted:
        return Recipe(_advanced, (type(value.iterator), value.taken, value.args, tuple(value.kwargs.items())))
    if kind in _ORIGINALS and vm.plan.stop_at is None:  # the call has ended, so the native kind will do
        return Recipe(*_ORIGINALS[kind](value))
    if kind is operator.methodcaller:
        return Recipe(_method_caller, parts_of_caller(value))
    if kind in (operator.itemgetter, operator.attrgetter):
        return Recipe(*value.__reduce__())
    if kind is Later:
        return Recipe(value.function, value.args)
    if kind is Token:
        return Recipe(_set_after, (value.earlier, value.variable, value.value))
    if kind is Super:
        return Recipe(super, (value.start, value.instance))
    if kind is protocols.Driven:
        return Recipe(_same, (value.iterator,))
    if kind is type(threading.Lock()) and not value.locked():
        return Recipe(threading.Lock, ())
    if issubclass(kind, DICT_VIEWS):
        mapping = vm.heap.owner_of_copy(gc.get_referents(value)[0])
        return Recipe(getattr(type(gc.get_referents(value)[0]), kind.__name__.partition("_")[2]), (mapping,))
    return _iterator_recipe(vm, value) if protocols.is_native_iterator(vm, value) else None


def _iterator_recipe(vm: Interpreter, iterator: Any) -> Recipe | None:
    try:
        function, args, *state = iterator.__reduce__()
    except TypeError:
        return None
    return Recipe(function, tuple(map(vm.heap.owner_of_copy, args)), *state[:1])
