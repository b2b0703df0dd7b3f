"""Notices a loop in a module's own method that keeps calling the module, as `generate` does.

The method then runs with caches appended to in place. After more passes it is compiled too, with the module's calls as
breaks between its graphs.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections import Counter
from dataclasses import dataclass, field

from torchwick.llvm.appending import Savings

SAMPLING = 31  # calls, of which one has its caller looked at
WORTH_COMPILING = 512  # passes. A compiled loop saves about a millisecond on each, and takes about a second to make.
PASSES_PER_COMPILE = 64  # so one with many breaks or variants is compiled bit by bit, without a long stall
RECOMPILE_LIMIT = 8

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass
class Usage:
    """Of one compiled module."""

    calls: int = 0
    passes: Counter[str] = field(default_factory=Counter)  # by the name of the method
    savings: Savings = field(default_factory=Savings)


def looping_method(cls: type, module: object, frame: types.FrameType) -> str | None:
    """The name of the method of the class that this frame runs on the module, if it is inside a loop."""
    code = frame.f_code
    function = getattr(cls, code.co_name, None)
    if not inspect.isfunction(function) or getattr(inspect.unwrap(function), "__code__", None) is not code:
        return None
    if code.co_name == "forward" or code.co_name.startswith("__") or code.co_flags & _SUSPENDS or not code.co_argcount:
        return None
    is_own = frame.f_locals.get(code.co_varnames[0]) is module
    return code.co_name if is_own and _is_in_a_loop(code, frame.f_lasti) else None


@functools.lru_cache(maxsize=64)
def _is_in_a_loop(code: types.CodeType, offset: int) -> bool:
    jumps = (step for step in dis.get_instructions(code) if step.opcode in dis.hasjrel)
    return any(step.argval <= offset < step.offset and "NO_INTERRUPT" not in step.opname for step in jumps)
