"""A function's activation. It is plain data, and the chain of frames is all the state that a program has."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torchwick.errors import Location
from torchwick.frontend.bytecode.decoder import Bytecode, line_at
from torchwick.frontend.values import MISSING, Raised

_location = functools.lru_cache(4096)(Location)  # one object for a line, which a stored capture then holds once


@dataclass(eq=False, slots=True)
class Frame:
    code: CodeType
    program: Bytecode
    globals: dict[str, Any]
    builtins: dict[str, Any]
    locals: dict[str, Any]  # a variable that closures share holds its cell
    stack: list[Any] = field(default_factory=list)
    position: int = 0  # of the next instruction
    caller: Frame | None = None
    finished: bool = False
    is_resumable: bool = False  # what it returns goes straight onto its caller's stack, and so on up to the first frame
    started_at: int | None = None  # the interpreter's clock when its present instruction began
    namespace: dict[str, Any] = field(default_factory=dict)  # of a class statement
    generator: Any = None  # the one whose frame this is, while it runs
    flow: Any = None  # where it is not that of the code: within one pass of a loop on a tensor

    def pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def receive(self, result: Any) -> None:
        """Ends the present instruction, given the result of the call that it made."""
        op, arg = self.program.instructions[self.position - 1]
        if op.startswith("jump_if"):
            self.position = arg if result == (op == "jump_if_true") else self.position
        elif op.startswith(("next_or", "send")):
            has_ended, value = result
            self.stack.append(MISSING if has_ended and op.startswith("next_or") else value)
            if has_ended:
                self.position = arg
                if op.endswith("or_pop"):
                    self.stack[-2:] = [value] if op == "send_or_pop" else []
        elif op.startswith("unpack"):
            self.stack += reversed(result)
        elif not op.startswith(("set_", "delete_", "collect")):
            self.stack.append(result)

    def implicit_super_arguments(self, contents: Callable[[Any], Any]) -> tuple[Any, ...]:
        """What `super()` means here. `contents` reads a cell."""
        if not self.code.co_argcount or "__class__" not in self.code.co_freevars:
            raise Raised(RuntimeError("super(): __class__ cell not found"))
        first = self.code.co_varnames[0]
        if first not in self.locals:
            raise Raised(RuntimeError("super(): arg[0] deleted"))
        instance = contents(self.locals[first]) if first in self.code.co_cellvars else self.locals[first]
        return contents(self.locals["__class__"]), instance

    @property
    def location(self) -> Location:
        return _location(self.code.co_filename, line_at(self.code, self.program.offsets[self.position - 1]))


@dataclass(eq=False)
class Suspension:
    """A call that has been stopped at a break. The frames hold real values, and the last is the innermost."""

    frames: list[Frame]
    handling: BaseException | None

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal for suspensions from which the same code goes on."""
        return tuple((id(frame.code), frame.position, id(frame.globals), *frame.locals) for frame in self.frames)


def bind_arguments(
    code: CodeType, args: tuple[Any, ...], kwargs: dict[str, Any], default: Callable[[str, int | None], Any]
) -> dict[str, Any]:
    """`default` gets a parameter's name and, if it is positional, its place counted back from the last."""

    def fail(problem: str) -> Raised:
        return Raised(TypeError(f"{code.co_qualname}() {problem}"))

    positional = code.co_argcount
    count = code.co_argcount + code.co_kwonlyargcount
    names = code.co_varnames[:count]
    extra_names = iter(code.co_varnames[count:])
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


def stack_label(frame: Frame, place: int) -> str:
    return f"{frame.code.co_name}.stack[{place}]"
