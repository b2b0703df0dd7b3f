"""What is known about a tensor without its data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torchwick.ir.symbolic import Scope, apply, example_of, is_same

Size = int  # or a `Symbolic`, which acts as one
Shape = tuple[Size, ...]

CPU = torch.device("cpu")

_SHORT_NAMES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the dimensions from the slowest to the fastest."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= (shape[dim] or 1) if type(shape[dim]) is int else apply("max", shape[dim], 1)
    return tuple(strides)


def channels_last(ndim: int) -> list[int]:
    return [0, *range(2, ndim), 1]


class TensorType(NamedTuple):
    """The strides are always eager's, whatever layout a back end picks. A graph input's offset counts as zero."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size = 0
    device: torch.device = CPU
    conj: bool = False
    neg: bool = False
    layout: torch.layout = torch.strided  # any other has strides of zero

    @staticmethod
    def of(tensor: torch.Tensor, offset: Size = 0) -> TensorType:
        """Of a real tensor."""
        shape = tuple(tensor.shape)
        layout = tensor.layout
        strides = tensor.stride() if layout is torch.strided else (0,) * len(shape)
        return TensorType(
            tensor.dtype, shape, strides, offset, tensor.device, tensor.is_conj(), tensor.is_neg(), layout
        )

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

    def dense_strides_for(self, shape: Sequence[Size]) -> Shape:
        """Of a dense tensor that is laid out like this one. Some ops choose a format by the stride of a size of 1."""
        order = sorted(range(self.ndim), key=lambda dim: (-self.strides[dim], self.shape[dim] == 1))
        if self.numel and dense_strides(self.shape, order) == self.strides:
            return dense_strides(shape, order)
        return dense_strides(shape, None if self.is_contiguous else self.order)

    def is_laid_out(self, order: Sequence[int]) -> bool:
        return self.has_strides(dense_strides(self.shape, order))

    @property
    def is_contiguous(self) -> bool:
        return self.numel == 0 or self.is_laid_out(range(self.ndim))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span exactly, in any order."""
        return self.numel == 0 or self.is_laid_out(self.order)

    @property
    def is_dense_channels_last(self) -> bool:
        return self.ndim in (4, 5) and self.is_laid_out(channels_last(self.ndim))

    @property
    def looks_channels_last(self) -> bool:
        """Eager's guess at a tensor's memory format, which tolerates gaps and prefers contiguous when in doubt."""
        if self.ndim not in (4, 5) or self.numel == 0 or self.strides[1] == 0:
            return False
        reach = 0
        for dim in reversed(channels_last(self.ndim)):
            if self.strides[dim] < reach or (dim == 0 and reach == self.strides[1]):
                return False
            reach = self.strides[dim] * self.shape[dim]
        return True

    def has_strides(self, strides: Sequence[Size]) -> bool:
        """Only the strides that lead to another element count.

        One mismatch settles it, so it is looked for first. Two strides that agree by chance must leave no guard.
        """
        unsure = [dim for dim in zip(self.shape, self.strides, strides) if not is_same(dim[1], dim[2])]
        if any(apply("ne", have, want) is True and apply("ne", size, 1) is True for size, have, want in unsure):
            return False
        unsure.sort(key=lambda dim: example_of(dim[0]) == 1 or example_of(dim[1]) == example_of(dim[2]))
        return all(size == 1 or have == want for size, have, want in unsure)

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

    @property
    def is_symbolic(self) -> bool:
        return not all(type(number) is int for number in (*self.shape, *self.strides, self.offset))

    def contiguous(self) -> TensorType:
        return TensorType.dense(self.dtype, self.shape)._replace(device=self.device)

    def with_symbols(self, scope: Scope) -> TensorType:
        """For an input. Sizes of 0 and 1 stay as they are, since nearly every op treats them specially."""

        def vary(number: Size) -> Size:
            return number if number < 2 else scope.symbol(number, low=2)

        shape = tuple(map(vary, self.shape))
        strides = self.dense_strides_for(shape) if self.is_dense else tuple(map(vary, self.strides))
        return self._replace(shape=shape, strides=strides)

    def map_sizes(self, change: Callable[[Size], Size]) -> TensorType:
        shape, strides = tuple(map(change, self.shape)), tuple(map(change, self.strides))
        return self._replace(shape=shape, strides=strides, offset=change(self.offset))

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        name = next((name.replace(long, short, 1) for long, short in _SHORT_NAMES.items() if long in name), name)
        text = f"{name}[{','.join(map(str, self.shape))}]"
        if self.layout is not torch.strided:
            text += f"{{{str(self.layout).removeprefix('torch.')}}}"
        elif not self.map_sizes(example_of).is_contiguous:  # printing must leave no guard
            text += f"{{{','.join(map(str, self.strides))}}}"
        return text if self.device == CPU else f"{text}@{self.device}"
