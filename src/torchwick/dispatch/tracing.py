"""The layer that records each op as a node."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor, Memory
from torchwick.dispatch.layers import Args, Kwargs, Layer
from torchwick.errors import Location, Unsupported
from torchwick.ir.graph import Graph, Node, Value, map_leaves
from torchwick.ir.types import TensorType


class Tracing:
    def __init__(self, below: Layer) -> None:
        self.below = below
        self.graph = Graph()
        self.location: Location | None = None  # set by whoever drives the trace
        self._values: dict[int, tuple[FakeTensor, Value]] = {}  # holding the fake keeps its id its own

    def add_input(self, type: TensorType, name: str, requires_grad: bool = False) -> FakeTensor:
        fake = FakeTensor.of_type(type, Memory(belongs_to_caller=True), requires_grad)
        self.graph.inputs.append(self._define(fake, name))
        return fake

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        operands = map_leaves(FakeTensor, self.value_of, (args, kwargs))
        result = self.below.handle(op, args, kwargs)
        results = map_leaves(FakeTensor, self._define, result)
        self.graph.nodes.append(Node(op, operands[0], operands[1], results, torch.is_grad_enabled(), self.location))
        return result

    def value_of(self, fake: FakeTensor) -> Value:
        if id(fake) not in self._values:
            if fake.constant is None:
                raise Unsupported("a tensor was made in a way that cannot be recorded")
            self.graph.constants[self._define(fake)] = fake.constant
        return self._values[id(fake)][1]

    def _define(self, fake: FakeTensor, name: str = "") -> Value:
        value = Value(fake.tensor_type, name)
        self._values[id(fake)] = fake, value
        return value
