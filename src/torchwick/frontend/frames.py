"""A function's activation. It is plain data, and the chain of frames is all the state that a program has."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torchwick.errors import Location
from torchwick.frontend.decoder import Program, line_at
from torchwick.frontend.values import MISSING, Raised


@dataclass(eq=False, slots=True)
class Frame:
    code: CodeType
    program: Program
    globals: dict[str, Any]
    builtins: dict[str, Any]
    locals: dict[str, Any]  # a variable that closures share holds its cell
    stack: list[Any] = field(default_factory=list)
    position: int = 0  # of the next instruction
    caller: Frame | None = None
    finished: bool = False
    namespace: dict[str, Any] = field(default_factory=dict)  # of a class statement

    def pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    @property
    def location(self) -> Location:
        return Location(self.code.co_filename, line_at(self.code, self.program.offsets[self.position - 1]))


def bind_arguments(
    code: CodeType, args: tuple[Any, ...], kwargs: dict[str, Any], default: Callable[[str, int | None], Any]
) -> dict[str, Any]:
    """`default` gets a parameter's name and, if it is positional, its place counted back from the last."""

    def fail(problem: str) -> Raised:
        return Raised(TypeError(f"{code.co_qualname}() {problem}"))

    positional, count = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    names, extra_names = code.co_varnames[:count], iter(code.co_varnames[count:])
    bound = dict(zip(names[:positional], args))
    if code.co_flags & inspect.CO_VARARGS:
        bound[next(extra_names)] = args[positional:]
    elif len(args) > positional:
        raise fail(f"takes {positional} positional arguments but {len(args)} were given")
    extra: dict[str, Any] | None = None
    if code.co_flags & inspect.CO_VARKEYWORDS:
        extra = bound[next(extra_names)] = {}
    for name, value in kwargs.items():
        if name in names[code.co_posonlyargcount :]:
            if name in bound:
                raise fail(f"got multiple values for argument '{name}'")
            bound[name] = value
        elif extra is None:
            raise fail(f"got an unexpected keyword argument '{name}'")
        else:
            extra[name] = value
    for place, name in enumerate(names):
        if name not in bound:
            bound[name] = default(name, positional - place if place < positional else None)
            if bound[name] is MISSING:
                raise fail(f"missing required argument: '{name}'")
    return bound
