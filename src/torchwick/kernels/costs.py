"""Picks the loop to vectorise and the order of the loops, from how each one moves through memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from torchwick.ir.index import Var, volume
from torchwick.ir.scalar import Scalar
from torchwick.ir.sizes import typical
from torchwick.kernels import spans

# Costs in units of one vector instruction.
_GATHERED_ELEMENT = 4.0
_SCATTERED_ELEMENT = 8.0
_TRANSPOSED_ELEMENT = 0.8
_HORIZONTAL_FOLD = 12.0
_SPAN = 4.0


def shallow(expressions: Sequence[Scalar]) -> Iterator[Scalar]:
    """The subexpressions that are outside any reduction's body, each once."""
    seen: set[Scalar] = set()
    pending = list(expressions)
    while pending:
        scalar = pending.pop()
        if scalar not in seen:
            seen.add(scalar)
            yield scalar
            if not scalar.bound:
                pending += [*scalar.args, *(data for index in scalar.indices for data in index.data())]


def evaluation_cost(expressions: Sequence[Scalar], passes: int, along: Var | None, lanes: int) -> float:
    length = 1 if along is None else typical(along.extent)
    per_op = passes if along is None else passes / length * math.ceil(length / lanes)
    total = 0.0
    for scalar in shallow(expressions):
        total += per_op
        if scalar.bound:
            count, depth = typical(volume(scalar.vars)), typical(volume(scalar.bound))
            options = [along] if along in scalar.vars else scalar.bound
            total += min(evaluation_cost(scalar.args, count * depth, var, lanes) for var in options)
            total += 0 if along in scalar.vars else count * _HORIZONTAL_FOLD
        elif scalar.op == "load" and along is not None and scalar.indices[0].stride(along) not in (0, 1):
            is_span = spans.lane_offsets(scalar.indices[0], along, lanes)
            total += per_op * (_SPAN if is_span else min(lanes, length) * _GATHERED_ELEMENT)
    return total


def store_cost(place: Scalar, value: Scalar, passes: int, along: Var | None, transposed: bool) -> float:
    if along is None:
        return passes
    if place.indices[0].stride(along) == (len(value.args) if value.op == "tuple" else 1):
        return 0
    return passes * (_TRANSPOSED_ELEMENT if transposed else _SCATTERED_ELEMENT)


def by_locality(variables: Sequence[Var], expressions: Sequence[Scalar]) -> list[Var]:
    """Outermost first, in the order in which the largest access lies in memory. A tie goes to the first access."""
    reads = [scalar for expression in expressions for scalar in expression.walk() if scalar.op == "load"]
    if not reads:
        return list(variables)
    address = max(reads, key=lambda read: typical(volume(read.indices[0].vars))).indices[0]

    def distance(var: Var) -> int:
        return max((typical(factor) for atom, factor in address.terms if var in atom.vars), default=0)

    return sorted(variables, key=distance, reverse=True)
