"""Where control can go within a function, and which variables it can still read."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection
from types import CodeType

from torchwick.frontend.bytecode.decoder import Bytecode, decode

_ENDS = ("finish", "throw", "rethrow", "forbidden")
_READS = ("load_local", "take_local", "delete_local")
# These see the variables of the frame that calls them, which only CPython's own frames can show.
_INSPECT_THE_CALLER = frozenset(["locals", "vars", "dir", "eval", "exec", "breakpoint", "_getframe", "currentframe"])


class Flow:
    def __init__(self, code: CodeType, program: Bytecode) -> None:
        self._code = code
        self._program = program
        self._steps = program.instructions
        self.can_be_resumed = _INSPECT_THE_CALLER.isdisjoint(code.co_names) and all(
            op != "unknown" for op, _ in self._steps
        )

    def successors(self, position: int) -> list[int]:
        """Leaving exceptions aside."""
        op, arg = self._steps[position]
        if op in _ENDS or op == "jump":
            return [arg] if op == "jump" else []
        return [position + 1, arg] if op.startswith(("jump", "next_or", "send")) else [position + 1]

    def reachable(self, starts: Collection[int], stops: Collection[int | None]) -> set[int]:
        """The stops are included when they are reached, but not passed."""
        found = set()
        pending = list(starts)
        while pending:
            position = pending.pop()
            if position not in found and position < len(self._steps):
                found.add(position)
                pending += [] if position in stops else self.successors(position)
        return found

    def cycle(self, branch: int, start: int, join: int | None) -> set[int]:
        """The instructions on the ways from `start` back to the branch."""
        earlier = collections.defaultdict(list)
        for position in self.reachable([start], [branch, join]) - {branch, join}:
            for following in self.successors(position):
                earlier[following].append(position)
        found = set()
        pending = [branch]
        while pending:
            found.add(position := pending.pop())
            pending += earlier.pop(position, [])
        return found

    def join(self, branch: int) -> int | None:
        """The first instruction that every path from a branch passes before it returns; None if there is none."""
        returns = {position for position, (op, _) in enumerate(self._steps) if op == "finish"}
        starts = self.successors(branch)
        shared = set.intersection(*(self.reachable([start], ()) for start in starts)) - returns - {branch}
        regions = (
            (self.reachable(starts, [candidate]), candidate)
            for candidate in self._nearest_first(starts)
            if candidate in shared
        )
        return next((end for region, end in regions if region.isdisjoint(returns)), None)

    def _nearest_first(self, starts: list[int]) -> list[int]:
        found = list(dict.fromkeys(starts))
        seen = set(found)
        for position in found:
            following = [p for p in self.successors(position) if p not in seen and p < len(self._steps)]
            seen.update(following)
            found += following
        return found

    def stored_in(self, region: Collection[int]) -> set[str]:
        return {arg for op, arg in (self._steps[position] for position in region) if op in ("store_local", *_READS[1:])}

    def live(self, position: int) -> frozenset[str]:
        """The variables whose present values may be read from here on."""
        return self._live[position]

    @functools.cached_property
    def _live(self) -> list[frozenset[str]]:
        code = self._code
        count = len(self._steps)
        always = frozenset([*code.co_cellvars, *code.co_freevars, *code.co_varnames[: "__class__" in code.co_freevars]])
        live = [always] * (count + 1)
        handlers = [self._program.handler_at(position) for position in range(count)]
        changed = True
        while changed:
            changed = False
            for position in reversed(range(count)):
                op, arg = self._steps[position]
                handler = handlers[position]
                names = always.union(*(live[following] for following in self.successors(position)))
                names = names | {arg} if op in _READS else (names - {arg}) | always if op == "store_local" else names
                names |= live[handler.target] if handler else always
                changed |= names != live[position]
                live[position] = names
        return live


@functools.lru_cache(maxsize=1024)
def _flow(code: CodeType, identity: int) -> Flow:
    return Flow(code, decode(code))


def flow_of(code: CodeType) -> Flow:
    return _flow(code, id(code))
