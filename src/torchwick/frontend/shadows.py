"""The contents of lists, dicts and sets, as the program sees them.

An older container is guarded only as far as it is read: one key, or its length, or not at all when it is only appended
to. Anything else copies it, with every element adopted, and from then on Python's own methods run on that copy.
"""

from __future__ import annotations

import collections
import enum
import types
from dataclasses import dataclass, field
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.guards import Source
from torchwick.frontend.heap import Effect, Heap, Older
from torchwick.frontend.values import MISSING, is_atom, is_permanent

MAPPINGS = (collections.OrderedDict, dict, types.MappingProxyType)
CONTAINERS = (*MAPPINGS, list, set, frozenset, collections.deque)


def container_kind(value: object) -> Any:
    """The builtin container that `value` is an instance of, if any."""
    kind = type(value)
    return kind if kind in CONTAINERS else next((base for base in CONTAINERS if issubclass(kind, base)), None)


@dataclass
class Shadow:
    entries: dict[Any, Any] = field(default_factory=dict)  # of a mapping: what was read or written so far
    pending: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)  # the writes made before there was a copy
    copy: Any = None


def is_constant_key(key: object) -> bool:
    return is_atom(key) or is_permanent(key) or isinstance(key, enum.Enum)


class Shadows:
    def __init__(self, heap: Heap) -> None:
        self._heap, self._guards = heap, heap.guards

    def _uncopied(self, container: Any) -> tuple[Older, Shadow] | None:
        older = self._heap.older(container)
        if older is None:
            return None
        older.shadow = older.shadow or Shadow()
        return None if older.shadow.copy is not None else (older, older.shadow)

    def contents(self, container: Any) -> Any:
        """A builtin container on which native methods may run. Report writes to it with `log_write`."""
        if found := self._uncopied(container):
            older, shadow = found
            shadow.copy = self._copy(older)
            for method, args in shadow.pending:
                getattr(shadow.copy, method)(*args)
        older_or_new = self._heap.older(container)
        return container if older_or_new is None else older_or_new.shadow.copy

    def _copy(self, older: Older) -> Any:
        kind, value = container_kind(older.value), older.value

        def adopt(reader: Any, suffix: str = "") -> list[Any]:
            source = Source(f"tuple({self._guards.constant(reader)}({older.source.code}))", older.source.label + suffix)
            return self._heap.adopt_all(tuple(reader(value)), source)

        if kind in MAPPINGS:
            keys = adopt(kind.keys, ".keys")
            self._require_plain_keys(keys)
            by_name = not older.shadow.pending and all(type(key) is str for key in keys)  # which gives better labels
            values = [self.get(value, key) for key in keys] if by_name else adopt(kind.values)
            return (kind if kind is collections.OrderedDict else dict)(zip(keys, values))
        items = adopt(kind.__iter__)
        if kind is collections.deque:
            return kind(items, self._heap.read_field(value, vars(kind)["maxlen"]))
        if kind is list:
            return items
        self._require_plain_keys(items)
        # A set's order depends on its history, which a copy may or may not reproduce.
        for copy in (kind(items), *([kind.copy(value)] if all(map(is_constant_key, items)) else [])):
            if all(mine is theirs for mine, theirs in zip(copy, items)):
                return copy
        raise Unsupported("the order of a set from outside the call cannot be reproduced", "Use a list or a dict.")

    def _require_plain_keys(self, keys: list[Any]) -> None:
        for key in keys:
            if not is_constant_key(key) and isinstance(type(key).__eq__, types.FunctionType):
                raise Unsupported(f"a container has keys of type {type(key).__name__}, which compare in Python")

    def log_write(self, container: Any, method: Any, *args: Any, **kwargs: Any) -> None:
        if older := self._heap.older(container):
            self._heap.log(older, method, container, *args, **kwargs)

    def get(self, mapping: Any, key: Any) -> Any:
        """The entry, or MISSING. The key must be hashable without running Python code."""
        found = self._uncopied(mapping) if type(key) is str or is_constant_key(key) else None
        if found is None:
            contents = self.contents(mapping)
            return container_kind(contents).get(contents, key, MISSING)
        older, shadow = found
        if key not in shadow.entries:
            kind, spelled = container_kind(older.value), self._guards.constant(key)
            value, source = kind.get(older.value, key, MISSING), older.source
            label = f"{source.label}.{key}".lstrip(".") if type(key) is str else f"{source.label}[{key!r}]"
            if type(older.value) is not kind:
                found_at = Source(self._guards.applied(kind.get, source, key, MISSING).code, label)
                value = self._absent(found_at) if value is MISSING else self._heap.adopt(value, found_at)
            elif value is MISSING:
                self._guards.require(f"{spelled} not in {source.code}")
            else:
                value = self._heap.adopt(value, Source(f"{source.code}[{spelled}]", label))
            shadow.entries[key] = value
        return shadow.entries[key]

    def _absent(self, source: Source) -> Any:
        self._guards.identity(source, MISSING)
        return MISSING

    def put(self, mapping: Any, key: Any, value: Any, effect: Effect | None = None) -> None:
        """MISSING deletes an entry, which must exist. `effect` replays the write, where the mapping's method cannot."""
        method, args = ("__delitem__", (key,)) if value is MISSING else ("__setitem__", (key, value))
        if is_constant_key(key) and (found := self._uncopied(mapping)):
            old = found[1].entries.get(key, MISSING)
            found[1].entries[key] = value
            found[1].pending.append((method, args))
        else:
            contents = self.contents(mapping)
            old = container_kind(contents).get(contents, key, MISSING) if type(key) is str else MISSING
            getattr(container_kind(contents), method)(contents, *args)
        if effect is None:
            self.log_write(mapping, getattr(container_kind(mapping), method), *args)
            if old is not MISSING and value is not MISSING and self._heap.older(mapping):
                self._heap.note_overwrite(mapping, key, old, value)
        else:
            self._heap.effects.append(effect)

    def has_member(self, members: Any, key: Any) -> bool:
        """For a set."""
        kind, found = container_kind(members), self._uncopied(members) if is_constant_key(key) else None
        if found is None:
            return bool(kind.__contains__(self.contents(members), key))
        present: bool = kind.__contains__(members, key)
        self._guards.atom(self._guards.applied(kind.__contains__, found[0].source, key), present)
        return present

    def length(self, container: Any) -> int:
        kind, found = container_kind(container), self._uncopied(container)
        if found is None or found[1].pending:
            contents = self.contents(container)
            return int(container_kind(contents).__len__(contents))
        count: int = kind.__len__(container)
        measure = "len" if type(container) is kind else self._guards.constant(kind.__len__)
        self._guards.require(f"{measure}({found[0].source.code}) == {count}")
        return count

    def all_empty(self, namespace: Any, names: tuple[str, ...]) -> bool:
        return all((table := self.get(namespace, name)) is not MISSING and not self.length(table) for name in names)

    def append(self, items: Any, value: Any) -> None:
        if found := self._uncopied(items):
            found[1].pending.append(("append", (value,)))
        else:
            list.append(self.contents(items), value)
        self.log_write(items, list.append, value)

    def element(self, items: Any, position: int) -> Any:
        """An element of a list, or MISSING when reading it needs the whole list."""
        found = self._uncopied(items)
        if found is None or found[1].pending or type(items) is not list or not -len(items) <= position < len(items):
            return MISSING
        source = found[0].source
        return self._heap.adopt(items[position], Source(f"{source.code}[{position}]", f"{source.label}[{position}]"))
