"""Strings that choose between modules, as the name of an adapter does. One capture serves all that lead to the like.

The program holds a `DynamicKey`, and the guards look up whatever string is then in its place. A comparison fixes that
string. After any use that is not provided for, the capture starts again with plain strings.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from torchwick.frontend.execution.plan import CapturePlan
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.guards.building import Guards
from torchwick.frontend.guards.sources import Source


class DynamicKeys:
    def __init__(self, plan: CapturePlan, guards: Guards) -> None:
        self.guards = guards
        self._findings = plan.findings
        self._may_begin = plan.history.dynamic is not False and not (plan.is_exported or plan.is_trial)
        self._read: set[int] = set()  # the ids of the strings that could have been dynamic
        self._made: dict[str, DynamicKey] = {}  # by the code of their source

    def stand_in(self, text: str, source: Source) -> DynamicKey | None:
        """For a string in a tracked container. One that is an argument stays fixed, which keeps the guards quick."""
        if source.is_argument:
            return None
        if text not in (self._findings.dynamic_keys or ()):
            self._read.add(id(text))
            return None
        source = self.guards.stored(source)
        self.guards.exact_type(source, str)
        return self._made.setdefault(source.code, DynamicKey(text, source, self))

    def could_begin_with(self, key: Any) -> bool:
        return self._may_begin and self._findings.dynamic_keys is None and id(key) in self._read

    def begin(self, keys: Iterable[str]) -> NoReturn:
        self._findings.dynamic_keys = frozenset(keys)
        raise Retry

    def are_among(self, mapping: dict[Any, Any]) -> bool:
        return any(dict.__contains__(mapping, key) for key in self._findings.dynamic_keys or ())

    def are_all(self, items: list[Any]) -> bool:
        keys = self._findings.dynamic_keys
        return bool(keys and items and all(type(item) is str and item in keys for item in items))

    def give_up(self) -> NoReturn:
        self.begin(())


class Opaque:
    """Native code that looks at one, by mistake, must not get an answer."""

    def __init__(self, keys: DynamicKeys) -> None:
        self._keys = keys

    def give_up(self, *others: Any) -> NoReturn:
        self._keys.give_up()

    __eq__ = __hash__ = __bool__ = __repr__ = __iter__ = give_up


class DynamicKey(Opaque):
    def __init__(self, example: str, source: Source, keys: DynamicKeys) -> None:
        super().__init__(keys)
        self.example = example
        self.source = source

    def fixed(self) -> str:
        self._keys.guards.atom(self.source, self.example)
        return self.example


class UnreadKeys(Opaque):
    """The `keys()` of a tracked dict, for `in` alone. A real view would have every entry read."""

    def __init__(self, mapping: dict[Any, Any], keys: DynamicKeys) -> None:
        super().__init__(keys)
        self.mapping = mapping


def fixed(value: Any) -> Any:
    return value.fixed() if type(value) is DynamicKey else value
