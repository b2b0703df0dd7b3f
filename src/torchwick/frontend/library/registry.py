"""The table from a callable to the code that stands in for it."""

from __future__ import annotations

import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torchwick.errors import is_library
from torchwick.frontend.values import MISSING

Run = TypeVar("Run", bound=Callable[..., Any])


class CallHandler(NamedTuple):
    function: Any  # held so that its id stays its own
    run: Callable[..., Any]  # takes the interpreter and the call's arguments; MISSING means "call it the ordinary way"
    is_journaled: bool  # all that it learns and changes shows in the heap's journal or effects


HANDLERS: dict[int, CallHandler] = {}
_JOURNALED_MODULES = (
    *("attention", "composites", "constructors", "iteration", "layouts"),
    *("objects", "protocols", "python", "pytorch", "signatures"),
)


def handles(*functions: Any) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        is_journaled = getattr(run, "func", run).__module__.rpartition(".")[2] in _JOURNALED_MODULES
        for function in itertools.filterfalse(_is_patch, functions):
            HANDLERS[id(function)] = CallHandler(function, _tolerant(run, function), is_journaled)
        return run

    return register


def _is_patch(function: Any) -> bool:
    """Whether the program had put its own in a library's place by the time that the handlers were imported."""
    if type(function) is types.FunctionType:
        written = (each for each in (function, inspect.unwrap(function)) if type(each) is types.FunctionType)
        return not all(is_library(each.__code__.co_filename) for each in written)
    return type(function) is functools.partial or type(function).__module__ == "unittest.mock"


def handles_each(*functions: Any) -> Callable[[Run], Run]:
    """For one handler that serves a family: it gets the function before the interpreter."""

    def register(run: Run) -> Run:
        for function in functions:
            handles(function)(functools.partial(run, function))
        return run

    return register


def _tolerant(run: Callable[..., Any], function: Any) -> Callable[..., Any]:
    """A library may give a function options that its handler has not heard of.

    One that has its default value is dropped. With any other value, the function itself is interpreted.
    """
    if type(function) is not types.FunctionType or not (options := _unknown_options(run, inspect.unwrap(function))):
        return run

    @functools.wraps(run)
    def run_without_them(vm: Any, /, *args: Any, **kwargs: Any) -> Any:
        for name, (position, default) in reversed(options.items()):
            if position is not None and position == len(args) - 1:
                args, given = args[:-1], args[-1]
            else:
                given = kwargs.pop(name, default)
            if not _is_default(given, default):
                return MISSING
        return run(vm, *args, **kwargs)

    return run_without_them


def _is_default(given: Any, default: Any) -> bool:
    return given is default or (type(given) is type(default) in (int, float, str) and given == default)


def _unknown_options(run: Any, function: Any) -> dict[str, tuple[int | None, Any]]:
    """The default of each, and its position if it comes after all that the handler takes."""
    ours, theirs = getattr(getattr(run, "func", run), "__code__", None), getattr(function, "__code__", None)
    if ours is None or theirs is None:
        return {}
    if ours.co_flags & ~theirs.co_flags & inspect.CO_VARKEYWORDS:  # the handler passes every keyword on
        return {}
    taken = ours.co_argcount - len(getattr(run, "args", ())) - 1
    first = theirs.co_argcount - len(function.__defaults__ or ())
    options: dict[str, tuple[int | None, Any]] = {}
    for position, default in enumerate(function.__defaults__ or (), first):
        is_extra = position >= taken and not ours.co_flags & inspect.CO_VARARGS
        options[theirs.co_varnames[position]] = position if is_extra else None, default
    options |= {name: (None, default) for name, default in (function.__kwdefaults__ or {}).items()}
    known = ours.co_varnames[: ours.co_argcount + ours.co_kwonlyargcount]
    return {name: option for name, option in options.items() if name not in known}
