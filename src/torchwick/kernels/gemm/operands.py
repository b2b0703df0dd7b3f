"""What the driver asks of each method of reaching A and B."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from torchwick.ir.index import ZERO, Index, Var
from torchwick.ir.types import Size
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.plan import Plan
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import Range, Value, pointer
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
    emitter: Emitter,
    tables: Mapping[Value, Index],
    variables: Sequence[Var],
    within: Range,
    length: int,
    is_hot: bool = False,
) -> None:
    """Entries past the end of the range repeat its last one, so that whole tiles never leave the operand."""
    k = emitter.builder
    last = k.size(within[1]) - 1
    inline = {}
    for table, offset in tables.items():
        if is_hot or (step := _step_of(offset, variables)) is None:
            inline[table] = offset
        else:
            k.call(_fill_evenly(), table, length, within[0], last, step)
    if inline:
        with k.loop(0, length) as i:
            emitter.bind_flat(variables, k.min(within[0] + i, last))
            for table, offset in inline.items():
                table[i] = emitter.index(offset)


def _step_of(offset: Index, variables: Sequence[Var]) -> Size | None:
    """If the offset is only that times the position."""
    still = {var: ZERO for var in variables if type(var.extent) is int and var.extent == 1}
    moving = [var for var in variables if var not in still]
    offset = offset.substitute(still)
    step = offset.stride(moving[0]) if len(moving) == 1 else None
    return step if step is not None and offset is moving[0].index * step else None


@functools.cache
def _fill_evenly() -> Function:
    """Most tables are of this kind, and LLVM takes long over a loop in each kernel."""
    k = Builder("fill")
    table = k.parameter("table", pointer(torch.int64))
    length, start, last, step = k.parameters("length", "start", "last", "step")
    with k.loop(0, length) as i:
        table[i] = k.min(start + i, last) * step
    return k.finish()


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
