"""Look-ups along a class's method resolution order."""

from __future__ import annotations

import types
from typing import Any, cast

import torch

from torchwick.dispatch.fake_tensor import DisguisedTensor, FakeTensor, is_tensor_subclass
from torchwick.errors import Unsupported
from torchwick.frontend.guards.predicates import HasBases
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.dynamic_keys import Opaque
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.heap import Effect, Heap
from torchwick.frontend.objects.shadows import Shadows
from torchwick.frontend.values import (
    MISSING,
    Choice,
    Counted,
    LazyString,
    NeedsText,
    Super,
    UsesSubclass,
    is_frozen_class,
    natively,
)

_MRO, _NAMESPACE = vars(type)["__mro__"], vars(type)["__dict__"]


def _can_change_class(kind: type) -> bool:
    """For modules and classes, which are otherwise guarded by their identity alone."""
    return issubclass(kind, types.ModuleType) or (issubclass(kind, type) and not is_frozen_class(kind))


class Classes:
    def __init__(self, heap: Heap, shadows: Shadows) -> None:
        self._heap = heap
        self._shadows = shadows
        self._orders: dict[int, tuple[type, ...]] = {}
        self._namespaces: dict[int, Any] = {}
        self._found: dict[tuple[int, str], Any] = {}
        self._given: set[int] = set()
        self._ordinary: dict[int, type] = {}  # by id, the classes for which `type_of` has nothing to do

    def type_of(self, value: object) -> type:
        """The class that the value would have in eager."""
        kind = type(value)
        if id(kind) in self._ordinary:
            return kind
        if kind is LazyString:
            raise NeedsText("the program works with a string that shows a tensor's values", "Only print or log it.")
        if type(value) is Choice:
            value.demand()
        if issubclass(kind, Opaque):
            cast(Opaque, value).give_up()
        if numbers.is_dynamic(value):
            return numbers.kind_of(value)
        if kind is DisguisedTensor:
            raise Unsupported("the program uses a sparse tensor, or one on a device that this machine lacks")
        if kind is FakeTensor:
            tracked = self._heap.tracked(value)
            return type(tracked.value) if tracked else torch.Tensor
        if is_tensor_subclass(kind) and self._heap.tracked(value) and id(value) not in self._heap.wrappers:
            raise UsesSubclass(kind)
        if _can_change_class(kind) and (tracked := self._heap.tracked(value)):
            self._heap.guards.exact_type(tracked.source, kind)
        if kind is Counted:
            return type(value.iterator)  # type: ignore[attr-defined]
        if kind is Generator or kind is Super:
            return types.GeneratorType if kind is Generator else super
        if not (is_tensor_subclass(kind) or _can_change_class(kind) or kind is Choice):
            self._ordinary[id(kind)] = kind
        return kind

    def order(self, cls: type) -> tuple[type, ...]:
        if id(cls) not in self._orders:
            order = self._orders[id(cls)] = _MRO.__get__(cls)
            if not is_frozen_class(cls) and self._heap.tracked(cls):
                guards = self._heap.guards
                guards.require(HasBases(guards.constant(cls), guards.constant(order)))
        return self._orders[id(cls)]

    def namespace(self, cls: type) -> Any:
        if not self._heap.tracked(cls):
            return _NAMESPACE.__get__(cls)
        if id(cls) not in self._namespaces:
            self._namespaces[id(cls)] = self._heap.constant(_NAMESPACE.__get__(cls))
        return self._namespaces[id(cls)]

    def is_subclass(self, cls: type, base: type) -> bool:
        return any(ancestor is base for ancestor in self.order(cls))

    def lookup(self, cls: type, name: str) -> Any:
        """The class attribute, unbound, or MISSING."""
        key = id(cls), name
        if key not in self._found:
            self._found[key] = self.first_in(self.order(cls), name)
            self._given.add(id(self._found[key]))
        return self._found[key]

    def has_given(self, value: Any) -> bool:
        """Whether it is a class attribute that `lookup` has found."""
        return id(value) in self._given

    def first_in(self, classes: tuple[type, ...], name: str) -> Any:
        for cls in classes:
            if is_frozen_class(cls):
                found = _NAMESPACE.__get__(cls).get(name, MISSING)
                if found is not MISSING:
                    self._heap.provenance.members[id(found)] = cls, name
                    found = self._heap.constant(found)
            else:
                found = self._shadows.get(self.namespace(cls), name)
            if found is not MISSING:
                return found
        return MISSING

    def assign(self, cls: type, name: str, value: Any) -> None:
        """MISSING deletes."""
        if is_frozen_class(cls) or name.startswith("__"):
            raise Unsupported(f"the program changes `{cls.__name__}.{name}`")
        method, args = (type.__delattr__, (cls, name)) if value is MISSING else (type.__setattr__, (cls, name, value))
        if self._heap.tracked(cls):
            self._shadows.put(self.namespace(cls), name, value, Effect(method, args, {}))
        else:
            natively(method, *args)
        self._found.clear()
        self._heap.journal.cancel()
