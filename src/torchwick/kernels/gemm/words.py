"""A bfloat16 operand as one of 32-bit words, which each hold two steps of K.

Packing, tiles and strides then count in words, and only the microkernel's instruction knows what is in them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchwick.ir.index import ZERO, Index, Var
from torchwick.ir.scalar import TRUE, Scalar, both, load, nonneg, where
from torchwick.ir.sizes import is_multiple, known_equal
from torchwick.kernels.gemm.microkernels import WORD, Microkernel
from torchwick.schedule.binding import rewriter


class Factor(NamedTuple):
    """An operand as a microkernel takes it, and the variables that its K runs over."""

    value: Scalar
    k: Sequence[Var]


def exact_forms(factor: Scalar) -> dict[torch.dtype, Scalar]:
    """An operand in its own dtype, and in the one that it is widened from."""
    is_widened = factor.op == "cast" and factor.args[0].dtype.itemsize < factor.dtype.itemsize
    return {form.dtype: form for form in (factor, *(factor.args if is_widened else ()))}


def factor_for(micro: Microkernel, value: Scalar, k_vars: Sequence[Var]) -> Factor:
    """For words there must be one variable. A wider value is rounded."""
    if micro.k_group == 1:
        return Factor(value, k_vars)
    (var,) = k_vars
    narrow = exact_forms(value).get(torch.bfloat16, value.to(torch.bfloat16))
    in_place = words_in_place(narrow, var)
    return Factor(joined(*halves(narrow, var)) if in_place is None else in_place, [over_pairs(var)])


def over_pairs(var: Var) -> Var:
    return Var(f"{var.text}_pair", (var.extent + 1) // 2)


def words_in_place(value: Scalar, var: Var) -> Scalar | None:
    """The load of its words, if they are that in memory."""
    if value.op != "load" or value.args[0] is not TRUE or not is_multiple(var.extent, 2):
        return None
    source, (address,) = value.detail
    if not known_equal(address.stride(var), 1) or address.data() or not is_even(address.substitute({var: ZERO})):
        return None
    return load(source, (address.substitute({var: over_pairs(var).index * 2}) // 2,), WORD)


def is_even(address: Index) -> bool:
    return all(is_multiple(number, 2) for number in (address.constant, *(factor for _, factor in address.terms)))


def halves(value: Scalar, var: Var) -> tuple[Scalar, Scalar]:
    """At the two steps of a pair. Past the end of an odd K it is zero, and reads nothing."""
    first = over_pairs(var).index * 2
    exists = TRUE if is_multiple(var.extent, 2) else nonneg(var.extent - 2 - first)

    def guarded(part: Scalar) -> Scalar:
        is_exposed = part.op == "load" and over_pairs(var) in part.vars
        return load(part.detail[0], part.indices, part.dtype, both(part.args[0], exists)) if is_exposed else part

    low = rewriter(lambda part: part, {var: first})(value)
    return low, where(exists, rewriter(guarded, {var: first + 1})(value), 0)


def joined(low: Scalar, high: Scalar) -> Scalar:
    """Of two numbers that bfloat16 holds exactly."""
    low_bits, high_bits = (half.to(torch.float32).bits_as(torch.int32) for half in (low, high))
    return ((low_bits >> 16) & 0xFFFF | high_bits).bits_as(WORD)
