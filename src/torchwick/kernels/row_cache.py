"""Keeps a costly value of a row's reduction in scratch memory, where the pass after it would compute it again."""

from __future__ import annotations

import dataclasses

from torchwick.ir.index import Var
from torchwick.ir.scalar import Scalar
from torchwick.ir.sizes import known_equal
from torchwick.kernels import costs
from torchwick.kernels.emitter import Emitter, cell
from torchwick.schedule.binding import rewrite
from torchwick.schedule.kernels import Loops

_COSTLY = 16  # scalar expressions


def with_row_kept(emitter: Emitter, kernel: Loops, along: Var) -> Loops:
    """`along` is the innermost loop."""
    outside = list(costs.shallow([kernel.value]))
    outer = frozenset(kernel.variables) - {along}
    for reduction in outside:
        if reduction.op != "reduce" or reduction.vars != outer or len(reduction.bound) != 1:
            continue
        (step,) = reduction.bound
        if not known_equal(step.extent, along.extent):
            continue
        # Largest first, as a part comes before what it is made of.
        parts = (part for part in costs.shallow(reduction.args) if step in part.vars and _size(part) >= _COSTLY)
        kept = next((part for part in parts if _renamed(part, step, along) in outside), None)
        if kept is not None and _is_needed_with(twin := _renamed(kept, step, along), reduction, kernel):
            row = emitter.scratch(along.extent, kept.dtype)
            changes = {twin: cell(row, along.index, kept.dtype)}
            changes[kept] = Scalar("stored", kept.dtype, (kept, cell(row, step.index, kept.dtype)), None)
            return dataclasses.replace(kernel, value=_replaced(kernel.value, changes, {}))
    return kernel


def _size(expression: Scalar) -> int:
    return sum(1 for part in costs.shallow([expression]) if part.vars == expression.vars)


def _is_needed_with(twin: Scalar, reduction: Scalar, kernel: Loops) -> bool:
    """The reduction must still be there once the twin is gone, as it is what fills the row."""
    return reduction in kernel.value.walk({twin})


def _renamed(expression: Scalar, old: Var, new: Var) -> Scalar:
    return rewrite(Loops((), expression, expression), lambda part: part, {old: new.index}).value


def _replaced(expression: Scalar, changes: dict[Scalar, Scalar], done: dict[Scalar, Scalar]) -> Scalar:
    if expression not in changes and expression not in done:
        done[expression] = expression.rebuilt(lambda arg: _replaced(arg, changes, done), lambda index: index)
    return changes[expression] if expression in changes else done[expression]
