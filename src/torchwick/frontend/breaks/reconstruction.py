"""How to remake the objects whose state Python does not show: iterators, generators, and our own stand-ins."""

from __future__ import annotations

import contextvars
import gc
import itertools
import operator
import threading
import types
from typing import Any, NamedTuple

from torchwick.errors import is_library
from torchwick.frontend.breaks import relays
from torchwick.frontend.breaks.concrete import Concrete
from torchwick.frontend.breaks.interface import CaptureState
from torchwick.frontend.breaks.resuming import Unread
from torchwick.frontend.bytecode.flow import flow_of
from torchwick.frontend.execution.frames import Frame, Suspension
from torchwick.frontend.objects import iterators, numbers, protocols
from torchwick.frontend.objects.generators import Generator, Progress, Snapshot
from torchwick.frontend.objects.heap import Effect
from torchwick.frontend.objects.plain import DICT_VIEWS
from torchwick.frontend.values import Counted, LazyString, Super, Token, UsesSubclass, metadata_of, parts_of_caller
from torchwick.host import torch_private


class Reduction(NamedTuple):
    """How to make an object again, as `__reduce__` would say."""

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
    flow = flow_of(frame.code)
    last = frame.position - 1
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


def recipe_for(vm: CaptureState, value: Any) -> Reduction | None:
    kind = type(value)
    if kind is Suspension:
        running = tuple(frame.generator for frame in value.frames if frame.generator in vm.generators)
        return Reduction(_suspension, (value.frames, value.handling, running))
    if kind is Frame:
        return Reduction(_frame, (value.code, value.program, value.globals, value.builtins, *_state_of(value)))
    if kind is Generator:
        return Reduction(_real_generator, (value.frame, value.progress))
    if kind is Snapshot:
        return Reduction(_same, ((value.generator.frame, value.generator.progress),))
    if kind is Counted:
        return Reduction(_advanced, (type(value.iterator), value.taken, value.args, tuple(value.kwargs.items())))
    if kind in _ORIGINALS and vm.plan.stop_at is None:  # the call has ended, so the native kind will do
        return Reduction(*_ORIGINALS[kind](value))
    if kind is operator.methodcaller:
        return Reduction(_method_caller, parts_of_caller(value))
    if kind in (operator.itemgetter, operator.attrgetter):
        return Reduction(*value.__reduce__())
    if kind is LazyString:
        return Reduction(value.function, value.args)
    if kind is Token:
        return Reduction(_set_after, (value.earlier, value.variable, value.value))
    if kind is Super:
        return Reduction(super, (value.start, value.instance))
    if kind is protocols.Driven:
        return Reduction(_same, (value.iterator,))
    if kind is type(threading.Lock()) and not value.locked():
        return Reduction(threading.Lock, ())
    if issubclass(kind, DICT_VIEWS):
        mapping = vm.heap.owner_of_copy(gc.get_referents(value)[0])
        return Reduction(getattr(type(gc.get_referents(value)[0]), kind.__name__.partition("_")[2]), (mapping,))
    return _iterator_reduction(vm, value) if protocols.is_native_iterator(vm, value) else None


def empty_wrapper(vm: CaptureState, wrapper: Any) -> Effect:
    """The call that makes a tensor subclass, without its attributes."""
    shape, strides, offset, dtype, device, requires_grad, _ = metadata_of(wrapper)
    with torch_private.functions_disabled():
        if vm.plan.is_exported or torch_private.base_of(wrapper) is not None:
            raise UsesSubclass(type(wrapper), "one that the call made outlives it")
    layout = {"strides": numbers.for_program(strides), "storage_offset": numbers.for_program(offset)}
    options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    arguments = type(wrapper), numbers.for_program(tuple(shape))
    return Effect(torch_private.make_wrapper_subclass, arguments, layout | options)


def _iterator_reduction(vm: CaptureState, iterator: Any) -> Reduction | None:
    try:
        function, args, *state = iterator.__reduce__()
    except TypeError:
        return None
    return Reduction(function, tuple(map(vm.heap.owner_of_copy, args)), *state[:1])
