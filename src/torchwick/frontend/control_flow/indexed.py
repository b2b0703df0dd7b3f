"""The sequences of a loop that is rolled: the tensors that its counter indexes, and the lists that it appends to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported
from torchwick.ir.graph import Value
from torchwick.ir.symbolic import Symbolic, is_same, substituted
from torchwick.ir.symint import for_torch, from_torch
from torchwick.ops.table import replaced

Select = Callable[..., Tensor]


@dataclass
class Indexed:
    """Pass n takes `tensor.select(dim, first + n * step)`."""

    tensor: FakeTensor
    dim: int
    first: Any
    step: int
    in_trial: FakeTensor
    input: Value
    is_written: bool = False


@dataclass
class Lookups:
    number: Symbolic  # of the pass
    count: Any
    outside: Tracing  # which has seen the first pass, and so every tensor that the passes share
    otherwise: Select  # for a position that does not move with this loop
    found: dict[Any, Indexed] = field(default_factory=dict)

    @property
    def tensors(self) -> list[FakeTensor]:
        return [each.tensor for each in self.found.values()]

    def _key(self, tensor: Tensor, dim: int, position: Any) -> tuple[Any, ...] | None:
        position = from_torch(position)
        return (id(tensor), dim % tensor.ndim, position.text) if self.number in position.symbols else None

    def finding(self, trial: Tracing) -> Select:
        def select(tensor: FakeTensor, dim: int, position: Any) -> Tensor:
            if (key := self._key(tensor, dim, position)) is None:
                return self.otherwise(tensor, dim, position)
            if key not in self.found:
                self.found[key] = self._indexed(trial, tensor, key[1], from_torch(position))
            return self.found[key].in_trial

        return select

    def giving(self, items: Sequence[Tensor]) -> Select:
        by_key = dict(zip(self.found, items))

        def select(tensor: Tensor, dim: int, position: Any) -> Tensor:
            key = self._key(tensor, dim, position)
            return self.otherwise(tensor, dim, position) if key is None else by_key[key]

        return select

    def _indexed(self, trial: Tracing, tensor: FakeTensor, dim: int, position: Symbolic) -> Indexed:
        first = substituted(position, {self.number: 0})
        step = substituted(position, {self.number: 1}) - first
        if (
            type(step) is not int
            or not is_same(position, first + step * self.number)
            or not self.outside.has_seen(tensor)
        ):
            raise Unsupported("a loop's counter does not step evenly through a tensor from outside it")
        type_ = tensor.tensor_type
        size = type_.shape[dim]
        first = first + size if first < 0 and first + step * (self.count - 1) < 0 else first
        if not (0 <= first < size and 0 <= first + step * (self.count - 1) < size):
            raise Unsupported("a loop's counter leaves a tensor")
        item = trial.add_input(
            type_.viewed(replaced(type_.shape, dim), replaced(type_.strides, dim))._replace(offset=0), ""
        )
        return Indexed(tensor, dim, first, step, item, trial.value_of(item))

    def note_writes(self, written: Sequence[Value], others: Sequence[Any]) -> None:
        """A pass may write to its own item, of a tensor that the call made and that it reaches in no other way."""
        by_input = {each.input: each for each in self.found.values()}
        for value in written:
            memory = by_input[value].tensor.memory if value in by_input else None
            sharers = sum(getattr(tensor, "memory", None) is memory for tensor in (*others, *self.tensors))
            if memory is None or memory.belongs_to_caller or sharers > 1:
                raise Unsupported("a loop writes to a tensor that another pass could read")
            by_input[value].is_written = True

    def view(self, each: Indexed) -> Tensor:
        """Its items, in the order in which they lie."""
        reach = abs(each.step) * (self.count - 1)
        start = each.first if each.step > 0 else each.first - reach
        items = each.tensor.movedim(each.dim, 0).narrow(0, for_torch(start), for_torch(reach + 1))
        return items if abs(each.step) == 1 else items[:: abs(each.step)]


class Stacked:
    """Stands for a list of tensors, of which the last ones are the rows of one. It is only ever joined."""

    def __init__(self, first: list[Any], rest: Tensor) -> None:
        self.first = first
        self.rest = rest

    def joined(self, joiner: Any, dim: int = 0) -> Tensor:
        if not all(isinstance(item, FakeTensor) and item.ndim == self.rest.ndim - 1 for item in self.first):
            raise Unsupported("a list that a loop appends to holds other things")
        first = joiner(self.first, dim)
        if not first.is_contiguous():  # eager's layout would depend on all the parts
            raise Unsupported("a list that a loop appends to holds tensors with their channels last")
        dim %= first.ndim
        rest = self.rest.movedim(0, dim)
        return torch.cat([first, rest if joiner is torch.stack else rest.flatten(dim, dim + 1)], dim)
