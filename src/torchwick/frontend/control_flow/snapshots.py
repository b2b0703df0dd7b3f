"""The objects that the call has made, as they are at one moment. The interpreter changes them for real."""

from __future__ import annotations

import collections
import gc
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.objects import numbers, truths
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.heap import CELL_CONTENTS, field_or_missing
from torchwick.frontend.objects.shadows import container_kind
from torchwick.frontend.values import MISSING, is_atom, name_of


class Place(NamedTuple):
    """An entry of a dict or a list, or a field of a cell or an object with slots."""

    holder: Any
    key: Any

    def get(self) -> Any:
        return _entries(self.holder).get(self.key, MISSING)

    def set(self, value: Any) -> None:
        if kind := container_kind(self.holder):
            kind.__setitem__(self.holder, self.key, value)
        else:
            self.key.__set__(self.holder, value)

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key


class _Seen(NamedTuple):
    value: Any
    state: list[int]
    parts: list[Any]  # which keep the ids in that valid
    entries: dict[Any, Any]


class Snapshot:
    """Of what some values reach."""

    def __init__(self, vm: PathRunner, roots: Iterable[Any]) -> None:
        self._seen = [_Seen(value, _state(value), parts, _entries(value)) for value, parts in objects_from(vm, roots)]
        self.ids = {id(seen.value) for seen in self._seen}

    def changed(self) -> Iterator[Any]:
        for seen in self._seen:
            if _state(seen.value) != seen.state or list(_entries(seen.value)) != list(seen.entries):
                yield seen.value

    def has_changed(self) -> bool:
        return any(True for _ in self.changed())

    def restore_but(self, kept: set[int]) -> None:
        """Puts back the entries of the other objects."""
        for seen in (seen for seen in self._seen if id(seen.value) not in kept):
            kind = container_kind(seen.value)
            if kind is list:
                list.__setitem__(seen.value, slice(None), seen.entries.values())
                continue
            if list(now := _entries(seen.value)) != list(seen.entries):
                for key in now:
                    kind.__delitem__(seen.value, key) if kind else key.__delete__(seen.value)
            for key, old in seen.entries.items():
                Place(seen.value, key).set(old)

    def overwritten(self) -> list[tuple[Place, Any]]:
        """The places that hold something else now, each with what it held."""
        found = []
        for seen in self._seen:
            if list(now := _entries(seen.value)) == list(seen.entries):
                found += [(Place(seen.value, key), old) for key, old in seen.entries.items() if now[key] is not old]
        return found


def _entries(value: Any) -> dict[Any, Any]:
    """Those that can be assigned to, if comparing their keys runs none of the program's code."""
    kind = container_kind(value)
    if kind in (dict, collections.OrderedDict):
        return {key: item for key, item in kind.items(value) if is_atom(key)}
    if kind is list:
        return dict(enumerate(list.__iter__(value)))
    spaces = [] if kind else [vars(cls) for cls in type(value).__mro__ if "__slots__" in vars(cls)]
    fields = [field for space in spaces for field in space.values() if type(field) is types.MemberDescriptorType]
    fields += [CELL_CONTENTS] if type(value) is types.CellType else []
    return {field: held for field in fields if (held := field_or_missing(value, field)) is not MISSING}


def _state(value: Any) -> list[int]:
    if type(value) is Generator:
        return [value.resumptions]
    is_native = type(value).__module__ in ("builtins", "collections", "itertools")
    position = hash(repr(value)) if type(value).__name__ == "count" else 0
    return [position, operator.length_hint(value) if is_native else 0, *map(id, gc.get_referents(value))]


def _namespace(value: Any) -> dict[str, Any] | None:
    """CPython makes an instance's dict only when it is asked for, which would look like a change."""
    has_one = type(value).__dictoffset__ and not isinstance(value, type)
    return object.__getattribute__(value, "__dict__") if has_one else None


def objects_from(vm: PathRunner, roots: Iterable[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each new object, with its parts."""
    seen: dict[int, Any] = {id(vm): vm}
    pending = list(roots)
    while pending:
        value = pending.pop()
        is_inert = is_atom(value) or isinstance(value, FakeTensor) or numbers.is_dynamic(value)
        if not (id(value) in seen or is_inert or truths.is_truth(value) or vm.heap.tracked(value)):
            seen[id(value)] = value
            parts = _held_by(value.frame) if type(value) is Generator else [_namespace(value), *gc.get_referents(value)]
            pending += parts
            yield value, parts


def ids_from(vm: PathRunner, roots: Iterable[Any]) -> set[int]:
    return {id(value) for value, _ in objects_from(vm, roots)}


def held_by_callers(vm: PathRunner) -> list[Any]:
    return [part for frame in vm.chain()[1:] for part in _held_by(frame)]


def _held_by(frame: Frame) -> list[Any]:
    return [*dict.values(frame.locals), *frame.stack]


def path_to(vm: PathRunner, wanted: Any) -> str:
    """How the program would reach a new object, from the nearest frame that can."""
    seen = set()
    pending = collections.deque(pair for frame in vm.chain() for pair in dict.items(frame.locals))
    while pending:
        path, value = pending.popleft()
        if id(value) in seen or is_atom(value) or isinstance(value, FakeTensor) or vm.heap.tracked(value):
            continue
        seen.add(id(value))
        if value is wanted or _namespace(value) is wanted:
            return f"`{path}`"
        pending += ((f"{path}.{name}", part) for name, part in (_namespace(value) or {}).items())
        for key, part in enumerate(value) if type(value) is tuple else _entries(value).items():
            step = "" if key is CELL_CONTENTS else f"[{key!r}]" if is_atom(key) else f".{name_of(key)}"
            pending.append((path + step, part))
    return f"a `{type(wanted).__name__}`"
