"""A bool that the graph computes, such as `bool(x.all())`. It is kept as a `Choice` between True and False.

A jump on it is a branch on its tensor. For any other use the capture starts again, and reads it like an `item()`.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import NeedsData, Unsupported
from torchwick.frontend.execution.retries import Retry
from torchwick.frontend.objects import numbers, protocols, tensors
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.values import Choice
from torchwick.ir.symint import from_torch

_FILLING = {"full": 1, "full_like": 1, "new_full": 2}  # the place of the value


def is_truth(value: Any) -> bool:
    return type(value) is Choice and value.if_true is True


def is_undecided(subject: Any) -> bool:
    return type(subject) is FakeTensor and subject.numel() == 1 and not subject.memory.is_literal


def can_wait(vm: ObjectSpace) -> bool:
    """A compiled call can have another variant for the other value. A subgraph or an exported program cannot."""
    return vm.is_in_subgraph or (vm.plan.is_exported and vm.user_location() not in vm.plan.findings.decided_truths)


def would_be_one(vm: ObjectSpace, tensor: Any) -> bool:
    """For the `item` of a tensor."""
    return is_undecided(tensor) and tensor.dtype == torch.bool and can_wait(vm)


def truth_of(vm: ObjectSpace, value: Any) -> Any:
    """What `bool` gives."""
    if is_truth(value):
        return value
    if not (is_undecided(value) and can_wait(vm)):
        return protocols.truth(vm, value)
    test = tensors.recorded(vm, lambda: value.ne(0).reshape(()))
    return Choice(
        test, True, False, _refuse if vm.is_in_subgraph else functools.partial(_decide, vm, vm.user_location())
    )


def negation_of(vm: ObjectSpace, value: Any) -> Any:
    if not is_truth(truth := truth_of(vm, value)):
        return not truth
    return Choice(tensors.recorded(vm, truth.test.logical_not), True, False, truth.demand)


def compared(vm: ObjectSpace, name: str, left: Any, right: Any) -> Any:
    """Nothing can be assumed about a number that a branch or a loop computes."""
    if not (numbers.is_number(left) and numbers.is_number(right)) or not any(_is_inner(vm, n) for n in (left, right)):
        return protocols.compare(vm, name, left, right)
    if type(settled := numbers.applied(name, left, right)) is bool:
        return settled
    test = tensors.recorded(vm, lambda: getattr(torch, name)(numbers.as_tensor(left), numbers.as_tensor(right)))
    return Choice(test, True, False, _refuse)


def _is_inner(vm: ObjectSpace, number: Any) -> bool:
    return numbers.is_dynamic(number) and not vm.tracing.inner_symbols.isdisjoint(from_torch(number).symbols)


def fills_with_one(name: str, args: tuple[Any, ...]) -> bool:
    return name in _FILLING and len(args) == _FILLING[name] + 1 and is_truth(args[-1])


def filled(vm: ObjectSpace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For `torch.full` and its kin."""
    sides = [vm.call(function, *args[:-1], side, **kwargs) for side in (True, False)]
    return tensors.recorded(vm, torch.where, args[-1].test, *sides)


def give_up(vm: ObjectSpace, truth: Choice, reason: Unsupported) -> NoReturn:
    """For a branch on it that could not be kept."""
    if truth.demand is _refuse:
        raise reason
    vm.plan.findings.refused_branch = vm.plan.findings.refused_branch or reason.without_frames()
    truth.demand()


def _decide(vm: ObjectSpace, place: Any) -> NoReturn:
    vm.plan.findings.decided_truths.add(place)
    raise Retry


def _refuse() -> NoReturn:
    raise NeedsData("a bool that a branch or a loop computes")
