"""The layer that records each op as a node."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor, Memory, original, require_typed
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.schema import behaviour
from torchwick.errors import Location, NeedsData, Unsupported, calling_location
from torchwick.host import interrupts, torch_private
from torchwick.ir.graph import FORWARD, Graph, Node, Value, leaves, map_leaves
from torchwick.ir.symbolic import Scope, Symbolic, example_of, substituted
from torchwick.ir.symint import type_of
from torchwick.ir.types import TensorType
from torchwick.ops import primitives


class Tracing:
    """A tensor that it has not seen becomes a constant or, in a subgraph, one more input, listed in `lifted`."""

    def __init__(
        self,
        below: Handler,
        locate: Callable[[], Location | None] = calling_location,
        *,
        is_subgraph: bool = False,
        outer: Tracing | None = None,
    ) -> None:
        self._outer = outer
        self.below = below
        self.locate = locate
        self.is_subgraph = is_subgraph
        self.graph = Graph(grad_enabled=torch.is_grad_enabled())
        self.scope = Scope(self._add_guard)
        self.section = FORWARD
        self.lifted: list[torch.Tensor] = []
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._computed_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.inner_symbols: set[Symbolic] = set()  # of subgraphs, whose examples mean nothing
        self._input_symbols: set[Symbolic] = set()
        self._loop_sizes: set[Symbolic] = set()  # inner symbols of which an op may assume things, though Python may not
        self._pass_counters: set[Symbolic] = set()
        self.is_interpreting = False  # Python is at work, and no op

    @property
    def root(self) -> Tracing:
        """Of the outermost graph, which has all the symbols."""
        return self._outer.root if self._outer else self

    def add_input(self, type: TensorType, name: str, requires_grad: bool = False) -> FakeTensor:
        fake = FakeTensor.of_type(type, Memory(belongs_to_caller=True), requires_grad)
        self.declare_input(fake, name)
        return fake

    def add_symbol(self, example: Any, low: float = -math.inf) -> Any:
        """A number that the graph is given after its inputs."""
        symbol = self.scope.symbol(example, low)
        self.graph.outer_symbols.append(symbol)
        self._input_symbols.add(symbol)
        return symbol

    def add_loop_size(self, example: int, low: float) -> Any:
        """A size that a loop has grown a tensor to."""
        symbol = self.scope.symbol(example, low)
        self.inner_symbols.add(symbol)
        self._loop_sizes.add(symbol)
        return symbol

    def add_pass_counter(self, example: int) -> Any:
        """What ops assume about it gets no node. A replay checks each size, and native code the scope's facts."""
        self._pass_counters.add(symbol := self.add_loop_size(example, low=0))
        return symbol

    def has_grown(self, type: TensorType) -> bool:
        """Whether one of its sizes comes from the end of a loop."""
        grown = self._loop_sizes - self._pass_counters
        return any(not grown.isdisjoint(size.symbols) for size in leaves(Symbolic, type.shape))

    def declare_input(self, tensor: torch.Tensor, name: str) -> None:
        value = self._define(tensor, name)
        self.graph.inputs.append(value)
        self._input_symbols.update(leaves(Symbolic, list(value.type)))

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        interrupts.safe_point()
        operands = map_leaves(torch.Tensor, self.value_of, (args, kwargs))
        result = self.below.handle(op, args, kwargs)
        if isinstance(result, bool | int | float | complex):
            if not all(isinstance(t, FakeTensor) and t.memory.is_literal for t in leaves(torch.Tensor, args)):
                self._append(primitives.expect, ((result, op, *operands[0]), operands[1]), None)
            return result
        about = behaviour(op)
        if type(result) is not FakeTensor and not (about.is_view or about.writes or about.is_composite):
            made = [t for t in leaves(torch.Tensor, result) if type(t) is torch.Tensor and t.layout == torch.strided]
            self._computed_storages.update(tensor.untyped_storage() for tensor in made)
        self._append(op, operands, result)
        return result

    def record(self, op: Any, args: Args, result: Any) -> None:
        """Adds a node for something that has already happened."""
        self._append(op, (map_leaves(torch.Tensor, self.value_of, args), {}), result)

    def _append(self, op: Any, operands: tuple[Args, Kwargs], result: Any) -> None:
        for fake in leaves(FakeTensor, result):
            fake.is_traced |= not self.has_seen(fake)
        results = map_leaves(torch.Tensor, self._define, result)
        grad_enabled = torch.is_grad_enabled() or torch_private.is_inside_own_autograd(op)
        self.graph.nodes.append(Node(op, *operands, results, grad_enabled, self.locate(), self.section))

    def _add_guard(self, condition: Symbolic) -> None:
        if inner := self.inner_symbols & condition.symbols:
            is_equality = condition.comparison and condition.comparison[0] == "eq"
            fixes = is_equality and not example_of(substituted(condition, {symbol: symbol + 1 for symbol in inner}))
            if self.is_interpreting or fixes or not inner <= self._loop_sizes:
                raise NeedsData("a number that a branch or a loop computes")
            self.scope.ask_again(condition)  # it may be Python that asks next
            if inner & self._pass_counters:
                return
        if condition.symbols <= self._input_symbols:
            self.graph.guards[condition] = self.locate()
        else:
            self._append(primitives.assume, ((condition, condition.text), {}), None)

    def finish(self, outputs: list[Any]) -> Graph:
        self.graph.outputs = map_leaves(torch.Tensor, self.value_of, outputs)
        self.scope.on_guard = lambda condition: None
        return self.graph

    @contextlib.contextmanager
    def in_section(self, section: int) -> Iterator[None]:
        outer = self.section
        self.section = section
        try:
            yield
        finally:
            self.section = outer

    @contextlib.contextmanager
    def continued(self, below: Handler) -> Iterator[None]:
        """Goes on with a copy of the finished graph. The two share their guards."""
        earlier = self.graph, self.below, self.scope.on_guard
        self.graph = dataclasses.replace(self.graph, nodes=[*self.graph.nodes], constants={**self.graph.constants})
        self.below = below
        self.scope.on_guard = self._add_guard
        try:
            yield
        finally:
            self.graph, self.below, self.scope.on_guard = earlier

    def has_seen(self, tensor: torch.Tensor) -> bool:
        return self._known(original(tensor)) is not None

    def value_of(self, tensor: torch.Tensor) -> Value:
        if value := self._known(held := original(tensor)):
            return value
        self._admit(tensor)
        return self._values[id(held)][1]

    def fake_of(self, value: Value) -> FakeTensor:
        """For a value that has no tensor. It shares its memory with no other fake."""
        fake = FakeTensor.of_type(value.type)
        self._values[id(fake)] = weakref.ref(fake), value
        return fake

    def _known(self, held: torch.Tensor) -> Value | None:
        entry = self._values.get(id(held))
        return entry[1] if entry is not None and entry[0]() is held else None

    def _admit(self, tensor: torch.Tensor) -> None:
        held = original(tensor)
        if self.is_subgraph:
            self.lifted.append(held)
            self.graph.inputs.append(self._define(tensor))
            return
        if isinstance(held, FakeTensor):
            is_lost = held.is_traced  # in a subgraph or another trace
        else:
            is_lost = held.layout == torch.strided and held.untyped_storage() in self._computed_storages
        if is_lost:
            cause = "a tensor was made in a way that cannot be recorded"
            raise Unsupported(cause, "Make it with an ordinary op, and return it from any branch that makes it.")
        require_typed(held)
        self.graph.constants[self._define(tensor)] = held

    def _define(self, tensor: torch.Tensor, name: str = "") -> Value:
        value = Value(type_of(tensor), name)
        held = original(tensor)
        self._values[id(held)] = weakref.ref(held), value
        return value
