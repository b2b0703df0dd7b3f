"""Whether a write to one tensor would show in another."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy
import torch

from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects.plain import snapshot
from torchwick.host import torch_private
from torchwick.ir.types import TensorType

_MOST_WORK: Any = 10_000  # NumPy's measure. The exact answer can take exponential time.


def overlapping(tensors: Sequence[torch.Tensor], written: Collection[int]) -> tuple[int, int] | None:
    """The positions of a written tensor and of another that shares an element with it."""
    with torch_private.functions_disabled():
        spans = {n: _span(tensor) for n, tensor in enumerate(tensors) if _has_memory(tensor)}
        for target in spans.keys() & written:
            for other, (start, stop) in spans.items():
                is_near = other != target and start < spans[target][1] and spans[target][0] < stop
                if is_near and _share_an_element(tensors[target], tensors[other]):
                    return target, other
    return None


@handles(overlapping)
def _under_capture(vm: Any, fakes: Sequence[Any], written: Collection[int]) -> tuple[int, int] | None:
    """The callers are only told of tensors that are one object, or views that the captured code took."""
    fakes, written = snapshot(vm, (fakes, written), lambda leaf: leaf)
    pairs = ((target, other) for target in written for other in range(len(fakes)) if other != target)
    for target, other in pairs:
        if vm.heap.identical(fakes[target], fakes[other]) or fakes[target].memory is fakes[other].memory:
            return target, other
    return None


def _has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch_private.is_wrapped(tensor)
    return is_plain and tensor.layout is torch.strided and not tensor.is_meta and tensor.numel() > 0


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = torch_private.read_only_address(tensor)
    return start, start + TensorType.of(tensor).span * tensor.itemsize


def _share_an_element(first: torch.Tensor, second: torch.Tensor) -> bool:
    try:
        return bool(numpy.shares_memory(_Addresses(first), _Addresses(second), max_work=_MOST_WORK))
    except numpy.exceptions.TooHardError:
        return True


class _Addresses:
    """Tells NumPy where a tensor of any dtype lies. Nothing is read from there."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (torch_private.read_only_address(tensor), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
            "typestr": f"|V{tensor.itemsize}",
        }
