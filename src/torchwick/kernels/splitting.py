"""Index-set splitting: cuts a loop where a test of its variable changes, as at the edge of padding or a `cat`.

Each piece then needs no mask for that test, and computes only its own side of it.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

from torchwick.ir.index import ZERO, Index, Var
from torchwick.ir.scalar import Scalar, both, nonneg, where
from torchwick.schedule.binding import rewrite
from torchwick.schedule.kernels import Loops

MOST_SCALARS = 256  # in all the pieces of a kernel, as each is compiled


class Piece(NamedTuple):
    start: int
    var: Var  # counts from there
    kernel: Loops
    budget: int = 0  # its share of the scalars, for the pieces of its inner loops


def pieces_of(kernel: Loops, var: Var, budget: int) -> list[Piece]:
    whole = [Piece(0, var, kernel, budget)]
    scalars = list(kernel.walk()) if budget and type(var.extent) is int else []
    tests = (scalar.detail for scalar in scalars if scalar.op == "nonneg" and scalar.vars == {var})
    cuts = sorted({_cut(test, var) for test in tests} - {0})
    if not cuts or len(scalars) > budget or any(scalar.bound or scalar.op == "stored" for scalar in scalars):
        return whole
    pieces = [_piece(kernel, var, start, stop) for start, stop in itertools.pairwise([0, *cuts, var.extent])]
    sizes = [len(list(piece.kernel.walk())) for piece in pieces]
    if sum(sizes) > budget:
        return whole
    return [piece._replace(budget=size * budget // sum(sizes)) for piece, size in zip(pieces, sizes)]


def _cut(index: Index, var: Var) -> int:
    """The first step at which its sign differs from the one before, or 0."""
    step, first = index.stride(var), index.constant
    if type(step) is not int or type(first) is not int or index != ZERO + first + var.index * step:
        return 0
    cut = -(first // step) if step > 0 else first // -step + 1
    return cut if 0 < cut < var.extent else 0


def _piece(kernel: Loops, var: Var, start: int, stop: int) -> Piece:
    own = Var(var.text, stop - start)
    rewritten = rewrite(kernel, _settled, {var: own.index + start})
    variables = tuple(own if each is var else each for each in kernel.variables)
    return Piece(start, own, Loops(variables, rewritten.place, rewritten.value))


def _settled(scalar: Scalar) -> Scalar:
    if scalar.op == "nonneg":
        return nonneg(scalar.detail)
    if scalar.op == "and" and scalar.dtype == torch.bool:
        return both(*scalar.args)
    return where(*scalar.args) if scalar.op == "where" else scalar
