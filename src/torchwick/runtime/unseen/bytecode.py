"""What a function's bytecode shows: its tests of identity, its use of `**kwargs`, and which text it only prints."""

from __future__ import annotations

import bisect
import functools
import inspect
import itertools
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from torchwick.frontend.bytecode.decoder import NULL, Instruction, decode

Operand = Sequence[Instruction]  # a variable or a constant, and then attributes and items of it

_VARIABLES = ("load_local", "load_cell", "load_global")
_BY_KEY = ("get", "pop", "setdefault", "update")
_OUTPUTS = ("print", "debug", "info", "warning", "warn", "error", "critical", "exception")
_ENDS_OF_STATEMENTS = ("pop", "store_", "set_", "jump", "next_", "finish", "suspend", "throw")


class Facts(NamedTuple):
    compared: list[tuple[Operand, Operand]]  # by `is`
    identified: list[Operand]  # given to `id`
    ordered_keywords: str | None  # the name of its `**kwargs`, if it may look at their order


@functools.lru_cache(4096)
def facts_about(code: CodeType) -> Facts:
    steps = [step for step in decode(code).instructions if step[1] is not NULL]
    compared, identified = [], []
    for place, (op, _) in enumerate(steps):
        if op == "identical" and (right := _operand_before(steps, place)):
            left = _operand_before(steps, place - len(right))
            if left and "constant" not in (left[0][0], right[0][0]):
                compared.append((left, right))
        elif op == "call" and (operand := _operand_before(steps, place)):
            identified += [operand] if steps[place - len(operand) - 1] == ("load_global", "id") else []
    return Facts(compared, identified, _ordered_keywords(code, steps))


def may_tell_tensors_apart(code: CodeType) -> bool:
    facts = facts_about(code)
    makes_set = "set" in code.co_names or any(op == "build_set" for op, _ in decode(code).instructions)
    return bool(facts.compared or facts.identified or makes_set)


def seeds_from_entropy(code: CodeType) -> bool:
    """As `torch.seed()` does."""
    steps = [step for step in decode(code).instructions if step[1] is not NULL]
    return (("get_attribute", "seed"), ("call", (0, ()))) in itertools.pairwise(steps)


def _operand_before(steps: Sequence[Instruction], end: int) -> Operand:
    """Empty if the value that the stack ends with is computed in another way."""
    missing = 1
    for start in reversed(range(end)):
        op = steps[start][0]
        if op not in (*_VARIABLES, "constant", "get_attribute", "get_item"):
            break
        missing += {"get_attribute": 0, "get_item": 1}.get(op, -1)
        if not missing:
            return steps[start:end]
    return ()


def value_in(frame: FrameType, operand: Operand) -> Any:
    """None if it has none yet, or if only the program's own code could tell."""
    stack: list[Any] = []
    for op, arg in operand:
        if op == "get_attribute":
            stack.append(_attribute(stack.pop(), arg))
        elif op == "get_item":
            key = stack.pop()
            stack.append(_item(stack.pop(), key))
        elif op == "constant":
            stack.append(arg)
        else:
            stack.append((frame.f_globals if op == "load_global" else frame.f_locals).get(arg))
    return stack.pop()


def _attribute(owner: Any, name: str) -> Any:
    if issubclass(type(owner), tuple) and name in (fields := getattr(type(owner), "_fields", ())):
        return _item(owner, fields.index(name))
    found = inspect.getattr_static(owner, name, None)
    try:
        if found is None and issubclass(type(owner), torch.nn.Module):
            return torch.nn.Module.__getattr__(owner, name)
        return found.__get__(owner) if inspect.ismemberdescriptor(found) else found
    except (AttributeError, TypeError):
        return None


def _item(owner: Any, key: Any) -> Any:
    base: Any = next((base for base in (tuple, list, dict) if issubclass(type(owner), base)), None)
    if base is dict and type(key) in (int, str):
        return dict.get(owner, key)
    is_inside = base in (tuple, list) and type(key) is int and -base.__len__(owner) <= key < base.__len__(owner)
    return base.__getitem__(owner, key) if is_inside else None


def _ordered_keywords(code: CodeType, steps: Sequence[Instruction]) -> str | None:
    """Looking one up does not show their order. Nor does passing them on, since the callee is looked at too."""
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        return None
    name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)]
    for place, (op, arg) in enumerate(steps):
        if op in ("load_local", "load_cell") and arg == name:
            (first, detail), (second, _) = [*steps[place + 1 : place + 3], ("", None)][:2]
            is_look_up = first in (*_VARIABLES, "constant") and second in ("get_item", "set_item", "delete_item")
            is_passed_on = (first, detail) == ("merge", (1, True))
            is_method = first == "get_attribute" and detail in _BY_KEY
            if not (is_look_up or is_passed_on or is_method or first.startswith(("contains", "to_bool", "jump_if"))):
                return name
    return None


def is_printing(frame: FrameType) -> bool:
    """Whether the frame is inside a statement such as `print(...)` or `logger.info(...)`."""
    program = decode(frame.f_code)
    steps = program.instructions
    here = bisect.bisect_left(program.offsets, frame.f_lasti)
    ends = [place for place, (op, _) in enumerate(steps) if op.startswith(_ENDS_OF_STATEMENTS)]
    start = max((place + 1 for place in ends if place < here), default=0)
    stop = min((place for place in ends if place >= here), default=len(steps) - 1)
    statement = [step for step in steps[start:stop] if step[1] is not NULL and step[0] != "make_cell"]
    length = next((place for place, (op, _) in enumerate(statement) if place and op != "get_attribute"), 0)
    return steps[stop][0] == "pop" and length > 0 and statement[length - 1][1] in _OUTPUTS
