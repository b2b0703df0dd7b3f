"""What a loop on a tensor hands from one pass to the next: variables, and places in objects that the call has made.

Only a pass can show which places and numbers change, and which tensors grow. It is then run again.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from torchwick.control_flow.growing import Steps
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.control_flow.paths import NonTensor, as_number, as_tensor, is_whole, layouts_of, number_kind
from torchwick.frontend.control_flow.snapshots import Place, Snapshot, ids_from, objects_from
from torchwick.frontend.objects import numbers
from torchwick.ir.structure import flatten
from torchwick.ir.symint import from_torch

_MOST_TRIES = 8
_CHANGES_KIND = "a loop on a tensor changes the kind of what it carries"


class Revised(BaseException):
    """The pass has shown more than was known."""


class Carried:
    def __init__(self, vm: PathRunner, variables: Sequence[Any], existing: set[int]) -> None:
        """`existing` has the ids of the new objects that the loop can reach."""
        self._vm = vm
        self._variables = list(variables)
        self._existing = existing
        self._tries = 0
        self._places: list[Place] = []
        self._replaced: set[int] = set()  # the objects that a pass drops for others, and that are carried in parts
        self._take_apart()

    def _take_apart(self) -> None:
        self._start, self._structure = self._flattened(self._with_places(self._variables))
        # These are by the place of a leaf. Any other number is the same in each pass.
        self._growth: dict[int, Steps] = {}
        self._increments: dict[int, int] = {}  # of the ints that follow from the number of the pass
        self._kinds: dict[int, type] = {}  # of the numbers that are held as tensors

    def _with_places(self, variables: Sequence[Any]) -> list[Any]:
        return [*variables, *(place.get() for place in self._places)]

    def _flattened(self, values: Sequence[Any]) -> tuple[list[Any], Any]:
        kept = self._existing - self._replaced
        return flatten(tuple(values), lambda part: is_whole(self._vm, part, kept))

    def leaves_before(self, variable: int) -> int:
        return len(self._flattened(self._variables[:variable])[0])

    @property
    def growth(self) -> list[Steps] | None:
        """For each tensor that `packed` gives, or None if none grows."""
        held = (n for n, leaf in enumerate(self._start) if type(leaf) is FakeTensor or n in self._kinds)
        return [(), *(self._growth.get(n, ()) for n in held)] if self._growth else None

    def packed(self, goes_on: Any, leaves: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """By default, as they are before the loop."""
        parts = [
            as_tensor(leaf) if n in self._kinds else None if n in self._increments else leaf
            for n, leaf in enumerate(self._start if leaves is None else leaves)
        ]
        if not all(part.tensor_type.is_dense for part in parts if isinstance(part, FakeTensor)):
            raise Unsupported("a loop on a tensor carries a view with gaps")
        layouts = layouts_of(self._vm, [part for n, part in enumerate(parts) if n not in self._growth])
        return goes_on, layouts, *(part if isinstance(part, FakeTensor) else NonTensor(part) for part in parts)

    def enter(self, parts: Sequence[Any], passes: Any, unread: range = range(0)) -> list[Any]:
        """Fills the places from what `packed` gave. Gives the variables, less the `unread`, and then the places."""
        skipped = range(self.leaves_before(unread.start), self.leaves_before(unread.stop))

        def leaf(n: int, part: Any) -> Any:
            if n in self._increments:
                return numbers.operate("add", self._start[n], numbers.operate("mul", passes, self._increments[n]))
            if n in self._kinds:
                return None if n in skipped else as_number(self._vm, part, self._kinds[n])
            return part.value if type(part) is NonTensor else part

        values = list(self._structure.rebuilt(itertools.starmap(leaf, enumerate(parts))))
        for place, value in zip(self._places, values[len(self._variables) :]):
            place.set(value)
        return values

    def leave(
        self, before: Snapshot, given: Sequence[Any], variables: Sequence[Any], others: Sequence[Any]
    ) -> list[Any] | None:
        """Ends a pass that `enter` has `given` these, and restores the objects. `others` is all else that the program
        holds. Gives the leaves for the next pass, or None if this one has shown more than was known."""
        reachable = ids_from(self._vm, [*variables, *others])
        known = {place.identity for place in self._places}
        overwritten = before.overwritten()
        found = [
            (place, old)
            for place, old in overwritten
            if id(place.holder) in reachable
            and place.identity not in known
            and NonTensor(old) != NonTensor(place.get())
        ]
        self._places += (place for place, _ in found)
        values = self._with_places(variables)
        for place, old in overwritten:
            place.set(old)
        self._replaced |= self._existing - reachable
        if is_new := self._flattened(self._with_places(self._variables))[1] != self._structure:
            self._take_apart()
        old = self._flattened([*given, *(old for _, old in found)])[0]
        new, structure = self._flattened(values)
        if structure != self._structure or list(map(number_kind, new)) != list(map(number_kind, self._start)):
            raise Unsupported(_CHANGES_KIND)
        self._require_unshared(values)
        knowledge = repr((self._growth, self._increments, self._kinds))
        self._compare(old, new)
        return None if is_new or knowledge != repr((self._growth, self._increments, self._kinds)) else new

    def revised(self) -> Revised:
        self._tries += 1
        if self._tries == _MOST_TRIES:
            raise Unsupported(_CHANGES_KIND)
        return Revised()

    def _require_unshared(self, values: Sequence[Any]) -> None:
        """Each way to an object that is carried in parts would get a copy of its own."""
        for roots in (values, self._with_places(self._variables)):
            copied = {
                id(value): parts
                for value, parts in objects_from(self._vm, roots)
                if id(value) in self._replaced or id(value) not in self._existing
            }
            held = (part for parts in (roots, *map(_without_repeats, copied.values())) for part in parts)
            counts = collections.Counter(id(part) for part in held if not isinstance(part, tuple))
            if any(counts[key] > 1 for key in copied):
                raise Unsupported("a loop on a tensor carries one object in two places")

    def _compare(self, old: Sequence[Any], new: Sequence[Any]) -> None:
        plan = self._vm.plan
        if not (plan.may_break or plan.is_transformed):  # or else the pieces of a loop with a break do as well
            growth = {n: steps for n, steps in enumerate(map(_steps, old, new)) if steps}
            if any(growth.get(n) != steps for n, steps in self._growth.items()):
                raise Unsupported("a loop on a tensor carries a tensor that does not grow by the same in each pass")
            self._growth = growth
        for n, (first, second) in enumerate(zip(old, new)):
            kind = number_kind(first)
            if not kind or n in self._kinds or (n not in self._increments and NonTensor(first) == NonTensor(second)):
                continue
            step = _difference(first, second) if self._growth and kind is int else None
            if type(step) is not int or self._increments.setdefault(n, step) != step:
                self._increments.pop(n, None)
                self._kinds[n] = kind


def _without_repeats(parts: list[Any]) -> list[Any]:
    """An object's parts start with its namespace, which CPython lists again, or else lists the values of."""
    return parts[:1] if parts and parts[0] is not None else parts


def _difference(old: Any, new: Any) -> Any:
    return from_torch(new) - from_torch(old)


def _steps(old: Any, new: Any) -> Steps | None:
    if type(old) is not FakeTensor or type(new) is not FakeTensor or old.ndim != new.ndim:
        return None
    steps = tuple(map(_difference, old.tensor_type.shape, new.tensor_type.shape))
    return steps if all(type(step) is int and step >= 0 for step in steps) and any(steps) else None
