"""A guard as data: a source, and a test of its value. There is one class for each kind of test."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from torchwick.errors import Location
from torchwick.frontend.guards.dynamic import LARGEST_INT
from torchwick.frontend.guards.sources import ARGS, KWARGS, Constant, Source, Variable
from torchwick.host.pysource import tuple_of
from torchwick.ir.symbolic import FUNCTIONS, Symbolic
from torchwick.ir.types import TensorType


class Predicate:
    """`code` is the test as a Python expression, which also serves as the identity."""

    __slots__ = ("code", "location", "source")
    source: Source
    code: str
    location: Location | None  # where the program first relied on it

    def holds(self, scope: dict[str, Any]) -> Any:
        """What `code` would give. This serves only a test that names no constant."""
        return eval(_compiled(self.code), scope)


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> Any:
    return compile(expression, "<torchwick guard>", "eval")


class ArgumentCount(Predicate):
    __slots__ = ("count",)

    def __init__(self, count: int) -> None:
        self.source = ARGS
        self.count = count
        self.code = f"len({ARGS.code}) == {count}"


class Keywords(Predicate):
    __slots__ = ("names",)

    def __init__(self, names: Constant) -> None:
        self.source = KWARGS
        self.names = names
        self.code = f"tuple({KWARGS.code}) == {names.code}" if names.value else f"not {KWARGS.code}"

    def holds(self, scope: dict[str, Any]) -> Any:
        return tuple(self.source.read(scope)) == self.names.value


class Comparison(Predicate):
    """Of the source with another, which is most often a constant."""

    __slots__ = ("other",)
    form: str

    def __init__(self, source: Source, other: Source) -> None:
        self.source = source
        self.other = other
        self.code = self.form % (source.code, other.code)


class Is(Comparison):
    __slots__ = ()
    form = "%s is %s"

    def holds(self, scope: dict[str, Any]) -> Any:
        return self.source.read(scope) is self.other.read(scope)


class IsNot(Comparison):
    __slots__ = ()
    form = "%s is not %s"

    def holds(self, scope: dict[str, Any]) -> Any:
        return self.source.read(scope) is not self.other.read(scope)


class Equals(Comparison):
    __slots__ = ()
    form = "%s == %s"

    def holds(self, scope: dict[str, Any]) -> Any:
        return self.source.read(scope) == self.other.read(scope)


class HasType(Comparison):
    __slots__ = ()
    form = "type(%s) is %s"

    def holds(self, scope: dict[str, Any]) -> Any:
        return type(self.source.read(scope)) is self.other.read(scope)


class HasBases(Comparison):
    __slots__ = ()
    form = "%s.__mro__ is %s"

    def holds(self, scope: dict[str, Any]) -> Any:
        return self.source.read(scope).__mro__ is self.other.read(scope)


class IsAtom(Predicate):
    """The same immutable value, of the same type."""

    __slots__ = ("atom", "comparer")

    def __init__(self, source: Source, atom: Constant, comparer: Constant) -> None:
        self.source = source
        self.comparer = comparer
        self.atom = atom
        if (kind := type(atom.value)) in (int, str):
            self.code = f"type({source.code}) is {kind.__name__} and {source.code} == {atom.code}"
        else:
            self.code = f"{source.code} is {atom.code} or {comparer.code}({source.code}, {atom.code})"

    def holds(self, scope: dict[str, Any]) -> Any:
        found = self.source.read(scope)
        return found is self.atom.value or self.comparer.value(found, self.atom.value)


class HasLength(Predicate):
    """A subclass of a container is measured by its base's `__len__`."""

    __slots__ = ("length", "measure")

    def __init__(self, source: Source, length: int, measure: Constant | None = None) -> None:
        self.source = source
        self.length = length
        self.measure = measure
        self.code = f"{measure.code if measure else 'len'}({source.code}) == {length}"

    def holds(self, scope: dict[str, Any]) -> Any:
        return (self.measure.value if self.measure else len)(self.source.read(scope)) == self.length


class Lacks(Predicate):
    __slots__ = ("key",)

    def __init__(self, source: Source, key: Constant) -> None:
        self.source = source
        self.key = key
        self.code = f"{key.code} not in {source.code}"

    def holds(self, scope: dict[str, Any]) -> Any:
        return self.key.value not in self.source.read(scope)


class HasNoHooks(Predicate):
    """Of a module's `__dict__`, in which each of these tables is empty."""

    __slots__ = ("kind", "tables")

    def __init__(self, source: Source, tables: tuple[str, ...], kind: Constant) -> None:
        self.source = source
        self.tables = tables
        self.kind = kind
        self.code = " and ".join(
            f"type(hooks := {source.code}[{name!r}]) is {kind.code} and not hooks" for name in tables
        )

    def holds(self, scope: dict[str, Any]) -> Any:
        tables = map(self.source.read(scope).__getitem__, self.tables)
        return all(type(table) is self.kind.value and not table for table in tables)


class AreDistinct(Predicate):
    __slots__ = ("sources",)

    def __init__(self, sources: list[Source]) -> None:
        self.source = sources[0]
        self.sources = sources
        self.code = f"len(set(map(id, {tuple_of(source.code for source in sources)}))) == {len(sources)}"

    def holds(self, scope: dict[str, Any]) -> Any:
        return len({id(source.read(scope)) for source in self.sources}) == len(self.sources)


class HasTensorKind(Predicate):
    """The dispatch keys stand for the layout, the kind of device, lazy conjugation and negation, and wrapping."""

    __slots__ = ("class_test", "cls", "keys", "keys_of", "keys_test")

    def __init__(self, source: Source, cls: Constant, keys_of: Constant, keys: Constant) -> None:
        self.source = source
        self.cls = cls
        self.keys_of = keys_of
        self.keys = keys
        self.class_test = f"type({source.code}) is {cls.code}"
        self.keys_test = f"{keys_of.code}({source.code}) == {keys.code}"
        self.code = f"{self.class_test} and {self.keys_test}"

    def holds(self, scope: dict[str, Any]) -> Any:
        tensor = self.source.read(scope)
        return type(tensor) is self.cls.value and self.keys_of.value(tensor) == self.keys.value


class HasTensorType(Predicate):
    """Where a size is dynamic, the stride of a dimension with one element counts for nothing."""

    __slots__ = ("dtype", "is_dynamic", "layout_test", "requires_grad", "shape", "strides")

    def __init__(self, source: Source, example: torch.Tensor, dtype: Constant, dynamic: TensorType | None) -> None:
        self.source = source
        self.dtype = dtype
        self.requires_grad = example.requires_grad
        self.is_dynamic = dynamic is not None
        self.shape = tuple(example.shape) if dynamic is None else dynamic.shape
        tensor = source.code
        if dynamic is None:
            self.strides = example.stride()
            layout = [f"{tensor}.stride() == {self.strides}"]
        elif example.is_contiguous():
            self.strides = ()
            layout = [f"{tensor}.is_contiguous()"]
        else:
            strides = {dim: stride for dim, stride in enumerate(dynamic.strides) if example.shape[dim] > 1}
            self.strides = tuple(strides.values())
            layout = [f"{tensor}.stride({dim}) == {stride}" for dim, stride in strides.items()]
        self.layout_test = " and ".join([self.shape_test, *layout])
        self.code = f"{self.type_test} and {self.gradient_test}"

    @property
    def type_test(self) -> str:
        return f"{self.layout_test} and {self.source.code}.dtype is {self.dtype.code}"

    @property
    def gradient_test(self) -> str:
        return f"{self.source.code}.requires_grad is {self.requires_grad}"

    @property
    def shape_test(self) -> str:
        return f"{self.source.code}.shape == {self.shape}"

    def holds(self, scope: dict[str, Any]) -> Any:
        tensor = self.source.read(scope)
        if self.is_dynamic:
            has_layout = eval(_compiled(self.layout_test), scope)
        else:
            has_layout = tensor.shape == self.shape and tensor.stride() == self.strides
        return has_layout and tensor.dtype is self.dtype.value and tensor.requires_grad is self.requires_grad


class IsOrdinaryNumber(Predicate):
    """A dynamic int that fits a machine word, or a dynamic float that `==` can tell from every other."""

    __slots__ = ("kind",)

    def __init__(self, source: Source, kind: type) -> None:
        self.source = source
        self.kind = kind
        self.code = f"abs({source.code}) < {LARGEST_INT}" if kind is int else f"0 < abs({source.code}) < inf"


class IsAtLeastTwo(Predicate):
    """Of a dynamic size."""

    __slots__ = ()

    def __init__(self, source: Source) -> None:
        self.source = source
        self.code = f"{source.code} >= 2"


class Holds(Predicate):
    """What the graph assumes of its symbols, each of which is a variable of the check function."""

    __slots__ = ("condition",)

    def __init__(self, condition: Symbolic, location: Location | None) -> None:
        self.source = ARGS
        self.condition = condition
        self.code = condition.text
        self.location = location


Step = Variable | Predicate


class GuardProgram(NamedTuple):
    """All the guards of a capture. Steps are in the order of the program's reads, so each may rely on those before."""

    steps: tuple[Step, ...]
    fetched: tuple[tuple[Source, ...], ...]  # in groups, for a call that passes
    constants: dict[str, Any]  # by their code
    labels: dict[str, str]  # the first that each source had, by its code
    preparations: tuple[tuple[int, Source], ...] = ()  # what the capture did for real, each before the step at a place

    def interpreted(self, args: Any, kwargs: Any, shows: bool = False) -> Any:
        """Does what the function of `lines_of` would, which takes as long to compile as fifty calls of this."""
        scope = FUNCTIONS | {ARGS.code: args, KWARGS.code: kwargs}
        try:
            for step in self.steps:
                if isinstance(step, Variable):
                    scope[step.code] = step.definition.read(scope)
                elif not step.holds(scope):
                    return None
            return scope if shows else tuple(tuple([each.read(scope) for each in group]) for group in self.fetched)
        except Exception:
            return None

    @property
    def result(self) -> str:
        return tuple_of(tuple_of(source.code for source in group) for group in self.fetched)

    def assuming(self, conditions: Mapping[Symbolic, Location | None]) -> GuardProgram:
        known = {step.code for step in self.steps}
        added = (Holds(each, location) for each, location in conditions.items() if each.text not in known)
        return self._replace(steps=(*self.steps, *added))


def lines_of(steps: Iterable[Step]) -> list[str]:
    return [
        f"{step.code} = {step.definition.code}" if isinstance(step, Variable) else f"if not ({step.code}): return"
        for step in steps
    ]
