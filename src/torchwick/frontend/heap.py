"""The objects that existed before the call.

The program never changes one while it is being captured. Each read goes through here and leaves a guard; each write
is kept aside, where later reads find it, and is logged to be replayed after the graph. Any object that was never
adopted is new, and belongs to the capture alone.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchwick import torch_private
from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass, require_strided
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import NeedsData, Unsupported
from torchwick.frontend import numbers
from torchwick.frontend.guards import ARGS, KWARGS, Guards, Source
from torchwick.frontend.values import (
    MISSING,
    Uncapturable,
    from_parts,
    is_atom,
    is_permanent,
    name_of,
    natively,
    parts_of,
)
from torchwick.frontend.varying import LARGEST_INT, History
from torchwick.ir.symint import for_torch
from torchwick.ir.types import TensorType


@dataclass(eq=False)
class Older:
    value: Any
    source: Source
    stand_in: Any  # what the program holds: the value itself, unless it is a tensor or immutably holds one
    shadow: Any = None  # for a container, its contents as the program sees them


class Effect(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Heap:
    def __init__(
        self, tracing: Tracing, history: History, takes_wrappers: bool = False, carries_subclasses: bool = False
    ) -> None:
        self.guards = Guards(tracing.locate)
        self.effects: list[Effect] = []
        self.inputs: list[Older] = []
        self.new_classes: dict[int, type] = {}
        self.annotations: dict[Any, Any] = {}  # what the program's `__annotate__` functions gave
        self._tracing, self._history, self._takes_wrappers = tracing, history, takes_wrappers
        self._carries_subclasses = carries_subclasses
        self._sizes: dict[Any, Any] = {}
        self._older: dict[int, Older] = {}  # by the id of the value, and of its stand-in
        self._fields: dict[tuple[int, int], Any] = {}
        self._last_writes: dict[tuple[int, Any], Effect] = {}
        self._overwrites: dict[int, tuple[Any, Any, Any]] = {}  # by the id of the effect: where, from what, to what
        self._replaced: set[int] = set()
        self._unaliased_types: set[type] = set()

    def older(self, value: object) -> Older | None:
        older = self._older.get(id(value))
        if older is None and is_permanent(value) and id(value) not in self.new_classes:
            older = self._register(value, self._constant_source(value), value)
        return older

    def adopted(self) -> list[Any]:
        return [older.value for older in dict.fromkeys(self._older.values())]

    def adopt(self, value: Any, source: Source) -> Any:
        """Guards what kind of thing `source` holds, and returns what the program should see."""
        guards = self.guards
        if self._history.number_varies(source.label, value, is_argument=source.code.startswith((ARGS, KWARGS))):
            return self._adopt_number(value, guards.stored(source))
        if is_atom(value) and not self._has_varying_parts(value, source.label):
            guards.atom(source, value)
            return value
        if type(value) is types.BuiltinMethodType and isinstance(value.__self__, type):
            method = inspect.getattr_static(value.__self__, value.__name__, None)
            if type(method) is types.ClassMethodDescriptorType:  # each look-up binds it anew
                guards.require(f"{source.code} == {guards.constant(value)}")
                return types.MethodType(method, value.__self__)
        if older := self.older(value):
            if source.code != older.source.code:
                guards.require(f"{source.code} is {older.source.code}")
            return older.stand_in
        source = guards.stored(source)
        if issubclass(type(value), torch.Tensor) and not (self._carries_subclasses and is_tensor_subclass(type(value))):
            return self._adopt_tensor(value, source)
        guards.exact_type(source, type(value))
        return self._register(value, source, self._stand_in(value, source)).stand_in

    def constant(self, value: Any) -> Any:
        """Adopts an object that the interpreter itself brings in."""
        if is_atom(value):
            return value
        return (self.older(value) or self._register(value, self._constant_source(value), value)).stand_in

    def _constant_source(self, value: Any) -> Source:
        return Source(self.guards.constant(value), name_of(value) if isinstance(value, type) else "")

    def _register(self, value: Any, source: Source, stand_in: Any) -> Older:
        older = self._older[id(value)] = self._older[id(stand_in)] = Older(value, source, stand_in)
        return older

    def _has_varying_parts(self, value: Any, label: str) -> bool:
        parts = enumerate(value) if type(value) in (tuple, torch.Size) else ()
        return any([self._history.number_varies(f"{label}[{place}]", part, False) for place, part in parts])  # noqa: C419

    def _adopt_number(self, value: Any, source: Source) -> Any:
        is_builtin = type(value) in (int, float)
        symbol = self._tracing.add_symbol(value if is_builtin else float(value))
        self.guards.exact_type(source, type(value))
        self.guards.bind(symbol, source.code if is_builtin else f"float({source.code})")
        self.guards.require(f"abs({symbol}) < {LARGEST_INT}" if type(value) is int else f"0 < abs({symbol}) < inf")
        return for_torch(symbol)

    def _adopt_tensor(self, tensor: torch.Tensor, source: Source) -> FakeTensor:
        def size_symbol(key: Any, example: int, reader: str) -> Any:
            if key not in self._sizes:
                self._sizes[key] = self._tracing.add_symbol(example, low=2)
                self.guards.bind(self._sizes[key], f"{source.code}.{reader}")
                self.guards.require(f"{self._sizes[key]} >= 2")
            return self._sizes[key]

        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            self.guards.exact_type(source, type(tensor))
            subject = "a value" if ".stack[" in source.label else f"`{source.label}`"
            raise Uncapturable(f"{subject} is a {type(tensor).__name__}, and tensor subclasses cannot be captured", "")
        self.guards.kind_of_tensor(source, tensor)
        require_strided(torch_private.unwrapped(tensor) if self._takes_wrappers else tensor)
        varying = self._history.tensor_type(source.label, tensor, size_symbol)
        self.guards.type_of_tensor(source, tensor, varying)
        takes_gradients = self._history.takes_gradients(tensor)
        fake = self._tracing.add_input(varying or TensorType.of(tensor), source.label, takes_gradients)
        self.inputs.append(self._register(tensor, source, fake))
        return fake

    def _stand_in(self, value: Any, source: Source) -> Any:
        """Immutable holders are copied at once, so that nothing older is ever found inside one unadopted."""
        kind = type(value)
        if kind is types.MethodType:
            parts = [self.adopt(getattr(value, name), attribute(source, name)) for name in ("__func__", "__self__")]
            return types.MethodType(*parts)
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self.guards.atom(attribute(source, "__qualname__"), value.__qualname__)
            owner = self.adopt(value.__self__, attribute(source, "__self__"))
            method = getattr(type(value.__self__), value.__name__, None)
            if not is_permanent(method) or method.__get__(value.__self__) != value:  # type: ignore[union-attr]
                return value
            return types.MethodType(method, owner)  # type: ignore[arg-type]
        if kind is slice or issubclass(kind, tuple):
            parts = self.adopt_all(parts_of(value), source if kind is tuple else self.guards.applied(parts_of, source))
            return value if all(a is b for a, b in zip(parts, parts_of(value))) else from_parts(kind, parts)
        return value

    def adopt_all(self, items: tuple[Any, ...], source: Source) -> list[Any]:
        """`source` gives a tuple."""
        source = self.guards.stored(source)
        self.guards.require(f"len({source.code}) == {len(items)}")
        return [self.adopt(item, Source(f"{source.code}[{n}]", f"{source.label}[{n}]")) for n, item in enumerate(items)]

    # Identity

    def pin(self, value: Any) -> Any:
        """Guards that an older object is this very one, and returns the real thing."""
        if older := self.older(value):
            self.guards.identity(older.source, older.value)
            return older.value
        return value

    def identical(self, first: object, second: object) -> bool:
        if (
            type(first) is type(second) is FakeTensor
            and first is not second
            and (first.may_be_another or second.may_be_another)
        ):
            raise NeedsData("`is` on the result of a branch")
        one, other = self._older.get(id(first)), self._older.get(id(second))
        if one and other and one is not other and type(one.value) is type(other.value) and not is_permanent(first):
            self.guards.require(f"{one.source.code} is not {other.source.code}")
        return first is second

    def rely_on_identity(self, older: Older) -> None:
        """Two objects that differ now could be one in a later call, and then a write to either would show in both."""
        self._unaliased_types.add(type(older.value))

    def guard_aliasing(self) -> None:
        for kind in self._unaliased_types:
            group = {id(older.value): older.source for older in self._older.values() if type(older.value) is kind}
            if len(group) > 1:
                self.guards.distinct(list(group.values()))

    # Reads and writes

    def query(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that only reads older state, and has the guards call it again. It needs older arguments."""
        args = tuple(map(numbers.fixed, args))
        if not all(is_atom(arg) or self.older(arg) for arg in (*args, *kwargs.values())):
            raise Unsupported(f"`{name_of(function)}` is given an object that was made during the call")
        if any(isinstance(arg, FakeTensor) for arg in (*args, *kwargs.values())):
            raise Unsupported(f"`{name_of(function)}` is given a tensor")
        args, kwargs, constant = (
            tuple(map(self.pin, args)),
            {k: self.pin(v) for k, v in kwargs.items()},
            self.guards.constant,
        )
        try:
            value = self.pin(function)(*args, **kwargs)
        except Exception as error:
            raise Unsupported(f"`{name_of(function)}` raised {type(error).__name__}") from error
        listed = [*map(constant, args), *([f"**{constant(kwargs)}"] if kwargs else [])]
        return self.adopt(value, Source(f"{constant(function)}({', '.join(listed)})", f"{name_of(function)}()"))

    def read_field(self, owner: Any, field: Any) -> Any:
        """Reads through a slot or C-level descriptor. An unset one gives MISSING."""
        older = self.older(owner)
        if older is None:
            return natively(field_or_missing, owner, field)
        key = id(older), id(field)
        if key not in self._fields:
            value = natively(field_or_missing, older.value, field)
            if value is MISSING:
                self.guards.identity(self.guards.applied(field_or_missing, older.source, field), MISSING)
            else:
                value = self.adopt(value, _labelled(self.guards.applied(field.__get__, older.source), field))
            self._fields[key] = value
        return self._fields[key]

    def write_field(self, owner: Any, field: Any, value: Any) -> None:
        """MISSING deletes."""
        method, args = (field.__delete__, (owner,)) if value is MISSING else (field.__set__, (owner, value))
        older = self.older(owner)
        if older is None:
            natively(method, *args)
            return
        if field is not CELL_CONTENTS and "__slots__" not in vars(field.__objclass__):
            raise Unsupported(f"the program assigns to `{field.__name__}` of an object from outside the call")
        self._fields[id(older), id(field)] = value
        self.log(older, method, *args)

    def replace_field(self, owner: Any, field: Any, value: Any) -> None:
        """For a native field that only holds its value, so that only the last write need be replayed."""
        older = self._older[id(owner)]
        self._fields[id(older), id(field)] = value
        self.log(older, field.__set__, owner, value)
        self._supersede((id(owner), field))

    def note_overwrite(self, mapping: Any, key: Any, old: Any, new: Any) -> None:
        """The latest effect only changes the value of an entry. What is swapped in for a while so need not escape."""
        self._overwrites[id(self.effects[-1])] = (id(mapping), key), old, new
        self._supersede((id(mapping), key))

    def _supersede(self, slot: tuple[int, Any]) -> None:
        if earlier := self._last_writes.get(slot):
            self._replaced.add(id(earlier))
        self._last_writes[slot] = self.effects[-1]

    def is_as_it_was(self, start: int) -> bool:
        """Whether the effects from this one on come to nothing, since they only set entries and then set them back."""
        first, last = dict[Any, Any](), dict[Any, Any]()
        for effect in self.effects[start:]:
            if id(effect) not in self._overwrites:
                return False
            slot, old, last[slot] = self._overwrites[id(effect)]
            first.setdefault(slot, old)
        return all(first[slot] is last[slot] for slot in first)

    def lasting_effects(self) -> list[Effect]:
        return [effect for effect in self.effects if id(effect) not in self._replaced]

    def owner_of_copy(self, contents: Any) -> Any:
        """The older container that this is the program's copy of; itself, if it is none."""
        return next((o.stand_in for o in self._older.values() if o.shadow and o.shadow.copy is contents), contents)

    def log(self, written: Older, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.rely_on_identity(written)
        self.effects.append(Effect(function, args, kwargs))


CELL_CONTENTS: Any = vars(types.CellType)["cell_contents"]


def attribute(source: Source, name: str) -> Source:
    return Source(f"{source.code}.{name}", f"{source.label}.{name}")


def _labelled(source: Source, field: Any) -> Source:
    hidden = field.__name__ in ("__dict__", "cell_contents")
    return source if hidden else Source(source.code, f"{source.label}.{field.__name__}")


def field_or_missing(owner: object, field: Any) -> Any:
    unset = ValueError if field is CELL_CONTENTS else AttributeError
    try:
        return field.__get__(owner, type(owner))
    except unset:
        return MISSING
