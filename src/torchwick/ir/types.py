"""What is known about a tensor without its data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

Size = int
Shape = tuple[Size, ...]

CPU = torch.device("cpu")

_SHORT_NAMES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the dimensions from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


class TensorType(NamedTuple):
    """The strides are always eager's, whatever layout a back end picks. A graph input's offset counts as zero."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size = 0
    device: torch.device = CPU
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor, offset: Size = 0) -> TensorType:
        shape, strides = tuple(tensor.shape), tensor.stride()
        return TensorType(tensor.dtype, shape, strides, offset, tensor.device, tensor.is_conj(), tensor.is_neg())

    @staticmethod
    def dense(dtype: torch.dtype, shape: Sequence[Size], order: Sequence[int] | None = None) -> TensorType:
        return TensorType(dtype, tuple(shape), dense_strides(shape, order))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def span(self) -> Size:
        """The number of memory cells from the first element to the last."""
        if self.numel == 0:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def order(self) -> list[int]:
        """The dimensions, from the largest stride to the smallest."""
        return sorted(range(self.ndim), key=lambda dim: -self.strides[dim])

    def is_laid_out(self, order: Sequence[int]) -> bool:
        wanted = dense_strides(self.shape, order)
        return all(size == 1 or have == want for size, have, want in zip(self.shape, self.strides, wanted))

    @property
    def is_contiguous(self) -> bool:
        return self.numel == 0 or self.is_laid_out(range(self.ndim))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span exactly, in any order."""
        return self.numel == 0 or self.is_laid_out(self.order)

    @property
    def may_overlap(self) -> bool:
        """False when each dimension steps over all the faster ones, so that no two elements share a cell."""
        reach = 1
        for dim in reversed(self.order):
            if self.shape[dim] > 1 and self.strides[dim] < reach:
                return self.numel > 0
            reach += (self.shape[dim] - 1) * self.strides[dim]
        return False

    def viewed(self, shape: Sequence[Size], strides: Sequence[Size], shift: Size = 0) -> TensorType:
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=self.offset + shift)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        name = next((name.replace(long, short, 1) for long, short in _SHORT_NAMES.items() if long in name), name)
        text = f"{name}[{','.join(map(str, self.shape))}]"
        if not self.is_contiguous:
            text += f"{{{','.join(map(str, self.strides))}}}"
        return text if self.device == CPU else f"{text}@{self.device}"
