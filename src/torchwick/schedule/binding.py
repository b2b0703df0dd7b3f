"""Turns a plan into a self-contained kernel: formulas go in, positions become addresses, and buffers become slots."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torchwick.ir.graph import Value
from torchwick.ir.index import ZERO, Index, Quotient, Var
from torchwick.ir.scalar import TRUE, Scalar, both, load, where
from torchwick.ir.sizes import known_equal
from torchwick.schedule.fusion import KernelPlan
from torchwick.schedule.kernels import Kernel, Loops


class Pointer(NamedTuple):
    """A kernel's argument: a place in the buffer of a value, counted in elements."""

    value: Value
    offset: int


def rewrite(kernel: Kernel, rule: Callable[[Scalar], Scalar], values: dict[Var, Index] | None = None) -> Kernel:
    return kernel.map(rewriter(rule, values))


def rewriter(rule: Callable[[Scalar], Scalar], values: dict[Var, Index] | None = None) -> Callable[[Scalar], Scalar]:
    """Applies `rule` bottom-up to each distinct expression, after substituting variables."""
    done: dict[Scalar, Scalar] = {}

    def visit(scalar: Scalar) -> Scalar:
        if scalar not in done:
            done[scalar] = rule(scalar.rebuilt(visit, lambda index: index.substitute(values or {}, visit)))
        return done[scalar]

    return visit


def inline(plan: KernelPlan) -> Kernel:
    """Also moves the condition of each `masked` down to the loads that could otherwise leave their buffers."""
    done: dict[tuple[Scalar, Scalar], Scalar] = {}

    def visit(scalar: Scalar, mask: Scalar) -> Scalar:
        if (scalar, mask) not in done:
            done[scalar, mask] = expand(scalar, mask)
        return done[scalar, mask]

    def expand(scalar: Scalar, mask: Scalar) -> Scalar:
        if scalar.op == "masked":
            condition, then, otherwise = scalar.args
            return where(condition, visit(then, both(mask, condition)), otherwise)
        if scalar.op == "load" and mask is not TRUE and _stays_inside(scalar):
            return visit(scalar, TRUE) if not any(index.data() for index in scalar.indices) else descend(scalar, mask)
        return descend(scalar, mask)

    def descend(scalar: Scalar, mask: Scalar) -> Scalar:
        if scalar in plan.inlined:
            return visit(plan.inlined[scalar], mask)
        scalar = scalar.rebuilt(lambda arg: visit(arg, mask), lambda i: i.substitute({}, lambda v: visit(v, mask)))
        return load(scalar.detail[0], scalar.indices, scalar.dtype, mask) if scalar.op == "load" else scalar

    return plan.kernel.map(lambda expression: visit(expression, TRUE))


def _stays_inside(read: Scalar) -> bool:
    value, point = read.detail
    if len(point) == value.type.ndim > 1:
        return all(index.is_within(extent) for index, extent in zip(point, value.type.shape))
    return all(index.is_within(value.type.numel) and index.is_within(value.type.span) for index in point)


def assign_slots(kernel: Kernel) -> tuple[Kernel, list[Pointer]]:
    """The constant part of an address goes into the pointer, so that kernels on different slices are equal too."""
    pointers: dict[Value, tuple[int, Pointer]] = {}

    def rule(scalar: Scalar) -> Scalar:
        if scalar.op != "load":
            return scalar
        value, (address,) = scalar.detail
        slot, pointer = pointers.setdefault(value, (len(pointers), Pointer(value, address.constant)))
        return load(slot, (address - pointer.offset,), scalar.dtype, scalar.args[0])

    return rewrite(kernel, rule), [pointer for _, pointer in pointers.values()]


def collapse(kernel: Loops) -> Kernel:
    """Joins loops that every index walks as one, so that short inner dimensions still fill vectors."""
    scalars = list(kernel.walk())
    indices = {inner for scalar in scalars for index in scalar.indices for inner in _nested(index)}
    for group in [kernel.variables, *(scalar.bound for scalar in scalars if scalar.bound)]:
        for outer, inner in itertools.permutations(group, 2):
            if all(known_equal(_factor(index, outer), _factor(index, inner) * inner.extent) for index in indices):
                return collapse(_join(kernel, outer, inner))
    return kernel


def _nested(index: Index) -> Iterator[Index]:
    yield index
    for atom, _ in index.terms:
        if isinstance(atom, Quotient):
            yield from _nested(atom.dividend)


def _factor(index: Index, var: Var) -> int:
    return dict(index.terms).get(var, 0)


def _join(kernel: Loops, outer: Var, inner: Var) -> Loops:
    joined = Var(inner.text, outer.extent * inner.extent)

    def regroup(variables: Iterable[Var]) -> tuple[Var, ...]:
        return tuple(joined if var is inner else var for var in variables if var is not outer)

    def rule(scalar: Scalar) -> Scalar:
        if not scalar.bound:
            return scalar
        return Scalar(scalar.op, scalar.dtype, scalar.args, (scalar.detail[0], regroup(scalar.bound)))

    result = rewrite(kernel, rule, {outer: ZERO, inner: joined.index})
    return dataclasses.replace(kernel, variables=regroup(kernel.variables), **result.expressions())
