"""How to remake the objects whose state Python does not show: iterators, generators, and our own stand-ins."""

from __future__ import annotations

import contextvars
import functools
import gc
import threading
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from torchwick.frontend import protocols
from torchwick.frontend.concrete import real_generator
from torchwick.frontend.flow import flow_of
from torchwick.frontend.frames import Frame, Suspension
from torchwick.frontend.generators import Generator
from torchwick.frontend.plain import DICT_VIEWS
from torchwick.frontend.values import Later, Super, Token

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


def recipe_for(vm: Interpreter, value: Any) -> Recipe | None:
    kind = type(value)
    if kind is Suspension:
        return Recipe(Suspension, (value.frames, value.handling))
    if kind is Frame:
        live = flow_of(value.code).live(value.position)
        variables = {name: held for name, held in dict.items(value.locals) if name in live}
        return Recipe(
            Frame, (value.code, value.program, value.globals, value.builtins, variables, value.stack, value.position)
        )
    if kind is Generator:
        is_spent = value.frame.finished
        return (
            Recipe(iter, ((),))
            if is_spent
            else Recipe(real_generator, (value.frame, value.resumptions, value.handling))
        )
    if kind is Later:
        return Recipe(value.function, value.args)
    if kind is Token:
        return Recipe(_set_after, (value.earlier, value.variable, value.value))
    if kind is Super:
        return Recipe(super, (value.start, value.instance))
    if kind is protocols.Driven:
        return Recipe(_same, (value.iterator,))
    if kind is functools.partial and value.func == vm.call:
        return Recipe(_same, value.args)
    if kind is type(threading.Lock()) and not value.locked():
        return Recipe(threading.Lock, ())
    if issubclass(kind, DICT_VIEWS):
        mapping = vm.heap.owner_of_copy(gc.get_referents(value)[0])
        return Recipe(getattr(type(gc.get_referents(value)[0]), kind.__name__.partition("_")[2]), (mapping,))
    return _iterator_recipe(vm, value) if protocols.is_native_iterator(vm, value) else None


def _iterator_recipe(vm: Interpreter, iterator: Any) -> Recipe | None:
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # `itertools` warns about this before Python 3.14, and then refuses
            function, args, *state = iterator.__reduce__()
    except TypeError:
        return None
    return Recipe(function, tuple(map(vm.heap.owner_of_copy, args)), *state[:1])
