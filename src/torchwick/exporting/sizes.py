"""Which dimensions vary, and the captures that it takes to serve them.

One capture takes each dynamic size to be 2 or more, and follows one side of each test of a size. So sizes at which
it does not apply get captures of their own. A call that none of them applies to is an error, never a guess.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchwick.errors import BranchMismatch, GuardFailed, Unsupported, describe
from torchwick.exporting.capturing import Keys, Whole
from torchwick.ir.symbolic import Symbolic, substituted
from torchwick.ir.types import TensorType
from torchwick.passes.assumptions import solve_equalities
from torchwick.runtime.declared_sizes import LARGEST_PROBE, Group, Groups, Sizes, edges_of, resized
from torchwick.runtime.fitting import Limit, layouts_for

MOST_CAPTURES = 24  # for one method, beyond the first
_MOST_CHANGED = 4  # sizes that differ from the first capture's at once
_MOST_CANDIDATES = 5000


def limits_of(groups: Groups) -> list[Limit]:
    return [Limit(n, dim, group.least, group.most) for n, dims in enumerate(groups) for dim, group in dims.items()]


def _with_its_strides(example: torch.Tensor) -> torch.Tensor:
    memory = example.detach().as_strided([TensorType.of(example).span], [1]).clone()
    return memory.as_strided(example.shape, example.stride()).detach().requires_grad_(example.requires_grad)


class Exploration:
    def __init__(
        self, capture: Callable[[list[torch.Tensor], Keys], Whole], examples: Sequence[torch.Tensor], groups: Groups
    ) -> None:
        self._capture_with = capture
        self._examples = examples
        self._groups = list(groups)
        self._firsts = list(range(len(examples)))  # for each input, the one whose tensor a capture gives it
        self._keeps_strides = False
        self._given: Sizes = {group: group.example for dims in groups for group in dims.values()}
        self._keys = {group: group for group in self._given}  # less those that the model fixes; tied ones share a key

    def captures(self) -> list[Whole]:
        """The most general comes first."""
        start, first = self._general()
        while self._follow_example(first):
            start, first = self._general()
        self._start = start
        solved = _solved(first)
        self._require_free(first, solved)
        groups_of = {symbol: group for group, symbol in first.symbols.items()}
        self._keys = {
            group: groups_of.get(value, group)
            for group, symbol in first.symbols.items()
            if type(value := solved.get(symbol, symbol)) is not int
        }
        found = [self._capture(start) if solved else first]
        free = {group: symbol for group, symbol in first.symbols.items() if symbol not in solved}

        def completed(chosen: dict[Any, int]) -> Sizes:
            numbers = {symbol: chosen.get(group, start[group]) for group, symbol in free.items()}
            return start | {g: substituted(solved.get(s, s), numbers) for g, s in first.symbols.items()}

        if start != self._given:
            found.append(self._capture(self._given))
        self._explore(found, lambda: map(completed, self._candidates(found, list(free), start)))
        return found

    def _follow_example(self, whole: Whole) -> bool:
        """A capture gets dense and distinct copies, unless the model asks about that. Says whether it just did."""
        before = self._keeps_strides, list(self._firsts)
        has_gaps = not all(TensorType.of(example).is_dense for example in self._examples)
        self._keeps_strides |= whole.layouts.is_asked and has_gaps
        for kept, dropped in map(sorted, whole.compared):
            if self._examples[kept] is self._examples[dropped]:
                old, new = self._firsts[dropped], self._firsts[kept]
                self._groups[new] = self._groups[old] | self._groups[new]
                self._firsts = [new if first == old else first for first in self._firsts]
        self._groups = [self._groups[first] for first in self._firsts]
        return before != (self._keeps_strides, self._firsts)

    def again(self, capture: Callable[[list[torch.Tensor], Keys], Whole]) -> Whole:
        """What another way to capture gives in place of the most general one."""
        return capture(*self._arguments(self._start))

    def _shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [
            tuple(sizes[dims[dim]] if dim in dims else size for dim, size in enumerate(example.shape))
            for example, dims in zip(self._examples, self._groups)
        ]

    def _capture(self, sizes: Sizes) -> Whole:
        return self._capture_with(*self._arguments(sizes))

    def _arguments(self, sizes: Sizes) -> tuple[list[torch.Tensor], Keys]:
        def key(group: Group) -> Any:
            return self._keys[group] if sizes[self._keys[group]] == sizes[group] else group

        keys = [{dim: key(g) for dim, g in dims.items() if g in self._keys and sizes[g] > 1} for dims in self._groups]
        inputs = [
            _with_its_strides(example) if self._keeps_strides and not dims else resized(example, shape)
            for example, shape, dims in zip(self._examples, self._shapes(sizes), self._groups)
        ]
        return [inputs[first] for first in self._firsts], keys

    def _general(self) -> tuple[Sizes, Whole]:
        """An example with sizes below 2 is widened, in the first way that the model accepts."""
        given = self._given
        small = [group for group in given if given[group] < 2 and group.allows(2)]
        named = [group for group in small if group.is_named]
        widenings = [
            given | dict.fromkeys(small, 2),
            given | {group: max(size + 1, 2) for group, size in given.items() if group.is_named or group in small},
            given | {group: 2 for group in small if group.is_named or group.dim == 0},
            given | dict.fromkeys(named, 2),
        ]
        for sizes in [sizes for n, sizes in enumerate(widenings) if small and sizes not in [given, *widenings[:n]]]:
            with contextlib.suppress(Unsupported, BranchMismatch):
                whole = self._capture(sizes)
                solved = _solved(whole)
                if not any(type(solved.get(whole.symbols.get(g))) is int for g in small if not g.is_named):
                    return sizes, whole
        whole = self._capture(given)
        if named:
            cause = f"dimension {named[0].dim} of `{named[0].argument}` cannot vary: the model rejects a size of 2"
            raise GuardFailed(describe(cause, None, "Give an example in which it is 2 or more."))
        return given, whole

    def _require_free(self, whole: Whole, solved: dict[Any, Any]) -> None:
        for group, symbol in whole.symbols.items():
            if group.is_named and group.least != group.most and type(solved.get(symbol)) is int:
                guards = whole.graph._graph.guards
                equalities = (guard for guard in guards if guard.comparison and guard.comparison[0] == "eq")
                location = next((guards[guard] for guard in equalities if symbol in guard.symbols), None)
                cause = (
                    f"dimension {group.dim} of `{group.argument}` cannot vary: the model fixes it at {solved[symbol]}"
                )
                remedy = "Leave it out of `dynamic`, or replace len(), int() and loops over it with tensor ops or scan."
                raise GuardFailed(describe(cause, location, remedy))

    def _candidates(self, found: list[Whole], free: list[Group], start: Sizes) -> Iterator[Sizes]:
        """Every mixture of the smallest sizes, and then sizes on each side of what the guards compare with."""
        edges = {edge for whole in found for guard in whole.graph._graph.guards for edge in edges_of(guard)}
        for is_first in (True, False):
            tried = {g: [1, 0] if is_first else [1, 0, *sorted({2, 3, start[g] + 1, *edges} - {0, 1})] for g in free}
            allowed = {group: list(filter(group.allows, sizes)) for group, sizes in tried.items()}
            for count in range(1, _MOST_CHANGED + 1):
                for changed in itertools.combinations(free, count):
                    for sizes in itertools.product(*map(allowed.__getitem__, changed)):
                        yield dict(zip(changed, sizes))

    def _explore(self, found: list[Whole], candidates: Callable[[], Iterator[Sizes]]) -> None:
        tests = [layouts_for(whole.graph._graph) for whole in found]
        refused: list[set[Symbolic]] = []  # for each failure, the first graph's assumptions that its sizes broke

        def is_wanted(sizes: Sizes) -> bool:
            shapes = self._shapes(sizes)
            is_served = any(test(*shapes) is not None for test in tests)
            if is_served or not all(group.allows(size) for group, size in sizes.items()):
                return False
            broken = _broken(found[0], sizes)
            return sum(map(math.prod, shapes)) <= LARGEST_PROBE and not any(each <= broken for each in refused)

        for _ in range(MOST_CAPTURES):
            sizes = next(filter(is_wanted, itertools.islice(candidates(), _MOST_CANDIDATES)), None)
            if sizes is None:
                return
            try:
                found.append(self._capture(sizes))
                tests.append(layouts_for(found[-1].graph._graph))
            except (Unsupported, BranchMismatch):
                refused.append(_broken(found[0], sizes))


def _solved(whole: Whole) -> dict[Any, Any]:
    graph = whole.graph._graph.with_nodes([])
    graph.outer_symbols = list(whole.symbols.values())
    return solve_equalities(graph)


def _broken(whole: Whole, sizes: Sizes) -> set[Symbolic]:
    """The symbols that are too small, or else the first guard that fails."""
    numbers = {symbol: sizes[group] for group, symbol in whole.symbols.items()}
    large = {symbol: number for symbol, number in numbers.items() if number > 1}
    guards = (guard for guard in whole.graph._graph.guards if guard.symbols <= large.keys())
    return {*numbers.keys() - large.keys(), *itertools.islice((g for g in guards if not substituted(g, large)), 1)}
