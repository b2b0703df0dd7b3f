"""Recognises the products whose operands can be reached through tables of offsets."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from torchwick.ir.index import Index, Var, volume
from torchwick.ir.scalar import TRUE, Scalar
from torchwick.ir.sizes import typical
from torchwick.native.kernels import Matmul
from torchwick.native.target import CACHE_LINE

_PANEL_COLUMNS = 128
_LONGEST_PANEL = 4096


class Factor(NamedTuple):
    """An operand whose address is the sum of three parts."""

    source: Hashable
    base: Index
    across: Index  # moves with the operand's own side of the result
    deep: Index  # moves with the depth


class Separated(NamedTuple):
    """A batch variable that only one operand depends on has joined that operand's side, as its outer part."""

    dtype: torch.dtype
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    depth: tuple[Var, ...]
    left: Factor
    right: Factor

    @property
    def sizes(self) -> tuple[int, int, int]:
        return volume(self.rows), volume(self.columns), volume(self.depth)

    @property
    def is_scattered(self) -> bool:
        """Whether the steps of the depth are so far apart that a tile's rows would not stay in cache."""
        steps = [self.left.deep.stride(var) for var in self.depth if typical(var.extent) > 1]
        shortest = min(
            map(typical, filter(None, steps)), default=CACHE_LINE if any(step is None for step in steps) else 0
        )
        return shortest * self.dtype.itemsize >= CACHE_LINE

    @property
    def panel_columns(self) -> int:
        """Scattered rows are copied once for each panel, so they get wider ones."""
        return _PANEL_COLUMNS * (1 + self.is_scattered)


def separate(kernel: Matmul) -> Separated | None:
    *batch, row, column = kernel.variables
    left, right = kernel.factors()
    if any(factor.op != "load" or factor.args[0] is not TRUE for factor in (left, right)):
        return None
    rows, columns = (
        (*[var for var in batch if var in own.vars - other.vars and var.extent > 1][-1:], side)
        for own, other, side in ((left, right, row), (right, left, column))
    )
    depth, rest = kernel.product.bound, tuple(var for var in batch if var not in rows + columns)
    first, second = _factor(left, rest, rows, depth), _factor(right, rest, columns, depth)
    return Separated(left.dtype, rest, rows, columns, depth, first, second) if first and second else None


def _factor(read: Scalar, *groups: Sequence[Var]) -> Factor | None:
    source, (address,) = read.detail
    parts = [Index.of(term for term in address.terms if term[0].vars.issubset(group)) for group in groups]
    if address.data() or sum(len(part.terms) for part in parts) != len(address.terms):
        return None
    return Factor(source, parts[0] + address.constant, *parts[1:])


def blocked(kernel: Matmul) -> Separated | None:
    """The product, if it is to run in blocks. The rest keep their whole depth in one panel."""
    product = separate(kernel)
    if product is None or len(product.depth) > 1 or product.is_scattered:
        return product
    is_uneven = product.left.across.stride(product.rows[-1]) is None
    return product if is_uneven or typical(product.sizes[2]) > _LONGEST_PANEL else None
