"""The geometry that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torchwick.ir.index import Index, Var
from torchwick.ir.scalar import TRUE, Scalar, both, nonneg, within
from torchwick.ir.types import Shape
from torchwick.ops.table import At, Operand, per_dimension, require

Setting = Sequence[int]


def formatted(x: torch.Tensor, last: bool) -> torch.Tensor:
    return x.clone(memory_format=torch.channels_last if last else torch.contiguous_format)


def with_margins(x: torch.Tensor, before: Setting, after: Setting, value: float = 0) -> torch.Tensor:
    """Pads the last dimensions. A negative margin crops."""
    for dim, (first, second) in enumerate(zip(before, after), x.ndim - len(before)):
        if first < 0 or second < 0:
            length = x.shape[dim] + min(first, 0) + min(second, 0)
            require(length > 0)
            x = x.narrow(dim, max(-first, 0), length)
    margins = [max(margin, 0) for pair in zip(before[::-1], after[::-1]) for margin in pair]
    return torch.constant_pad_nd(x, margins, value) if any(margins) else x


class Cover(NamedTuple):
    """Variables over the windows that may hold a pixel. `holds` says whether the one at `place` does, at `tap`."""

    variables: list[Var]
    place: list[Index]
    tap: list[Index]
    holds: Scalar


class Window(NamedTuple):
    """A window that slides over the last dimensions of a tensor."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @staticmethod
    def of(rank: int, *settings: Setting) -> Window:
        window = Window(*(per_dimension(setting, rank) for setting in settings))
        require(min(window.size + window.stride + window.dilation) > 0 and min(window.padding) >= 0)
        return window

    def positions(self, shape: Shape, ceil_mode: bool = False) -> Shape:
        """How many places the window takes along each dimension."""
        counts = []
        for length, size, stride, padding, dilation in zip(shape[-len(self.size) :], *self):
            room = length + 2 * padding - dilation * (size - 1) - 1
            require(room >= 0)
            count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
            # A window that rounding up added must still start inside the input.
            counts.append(count - int(ceil_mode and (count - 1) * stride >= length + padding))
        return tuple(counts)

    def idle_taps(self, shape: Shape) -> Iterator[tuple[int, int]]:
        """For each dimension, how many taps at either end of the window meet nothing but padding, wherever it is."""
        for length, count, size, stride, padding, dilation in zip(
            shape[-len(self.size) :], self.positions(shape), *self
        ):
            if type(length) is not int:
                yield 0, 0
                continue
            first = max(0, padding - (count - 1) * stride) // dilation
            last = min(max(0, size - 1 - (padding + length - 1) // dilation), padding // dilation)
            yield (first, last) if first + last < size else (0, 0)

    def sweep(self, at: At, x: Operand) -> tuple[list[Var], list[Index], Scalar]:
        """Variables over the window at `at`, the input pixel that they pick, and whether it is inside `x`."""
        rank = len(self.size)
        taps = [at.new_var(size) for size in self.size]
        pixel = []
        inside = TRUE
        for tap, place, length, _, stride, padding, dilation in zip(taps, at.point[-rank:], x.shape[-rank:], *self):
            pixel.append(place * stride + tap.index * dilation - padding)
            inside = both(inside, within(pixel[-1], length))
        return taps, pixel, inside

    def cover(self, at: At, places: Shape) -> Cover:
        """The reverse of `sweep`, which lets a gradient be gathered instead of scattered."""
        variables = []
        place = []
        tap = []
        holds = TRUE
        for pixel, count, size, stride, padding, dilation in zip(at.point[-len(self.size) :], places, *self):
            variables.append(at.new_var((size + stride - 1) // stride if dilation == 1 else size))
            turn = variables[-1].index
            position = pixel + padding
            if dilation == 1:
                place.append(position // stride - turn)
                tap.append(position % stride + turn * stride)
                holds = both(holds, nonneg(size - 1 - tap[-1]) if size % stride else TRUE)
            else:
                place.append((position - turn * dilation) // stride)
                tap.append(turn)
                holds = both(holds, nonneg(place[-1] * stride + turn * dilation - position))
            holds = both(holds, within(place[-1], count))
        return Cover(variables, place, tap, holds)
