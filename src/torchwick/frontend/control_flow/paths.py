"""What branches and loops on a tensor share: running one path on a copy of the frame, and carrying numbers."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.frontend.bytecode.decoder import Bytecode
from torchwick.frontend.bytecode.flow import Flow, flow_of
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.objects import numbers, tensors, truths
from torchwick.frontend.values import MISSING, is_atom
from torchwick.ir.structure import is_same_constant
from torchwick.ir.symbolic import example_of
from torchwick.ir.symint import for_torch, from_torch
from torchwick.ir.types import TensorType
from torchwick.ops.table import aten

TANGLED = ("forbidden", "a loop on a tensor has more than one way out")
_YIELDS = ("forbidden", "a generator yields inside a branch on a tensor")


def flow_in(frame: Frame) -> Flow:
    return frame.flow or flow_of(frame.code)


def patched(program: Bytecode, patches: dict[Any, Any]) -> Bytecode:
    steps = [_YIELDS if step[0] == "suspend" else step for step in program.instructions]
    return dataclasses.replace(program, instructions=[patches.get(place, step) for place, step in enumerate(steps)])


def run_path(vm: PathRunner, frame: Frame, variables: dict[str, Any], start: int, stack: list[Any]) -> Frame:
    """The copy ends with its result, or None, on top of its stack."""
    path = dataclasses.replace(frame, locals=dict(variables), stack=list(stack), position=start)
    path.is_resumable = False
    path.generator = None
    result = vm.run(path)
    path.stack.append(result)
    return path


def live_variables(frame: Frame) -> dict[str, Any]:
    live = flow_in(frame).live(frame.position - 1)
    return {name: frame.locals[name] for name in sorted(live) if name in frame.locals}


class NonTensor:
    """Something other than a tensor that a path ends with. Both must end with the same."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        mine, theirs = from_torch(self.value), from_torch(other.value)
        return mine is theirs or (is_atom(mine) and is_same_constant(mine, theirs))


def layouts_of(vm: PathRunner, parts: list[Any]) -> str:
    """These must agree too. `cond` would copy where they do not, and a copy is not what eager has."""
    return repr([_layout(vm, part.tensor_type) for part in parts if isinstance(part, FakeTensor)])


def _layout(vm: PathRunner, type: TensorType) -> Any:
    if type.is_contiguous:
        return True
    if vm.tracing.has_grown(type):  # its example means nothing
        return type.order
    example = type.map_sizes(example_of)
    return [step for size, step in zip(example.shape, example.strides) if size > 1]


def is_whole(vm: PathRunner, part: Any, existing: set[int]) -> bool:
    """Whatever could be told from a copy of itself is not taken apart."""
    is_known = id(part) in existing or vm.heap.tracked(part) is not None
    return not isinstance(part, tuple) and (is_known or numbers.is_dynamic(part) or truths.is_truth(part))


def as_tensor(number: Any) -> torch.Tensor:
    return number.test.long() if truths.is_truth(number) else numbers.as_tensor(number)


def as_number(vm: PathRunner, tensor: FakeTensor, kind: type) -> Any:
    if kind is bool and truths.can_wait(vm):
        return truths.truth_of(vm, tensor)
    tracing = vm.dispatcher.route.tracing
    assert tracing is not None
    if tracing is vm.tracing:
        number = tensors.recorded(vm, tensor.item)
    else:
        symbol = vm.tracing.scope.symbol(1.0 if kind is float else 1)
        vm.tracing.inner_symbols.add(symbol)
        tracing.record(aten._local_scalar_dense.default, (tensor,), symbol)
        number = for_torch(symbol)
    return numbers.operate("ne", number, 0) if kind is bool else number


def number_kind(leaf: Any) -> type | None:
    if type(leaf) is bool or truths.is_truth(leaf):
        return bool
    return numbers.kind_of(leaf) if numbers.is_number(leaf) else None


def assign(frame: Frame, names: list[str], values: list[Any]) -> None:
    for name, value in zip(names, values):
        frame.locals[name] = value
        if value is MISSING:
            del frame.locals[name]
