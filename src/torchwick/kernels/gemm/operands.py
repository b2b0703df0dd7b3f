"""What the driver asks of each method of reaching A and B."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchwick.ir.index import Index, Var
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.plan import Plan
from torchwick.kernels.ir.values import Range, Value
from torchwick.schedule.kernels import Matmul


class Block(NamedTuple):
    """A part of the product."""

    m: Range
    n: Range
    k: Range


class Sums(NamedTuple):
    """A block's sums so far, in scratch memory."""

    start: Value
    pitch: int


def fill_offsets(
    emitter: Emitter, tables: Mapping[Value, Index], variables: Sequence[Var], within: Range, length: int
) -> None:
    """Entries past the end of the range repeat its last one, so that whole tiles never leave the operand."""
    k = emitter.builder
    last = k.size(within[1]) - 1
    with k.loop(0, length) as i:
        emitter.bind_flat(variables, k.min(within[0] + i, last))
        for table, offset in tables.items():
            table[i] = emitter.index(offset)


class Operands(abc.ABC):
    """Making one emits what each thread does before its first task."""

    def __init__(self, emitter: Emitter, kernel: Matmul, plan: Plan) -> None:
        self.emitter = emitter
        self.builder = emitter.builder
        self.kernel = kernel
        self.plan = plan

    def pack_b(self, panel: Block) -> None:  # noqa: B027
        """For a task's columns, and one block of K."""

    def pack_a(self, band: Block) -> None:  # noqa: B027
        """For some of its rows."""

    @abc.abstractmethod
    def multiply(self, panel: Block, band: Block, part: Block) -> Sums:
        """Runs the microkernel over a part of those."""
