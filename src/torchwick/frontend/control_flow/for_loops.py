"""What the bytecode alone says about a `for` loop that might be rolled into a scan."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch

from torchwick.frontend.bytecode.decoder import NULL, Instruction
from torchwick.frontend.bytecode.flow import Flow, flow_of
from torchwick.frontend.execution.frames import Frame

JOINERS = {"stack": torch.stack, "cat": torch.cat}

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class ForLoop(NamedTuple):
    head: int  # the instruction that takes the next item
    below: list[Any]  # what lies under the iterator on the stack, besides what did before
    end: int
    carried: list[str]  # the variables that a pass sets, and something reads later
    appended: list[str]  # those whose `append` it calls


def loop_at(frame: Frame, position: int) -> ForLoop | None:
    """The loop whose iterator the instruction there makes, if only its last item ends it."""
    steps = frame.program.instructions
    if steps[position] != ("apply", iter) or frame.code.co_flags & _SUSPENDS:
        return None
    head = next(place for place in range(position + 1, len(steps)) if steps[place][0] not in ("constant", "swap"))
    op, end = steps[head]
    flow = flow_of(frame.code)
    if not op.startswith("next_or") or not flow.can_be_resumed:
        return None
    cycle = flow.cycle(head, head + 1, None)
    ways_out = {following for place in cycle for following in flow.successors(place)} - cycle - {end}
    if len(cycle) == 1 or not all(map(frame.program.only_raises_from, ways_out)):
        return None
    stored = flow.stored_in(cycle)
    appended = {steps[place][1] for place in cycle if _appends(steps, place)} - stored
    if not all(_is_only_joined(frame, flow, name, cycle, head) for name in appended):
        return None
    return ForLoop(head, [NULL] * (head > position + 1), end, sorted(stored & flow.live(head)), sorted(appended))


def _appends(steps: list[Instruction], place: int) -> bool:
    return steps[place][0] == "load_local" and steps[place + 1] == ("get_attribute", "append")


def _is_only_joined(frame: Frame, flow: Flow, name: str, cycle: set[int], head: int) -> bool:
    """Whether all that can be seen of the list after the loop is what `torch.stack` or `torch.cat` makes of it."""
    steps = frame.program.instructions
    reads = {place for place, (op, arg) in enumerate(steps) if op in ("load_local", "take_local") and arg == name}
    stores = [place for place, step in enumerate(steps) if step == ("store_local", name)]
    later = flow.reachable([steps[head][1], *(handler.target for _, handler in frame.program.handlers)], stores)
    if head in later or not all(_appends(steps, place) for place in reads & cycle):
        return False
    return all(_is_first_argument_of_a_joiner(frame, place) for place in reads & later)


def _is_first_argument_of_a_joiner(frame: Frame, place: int) -> bool:
    steps = frame.program.instructions
    *_, (load, module), (get, function) = ("", ""), ("", ""), *(step for step in steps[:place] if step[1] is not NULL)
    if (load, get) != ("load_global", "get_attribute") or function not in JOINERS:
        return False
    more = next(count for count, (op, _) in enumerate(steps[place + 1 :]) if op not in ("constant", "load_local"))
    op, arg = steps[place + 1 + more]
    is_call = (op == "call" and arg[0] == more + 1) or (op == "call_with_names" and arg == more)
    return is_call and frame.globals.get(module) is torch
