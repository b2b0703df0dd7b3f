"""Collects the guards of a capture while the program is interpreted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from torchwick.errors import Location
from torchwick.frontend.guards import predicates
from torchwick.frontend.guards.predicates import GuardProgram, Predicate, Step
from torchwick.frontend.guards.sources import Attribute, Constant, IsNone, Item, Result, Source, Symbol, Variable
from torchwick.frontend.values import same_atom
from torchwick.host import torch_private
from torchwick.host.pysource import FunctionWriter
from torchwick.ir import symbolic
from torchwick.ir.types import TensorType

_SINGLETON_TYPES = (type(None), bool, type(...), type(NotImplemented), torch.dtype, torch.layout)


class Guards:
    def __init__(self, locate: Callable[[], Location | None], on_require: Callable[[str], None]) -> None:
        self._locate = locate
        self._on_require = on_require  # it gets the code of each guard, new or not
        self._writer = FunctionWriter("guards", symbolic.FUNCTIONS)  # which names the constants
        self._constants: dict[int, Constant] = {}
        self._equals: dict[Hashable, object] = {}
        self._steps: dict[str, Step] = {}  # by their code
        self._variables: dict[str, Variable] = {}  # by the code of their definition
        self._labels: dict[str, str] = {}
        self._preparations: list[tuple[int, Source]] = []

    # Sources

    def constant(self, value: object, label: str = "") -> Constant:
        constant = self._constants.get(id(value))
        if constant is None:
            constant = self._constants[id(value)] = Constant(value, self._writer.constant(value))
        return Constant(value, constant.code, label) if label else constant

    def equal_constant(self, key: Hashable, value: object) -> Constant:
        """For a value that is made anew each time. One serves for all that have this key."""
        return self.constant(self._equals.setdefault(key, value))

    def constant_values(self) -> list[Any]:
        return [constant.value for constant in self._constants.values()]

    def element(self, source: Source, position: int) -> Item:
        return Item(source, self.constant(position), f"{source.label}[{position}]")

    def applied(self, function: Any, source: Source, *more: Any, label: str | None = None) -> Result:
        arguments = (source, *map(self.constant, more))
        return Result(self.constant(function), arguments, source.label if label is None else label)

    def stored(self, source: Source) -> Source:
        """The same source, evaluated once."""
        if not source.code.isidentifier():
            earlier = self._variables.get(source.code)
            variable = Variable(earlier.code if earlier else f"v{len(self._variables)}", source)
            if earlier is None:
                self._variables[source.code] = self._steps[variable.code] = variable
            source = variable
        self._labels.setdefault(source.code, source.label)
        return source

    def bind(self, symbol: symbolic.Symbolic, source: Source) -> Symbol:
        bound = self._steps[symbol.text] = Symbol(symbol, source)
        self._labels[symbol.text] = source.label
        return bound

    def symbol(self, symbol: symbolic.Symbolic) -> Source:
        bound = self._steps[symbol.text]
        assert isinstance(bound, Symbol)
        return bound

    # Guards

    def require(self, predicate: Predicate) -> None:
        self._on_require(predicate.code)
        if predicate.code not in self._steps:
            predicate.location = self._locate()
            self._steps[predicate.code] = predicate

    def identity(self, source: Source, value: object) -> None:
        constant = self.constant(value)
        if source.code != constant.code:
            self._labels.setdefault(source.code, source.label)
            self.require(predicates.Is(source, constant))

    def equality(self, source: Source, value: object) -> None:
        self.require(predicates.Equals(source, self.constant(value)))

    def exact_type(self, source: Source, kind: type) -> None:
        self.require(predicates.HasType(source, self.constant(kind)))

    def atom(self, source: Source, value: object) -> None:
        if type(value) in _SINGLETON_TYPES:
            self.identity(source, value)
        else:
            self.require(predicates.IsAtom(self.stored(source), self.constant(value), self.constant(same_atom)))

    def kind_of_tensor(self, source: Source, tensor: torch.Tensor) -> None:
        keys_of = torch_private.dispatch_keys
        keys = self.equal_constant((found := keys_of(tensor)).raw_repr(), found)
        self.require(predicates.HasTensorKind(source, self.constant(type(tensor)), self.constant(keys_of), keys))

    def type_of_tensor(self, source: Source, tensor: torch.Tensor, dynamic: TensorType | None) -> None:
        self.require(predicates.HasTensorType(source, tensor, self.constant(tensor.dtype), dynamic))
        if not tensor.is_cpu:
            self.equality(Attribute(source, "device"), tensor.device)

    def is_handling(self, truth: bool) -> None:
        """Whether the caller is handling an exception."""
        self.identity(IsNone(Result(self.constant(sys.exception), (), "")), not truth)

    def prepare(self, call: Callable[[], Any]) -> None:
        """The capture has made this call for real. A process that only loads the guards must make it here too."""
        self._preparations.append((len(self._steps), Result(self.constant(call), (), "")))

    def build(self, *groups: Iterable[Source]) -> GuardProgram:
        """A call that passes gets a tuple of values for each group of sources."""
        fetched = tuple(map(tuple, groups))
        return GuardProgram(
            tuple(self._steps.values()), fetched, self._writer.namespace, self._labels, tuple(self._preparations)
        )
