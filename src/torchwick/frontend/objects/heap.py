"""The objects that existed before the call.

The program never changes one while it is being captured. Each read goes through here and leaves a guard; each write
is kept aside, where later reads find it, and is logged to be replayed after the graph. Any object that was never
adopted is new, and belongs to the capture alone.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass, is_wrapper_subclass, require_strided
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Location, NeedsData, Unsupported
from torchwick.frontend.execution.plan import CapturePlan
from torchwick.frontend.guards import predicates
from torchwick.frontend.guards.building import Guards
from torchwick.frontend.guards.sources import Attribute, Dimension, Field, Result, Source
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.changes import Changes, Reader
from torchwick.frontend.objects.dynamic_keys import DynamicKey, DynamicKeys
from torchwick.frontend.objects.journal import Journal, noted_read
from torchwick.frontend.objects.provenance import Provenance
from torchwick.frontend.values import (
    MISSING,
    Choice,
    Uncapturable,
    from_parts,
    is_atom,
    is_permanent,
    metadata_of,
    name_of,
    natively,
    parts_of,
    sized_like,
)
from torchwick.host import dtensor, torch_private
from torchwick.ir.symint import for_torch
from torchwick.ir.types import TensorType

_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter


@dataclass(eq=False)
class TrackedObject:
    value: Any
    source: Source
    stand_in: Any  # what the program holds: the value itself, unless it is a tensor or immutably holds one
    shadow: Any = None  # for a container, its contents as the program sees them


class Effect(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Heap:
    def __init__(self, tracing: Tracing, plan: CapturePlan) -> None:
        self._start_empty()
        self.journal = Journal(self.tracked, tracing.locate)
        self.guards = Guards(tracing.locate, self.journal.note_guard)
        self.dynamic_keys = DynamicKeys(plan, self.guards)
        self._tracing = tracing
        self._history = plan.history
        self._is_transformed = plan.is_transformed
        self._carries_subclasses = plan.carries_subclasses
        self.traces_wrappers = plan.traces_wrappers and not plan.is_transformed
        self.traces_dtensors = self.traces_wrappers and plan.keeps_collectives
        self._overrides_enabled = torch_private.overrides_enabled()  # by the caller

    def _start_empty(self) -> None:
        self.effects: list[Effect] = []
        self.provenance = Provenance()
        self._targets: set[int] = set()  # the ids of the first arguments of all the effects that there have been
        self.addresses: set[int] = set()  # that `id` has given
        self.inputs: list[TrackedObject] = []
        self.new_classes: dict[int, type] = {}
        self.annotations: dict[Any, Any] = {}  # what the program's `__annotate__` functions gave
        self.wrappers: dict[int, torch.Tensor] = {}  # by id, the tensors of subclasses whose overrides are interpreted
        self._sizes: dict[Any, Any] = {}
        self._tracked: dict[int, TrackedObject] = {}  # by the id of the value, and of its stand-in
        self._fields: dict[tuple[int, int], Any] = {}
        self._last_writes: dict[tuple[int, Any], Effect] = {}
        self._locations: dict[int, Location | None] = {}  # by the id of the effect
        self.watches: list[Changes] = []
        self._replaced: set[int] = set()
        self._unshared: dict[str, list[str]] = {}  # by the code of their source
        self._unaliased_types: set[type] = set()
        self._outputs: set[int] = set()  # the ids of the effects that print, log or warn
        self.changing: dict[int, Any] = {}  # by id, what those may write to

    def tracked(self, value: object) -> TrackedObject | None:
        tracked = self._tracked.get(id(value))
        if tracked is None and is_permanent(value) and id(value) not in self.new_classes:
            tracked = self._register(value, self._constant_source(value), value)
        return tracked

    def adopted(self) -> list[Any]:
        return [tracked.value for tracked in dict.fromkeys(self._tracked.values())]

    def adopt(self, value: Any, source: Source) -> Any:
        """Guards what kind of thing `source` holds, and returns what the program should see."""
        guards = self.guards
        if issubclass(type(value), (int, float)) and self._history.number_varies(
            source.label, value, source.is_argument
        ):
            return self._adopt_number(value, guards.stored(source))
        if is_atom(value) and not self._has_dynamic_parts(value, source.label):
            guards.atom(source, value)
            return value
        if type(value) is types.BuiltinMethodType and isinstance(value.__self__, type):
            method = inspect.getattr_static(value.__self__, value.__name__, None)
            if type(method) is types.ClassMethodDescriptorType:  # each look-up binds it anew
                guards.equality(source, value)
                return types.MethodType(method, value.__self__)
        if tracked := self.tracked(value):
            if source.code != tracked.source.code:
                guards.require(predicates.Is(source, tracked.source))
            return tracked.stand_in
        source = guards.stored(source)
        if self.traces_dtensors and dtensor.is_dtensor(value) and type(dtensor.local_of(value)) in _PLAIN_TENSORS:
            return self._adopt_dtensor(value, source)
        if (
            self.traces_wrappers
            and not dtensor.is_dtensor(value)
            and is_wrapper_subclass(type(value))
            and not torch_private.is_nested(value)
        ):
            return self._adopt_wrapper(value, source)
        if issubclass(type(value), torch.Tensor) and not (self._carries_subclasses and is_tensor_subclass(type(value))):
            return self._adopt_tensor(value, source)
        guards.exact_type(source, type(value))
        return self._register(value, source, self._stand_in(value, source)).stand_in

    def adopt_entry(self, value: Any, source: Source) -> Any:
        """For a value of a dict, or an element of a list."""
        if type(value) is list and self._is_shared_list_of_keys(value, source):
            source = self.guards.stored(source)
            value = self._unshared.setdefault(source.code, list(value))
        if type(value) is not str or (key := self.dynamic_keys.stand_in(value, source)) is None:
            return self.adopt(value, source)
        return self._tracked.setdefault(id(key), TrackedObject(value, key.source, key)).stand_in

    def _is_shared_list_of_keys(self, items: list[Any], source: Source) -> bool:
        """Layers may share one until they are given other keys. Each then reads a copy, so no guard says they share."""
        if not (self.dynamic_keys.are_all(items) and (tracked := self.tracked(items))):
            return False
        return self.guards.stored(source).code != tracked.source.code

    def _require_shared(self, *values: Any) -> None:
        """For a use that could tell such a copy from its list."""
        if any(value is copy for value in values for copy in self._unshared.values()):
            self.dynamic_keys.give_up()

    def add_wrapper(self, wrapper: torch.Tensor) -> None:
        if not self.wrappers:
            enabled = Result(self.guards.constant(torch_private.overrides_enabled), (), "`__torch_function__`")
            self.guards.identity(enabled, self._overrides_enabled)
        self.wrappers[id(wrapper)] = wrapper

    def constant(self, value: Any) -> Any:
        """Adopts an object that the interpreter itself brings in."""
        if is_atom(value):
            return value
        return (self.tracked(value) or self._register(value, self._constant_source(value), value)).stand_in

    def adopt_constant(self, value: Any, label: str = "") -> Any:
        """For an object that is the same in every call, though what it holds may not be."""
        return self.adopt(value, self.guards.constant(value, label))

    def _constant_source(self, value: Any) -> Source:
        return self.guards.constant(value, name_of(value) if isinstance(value, type) else "")

    def _register(self, value: Any, source: Source, stand_in: Any) -> TrackedObject:
        tracked = self._tracked[id(value)] = self._tracked[id(stand_in)] = TrackedObject(value, source, stand_in)
        self.provenance.tracked.add(id(value))
        return tracked

    def _has_dynamic_parts(self, value: Any, label: str) -> bool:
        parts = enumerate(value) if type(value) in (tuple, torch.Size) else ()
        return any([self._history.number_varies(f"{label}[{place}]", part, False) for place, part in parts])  # noqa: C419

    def _adopt_number(self, value: Any, source: Source) -> Any:
        is_builtin = type(value) in (int, float)
        symbol = self._tracing.add_symbol(value if is_builtin else float(value))
        self.guards.exact_type(source, type(value))
        bound = self.guards.bind(symbol, source if is_builtin else self.guards.applied(float, source))
        self.guards.require(predicates.IsOrdinaryNumber(bound, type(value)))
        return for_torch(symbol)

    def _size_symbol(self, source: Source, key: Any, example: int, method: str, dim: int) -> Any:
        if key not in self._sizes:
            self._sizes[key] = self._tracing.add_symbol(example, low=2)
            bound = self.guards.bind(self._sizes[key], Dimension(source, method, dim))
            self.guards.require(predicates.IsAtLeastTwo(bound))
        return self._sizes[key]

    def _adopt_wrapper(self, wrapper: torch.Tensor, source: Source) -> torch.Tensor:
        """Where its sizes are dynamic, the program holds another wrapper, which shows them as symbols."""
        guards = self.guards
        guards.exact_type(source, type(wrapper))
        sizes = guards.applied(sized_like, source)
        dynamic = self._history.tensor_type(
            source.label, sized_like(wrapper), lambda *size: self._size_symbol(guards.stored(sizes), *size)
        )
        metadata = metadata_of(wrapper, not dynamic)
        guards.equality(guards.stored(guards.applied(metadata_of, source, not dynamic)), metadata)
        stand_in = wrapper
        if dynamic:
            guards.type_of_tensor(guards.stored(sizes), sized_like(wrapper), dynamic)
            offset, dtype, device, requires_grad, _ = metadata
            seen = dynamic.map_sizes(for_torch)
            options = {"dtype": dtype, "device": device, "requires_grad": requires_grad, "storage_size": 0}
            stand_in = torch_private.make_wrapper_subclass(type(wrapper), seen.shape, seen.strides, offset, **options)
        self.add_wrapper(stand_in)
        return self._register(wrapper, source, stand_in).stand_in  # type: ignore[no-any-return]

    def _adopt_dtensor(self, value: torch.Tensor, source: Source) -> Any:
        """Its local tensor is the graph's input."""
        guards, spec = self.guards, dtensor.spec_of(value)
        self.tie_to_process("a process group")
        guards.exact_type(source, type(value))
        guards.identity(guards.applied(dtensor.has_spec, source, spec), True)
        local = self._adopt_tensor(dtensor.unwrapped(value), guards.stored(guards.applied(dtensor.unwrapped, source)))
        local.retype(local.tensor_type.map_sizes(int))
        return self._register(value, source, self.sharded(local, spec)).stand_in

    def sharded(self, local: FakeTensor, spec: Any) -> Any:
        """A `DTensor` around a fake, which has the autograd graph of the two."""
        with torch_private.modes_set_aside():
            self.add_wrapper(stand_in := dtensor.wrapped(local, self.constant(spec), local.requires_grad))
        return stand_in

    def _adopt_tensor(self, tensor: torch.Tensor, source: Source) -> FakeTensor:
        if type(tensor) not in _PLAIN_TENSORS:
            self.guards.exact_type(source, type(tensor))
            subject = "a value" if ".stack[" in source.label else f"`{source.label}`"
            raise Uncapturable(f"{subject} is a {type(tensor).__name__}, and tensor subclasses cannot be captured", "")
        self.guards.kind_of_tensor(source, tensor)
        require_strided(torch_private.unwrapped(tensor) if self._is_transformed else tensor)
        dynamic = self._history.tensor_type(source.label, tensor, functools.partial(self._size_symbol, source))
        self.guards.type_of_tensor(source, tensor, dynamic)
        takes_gradients = self._history.takes_gradients(tensor)
        fake = self._tracing.add_input(dynamic or TensorType.of(tensor), source.label, takes_gradients)
        self.inputs.append(self._register(tensor, source, fake))
        return fake

    def _stand_in(self, value: Any, source: Source) -> Any:
        """Immutable holders are copied at once, so that nothing tracked is ever found inside one unadopted."""
        kind = type(value)
        if kind is types.MethodType:
            parts = [self.adopt(getattr(value, name), Attribute(source, name)) for name in ("__func__", "__self__")]
            return types.MethodType(*parts)
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self.guards.atom(Attribute(source, "__qualname__"), value.__qualname__)
            owner = self.adopt(value.__self__, Attribute(source, "__self__"))
            method = getattr(type(value.__self__), value.__name__, None)
            if not is_permanent(method) or method.__get__(value.__self__) != value:  # type: ignore[union-attr]
                return value
            return types.MethodType(method, owner)  # type: ignore[arg-type]
        if kind is slice or issubclass(kind, tuple):
            parts = self.adopt_all(parts_of(value), source if kind is tuple else self.guards.applied(parts_of, source))
            return value if all(a is b for a, b in zip(parts, parts_of(value))) else from_parts(kind, parts)
        return value

    def adopt_all(self, items: tuple[Any, ...], source: Source, are_entries: bool = False) -> list[Any]:
        """`source` gives a tuple."""
        source = self.guards.stored(source)
        self.guards.require(predicates.HasLength(source, len(items)))
        adopt = self.adopt_entry if are_entries else self.adopt
        return [adopt(item, self.guards.element(source, n)) for n, item in enumerate(items)]

    # Identity

    def pin(self, value: Any) -> Any:
        """Guards that a tracked object is this very one, and returns the real thing."""
        real = self.single_out(value)
        if self.tracked(real):
            self.provenance.read_natively.add(id(real))
        return real

    def single_out(self, value: Any) -> Any:
        """Like `pin`, for a caller that uses only its identity, or reads it only through guards."""
        if type(value) is DynamicKey:
            value.give_up()
        if type(value) is list:
            self._require_shared(value)
        if tracked := self.tracked(value):
            self.guards.identity(tracked.source, tracked.value)
            return tracked.value
        return value

    def tie_to_process(self, cause: str) -> None:
        self.provenance.ties_to_process = f"it rests on {cause}, at {self._tracing.locate()}"

    def note_use(self, *values: Any) -> None:
        """Of numbers. An address may serve as a key, and be tested for equality, in any process."""
        if self.addresses and any(type(value) is int and value in self.addresses for value in values):
            self.tie_to_process("an address")

    def identical(self, first: object, second: object) -> bool:
        for choice, rival in ((first, second), (second, first)):
            if type(choice) is Choice and (type(rival) in (Choice, FakeTensor, bool) or numbers.is_number(rival)):
                choice.demand()
            if type(choice) is DynamicKey and type(rival) in (DynamicKey, str) and choice is not rival:
                choice.give_up()
        if (
            type(first) is type(second) is FakeTensor
            and first is not second
            and (first.may_be_another or second.may_be_another)
        ):
            raise NeedsData("`is` on the result of a branch")
        if type(first) is type(second) is list:
            self._require_shared(first, second)
        one, other = self._tracked.get(id(first)), self._tracked.get(id(second))
        if one and other and one is not other and type(one.value) is type(other.value) and not is_permanent(first):
            self.guards.require(predicates.IsNot(one.source, other.source))
        return first is second

    def rely_on_identity(self, tracked: TrackedObject) -> None:
        """Two objects that differ now could be one in a later call, and then a write to either would show in both."""
        self._unaliased_types.add(type(tracked.value))

    def relies_on_identities_of(self, kind: type) -> bool:
        return kind in self._unaliased_types

    def guard_aliasing(self) -> None:
        if list in self._unaliased_types:
            self._require_shared(*self._unshared.values())
        for kind in self._unaliased_types:
            group = {
                id(tracked.value): tracked.source for tracked in self._tracked.values() if type(tracked.value) is kind
            }
            if len(group) > 1:
                self.guards.require(predicates.AreDistinct(list(group.values())))

    # Reads and writes

    def query(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that only reads tracked state, and has the guards call it again."""
        args, kwargs = self.real_arguments(function, args, kwargs)
        try:
            value = self.single_out(function)(*args, **kwargs)
        except Exception as error:
            raise Unsupported(f"`{name_of(function)}` raised {type(error).__name__}") from error
        constant = self.guards.constant
        keywords = constant(kwargs) if kwargs else None
        source = Result(constant(function), tuple(map(constant, args)), f"{name_of(function)}()", keywords)
        return self.adopt(value, source)

    def real_arguments(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """For a call that the guards stand for. They must be tracked, and are guarded to stay the same."""
        args = tuple(map(numbers.fixed, args))
        kwargs = {name: numbers.fixed(arg) for name, arg in kwargs.items()}
        if not all(is_atom(arg) or self.tracked(arg) for arg in (*args, *kwargs.values())):
            raise Unsupported(f"`{name_of(function)}` is given an object that was made during the call")
        if any(isinstance(arg, FakeTensor) for arg in (*args, *kwargs.values())):
            raise Unsupported(f"`{name_of(function)}` is given a tensor")
        return tuple(map(self.single_out, args)), {name: self.single_out(arg) for name, arg in kwargs.items()}

    @noted_read()
    def read_field(self, owner: Any, field: Any) -> Any:
        """Reads through a slot or C-level descriptor. An unset one gives MISSING."""
        tracked = self.tracked(owner)
        if tracked is None:
            return natively(field_or_missing, owner, field)
        key = id(tracked), id(field)
        if key not in self._fields:
            value = natively(field_or_missing, tracked.value, field)
            if value is MISSING:
                self.guards.identity(self.guards.applied(field_or_missing, tracked.source, field), MISSING)
            else:
                value = self.adopt(value, Field(tracked.source, self.guards.equal_constant(field, field.__get__)))
            self._fields[key] = value
        return self._fields[key]

    def write_field(self, owner: Any, field: Any, value: Any) -> None:
        """MISSING deletes."""
        method, args = (field.__delete__, (owner,)) if value is MISSING else (field.__set__, (owner, value))
        tracked = self.tracked(owner)
        if tracked is None:
            self.note_write(owner)
            natively(method, *args)
            return
        if field is not CELL_CONTENTS and "__slots__" not in vars(field.__objclass__):
            raise Unsupported(f"the program assigns to `{field.__name__}` of an object from outside the call")
        self.note_before(owner, field, lambda: [self.read_field(owner, field)])
        self._fields[id(tracked), id(field)] = value
        self.log(tracked, method, *args)

    def replace_field(self, owner: Any, field: Any, value: Any) -> None:
        """For a native field that only holds its value, so that only the last write need be replayed."""
        tracked = self._tracked[id(owner)]
        self._fields[id(tracked), id(field)] = value
        self.log(tracked, field.__set__, owner, value)
        self._supersede((id(owner), field))

    def note_overwrite(self, mapping: Any, key: Any) -> None:
        """The latest effect only changes the value of an entry. What is swapped in for a while so need not escape."""
        self._supersede((id(mapping), key))

    def _supersede(self, slot: tuple[int, Any]) -> None:
        if earlier := self._last_writes.get(slot):
            self._replaced.add(id(earlier))
        self._last_writes[slot] = self.effects[-1]

    @contextlib.contextmanager
    def watching(self, takes_back: bool = False) -> Iterator[Changes]:
        """If it `takes_back` the block's effects, the block must see to it that none counts."""
        self.watches.append(changes := Changes(len(self.effects)))
        earlier = dict(self._last_writes), set(self._replaced), set(self._outputs)
        try:
            yield changes
        finally:
            self.watches.pop()
        if takes_back:
            del self.effects[changes.first_effect :]
            self._last_writes, self._replaced, self._outputs = earlier

    def note_before(self, owner: Any, part: Any, read: Reader) -> None:
        for changes in self.watches:
            changes.note_before(owner, part, read)

    def note_write(self, owner: Any) -> None:
        for changes in self.watches:
            changes.locations[id(owner)] = self._tracing.locate()

    def not_undone(self, changes: Changes) -> Iterator[Effect]:
        for effect in self.effects[changes.first_effect :]:
            if id(effect) in self._outputs or not (effect.args and changes.is_restored(effect.args[0])):
                yield effect

    def add_effect(self, effect: Effect) -> None:
        self.effects.append(effect)
        self._targets.update(map(id, effect.args[:1]))
        self._locations[id(effect)] = self._tracing.locate()

    def location_of(self, effect: Effect) -> Location | None:
        return self._locations.get(id(effect))

    def lasting_effects(self) -> list[Effect]:
        return [effect for effect in self.effects if id(effect) not in self._replaced]

    def owner_of_copy(self, contents: Any) -> Any:
        """The tracked container that this is the program's copy of; itself, if it is none."""
        return next((o.stand_in for o in self._tracked.values() if o.shadow and o.shadow.copy is contents), contents)

    def log(self, written: TrackedObject, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.rely_on_identity(written)
        self.add_effect(Effect(function, args, kwargs))

    def has_written(self, value: Any) -> bool:
        return any(target is value for target in self.written())

    def has_left_alone(self, addresses: set[int]) -> bool:
        return self._targets.isdisjoint(addresses) and not self.changing

    def written(self) -> list[Any]:
        """The tracked objects that the effects change."""
        targets = [self.tracked(e.args[0]) for e in self.effects if e.args and id(e) not in self._outputs]
        return [tracked.value for tracked in targets if tracked]

    # Output

    def log_output(self, effect: Effect) -> None:
        """It may depend on any write before it, as `print` does on `sys.stdout`. So none of those is superseded."""
        self.add_effect(effect)
        self._outputs.add(id(effect))
        self._last_writes.clear()

    def is_message(self, effect: Effect) -> bool:
        """Whether it logs or warns."""
        return id(effect) in self._outputs and effect.function is not print

    @property
    def has_output(self) -> bool:
        return bool(self._outputs)

    def expect_change(self, container: Any) -> None:
        """Output that is still to come may write to it."""
        self.changing[id(container)] = container

    def require_up_to_date(self, container: Any) -> None:
        if id(container) in self.changing:
            raise Unsupported("the program reads what it has printed, logged or warned of", "Read it after the call.")


CELL_CONTENTS: Any = vars(types.CellType)["cell_contents"]


def field_or_missing(owner: object, field: Any) -> Any:
    unset = ValueError if field is CELL_CONTENTS else AttributeError
    try:
        return field.__get__(owner, type(owner))
    except unset:
        return MISSING
