"""How a product C[M, N] = A[M, K] B[K, N] reaches its operands. Layouts and kernels both go by this one choice."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from torchwick.host.target import CACHE_LINE
from torchwick.ir.index import ZERO, Index, Var, volume
from torchwick.ir.scalar import TRUE, Scalar, working_dtype
from torchwick.ir.sizes import known_equal, typical
from torchwick.ops.quantized import Format
from torchwick.schedule.kernels import Matmul

_GEMV_MOST_M = 12
_GEMV_LEAST_K = 32
_DIRECT_MOST_K = 4096
_PANEL_COLUMNS = 128
COPYING_PANEL_COLUMNS = 256  # where A is copied, that is done again for each panel, which calls for wider ones


class Direct(NamedTuple):
    """The operands may be any expressions. B is packed with the whole of K, and A is read in place if it can be."""


class Gemv(NamedTuple):
    """A has only a few rows, and each column of B is a run of memory, which is read where it lies."""

    b: Scalar  # its load, before any conversion


class Matrix(NamedTuple):
    """Its address is the sum of three parts."""

    source: Hashable
    dtype: torch.dtype
    base: Index
    across: Index  # moves with M for A, and with N for B
    along_k: Index


class Indirect(NamedTuple):
    """The operands are read through tables of offsets, in blocks of K. That is what makes a convolution a product.

    A batch variable that only one operand depends on has joined that operand's side, as its outer part.
    """

    dtype: torch.dtype  # of the sums
    batch: tuple[Var, ...]
    m: tuple[Var, ...]
    n: tuple[Var, ...]
    k: tuple[Var, ...]
    a: Matrix
    b: Matrix

    @property
    def is_a_strided(self) -> bool:
        """Whether the steps of K are so far apart that a tile's rows would not stay in cache."""
        steps = [self.a.along_k.stride(var) for var in self.k if typical(var.extent) > 1]
        shortest = min(
            map(typical, filter(None, steps)), default=CACHE_LINE if any(step is None for step in steps) else 0
        )
        return shortest * self.dtype.itemsize >= CACHE_LINE

    @property
    def panel_columns(self) -> int:
        return COPYING_PANEL_COLUMNS if self.is_a_strided else _PANEL_COLUMNS


class Packed(NamedTuple):
    """B is weights that are stored packed, and A has its channels last. See `ops.packed`."""

    format: Format
    m: tuple[Var, ...]
    taps: tuple[Var, ...]
    groups: int  # in each tap
    a: Matrix  # which moves along K with the taps alone
    weights: tuple[Scalar, ...]  # the first cell of the values, and of any scales

    @property
    def words(self) -> int:
        """Of one column of B."""
        return volume(self.taps) * self.groups * self.format.group // self.format.per_word


class Winograd(NamedTuple):
    """A is an image with its channels last, and B has 3 by 3 filters. See `ops.winograd`."""

    width: int
    m: tuple[Var, ...]
    k: tuple[Var, ...]  # the channels, and the two taps
    a: Matrix
    b: Matrix


Method = Direct | Gemv | Indirect | Packed | Winograd


def method_for(kernel: Matmul) -> Method:
    if kernel.is_packed:
        return _as_packed(kernel)
    if kernel.winograd_width:
        return _as_winograd(kernel)
    if gemv := _as_gemv(kernel):
        return gemv
    if (indirect := _as_indirect(kernel)) is None:
        return Direct()
    is_uneven = len(indirect.k) > 1 or indirect.a.across.stride(indirect.m[-1]) is None
    return indirect if is_uneven or indirect.is_a_strided or typical(volume(indirect.k)) > _DIRECT_MOST_K else Direct()


def _is_plain_load(factor: Scalar) -> bool:
    return factor.op == "load" and factor.args[0] is TRUE


def unwidened(factor: Scalar) -> Scalar:
    return factor.args[0] if factor.op == "cast" and working_dtype(factor.args[0].dtype) == factor.dtype else factor


def _as_packed(kernel: Matmul) -> Packed:
    widened, weights = kernel.product.args
    a = widened.args[0] if widened.op == "cast" else widened
    k = kernel.product.bound
    if weights.detail == 16:
        format, taps, groups = Format(16, 2), k[:-1], k[-1].extent // 2
    else:
        format, taps, groups = Format(weights.detail, 4 * k[-1].extent), k[:-2], k[-2].extent
    m = kernel.variables[:-1]
    source, (address,) = a.detail
    base = address.substitute(dict.fromkeys(m + k, ZERO))
    across = address.substitute(dict.fromkeys(k, ZERO)) - base
    along_k = address.substitute(dict.fromkeys(m + k[len(taps) :], ZERO)) - base
    return Packed(format, m, taps, groups, Matrix(source, a.dtype, base, across, along_k), weights.args)


def _as_winograd(kernel: Matmul) -> Winograd:
    m, n, k = kernel.variables[:-1], kernel.variables[-1:], kernel.product.bound
    a, b = (_operand(factor, (), side, k) for factor, side in zip(kernel.product.args, (m, n)))
    assert a and b
    return Winograd(kernel.winograd_width, m, k, a, b)


def _as_gemv(kernel: Matmul) -> Gemv | None:
    *batch, m, n = kernel.variables
    k, *more_k = kernel.product.bound
    b = unwidened(kernel.factors()[1])
    if more_k or not _is_plain_load(b) or not all(type(var.extent) is int for var in (m, k, *batch)):
        return None
    address = b.indices[0]
    is_even = known_equal(address.stride(k), 1) and type(address.stride(n)) is int
    is_small = m.extent <= _GEMV_MOST_M and k.extent >= _GEMV_LEAST_K and volume(batch) == 1
    return Gemv(b) if is_even and is_small else None


def _as_indirect(kernel: Matmul) -> Indirect | None:
    *batch, row, column = kernel.variables
    a, b = map(unwidened, kernel.factors())
    if not (_is_plain_load(a) and _is_plain_load(b)):
        return None

    def joined(side: Var, own: Scalar, other: Scalar) -> tuple[Var, ...]:
        return *[var for var in batch if var in own.vars - other.vars and var.extent > 1][-1:], side

    m = joined(row, a, b)
    n = joined(column, b, a)
    k = kernel.product.bound
    rest = tuple(var for var in batch if var not in m + n)
    first = _operand(a, rest, m, k)
    second = _operand(b, rest, n, k)
    return Indirect(kernel.product.dtype, rest, m, n, k, first, second) if first and second else None


def _operand(read: Scalar, *groups: Sequence[Var]) -> Matrix | None:
    source, (address,) = read.detail
    parts = [Index.of(term for term in address.terms if term[0].vars.issubset(group)) for group in groups]
    if address.data() or sum(len(part.terms) for part in parts) != len(address.terms):
        return None
    return Matrix(source, read.dtype, parts[0] + address.constant, *parts[1:])
