"""The objects that a stored variant knows by their identity: classes, code, modules, namespaces and their like.

Another process has its own. It takes each from the first guard that expects it, or else makes it by a recipe, such as a
name. Either way the object must fit its description, and must be no other reference's.
"""

from __future__ import annotations

import gc
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torchwick.errors import Location
from torchwick.frontend.objects import lru_caches
from torchwick.frontend.objects.provenance import Provenance
from torchwick.frontend.values import FIELD_TYPES, NATIVE_METHOD_TYPES
from torchwick.host import torch_private
from torchwick.runtime.caching import names
from torchwick.runtime.caching.descriptions import CACHED_FUNCTION, contents_of, description_of

_MRO, _NAMESPACE = vars(type)["__mro__"], vars(type)["__dict__"]


class Unstorable(Exception):
    """The variant holds something that another process could not be sure of."""


class DoesNotApply(Exception):
    """The stored variant is not for this process's objects."""


class Recipe(NamedTuple):
    """`function(owner, *args)`, without the owner if there is none."""

    function: Callable[..., Any]
    owner: int | None
    args: tuple[Any, ...]


class Reference(NamedTuple):
    description: str
    recipe: Recipe | None = None
    parts: Sequence[int] = ()  # of a class's order of bases
    file: str | None = None  # of code


def _member(cls: type, name: str) -> Any:
    return _NAMESPACE.__get__(cls)[name]


def _namespace(cls: type) -> Any:
    return _NAMESPACE.__get__(cls)


def _nested_code(code: types.CodeType, place: int) -> Any:
    return code.co_consts[place]


def _part_of_cache(wrapper: Any, name: str) -> Any:
    return getattr(lru_caches.Cache(wrapper), name)


def _identity(value: Any) -> int:
    """Each look at a class's namespace gives another proxy of it."""
    return id(gc.get_referents(value)[0]) + 1 if type(value) is types.MappingProxyType else id(value)


def is_order_of_bases(value: Any) -> bool:
    return type(value) is tuple and bool(value) and issubclass(type(value[0]), type) and _MRO.__get__(value[0]) is value


class ReferenceWriter:
    def __init__(self, given: Sequence[Any], known: Iterable[Any], provenance: Provenance) -> None:
        """The reader is `given` the same first. Recipes start from the `known` objects."""
        self.references: list[Reference] = []
        self.provenance = provenance
        self._places: dict[int, int] = {}
        self._alive = list(given)
        self._owners: dict[int, tuple[Callable[..., Any], Any, tuple[Any, ...]]] = {}
        for value in (*given, *known):
            self._note_parts(value)
        self.given = list(map(self.place_of, given))

    def _note_parts(self, owner: Any) -> None:
        for part, function, *args in _parts_of(owner):
            if _identity(part) not in self._owners:
                self._owners[_identity(part)] = function, owner, tuple(args)
                self._note_parts(part)

    def is_part(self, value: Any) -> bool:
        return _identity(value) in self._owners

    def place_of(self, value: Any) -> int:
        if (place := self._places.get(_identity(value))) is None:
            is_read = id(value) in self.provenance.read_natively
            if is_read and not contents_of(value) and not names.own_name_of(value):
                raise Unstorable(f"it rests on what a {type(value).__name__} holds")
            place = self._places[_identity(value)] = len(self.references)
            self._alive.append(value)
            self.references.append(Reference(""))
            parts = list(map(self.place_of, value)) if is_order_of_bases(value) else ()
            file = value.co_filename if type(value) is types.CodeType else None
            self.references[place] = Reference(description_of(value), self._recipe_for(value), parts, file)
        return place

    def _recipe_for(self, value: Any) -> Recipe | None:
        kind = type(value)
        if kind in (*NATIVE_METHOD_TYPES, *FIELD_TYPES):
            return Recipe(_member, self.place_of(value.__objclass__), (value.__name__,))
        if kind is types.BuiltinFunctionType and issubclass(type(value.__self__), type):
            owner, name = value.__self__, value.__name__
            if getattr(owner, name, None) is value:
                return Recipe(getattr, self.place_of(owner), (name,))
        elif kind in (torch_private.OpOverload, torch_private.OpOverloadPacket):
            return Recipe(names.named, None, ("torch", "ops", *str(value).split(".")))
        if kind is not types.CodeType and (path := names.name_of(value)):
            return Recipe(names.named, None, path)
        if member := self.provenance.members.get(id(value)):
            return Recipe(_member, self.place_of(member[0]), member[1:])
        if self.is_part(value):
            function, owner, args = self._owners[_identity(value)]
            return Recipe(function, self.place_of(owner), args)
        return None


def _parts_of(owner: Any) -> Iterator[tuple[Any, ...]]:
    """What can be found from an object. Each comes with the function that finds it, and that one's other arguments."""
    kind = type(owner)
    if issubclass(kind, type):
        yield _namespace(owner), _namespace
    elif is_order_of_bases(owner):
        yield from ((base, operator.getitem, place) for place, base in enumerate(owner))
    elif kind is types.CodeType:
        constants = enumerate(owner.co_consts)
        yield from ((code, _nested_code, place) for place, code in constants if type(code) is types.CodeType)
    elif issubclass(kind, types.ModuleType):
        yield object.__getattribute__(owner, "__dict__"), object.__getattribute__, "__dict__"
    elif kind is CACHED_FUNCTION and lru_caches.can_be_read():
        yield from (
            (_part_of_cache(owner, name), _part_of_cache, name) for name in ("entries", "body", "keywords_mark")
        )


class ReferenceReader:
    def __init__(self, references: Sequence[Reference]) -> None:
        self._references = references
        self._objects: dict[int, Any] = {}
        self._taken: set[int] = set()
        self._making: set[int] = set()
        self.moved_files: dict[str, str] = {}

    def is_bound(self, place: int) -> bool:
        return place in self._objects

    def bind(self, place: int, value: Any) -> None:
        if place in self._objects:
            if _identity(self._objects[place]) != _identity(value):
                raise DoesNotApply("two objects are here where there was one")
            return
        description, _, parts, file = self._references[place]
        if _identity(value) in self._taken or description_of(value) != description:
            raise DoesNotApply(f"{description} has changed")
        self._objects[place] = value
        self._taken.add(_identity(value))
        for part in zip(parts, value) if parts else ():
            self.bind(*part)
        if file is not None and file != value.co_filename:
            self.moved_files[file] = value.co_filename

    def __getitem__(self, place: int) -> Any:
        if place not in self._objects:
            description, recipe, *_ = self._references[place]
            if recipe is None or place in self._making:
                raise DoesNotApply(f"{description} cannot be found")
            self._making.add(place)
            owner = () if recipe.owner is None else (self[recipe.owner],)
            self.bind(place, recipe.function(*owner, *recipe.args))
        return self._objects[place]

    def location(self, file: str, line: int) -> Location:
        return Location(self.moved_files.get(file, file), line)
