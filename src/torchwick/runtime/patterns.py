"""The way that arguments and results nest, as plain data that a file can hold."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import reprlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch

from torchwick.errors import GuardFailed, Unsupported
from torchwick.ir.structure import is_same_constant

DEEPEST = 12


class Slot(NamedTuple):
    """Where a graph's input or output goes."""

    number: int
    scalar: Scalar | None = None  # the call gives a Python number, which the graph takes as a tensor


class Scalar(NamedTuple):
    kind: type  # int or float
    least: float | None = None
    most: float | None = None

    def as_tensor(self, value: Any, path: str) -> torch.Tensor:
        is_of_kind = type(value) is self.kind
        if not is_of_kind:
            raise _mismatch(path, "an int" if self.kind is int else "a float", value)
        if (self.least is not None and not value >= self.least) or (self.most is not None and not value <= self.most):
            raise _mismatch(path, f"in the range ({self.least}, {self.most})", value)
        return torch.full((), value, dtype=torch.int64 if self.kind is int else torch.float64, device="cpu")


class Fixed(NamedTuple):
    value: Any


@dataclass
class Branch:
    kind: str  # "tuple", "list", "mapping" or "object"
    name: str  # of its class, with the module
    cls: type | None  # None when this process lacks it
    items: dict[Any, Pattern] = field(default_factory=dict)
    attributes: dict[str, Pattern] = field(default_factory=dict)
    fields: tuple[str, ...] = ()  # of a named tuple or a dataclass
    is_ordered: bool = False  # a mapping among the arguments, whose order the program may depend on


Pattern = Slot | Fixed | Branch


class Blank(int):
    """Stands for an output while a result is taken apart. It is an int so that a `torch.Size` can hold it."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise Unsupported("its result has text that shows a tensor or a dynamic size", "Return the value itself.")

    __repr__ = __str__ = __format__ = _refuse


class Place(NamedTuple):
    """An item or attribute of one of the caller's objects."""

    owner: Any
    key: Any
    is_attribute: bool

    def get(self) -> Any:
        return attributes_of(self.owner)[self.key] if self.is_attribute else self.owner[self.key]

    def set(self, value: Any) -> None:
        (object.__setattr__ if self.is_attribute else operator.setitem)(self.owner, self.key, value)

    def delete(self) -> None:
        (object.__delattr__ if self.is_attribute else operator.delitem)(self.owner, self.key)


class Record(dict[Any, Any]):
    """Stands for an absent dataclass or mapping. Its entries can also be read as attributes, and by position."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if type(key) is not int or not all(type(name) is str for name in self):
            raise KeyError(key)
        return list(self.values())[key]


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _kind_of(value: Any) -> str | None:
    if isinstance(value, tuple | list | dict):
        return "mapping" if isinstance(value, dict) else "tuple" if isinstance(value, tuple) else "list"
    cls: Any = type(value)
    is_plain = cls.__new__ is object.__new__ or cls is types.SimpleNamespace
    has_state = hasattr(value, "__dict__") or hasattr(cls, "__slots__")
    return "object" if is_plain and has_state and not (callable(value) or isinstance(value, enum.Enum)) else None


def attributes_of(value: Any) -> dict[str, Any]:
    spaces = [vars(cls) for cls in type(value).__mro__ if "__slots__" in vars(cls)]
    slots = [name for space in spaces for name, member in space.items() if type(member) is types.MemberDescriptorType]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def entries_of(container: Any) -> Mapping[Any, Any]:
    return container if isinstance(container, Mapping) else attributes_of(container)


def fields_of(cls: type) -> tuple[str, ...]:
    tables = ("_fields", "__match_args__") if issubclass(cls, tuple) else ("__dataclass_fields__",)
    return tuple(next((vars(base)[name] for name in tables for base in cls.__mro__ if name in vars(base)), ()))


def pattern_of(value: Any, slot_for: Callable[[Any], int | None], depth: int = 0) -> Pattern:
    if (number := slot_for(value)) is not None:
        return Slot(number)
    if (kind := _kind_of(value)) is None:
        return Fixed(value)
    if depth == DEEPEST:
        raise Unsupported(f"an argument or result holds itself, or nests more than {DEEPEST} deep", "Flatten it.")
    items = {} if kind == "object" else value if kind == "mapping" else dict(enumerate(value))
    parts: list[dict[Any, Pattern]] = [
        {key: pattern_of(part, slot_for, depth + 1) for key, part in table.items()}
        for table in (items, attributes_of(value))
    ]
    return Branch(kind, class_name(type(value)), type(value), parts[0], parts[1], fields_of(type(value)))


def tips(pattern: Pattern, path: str = "") -> Iterator[tuple[str, Slot | Fixed]]:
    """Each with the way that a person would reach it."""
    if not isinstance(pattern, Branch):
        yield path, pattern
        return
    for key, part in pattern.items.items():
        yield from tips(part, f"{path}[{key!r}]")
    for name, part in pattern.attributes.items():
        yield from tips(part, f"{path}.{name}")


def mappings_in(pattern: Pattern) -> Iterator[Branch]:
    """Those that have more than one order."""
    if isinstance(pattern, Branch):
        yield from [pattern] if pattern.kind == "mapping" and len(pattern.items) > 1 else []
        for part in (*pattern.items.values(), *pattern.attributes.values()):
            yield from mappings_in(part)


def containers_in(pattern: Pattern) -> int:
    """How many mappings and objects a call that matches it has."""
    if not isinstance(pattern, Branch):
        return 0
    parts = pattern.items if pattern.kind in ("tuple", "list") else pattern.items or pattern.attributes
    return (pattern.kind not in ("tuple", "list")) + sum(map(containers_in, parts.values()))


def built(pattern: Pattern, values: Sequence[Any]) -> Any:
    """No code of the pattern's classes runs."""
    if not isinstance(pattern, Branch):
        return values[pattern.number] if isinstance(pattern, Slot) else pattern.value
    items = {key: built(part, values) for key, part in pattern.items.items()}
    attributes = {name: built(part, values) for name, part in pattern.attributes.items()}
    if pattern.cls is None:
        return _plain(pattern, items, attributes)
    made = _filled(pattern.cls, items)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def _filled(cls: Any, items: dict[Any, Any]) -> Any:
    if issubclass(cls, tuple):
        is_native = cls is torch.Size or hasattr(cls, "n_sequence_fields")
        return cls(list(items.values())) if is_native else tuple.__new__(cls, items.values())
    bases = (list, collections.OrderedDict, dict, types.SimpleNamespace, object)
    base: Any = next(base for base in bases if issubclass(cls, base))
    made = base.__new__(cls)
    for key, item in items.items():
        list.append(made, item) if base is list else base.__setitem__(made, key, item)
    return made


def _plain(pattern: Branch, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if pattern.kind == "tuple":
        return _tuple_with(pattern.fields)(items.values())
    if pattern.kind == "list":
        return list(items.values())
    if pattern.kind == "mapping":
        return Record(items)
    return Record(attributes) if pattern.fields else types.SimpleNamespace(**attributes)


@functools.lru_cache(256)
def _tuple_with(fields: tuple[str, ...]) -> Any:
    readers = {name: property(operator.itemgetter(n)) for n, name in enumerate(fields) if not name.startswith("_")}
    return type("Fields", (tuple,), {**readers, "_fields": fields, "__slots__": ()}) if fields else tuple


class Addition(NamedTuple):
    """An entry that a call adds to a mapping or an object among its arguments."""

    container: int  # its place among `Arguments.containers`
    key: Any
    pattern: Pattern


@dataclass
class Results:
    """Makes a result out of the first `count` outputs of a graph."""

    pattern: Pattern
    count: int
    added: Sequence[Addition] = ()

    @property
    def places(self) -> range:
        return range(self.count)

    @property
    def has_objects(self) -> bool:
        def is_builtin(part: Pattern) -> bool:
            if not isinstance(part, Branch):
                return True
            return part.cls in (tuple, list, dict) and all(map(is_builtin, part.items.values()))

        return not is_builtin(self.pattern)

    def join(self, outputs: Sequence[Any]) -> Any:
        return built(self.pattern, outputs)


class Arguments(NamedTuple):
    """The tensors of one call, and where those inside containers were found."""

    tensors: list[Any]
    places: dict[int, Place]
    containers: list[Any]  # the mappings and objects, in the order of the patterns

    def place(self, container: int, key: Any) -> Place:
        owner = self.containers[container]
        return Place(owner, key, not isinstance(owner, Mapping))


@dataclass
class Signature:
    """Finds a graph's inputs in a call. Any container will do that has the same keys as the example's."""

    positional: tuple[str, ...]  # the function's parameters, whether or not the example gave them
    patterns: dict[str, Pattern]
    count: int
    ordered: tuple[str, ...] = ()  # keywords that must come in this order

    def join(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {name: built(pattern, inputs) for name, pattern in self.patterns.items()}

    def labels(self) -> list[str]:
        every = [tip for name, pattern in self.patterns.items() for tip in tips(pattern, name)]
        found = {tip.number: path for path, tip in reversed(every) if isinstance(tip, Slot)}
        return [found[number] for number in range(self.count)]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        if len(args) > len(self.positional):
            raise self._wrong_call(f"it was given {len(args)} arguments by position")
        given = dict(zip(self.positional, args))
        for name in kwargs:
            if name in given:
                raise self._wrong_call(f"`{name}` was given twice")
        given.update(kwargs)
        for name in given:
            if name not in self.patterns:
                raise self._wrong_call(f"`{name}` is not one of them")
        found = Arguments([None] * self.count, {}, [])
        for name, pattern in self.patterns.items():
            if name not in given:
                raise self._wrong_call(f"`{name}` is missing")
            _match(pattern, given[name], name, None, found)
        require_order(self.ordered, kwargs)
        return found

    def _wrong_call(self, problem: str) -> GuardFailed:
        return GuardFailed(f"the program takes the arguments ({', '.join(self.patterns)}), and {problem}")


def require_order(ordered: Sequence[str], kwargs: dict[str, Any]) -> None:
    if ordered and (given := [name for name in kwargs if name in ordered]) != list(ordered):
        cause = f"the program goes through its keyword arguments in the order ({', '.join(ordered)})"
        raise GuardFailed(f"{cause}, and was given ({', '.join(given)})")


def _match(pattern: Pattern, value: Any, path: str, place: Place | None, found: Arguments) -> None:
    if isinstance(pattern, Slot):
        if pattern.scalar and not isinstance(value, torch.Tensor):
            value = pattern.scalar.as_tensor(value, path)
        if not isinstance(value, torch.Tensor):
            raise _mismatch(path, "a tensor", value)
        found.tensors[pattern.number] = value
        if place is not None:
            found.places[pattern.number] = place
    elif isinstance(pattern, Fixed):
        if not is_same_constant(value, pattern.value):
            raise _mismatch(path, f"{reprlib.repr(pattern.value)}, as it was in the example", value)
    elif pattern.kind in ("tuple", "list"):
        if not isinstance(value, tuple | list) or len(value) != len(pattern.items):
            raise _mismatch(path, f"a tuple or list of {len(pattern.items)} items", value)
        for key, part in pattern.items.items():
            _match(part, value[key], f"{path}[{key}]", Place(value, key, False), found)
    else:
        parts = pattern.items or pattern.attributes
        is_mapping = isinstance(value, Mapping)
        entries = entries_of(value)
        found.containers.append(value)
        if entries.keys() != parts.keys() or not (is_mapping or _kind_of(value) == "object"):
            raise _mismatch(path, f"a mapping or an object with exactly {', '.join(map(repr, parts))}", value)
        if pattern.is_ordered and list(entries) != list(parts):
            raise _mismatch(f"list({path})", f"{list(parts)}, since the program may depend on the order", list(entries))
        for key, part in parts.items():
            inner = f"{path}[{key!r}]" if is_mapping else f"{path}.{key}"
            _match(part, entries[key], inner, Place(value, key, not is_mapping), found)


def _mismatch(path: str, wanted: str, value: Any) -> GuardFailed:
    shown = "a tensor" if isinstance(value, torch.Tensor) else reprlib.repr(value)
    return GuardFailed(f"`{path}` must be {wanted}, and is {shown}")
