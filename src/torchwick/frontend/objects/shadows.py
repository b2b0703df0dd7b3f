"""The contents of lists, dicts and sets, as the program sees them.

A tracked container is guarded only as far as it is read: one key, or its length, or not at all when it is only appended
to. Anything else copies it, with every element adopted, and from then on Python's own methods run on that copy.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import gc
import types
from dataclasses import dataclass, field
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.guards import predicates
from torchwick.frontend.guards.sources import Contents, Item, Result, Source
from torchwick.frontend.objects.dynamic_keys import DynamicKey
from torchwick.frontend.objects.heap import Effect, Heap, TrackedObject
from torchwick.frontend.objects.journal import noted_read
from torchwick.frontend.values import MISSING, is_atom, is_constant_key, name_of

FROZEN_DICTS: tuple[Any, ...] = (vars(builtins)["frozendict"],) if "frozendict" in vars(builtins) else ()  # from 3.15
MAPPINGS = (collections.OrderedDict, dict, types.MappingProxyType, *FROZEN_DICTS)
CONTAINERS = (*MAPPINGS, list, set, frozenset, collections.deque)


def container_kind(value: object) -> Any:
    """The builtin container that `value` is an instance of, if any."""
    kind = type(value)
    return kind if kind in CONTAINERS else next((base for base in CONTAINERS if issubclass(kind, base)), None)


@dataclass
class Shadow:
    entries: dict[Any, Any] = field(default_factory=dict)  # of a mapping: what was read or written so far
    pending: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)  # the writes made before there was a copy
    by_identity: dict[int, Any] = field(default_factory=dict)  # of a mapping: by the id of a tracked key
    copy: Any = None


def _spelled(key: Any) -> str:
    """Without the program's own `__repr__`."""
    if is_atom(key):
        return repr(key)
    return f"{type(key).__name__}.{key.name}" if issubclass(type(key), enum.Enum) else name_of(key)


def _has_plain_lookup(proxy: Any) -> bool:
    """Whether the guards can use it without running the program's code, such as a `defaultdict`'s factory."""
    return type(gc.get_referents(proxy)[0]) in (dict, collections.OrderedDict)


def _flat(copy: Any) -> list[Any]:
    return [*copy, *copy.values()] if type(copy) in MAPPINGS else list(copy)


class Shadows:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._guards = heap.guards
        self.journal = heap.journal
        self.tracked = heap.tracked

    def _uncopied(self, container: Any) -> tuple[TrackedObject, Shadow] | None:
        tracked = self._heap.tracked(container)
        if tracked is None:
            return None
        self._heap.require_up_to_date(container)
        if type(container) is types.MappingProxyType and not _has_plain_lookup(container):
            raise Unsupported("the program reads a mapping proxy whose look-ups may run Python code")
        tracked.shadow = tracked.shadow or Shadow()
        return None if tracked.shadow.copy is not None else (tracked, tracked.shadow)

    @noted_read(opens=True)
    def contents(self, container: Any) -> Any:
        """A builtin container on which native methods may run. Report writes to it with `log_write`."""
        if found := self._uncopied(container):
            tracked, shadow = found
            shadow.copy = self._copy(tracked)
            for method, args in shadow.pending:
                getattr(shadow.copy, method)(*args)
        tracked_or_new = self._heap.tracked(container)
        if tracked_or_new is None:
            return container
        if self._heap.watches:
            self._heap.note_before(container, MISSING, functools.partial(_flat, tracked_or_new.shadow.copy))
        return tracked_or_new.shadow.copy

    def _copy(self, tracked: TrackedObject) -> Any:
        kind = container_kind(tracked.value)
        value = tracked.value

        def adopt(reader: Any, suffix: str = "") -> list[Any]:
            source = Contents(tracked.source, self._guards.constant(reader), tracked.source.label + suffix)
            return self._heap.adopt_all(tuple(reader(value)), source, are_entries=kind is list)

        if kind in MAPPINGS:
            keys = adopt(kind.keys, ".keys")
            self._require_plain_keys(keys)
            by_name = not tracked.shadow.pending and all(type(key) is str for key in keys)  # which gives better labels
            values = [self.get(value, key) for key in keys] if by_name else adopt(kind.values)
            return (dict if kind is types.MappingProxyType else kind)(zip(keys, values))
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
        if tracked := self._heap.tracked(container):
            self._heap.log(tracked, method, container, *args, **kwargs)
        else:
            self._heap.note_write(container)

    @noted_read()
    def get(self, mapping: Any, key: Any) -> Any:
        """The entry, or MISSING. The key must be hashable without running Python code."""
        seen = known.shadow if type(key) is str and (known := self.tracked(mapping)) else None
        if seen and seen.copy is None and key in seen.entries and not self._heap.changing:  # as for most reads
            return seen.entries[key]
        if type(key) is int and key in self._heap.addresses and not self.length(mapping):
            return MISSING  # with no guard that names the address
        found = self._uncopied(mapping) if type(key) is str or is_constant_key(key) else None
        if found is None and (uncopied := self._uncopied(mapping)) and id(key) in uncopied[1].by_identity:
            return uncopied[1].by_identity[id(key)]
        if found is None:
            contents = self.contents(mapping)
            return container_kind(contents).get(contents, key, MISSING)
        tracked, shadow = found
        if key not in shadow.entries:
            kind = container_kind(tracked.value)
            value = kind.get(tracked.value, key, MISSING)
            source = tracked.source
            label = f"{source.label}.{key}".lstrip(".") if type(key) is str else f"{source.label}[{_spelled(key)}]"
            if type(tracked.value) is not kind:
                found_at = self._guards.applied(kind.get, source, key, MISSING, label=label)
                value = self._absent(found_at) if value is MISSING else self._heap.adopt(value, found_at)
            elif value is MISSING:
                self._guards.require(predicates.Lacks(source, self._guards.constant(key)))
            else:
                value = self._heap.adopt_entry(value, Item(source, self._guards.constant(key), label))
            shadow.entries[key] = value
        return shadow.entries[key]

    @noted_read()
    def get_dynamic(self, mapping: Any, key: DynamicKey) -> Any:
        """Like `get`. The key is fixed if the program has changed the mapping, or has read all of it."""
        found = self._uncopied(mapping)
        if found is None or found[1].pending:
            return self.get(mapping, key.fixed())
        tracked, shadow = found
        if id(key) not in shadow.by_identity:
            get, constant = container_kind(tracked.value).get, self._guards.constant
            label = f"{tracked.source.label}[{key.source.label.rpartition('.')[2]}]"
            source = Result(constant(get), (tracked.source, key.source, constant(MISSING)), label)
            value = get(tracked.value, key.example, MISSING)
            shadow.by_identity[id(key)] = self._absent(source) if value is MISSING else self._heap.adopt(value, source)
        return shadow.by_identity[id(key)]

    def can_set_default(self, mapping: Any, key: Any) -> bool:
        found = self._uncopied(mapping)
        return found is not None and id(key) not in found[1].by_identity

    def set_default(self, mapping: Any, key: Any, value: Any) -> None:
        """For a tracked key, whose entry the guards have found to be `value` or else absent."""
        found = self._uncopied(mapping)
        assert found is not None
        found[1].by_identity[id(key)] = value
        found[1].pending.append(("setdefault", (key, value)))
        self.log_write(mapping, dict.setdefault, key, value)

    def latest(self, mapping: Any, key: str) -> Any:
        """An entry of a tracked mapping if the program has read or written it, or else MISSING. It leaves no guard."""
        tracked = self._heap.tracked(mapping)
        shadow = tracked.shadow if tracked and tracked.shadow else Shadow()
        return (shadow.entries if shadow.copy is None else shadow.copy).get(key, MISSING)

    def _absent(self, source: Source) -> Any:
        self._guards.identity(source, MISSING)
        return MISSING

    def put(self, mapping: Any, key: Any, value: Any, effect: Effect | None = None) -> None:
        """MISSING deletes an entry, which must exist. `effect` replays the write, where the mapping's method cannot."""
        method, args = ("__delitem__", (key,)) if value is MISSING else ("__setitem__", (key, value))
        if self._heap.watches and self._heap.tracked(mapping):
            self._note_before(mapping, key, value is MISSING)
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
            if old is not MISSING and value is not MISSING and self._heap.tracked(mapping):
                self._heap.note_overwrite(mapping, key)
        else:
            self._heap.add_effect(effect)

    def _note_before(self, mapping: Any, key: Any, is_deleted: bool) -> None:
        """An entry that is deleted and put back has moved to the end, which only the whole mapping shows."""
        is_temporary = all(changes.has_noted(mapping, key, [MISSING]) for changes in self._heap.watches)
        if is_constant_key(key) and (is_temporary or not is_deleted):
            self._heap.note_before(mapping, key, lambda: [self.get(mapping, key)])
        else:
            self.contents(mapping)

    @noted_read()
    def has_member(self, members: Any, key: Any) -> bool:
        """For a set."""
        kind = container_kind(members)
        found = self._uncopied(members) if is_constant_key(key) else None
        if found is None:
            return bool(kind.__contains__(self.contents(members), key))
        present: bool = kind.__contains__(members, key)
        self._guards.atom(self._guards.applied(kind.__contains__, found[0].source, key), present)
        return present

    @noted_read()
    def length(self, container: Any) -> int:
        kind = container_kind(container)
        found = self._uncopied(container)
        if found is None or found[1].pending:
            contents = self.contents(container)
            return int(container_kind(contents).__len__(contents))
        count: int = kind.__len__(container)
        measure = None if type(container) is kind else self._guards.constant(kind.__len__)
        self._guards.require(predicates.HasLength(found[0].source, count, measure))
        return count

    @noted_read()
    def all_empty(self, namespace: Any, names: tuple[str, ...]) -> bool:
        return all((table := self.get(namespace, name)) is not MISSING and not self.length(table) for name in names)

    @noted_read()
    def has_no_hooks(self, namespace: Any, tables: tuple[str, ...]) -> bool:
        """Like `all_empty`, with one guard in place of three for each table. Those are a third of a model's guards."""
        found = self._uncopied(namespace)
        if found and type(namespace) is dict and found[1].entries.keys().isdisjoint(tables):
            kind = collections.OrderedDict
            hooks = [namespace.get(name) for name in tables]
            is_unseen = not self._heap.relies_on_identities_of(kind) and not any(map(self._heap.tracked, hooks))
            if is_unseen and all(type(table) is kind and not table for table in hooks):
                self._guards.require(predicates.HasNoHooks(found[0].source, tables, self._guards.constant(kind)))
                return True
        return self.all_empty(namespace, tables)

    def append(self, items: Any, value: Any) -> None:
        if not self._heap.watches and (found := self._uncopied(items)):
            found[1].pending.append(("append", (value,)))
        else:
            list.append(self.contents(items), value)
        self.log_write(items, list.append, value)

    @noted_read()
    def element(self, items: Any, position: int) -> Any:
        """An element of a list, or MISSING when reading it needs the whole list."""
        found = self._uncopied(items)
        if found is None or found[1].pending or type(items) is not list or not -len(items) <= position < len(items):
            return MISSING
        return self._heap.adopt_entry(items[position], self._guards.element(found[0].source, position))
