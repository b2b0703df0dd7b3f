"""Output that the program never reads back. It is logged with the other effects, and happens after the graph."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchwick.errors import Unsupported
from torchwick.frontend import text
from torchwick.frontend.heap import Effect
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.plain import by_value
from torchwick.frontend.values import Later

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


@handles(print)
def defer_print(vm: Interpreter, *values: Any, file: Any = None, **options: Any) -> None:
    texts = tuple(_shown(vm, value, lambda part: vm.call(str, part)) for value in values)
    vm.heap.effects.append(Effect(print, texts, {"file": _existing(vm, file), **by_value(vm, options)}))


def _shown(vm: Interpreter, value: Any, otherwise: Callable[[Any], Any]) -> Any:
    try:
        return text.as_it_is_now(vm, value)
    except Unsupported:
        return otherwise(value)


def _existing(vm: Interpreter, sink: Any) -> Any:
    """The program could read a sink of its own making before the deferred write reached it."""
    return sink if vm.heap.older(sink) else by_value(vm, sink)


@handles_each(*(getattr(logging.Logger, level) for level in ("debug", "info", "warning", "error", "critical", "log")))
def defer_logging(method: Any, vm: Interpreter, logger: Any, *args: Any, **options: Any) -> None:
    plain = functools.partial(by_value, vm)
    vm.heap.effects.append(
        Effect(method, (_existing(vm, logger), *(_shown(vm, arg, plain) for arg in args)), by_value(vm, options))
    )


@handles(warnings.warn)
def defer_warning(vm: Interpreter, message: Any, category: Any = None, stacklevel: int = 1) -> None:
    frame = vm.frame
    assert frame is not None
    for _ in range(stacklevel - 1):
        frame = frame.caller or frame
    vm.heap.effects.append(
        Effect(
            emit_warning,
            (
                message if type(message) is Later else by_value(vm, message),
                category or UserWarning,
                *frame.location,
                frame.globals,
            ),
            {},
        )
    )


def emit_warning(message: Any, category: type[Warning], file: str, line: int, namespace: dict[str, Any]) -> None:
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, namespace.get("__name__"), registry)
