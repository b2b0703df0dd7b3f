"""The `ctx` of a custom autograd function, kept so that its Python backward can run after the capture.

The graph of a backward holds for a pass with gradients off, and for the Python state of the forward pass. Any other
pass runs the function itself, on a context that is made again.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import is_library
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.heap import CELL_CONTENTS, field_or_missing
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.values import MISSING, is_atom, is_frozen_class, is_permanent, same_atom
from torchwick.host import torch_private
from torchwick.ir.symbolic import Symbolic, substituted
from torchwick.ir.symint import from_torch

Reconstructor = Callable[[Sequence[Any], Mapping[Symbolic, Any]], Any]  # from what the graph reads, and its symbols
Test = Callable[[Mapping[Symbolic, Any]], bool]


def parts_kept(value: Any, vm: ObjectSpace) -> Iterator[Any]:
    """The tensors, symbolic numbers and other objects in nested containers of the call's own."""
    if type(value) in (tuple, torch.Size) or (type(value) in (list, dict) and not vm.heap.tracked(value)):
        for part in value.values() if type(value) is dict else value:
            yield from parts_kept(part, vm)
    elif type(value) is types.MethodType:
        yield from parts_kept((value.__func__, value.__self__), vm)
    elif not is_atom(value):
        yield from_torch(value) if numbers.is_dynamic(value) else value


def can_be_remade(vm: ObjectSpace, parts: Sequence[Any]) -> bool:
    """An object from outside must then be the same on every call, unless it has already been seen to change."""
    objects = [part for part in parts if not (isinstance(part, FakeTensor | Symbolic) or is_permanent(part))]
    for tracked in map(vm.heap.tracked, objects):
        if tracked is None or vm.plan.history.earlier(("context", tracked.source.label), id(tracked.value)) is not None:
            return False
    for value in objects:
        vm.heap.pin(value)
    return True


def reconstructor_for(vm: ObjectSpace, value: Any, positions: Mapping[int, int]) -> Reconstructor:
    """`positions` gives, by id, the place of each tensor among what the graph reads."""
    kind = type(value)
    if isinstance(value, FakeTensor):
        position = positions[id(value)]
        return lambda read, symbols: read[position]
    if numbers.is_dynamic(value):
        number = from_torch(value)
        return lambda read, symbols: substituted(number, symbols)
    if kind is dict and not vm.heap.tracked(value):
        items = {key: reconstructor_for(vm, item, positions) for key, item in value.items()}
        return lambda *given: {key: make(*given) for key, make in items.items()}
    if kind is types.MethodType:
        pair = reconstructor_for(vm, (value.__func__, value.__self__), positions)
        return lambda *given: types.MethodType(*pair(*given))
    if kind in (tuple, torch.Size) or (kind is list and not vm.heap.tracked(value)):
        parts = [reconstructor_for(vm, part, positions) for part in value]
        return lambda *given: kind([make(*given) for make in parts])
    return lambda read, symbols: value


class PythonBackward:
    def __init__(
        self, run: Callable[..., Any], context: Reconstructor, symbols: list[Symbolic], tests: list[Test]
    ) -> None:
        self._run = run
        self._context = context
        self._symbols = symbols
        self._tests = tests

    def __call__(self, read: Sequence[Any], grads: Sequence[Any]) -> Any:
        symbols = dict(zip(self._symbols, read[len(read) - len(self._symbols) :]))
        return self._run(*self._context(read, symbols), grads)

    def is_unchanged(self, symbols: Mapping[Symbolic, Any]) -> bool:
        return all(holds(symbols) for holds in self._tests)


def tests_of_state(vm: ObjectSpace, roots: Sequence[Any]) -> list[Test]:
    """Tests that what the capture has read by way of the `roots` still holds the values that it has now."""
    names: set[str] = set()
    while True:
        walk = _Walk(vm, set(names))
        for root in roots:
            walk.visit(root)
        if walk.names == names:
            return walk.tests
        names = walk.names


class _Walk:
    """Follows only the attributes and globals that some function on the way has a name for."""

    def __init__(self, vm: ObjectSpace, names: set[str]) -> None:
        self._vm = vm
        self.names = names
        self._seen = set[int]()
        self.tests: list[Test] = []

    def visit(self, value: Any) -> None:
        tracked = None if isinstance(value, FakeTensor | Symbolic) else self._vm.heap.tracked(value)
        if id(value) in self._seen or is_atom(value):
            return
        self._seen.add(id(value))
        if isinstance(value, tuple):
            for part in tuple.__iter__(value):
                self.visit(part)
        elif type(value) in (types.MethodType, staticmethod, classmethod):
            self.visit((value.__func__, getattr(value, "__self__", None)))
        elif tracked is None:
            return
        elif type(value) is types.FunctionType:
            self._function(value)
        elif isinstance(value, type):
            for cls in value.__mro__:
                if not (is_frozen_class(cls) or _is_of_pytorch(cls.__module__)):
                    self._entries(self._vm.classes.namespace(cls), self.names)
        elif isinstance(value, dict):
            self._entries(value, None)
        elif type(value) is list:
            self._items(value, tracked.shadow)
        elif not (type(value) is types.ModuleType and _is_of_pytorch(value.__name__)):
            self._instance(value)

    def _function(self, function: types.FunctionType) -> None:
        if not is_library(function.__code__.co_filename):
            names = set(_names_in(function.__code__))
            self.names |= names
            self._entries(function.__globals__, names)
        for cell in filter(self._vm.heap.tracked, function.__closure__ or ()):
            self._field(cell, CELL_CONTENTS)

    def _instance(self, value: Any) -> None:
        self.visit(type(value))
        if type(value).__dictoffset__:
            namespace = object.__getattribute__(value, "__dict__")
            self._entries(namespace, self.names)
            for table in torch_private.MODULE_MEMBER_TABLES if isinstance(value, torch.nn.Module) else ():
                self._entries(namespace.get(table), self.names)
        for cls in type(value).__mro__:
            for name in sorted(self.names.intersection(vars(cls))) if "__slots__" in vars(cls) else ():
                if type(field := vars(cls)[name]) is types.MemberDescriptorType:
                    self._field(value, field)

    def _field(self, owner: Any, field: Any) -> None:
        self._watch(functools.partial(field_or_missing, owner, field), self._vm.heap.read_field(owner, field))

    def _entries(self, mapping: Any, keys: set[str] | None) -> None:
        tracked = self._vm.heap.tracked(mapping)
        if tracked is not None and tracked.shadow is not None:
            seen = tracked.shadow.entries if tracked.shadow.copy is None else tracked.shadow.copy
            get = dict.get if isinstance(mapping, dict) else type(mapping).get
            for key, value in list(seen.items()):
                if keys is None or key in keys:
                    self._watch(functools.partial(get, mapping, key, MISSING), value)

    def _items(self, items: list[Any], shadow: Any) -> None:
        if shadow is not None:
            seen = self._vm.shadows.contents(items)
            self._watch(items.__len__, len(seen))
            for place, item in enumerate(seen):
                self._watch(functools.partial(items.__getitem__, place), item)

    def _watch(self, read: Callable[[], Any], seen: Any) -> None:
        tracked = self._vm.heap.tracked(seen)
        if numbers.is_dynamic(seen):
            number = from_torch(seen)
            self.tests.append(lambda symbols: same_atom(substituted(number, symbols), read()))
        elif is_atom(seen):
            self.tests.append(lambda symbols: same_atom(seen, read()))
        elif isinstance(seen, FakeTensor) and tracked:
            tensor = weakref.ref(tracked.value)
            self.tests.append(lambda symbols: read() is tensor())
        elif tracked or seen is MISSING:
            value = tracked.value if tracked else MISSING
            self.tests.append(lambda symbols: read() is value)
        else:  # the call made it, so there is nothing yet to compare with
            self.tests.append(lambda symbols: False)
        self.visit(seen)


def _is_of_pytorch(module: Any) -> bool:
    return str(module).partition(".")[0] == "torch"


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)
        elif type(constant) is str:
            yield constant
