"""Python's `min` and `max` of 0-d tensors and numbers, as in `x * min(1.0, limit / norm)`.

The result is a tensor on some calls and a number on others, so it is kept as a `Choice`. Arithmetic with a tensor turns
that into a `where`. For any other use the capture starts again, and reads the comparison's value like an `item()`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.objects import numbers, tensors
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.values import MISSING, Choice, Raised
from torchwick.ir.scalar import working_dtype
from torchwick.ops import primitives

_MOST_SIDES = 8
_ARITHMETIC = ("add", "sub", "mul", "truediv")
_OPERATORS = ("add", "sub", "mul", "div", "multiply", "divide", "true_divide")


def _demand_winner(vm: ObjectSpace) -> NoReturn:
    vm.plan.findings.needs_winners = True
    raise Retry


def _holds_one_value(value: Any) -> bool:
    return type(value) is FakeTensor and value.numel() == 1 and not value.memory.is_literal


def _sides(value: Any) -> Iterator[Any]:
    if type(value) is Choice:
        yield from _sides(value.if_true)
        yield from _sides(value.if_false)
    else:
        yield value


def _on_each_side(vm: ObjectSpace, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if len([*_sides(left)]) * len([*_sides(right)]) > _MOST_SIDES:
        _demand_winner(vm)
    if type(left) is Choice:
        sides = [_on_each_side(vm, function, side, right) for side in (left.if_true, left.if_false)]
        return Choice(left.test, sides[0], sides[1], left.demand)
    if type(right) is Choice:
        sides = [_on_each_side(vm, function, left, side) for side in (right.if_true, right.if_false)]
        return Choice(right.test, sides[0], sides[1], right.demand)
    return function(left, right)


def better(vm: ObjectSpace, smallest: bool, best: Any, item: Any) -> Any:
    """One step of `min` or `max`. MISSING unless it mixes numbers with tensors."""
    sides = [*_sides(best), *_sides(item)]
    if not all(numbers.is_number(side) or _holds_one_value(side) for side in sides):
        return MISSING
    if len(set(map(numbers.is_number, sides))) == 1 and Choice not in (type(best), type(item)):
        return MISSING
    return _on_each_side(vm, functools.partial(_choose, vm, smallest), best, item)


def _choose(vm: ObjectSpace, smallest: bool, best: Any, item: Any) -> Any:
    wins = vm.call(operator.lt if smallest else operator.gt, item, best)
    if type(wins) is not FakeTensor:
        return item if wins else best
    # A `where` would send zeros to the side that lost, where eager sends no gradient. Those can turn into NaN.
    is_tracked = primitives.needs_autograd([best, item])
    if is_tracked or wins.ndim or vm.plan.findings.needs_winners:
        return item if tensors.recorded(vm, wins.item) else best
    return Choice(wins, item, best, functools.partial(_demand_winner, vm))


def operate(vm: ObjectSpace, name: str, left: Any, right: Any, in_place: bool) -> Any:
    """For an operator with a choice among its operands."""
    _require_no_bools(left, right)
    function = getattr(operator, f"__{'i' * in_place}{name}__")
    if name not in _ARITHMETIC or (in_place and type(left) is Choice):  # which may write to a side
        _demand_winner(vm)
    if FakeTensor in (type(left), type(right)):
        return vm.call(function, *_merged_pair(vm, left, right))
    if not all(type(operand) is Choice or numbers.is_number(operand) for operand in (left, right)):
        _demand_winner(vm)
    try:
        return _on_each_side(vm, functools.partial(vm.call, getattr(operator, name)), left, right)
    except Raised:  # perhaps only on the side that loses
        _demand_winner(vm)


def as_operands(vm: ObjectSpace, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For PyTorch's arithmetic functions, such as `x.mul_(scale)`."""
    is_mixed = len(args) == 2 and type(args[0]) is FakeTensor and type(args[1]) is Choice
    return _merged_pair(vm, *args) if is_mixed and name.removesuffix("_") in _OPERATORS else args


def _require_no_bools(*operands: Any) -> None:
    """Those are choices too. See `truths`."""
    for operand in operands:
        if type(operand) is Choice and operand.if_true is True:
            operand.demand()


def _merged_pair(vm: ObjectSpace, left: Any, right: Any) -> tuple[Any, Any]:
    _require_no_bools(left, right)
    return (_merged(vm, left, right), right) if type(left) is Choice else (left, _merged(vm, right, left))


def _merged(vm: ObjectSpace, choice: Choice, other: FakeTensor) -> Any:
    """One tensor that gives the same dtype and value with `other` as each side would."""
    samples = [side if type(side) is FakeTensor else numbers.kind_of(side)() for side in _sides(choice)]
    dtypes = {torch.result_type(other, sample) for sample in samples}
    dtype = dtypes.pop()
    held = working_dtype(dtype)
    # Alone, a 0-d operand would decide the result's precision. And a number is not rounded to a narrow integer.
    fits = held == dtype or (other.ndim and other.dtype == dtype)
    if dtypes or not fits or not (dtype.is_floating_point or dtype == torch.int64):
        _demand_winner(vm)

    def merge(side: Any) -> Any:
        if type(side) is Choice:
            return torch.where(side.test, merge(side.if_true), merge(side.if_false))
        if type(side) is FakeTensor:
            return side.to(held)
        exact = torch.float64 if numbers.kind_of(side) is float else torch.int64
        return torch.full((), side, dtype=exact, device=choice.test.device).to(held)

    return tensors.recorded(vm, merge, choice)
