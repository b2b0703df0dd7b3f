"""Printing, logging and warnings. They are logged with the other effects, and happen after the graph.

Each takes along what it would have seen: its arguments as they were, its callers, and the exception being handled.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torchwick.errors import Unsupported, is_library
from torchwick.frontend.execution import callers
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import protocols, text
from torchwick.frontend.objects.heap import CELL_CONTENTS, Effect, field_or_missing
from torchwick.frontend.objects.plain import by_value
from torchwick.frontend.values import MISSING, ExemptBreak, LazyString, is_atom

_WARNINGS: dict[str, Any] = vars(warnings)


def _shown(vm: CallContext, value: Any, otherwise: Callable[[Any], Any]) -> Any:
    try:
        return text.as_it_is_now(vm, value)
    except Unsupported:
        return otherwise(value)


def _callers(vm: CallContext, stacklevel: float) -> tuple[tuple[callers.Caller, ...], bool]:
    """As many as the level needs, and whether it reaches beyond the compiled call."""
    found = []
    counted = 0
    for frame in vm.chain():
        if not callers.is_own(frame.code):
            found.append(callers.caller_of(frame))
            counted += frame.globals is not vars(logging)
            if counted >= max(stacklevel, 1):
                return tuple(found), False
    return tuple(found), counted < stacklevel


# Sinks


def _real_sink(vm: CallContext, sink: Any) -> Any:
    """The program could read a sink of its own making before the deferred write reached it."""
    tracked = vm.heap.tracked(sink)
    return tracked.value if tracked else by_value(vm, sink)


def _expect_writes(vm: CallContext, sink: Any, method_name: str) -> None:
    """A sink of the program's own may keep what it is given, in its attributes or in a list that its method names."""
    method = next((vars(cls)[method_name] for cls in type(sink).__mro__ if method_name in vars(cls)), None)
    if type(method) is not types.FunctionType or is_library(method.__code__.co_filename):
        return
    namespace = object.__getattribute__(sink, "__dict__") if type(sink).__dictoffset__ else {}
    named = [method.__globals__.get(name) for name in method.__code__.co_names]
    named += [field_or_missing(cell, CELL_CONTENTS) for cell in method.__closure__ or ()]
    vm.heap.expect_change(namespace)
    for value in (*namespace.values(), *named):
        if type(value) in (list, collections.deque):
            vm.heap.expect_change(value)


def _is_print_option(name: str, value: Any) -> bool:
    return name == "flush" or (name in ("sep", "end") and (value is None or type(value) is str))


@handles(print)
def defer_print(vm: CallContext, *values: Any, file: Any = None, **options: Any) -> None:
    options = by_value(vm, options)
    if not all(map(_is_print_option, options, options.values())):
        raise Unsupported("`print` is given options that it does not take")
    texts = tuple(_shown(vm, value, lambda part: vm.call(str, part)) for value in values)
    stream = vm.shadows.latest(vm.heap.constant(vars(sys)), "stdout") if file is None else file
    _expect_writes(vm, sys.stdout if stream is MISSING else _real_sink(vm, stream), "write")
    vm.heap.log_output(Effect(print, texts, {"file": file, **options}))


# Logging


@handles_each(*(getattr(logging.Logger, level) for level in ("debug", "info", "warning", "error", "critical", "log")))
def defer_logging(
    method: Any, vm: CallContext, logger: Any, /, *args: Any, exc_info: Any = None, **options: Any
) -> None:
    for handler in _handlers_of(_real_sink(vm, logger)):
        _expect_writes(vm, handler, "emit")
    plain = functools.partial(by_value, vm)
    shown = tuple(_shown(vm, arg, plain) for arg in args)
    options = plain(options)
    if protocols.truth(vm, exc_info):
        options["exc_info"] = _logged_exception(vm, exc_info)
    if type(options.get("stacklevel", 1)) is not int:
        raise Unsupported("a logger is given a `stacklevel` that is no int")
    chain, is_beyond = _callers(vm, options.get("stacklevel", 1))
    if options.get("stack_info"):
        chain = _callers(vm, float("inf"))[0]
    context = tuple((variable, token.value) for variable, token in vm.context.items() if is_atom(token.value))
    call = logger, vm.heap.constant(method), shown, options
    vm.heap.log_output(Effect(emit_record, (*call, chain, is_beyond, context), {}))


@handles(logging.getLogger)
def find_logger(vm: CallContext, name: Any = None) -> Any:
    """It takes a lock, but always gives the same logger for a name."""
    return vm.heap.query(logging.getLogger, name)


def _handlers_of(logger: Any) -> Iterator[Any]:
    while issubclass(type(logger), logging.Logger):
        yield from logger.handlers
        logger = logger.parent


def _logged_exception(vm: CallContext, exc_info: Any) -> Any:
    """True stands for the exception that the compiled code's caller is handling, if any."""
    if issubclass(type(exc_info), BaseException):
        return exc_info
    if type(exc_info) is not tuple:
        return True if vm.handling is None else vm.handling
    # During a capture `sys.exc_info` has no traceback to give.
    return exc_info[1] if len(exc_info) == 3 and exc_info[1] is not None and exc_info[2] is None else exc_info


def emit_record(
    logger: Any, method: Any, args: Any, options: dict[str, Any], chain: Any, is_beyond: bool, context: Any
) -> None:
    """`context` has the context variables that the program had set. Filters use them to tag records."""
    if is_beyond:
        options["stacklevel"] = options.get("stacklevel", 1) + callers.own_frames()
    with contextlib.ExitStack() as stack:
        for variable, value in context:
            stack.callback(variable.reset, variable.set(value))
        callers.call_from(chain, method, (logger, *args), options)


# Warnings


@handles(warnings.warn)
def defer_warning(
    vm: CallContext, message: Any, category: Any = None, stacklevel: Any = 1, source: Any = None, **options: Any
) -> None:
    message = message if type(message) is LazyString else by_value(vm, message)
    category, stacklevel, options = by_value(vm, (category, stacklevel, options))
    category = type(message) if isinstance(message, Warning) else category or UserWarning
    if not (isinstance(category, type) and issubclass(category, Warning) and type(stacklevel) is int):
        raise Unsupported("`warnings.warn` is given a category or a level that it does not take")
    # Which frames `skip_file_prefixes` passes over is left to the real call.
    chain, is_beyond = _callers(vm, float("inf") if options else stacklevel)
    place = None if is_beyond or not chain else (chain[-1][1].get("__name__", "<string>"), chain[-1][0].co_firstlineno)
    if vm.heap.query(_may_raise, category, None if type(message) is LazyString else str(message), place):
        raise ExemptBreak("a warning is raised as an error", "")
    _expect_record(vm)
    is_beyond = _callers(vm, stacklevel)[1]
    vm.heap.log_output(Effect(emit_warning, (message, category, stacklevel, source, options, chain, is_beyond), {}))


def _expect_record(vm: CallContext) -> None:
    """`catch_warnings(record=True)` has the `append` of its list show each warning."""
    with contextlib.suppress(KeyError, AttributeError):
        vm.heap.expect_change(_WARNINGS["_showwarnmsg_impl"].__self__)


def _may_raise(category: type[Warning], message: str | None, place: tuple[str, int] | None) -> bool:
    """Whether the first filter that matches could be "error". None stands for what is known only later."""
    filters = _WARNINGS["_get_filters"]() if "_get_filters" in _WARNINGS else warnings.filters
    module, line = place or (None, None)
    for action, message_pattern, wanted, module_pattern, wanted_line in filters:
        if issubclass(category, wanted):
            line_matches = not wanted_line or (None if line is None else line == wanted_line)
            matches = _matches(message_pattern, message), _matches(module_pattern, module), line_matches
            if all(matches) or (action == "error" and False not in matches):
                return bool(action == "error")
    return False


def _matches(pattern: Any, subject: str | None) -> bool | None:
    if pattern is None:
        return True
    if subject is None:
        return None
    return pattern == subject if type(pattern) is str else bool(pattern.match(subject))


def emit_warning(
    message: Any, category: Any, stacklevel: int, source: Any, options: dict[str, Any], chain: Any, is_beyond: bool
) -> None:
    stacklevel += callers.own_frames() if is_beyond else 0
    callers.call_from(chain, warnings.warn, (message, category, stacklevel, source), options)
