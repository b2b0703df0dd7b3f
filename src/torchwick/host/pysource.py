"""Builds Python functions from lines of text: guards, replayed graphs and effects all run as flat generated code."""

from __future__ import annotations

import marshal
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchwick.host import cache
from torchwick.host.remaking import GENERATED_FILE

_WORTH_CACHING = 20_000  # characters. CPython takes a quarter of a second over the guards of a large model.


class FunctionWriter:
    """Collects the body of one function, and the objects that it refers to."""

    def __init__(self, name: str, known: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = dict(known or {})
        self._names: dict[int, str] = {}

    def constant(self, value: object) -> str:
        """An expression for this very object. Only builtin literals are spelled out, so no input becomes code."""
        if value is None or type(value) in (bool, str) or (type(value) is int and abs(value) < 2**64):
            return repr(value)
        if id(value) not in self._names:
            self._names[id(value)] = f"c{len(self._names)}"
            self.namespace[self._names[id(value)]] = value
        return self._names[id(value)]

    def catch(self, handler: Callable[[Exception], Exception]) -> None:
        """Whatever the lines so far raise gives way to what `handler` makes of it."""
        body = [f" {line}" for line in self.lines]
        self.lines[:] = ["try:", *body, "except Exception as error:", f" raise {self.constant(handler)}(error)"]

    def build(self, parameters: Iterable[str], body: Iterable[str] | None = None) -> Callable[..., Any]:
        header = f"def {self.name}({', '.join(parameters)}):"
        text = "\n ".join([header, *(self.lines if body is None else body)])
        namespace = dict(self.namespace)
        exec(_code_of(text, f"{GENERATED_FILE} {self.name}>"), namespace)
        function: Callable[..., Any] = namespace.pop(self.name)
        return function


def _code_of(text: str, file: str) -> types.CodeType:
    if len(text) < _WORTH_CACHING:
        return compile(text, file, "exec")
    key = f"{sys.version}\n{text}"
    if (stored := cache.fetch(key)) is None:
        cache.keep(key, stored := marshal.dumps(compile(text, file, "exec")))
    code: types.CodeType = marshal.loads(stored)
    return code


def tuple_of(expressions: Iterable[str]) -> str:
    return "(" + "".join(f"{expression}, " for expression in expressions) + ")"


def positional_names(function: Any, count: int) -> list[str]:
    """What a function or module calls its first arguments, for messages and printed graphs."""
    function = getattr(function, "forward", function)
    code = getattr(function, "__code__", None)
    names = code.co_varnames[isinstance(function, types.MethodType) : code.co_argcount] if code else ()
    return [names[place] if place < len(names) else f"arg{place}" for place in range(count)]
