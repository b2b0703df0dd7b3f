"""The kinds of kernel. Each says what it computes and where that goes, and nothing about how it loops.

`place` is written as the load that would read the result back. Once scheduled, every load is from a numbered pointer
argument, so two kernels that do the same to different buffers are equal, and are compiled once.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from torchwick.ir.index import Var, volume
from torchwick.ir.scalar import TRUE, Scalar, working_dtype
from torchwick.ir.sizes import known_equal

_FEW_ROWS, _SHORTEST_DOT = 12, 32


@dataclass(frozen=True)
class Kernel:
    variables: tuple[Var, ...]
    place: Scalar
    value: Scalar

    def expressions(self) -> dict[str, Scalar]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Scalar)}

    @property
    def serial_loops(self) -> int:
        """How many of its variables cannot be split between threads."""
        return 0

    def further_places(self) -> dict[str, Scalar]:
        """Where it stores its other results, if it has any that are needed."""
        return {name: place for name, place in self.expressions().items() if name.endswith("_place")}

    def map(self, change: Callable[[Scalar], Scalar]) -> Self:
        changed = {name: change(expression) for name, expression in self.expressions().items()}
        return dataclasses.replace(self, **changed)  # type: ignore[arg-type]

    def walk(self) -> Iterator[Scalar]:
        seen: set[Scalar] = set()
        for expression in self.expressions().values():
            yield from expression.walk(seen)

    @property
    def work(self) -> int:
        """A rough count of scalar operations."""
        loops = Counter(scalar.vars.union(scalar.bound) for scalar in self.walk())
        return sum(count * volume(variables) for variables, count in loops.items())


@dataclass(frozen=True)
class Loops(Kernel):
    """Stores `value`, which may hold reductions, at every point."""


@dataclass(frozen=True)
class Scan(Kernel):
    """Stores the running sum of `value` along the last variable."""

    serial_loops = 1


@dataclass(frozen=True)
class Scatter(Kernel):
    """`place` comes from data. The first `ordered` variables may come to one place twice."""

    ordered: int
    adds: bool

    @property
    def serial_loops(self) -> int:
        return self.ordered


@dataclass(frozen=True)
class Matmul(Kernel):
    """`value` is a tail around the one `dot` in it. The variables are (*batch, row, column).

    Vectors run along the columns. The factor that depends on the row is broadcast, from wherever it lies.
    """

    @property
    def product(self) -> Scalar:
        return next(scalar for scalar in self.value.walk() if scalar.op == "dot")

    def factors(self) -> tuple[Scalar, Scalar]:
        """The factor that is broadcast, and the one that is packed into vectors."""
        first, second = self.product.args
        row, column = self.variables[-2:]
        return (second, first) if column in first.vars or row in second.vars else (first, second)

    def streamed_weights(self) -> Scalar | None:
        """If it has only a few rows, and each column is a run of memory along the depth: the load of those."""
        *batch, row, column = self.variables
        read, (depth, *others) = self.factors()[1], self.product.bound
        read = read.args[0] if read.op == "cast" and working_dtype(read.args[0].dtype) == read.dtype else read
        sizes = [var.extent for var in (row, depth, *batch)]
        if others or read.op != "load" or read.args[0] is not TRUE or not all(type(size) is int for size in sizes):
            return None
        address = read.indices[0]
        is_even = known_equal(address.stride(depth), 1) and type(address.stride(column)) is int
        is_small = row.extent <= _FEW_ROWS and depth.extent >= _SHORTEST_DOT and volume(batch) == 1
        return read if is_even and is_small else None

    def transposed(self) -> Matmul:
        *batch, row, column = self.variables
        return dataclasses.replace(self, variables=(*batch, column, row))


@dataclass(frozen=True)
class Attention(Kernel):
    """See `ops.attention.Scoring`. The variables are (batch, head, position, feature); `value` is the values."""

    key: Var
    queries: Scalar
    keys: Scalar
    bias: Scalar | None
    scale: float
    causal: bool
    keep: Scalar | None
    boost: float

    @property
    def work(self) -> int:
        return 2 * volume(self.variables) * self.key.extent


@dataclass(frozen=True)
class AttentionForward(Attention):
    """For each query it can also store its highest score, one over its total below that, or the log of its total."""

    peak_place: Scalar | None = None
    share_place: Scalar | None = None
    log_total_place: Scalar | None = None


@dataclass(frozen=True)
class AttentionBackward(Attention):
    """See `ops.attention.Pulling`. `place` takes the gradient of the queries."""

    member: Var
    grad: Scalar
    out: Scalar
    peak: Scalar
    share: Scalar | None
    key_grad_place: Scalar | None = None
    value_grad_place: Scalar | None = None

    @property
    def work(self) -> int:
        return 5 * volume(self.variables) * self.key.extent
