"""A transposed convolution split by phase, so that nothing is multiplied by the zeros between a stride's pixels.

Pixel `place * stride + phase` takes only some of the taps. The pixels of one phase are a convolution of their own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchwick.ir.index import combine
from torchwick.ir.scalar import Scalar, const, where, within
from torchwick.ir.types import Shape, TensorType, dense_strides
from torchwick.ops import strides
from torchwick.ops.primitives import PrimitiveOp
from torchwick.ops.table import At, Call, Kind, Operand, primitive
from torchwick.ops.windows import Setting, Window, formatted, with_margins
from torchwick.ops.winograd import correlated

Spans = Sequence[Sequence[tuple[int, int]]]  # for each dimension, the first phase and the count of each run


class _Run(NamedTuple):
    """Neighbouring phases along one dimension that read the same pixels, and so can share one convolution."""

    phase: int
    phases: int
    taps: range  # of the first phase; each further one's are the next
    start: int  # the first pixel read, from the result's place
    gap: int  # between the pixels read

    @property
    def reach(self) -> int:
        return (len(self.taps) - 1) * self.gap


def _runs(size: int, stride: int, padding: int, dilation: int) -> list[_Run]:
    """A phase that no tap reaches is in none."""
    runs: list[_Run] = []
    common = math.gcd(stride, dilation)
    for phase in range(stride):
        first = next((tap for tap in range(size) if (phase + padding - tap * dilation) % stride == 0), size)
        if taps := range(first, size, stride // common):
            start = (phase + padding - taps[-1] * dilation) // stride
            if runs and dilation == 1 and (len(runs[-1].taps), runs[-1].start) == (len(taps), start):
                runs[-1] = runs[-1]._replace(phases=runs[-1].phases + 1)
            else:
                runs.append(_Run(phase, 1, taps, start, dilation // common))
    return runs


def spread(x: torch.Tensor, weight: torch.Tensor, window: Window, groups: int, plane: Shape, last: bool) -> Any:
    """The transposed convolution of `x`, over `plane`."""
    runs = [_runs(*side) for side in zip(*window)]
    before = [max(0, *(-run.start for run in side)) for side in runs]
    # The result has at most this many more places than `x` has pixels.
    more = [(gap * (size - 1) + step - 1 - 2 * pad) // step for size, step, pad, gap in zip(*window)]
    after = [max(0, *(extra + run.start + run.reach for run in side)) for extra, side in zip(more, runs)]
    padded = with_margins(x, before, after)
    ones = [1] * len(plane)
    is_strided = max(window.stride) > 1
    parts = []
    for choice in itertools.product(*runs):
        pixels, taps = padded, weight
        for dim, (run, margin, length, step) in enumerate(zip(choice, before, plane, window.stride), 2):
            pixels = pixels.narrow(dim, margin + run.start, (length + step - 1) // step + run.reach)
            taps = taps.narrow(dim, run.taps[0], run.taps[-1] - run.taps[0] + run.phases)
            taps = taps.unfold(dim, run.phases, run.taps.step)
        places = range(2, weight.ndim)
        taps = taps.permute(0, 1, *range(weight.ndim, taps.ndim), *places).flatten(1, weight.ndim - 1)
        gaps = [run.gap for run in choice]
        parts.append(correlated(pixels, taps, None, ones, gaps, groups, True, last and not is_strided))
    spans = [[run[:2] for run in side] for side in runs]
    return interleave(parts, spans, window.stride, plane, last) if is_strided else parts[0]


def _channels(part: Any, spans: Spans) -> int:
    channels: int = part.shape[1] // math.prod(side[0][1] for side in spans)
    return channels


@PrimitiveOp
def interleave(parts: Sequence[torch.Tensor], spans: Spans, stride: Setting, plane: Shape, last: bool) -> torch.Tensor:
    """There is one part for each choice of runs. Its channels are pairs of a channel and a phase."""
    images, _, *places = parts[0].shape
    whole = parts[0].new_zeros((images, _channels(parts[0], spans), *stride, *places))
    for part, choice in zip(parts, itertools.product(*spans)):
        phases = whole
        for dim, (first, count) in enumerate(choice, 2):
            phases = phases.narrow(dim, first, count)
        phases.copy_(part.view(phases.shape))
    order = [dim for side in range(2, 2 + len(plane)) for dim in (side + len(plane), side)]
    whole = whole.permute(0, 1, *order).reshape(*whole.shape[:2], *(n * step for n, step in zip(places, stride)))
    for dim, length in enumerate(plane, 2):
        whole = whole.narrow(dim, 0, length)
    return formatted(whole, last)


@primitive(interleave, kind=Kind.GATHER)
class Interleave:
    @staticmethod
    def rule(call: Call, parts: Sequence[TensorType], spans: Spans, _: Setting, plane: Shape, last: bool) -> TensorType:
        return strides.formatted(parts[0].dtype, (parts[0].shape[0], _channels(parts[0], spans), *plane), last)

    @staticmethod
    def element(at: At, parts: Sequence[Operand], spans: Spans, stride: Setting, plane: Shape, last: bool) -> Scalar:
        image, channel, *pixel = at.point
        place = [position // step for position, step in zip(pixel, stride)]
        phase = [position % step for position, step in zip(pixel, stride)]
        result = const(0, at.type.dtype)
        for part, choice in zip(parts, itertools.product(*spans)):
            counts = [count for _, count in choice]
            # The remainder keeps the pixels of other runs inside this part, so that it is read without a mask.
            own = [(position - first) % count for position, (first, count) in zip(phase, choice)]
            weights = dense_strides([1, *counts])
            value = part[image, combine([channel, *own], weights), *place]
            if stride[-1] == counts[-1] == 2:  # two runs of memory instead of one gather
                even, odd = (part[image, combine([channel, *own[:-1]], weights, turn), *place] for turn in range(2))
                value = where(within(phase[-1], 1), even, odd)
            for position, (first, count), step in zip(phase, choice, stride):
                value = value if count == step else where(within(position - first, count), value, result)
            result = value
        return result
