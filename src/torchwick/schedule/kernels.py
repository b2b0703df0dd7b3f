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
from torchwick.ir.scalar import Scalar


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


class Loops(Kernel):
    """Stores `value`, which may hold reductions, at every point."""


class ScanKernel(Kernel):
    """Stores the running sum of `value` along the last variable."""

    serial_loops = 1


class Compaction(Kernel):
    """Stores, from `place` on, the values of its one variable at which `value` holds. Their count goes past its end."""

    serial_loops = 1


@dataclass(frozen=True)
class Scatter(Kernel):
    """`place` comes from data. The first `ordered` variables may come to one place twice."""

    ordered: int
    combines: str | None  # the op that joins a value with what is there

    @property
    def serial_loops(self) -> int:
        return self.ordered


@dataclass(frozen=True)
class Quantize(Kernel):
    """Stores one record at `place` for the values along the last variable. See `ops.packed`."""

    bits: int  # of the weights that the record is for

    serial_loops = 1


@dataclass(frozen=True)
class Matmul(Kernel):
    """`value` is an epilogue around the one `dot` in it. The variables are (*batch, M, N), and the `dot`'s are K.

    Vectors run along N. A, the factor that depends on M, is broadcast from wherever it lies.
    """

    winograd_width: int = 0  # for a convolution that is done that way, the pixels in a row of its result

    @property
    def product(self) -> Scalar:
        return next(scalar for scalar in self.value.walk() if scalar.op == "dot")

    @property
    def is_packed(self) -> bool:
        return self.product.args[1].op == "packed"

    @property
    def work(self) -> int:
        """Packed weights do not show what they vary with, and a step of their K is a word that holds several."""
        hidden = 8 * volume((*self.variables, *self.product.bound)) if self.is_packed else 0
        return super().work + hidden

    def factors(self) -> tuple[Scalar, Scalar]:
        """A and B."""
        first, second = self.product.args
        row, column = self.variables[-2:]
        return (second, first) if column in first.vars or row in second.vars else (first, second)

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
    dropout_scale: float
    is_seen: Scalar | None

    @property
    def work(self) -> int:
        return 2 * volume(self.variables) * self.key.extent


@dataclass(frozen=True)
class AttentionForward(Attention):
    """For each query it can also store its highest score, one over its total below that, or the log of its total."""

    row_max_place: Scalar | None = None
    inverse_sum_place: Scalar | None = None
    log_total_place: Scalar | None = None


@dataclass(frozen=True)
class AttentionBackward(Attention):
    """See `ops.attention.AttentionVJP`. `place` takes the gradient of the queries."""

    member: Var
    grad: Scalar
    out: Scalar
    row_max: Scalar
    inverse_sum: Scalar | None
    key_grad_place: Scalar | None = None
    value_grad_place: Scalar | None = None

    @property
    def work(self) -> int:
        return 5 * volume(self.variables) * self.key.extent
