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
from torchwick.frontend.objects import numbers, tensors
from torchwick.frontend.values import MISSING, is_atom
from torchwick.ir.structure import is_same_constant
from torchwick.ir.symbolic import example_of
from torchwick.ir.symint import for_torch, from_torch
from torchwick.ops.table import aten

TANGLED = ("forbidden", "a loop on a tensor has more than one way out")
_YIELDS = ("forbidden", "a generator yields inside a branch on a tensor")
_DTYPES = {bool: torch.int64, int: torch.int64, float: torch.float64}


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


def layouts_of(parts: list[Any]) -> str:
    """These must agree too. `cond` would copy where they do not, and a copy is not what eager has."""
    types = [part.tensor_type.map_sizes(example_of) for part in parts if isinstance(part, FakeTensor)]
    return repr([[step for size, step in zip(type.shape, type.strides) if size > 1] for type in types])


def as_tensor(number: Any) -> torch.Tensor:
    return torch.full((), number, dtype=_DTYPES[numbers.kind_of(number)])


def as_number(vm: PathRunner, tensor: FakeTensor, kind: type) -> Any:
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
    return numbers.kind_of(leaf) if numbers.is_number(leaf) or type(leaf) is bool else None


def assign(frame: Frame, names: list[str], values: list[Any]) -> None:
    for name, value in zip(names, values):
        frame.locals[name] = value
        if value is MISSING:
            del frame.locals[name]


def needs_a_branch(vm: PathRunner, frame: Frame, compared: list[Any]) -> bool:
    """Whether a jump is about to depend on a number that a subgraph computes, of which nothing can be assumed."""
    dynamic = [from_torch(number) for number in compared if numbers.is_dynamic(number)]
    if all(vm.tracing.inner_symbols.isdisjoint(number.symbols) for number in dynamic):
        return False
    following = next(op for op, _ in frame.program.instructions[frame.position :] if op != "to_bool")
    return following in ("jump_if_true", "jump_if_false") and all(map(numbers.is_number, compared))


def compared_as_tensors(vm: PathRunner, name: str, left: Any, right: Any) -> Any:
    return tensors.recorded(vm, lambda: getattr(torch, name)(as_tensor(left), as_tensor(right)))
