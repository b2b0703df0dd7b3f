"""What two paths through a program must have in common before one node can stand for both."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import BranchMismatch, calling_location, describe
from torchwick.ir.structure import Structure, flatten, is_same_constant
from torchwick.ir.symint import from_torch, type_of
from torchwick.ir.types import TensorType
from torchwick.ops.movement import copied_as


@dataclass
class Side:
    """A nested result, taken apart."""

    description: str
    leaves: list[Any]
    structure: Structure

    @staticmethod
    def of(description: str, result: Any) -> Side:
        return Side(description, *flatten(result))

    @staticmethod
    def returned_by(function: Any, result: Any) -> Side:
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        line = f" (line {code.co_firstlineno})" if code else ""
        return Side.of(f"{getattr(function, '__name__', type(function).__name__)}{line} returns", result)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def types(self) -> list[TensorType]:
        return list(map(type_of, self.tensors))

    def rebuilt(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return self.structure.rebuilt(leaves)

    def with_shapes(self, types: Mapping[int, TensorType]) -> Side:
        """With new fakes at these places among its tensors, which only serve to be compared."""
        tensors = [
            FakeTensor.of_type(type_of(x)._replace(shape=types[n].shape).contiguous()) if n in types else x
            for n, x in enumerate(self.tensors)
        ]
        return Side.of(self.description, self.rebuilt(tensors)) if types else self

    def __str__(self) -> str:
        return f"{self.description} {self.rebuilt([_Text(type) for type in self.types])!r}"


class _Text:
    def __init__(self, subject: object) -> None:
        self._text = str(subject)

    def __repr__(self) -> str:
        return self._text


def require_agreement(cause: str, first: Side, second: Side) -> None:
    remedy: str | None = "Return the same structure from both."
    if first.structure == second.structure:
        remedy = next(filter(None, map(_disagreement, first.leaves, second.leaves)), None)
    if remedy:
        raise BranchMismatch(describe(cause, calling_location(), f"{first}\n  {second}\n  {remedy}"))


def _disagreement(first: Any, second: Any) -> str | None:
    """What to do about it, if there is one."""
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        agree = is_same_constant(from_torch(first), from_torch(second))
        return None if agree else "Only tensors may differ. Make it one with torch.tensor."
    one, other = type_of(first), type_of(second)
    if one.dtype != other.dtype:
        return f"The dtypes are {one.dtype} and {other.dtype}. Convert one side, for example with .to(dtype)."
    if one.device != other.device:
        return f"The devices are {one.device} and {other.device}. Move one side with .to(device)."
    if one.layout != other.layout:
        return f"The layouts are {one.layout} and {other.layout}. Convert one side, for example with .to_dense()."
    return (
        None if one.shape == other.shape else f"The shapes are {one.shape} and {other.shape}. Pad or reshape one side."
    )


def is_laid_out_as(have: TensorType, want: TensorType) -> bool:
    return have.has_strides(want.strides) and (have.conj, have.neg) == (want.conj, want.neg)


def restrided(tensors: Sequence[torch.Tensor], types: Sequence[TensorType]) -> list[torch.Tensor]:
    """Copies each tensor that is not laid out as its type says."""
    return [x if is_laid_out_as(type_of(x), type) else copied_as(x, type) for x, type in zip(tensors, types)]
