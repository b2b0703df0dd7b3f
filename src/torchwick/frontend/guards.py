"""Sources and guards, which become one flat function that checks a call and fetches what the graph needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torchwick import torch_private
from torchwick.errors import Location
from torchwick.frontend.guard_words import GuardWords
from torchwick.frontend.shortcuts import Check
from torchwick.frontend.values import same_atom
from torchwick.ir import symbolic
from torchwick.ir.types import TensorType
from torchwick.pysource import FunctionWriter, tuple_of

_SINGLETON_TYPES = (type(None), bool, type(...), type(NotImplemented), torch.dtype, torch.layout)


class Source(NamedTuple):
    """Where a value that existed before the call comes from."""

    code: str  # an expression in the guard function
    label: str  # the way that a person would write it


ARGS, KWARGS = "args", "kwargs"


class Guards:
    """Checks run in the order in which the program read, so each may rely on those before it."""

    def __init__(self, locate: Callable[[], Location | None] = lambda: None) -> None:
        self._locate = locate
        self._writer = FunctionWriter("guards", symbolic.FUNCTIONS)
        self._variables: dict[str, str] = {}
        self._subjects: dict[str, str] = {}  # the label of each variable
        self._conditions: dict[str, Location | None] = {}
        self.constant = self._writer.constant

    def stored(self, source: Source) -> Source:
        """The same source, evaluated once."""
        if not source.code.isidentifier() and source.code not in self._variables:
            self._variables[source.code] = f"v{len(self._variables)}"
            self._writer.lines.append(f"{self._variables[source.code]} = {source.code}")
        stored = Source(self._variables.get(source.code, source.code), source.label)
        self._subjects.setdefault(stored.code, stored.label)
        return stored

    def applied(self, function: Any, source: Source, *more: Any) -> Source:
        return Source(f"{self.constant(function)}({', '.join([source.code, *map(self.constant, more)])})", source.label)

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions[condition] = self._locate()
            self._writer.lines.append(f"if not ({condition}): return")

    def identity(self, source: Source, value: object) -> None:
        if source.code != self.constant(value):
            self._subjects.setdefault(source.code, source.label)
            self.require(f"{source.code} is {self.constant(value)}")

    def exact_type(self, source: Source, kind: type) -> None:
        self.require(f"type({source.code}) is {self.constant(kind)}")

    def atom(self, source: Source, value: object) -> None:
        if type(value) in _SINGLETON_TYPES:
            self.identity(source, value)
            return
        found, wanted = self.stored(source).code, self.constant(value)
        if type(value) in (int, str):
            self.require(f"type({found}) is {type(value).__name__} and {found} == {wanted}")
        else:
            self.require(f"{found} is {wanted} or {self.constant(same_atom)}({found}, {wanted})")

    def kind_of_tensor(self, source: Source, tensor: torch.Tensor) -> None:
        """The dispatch keys stand for the layout, the kind of device, lazy conjugation and negation, and wrapping."""
        found, constant, keys = source.code, self.constant, torch_private.dispatch_keys
        self.require(
            f"type({found}) is {constant(type(tensor))} and {constant(keys)}({found}) == {constant(keys(tensor))}"
        )

    def bind(self, symbol: symbolic.Symbolic, code: str) -> None:
        self._writer.lines.append(f"{symbol} = {code}")
        variable, dot, reader = code.removeprefix("float(").partition(".")
        self._subjects[symbol.text] = self._subjects.get(variable.rstrip(")"), variable) + dot + reader

    def type_of_tensor(self, source: Source, tensor: torch.Tensor, varying: TensorType | None) -> None:
        found, constant = source.code, self.constant
        layout = f"{found}.shape == {tuple(tensor.shape)} and {found}.stride() == {tensor.stride()}"
        if varying is not None:  # the stride of a dimension with one element then counts for nothing
            steps = (
                f"{found}.stride({dim}) == {step}" for dim, step in enumerate(varying.strides) if tensor.shape[dim] > 1
            )
            same = [f"{found}.is_contiguous()"] if tensor.is_contiguous() else steps
            layout = " and ".join([f"{found}.shape == {varying.shape}", *same])
        elements = f"{found}.dtype is {constant(tensor.dtype)} and {found}.requires_grad is {tensor.requires_grad}"
        self.require(f"{layout} and {elements}")
        if not tensor.is_cpu:
            self.require(f"{found}.device == {constant(tensor.device)}")

    def distinct(self, sources: list[Source]) -> None:
        self.require(f"len(set(map(id, {tuple_of(source.code for source in sources)}))) == {len(sources)}")

    def build(self, *groups: Iterable[Source]) -> Check:
        """The function gives a tuple of values for each group of sources, or None when a guard fails."""
        result = tuple_of(tuple_of(source.code for source in group) for group in groups)
        return Check(self._writer, result, GuardWords(self._writer, self._subjects, self._conditions))
