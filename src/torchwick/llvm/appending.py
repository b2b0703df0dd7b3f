"""Allocates the results that `schedule.appends` has found, so that appending to a cache need not copy it.

A result that has spare room after each row has other strides than in eager. So that is done only while a module's own
loop runs, and only as long as each result takes the place of a tensor that nothing refers to any more.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchwick.host import torch_private
from torchwick.ir.types import dense_strides
from torchwick.ops.table import replaced
from torchwick.schedule.partition import LEAST_COPIED

_LEAST_BYTES = 65_536  # of a tensor. A smaller one is copied as soon as it is checked.
_WORTH_A_COMPILE = 2 * 10**9  # bytes copied. The new strides cost one more.
_MOST_REFUSALS = 4  # One proves nothing, as the garbage of a compile can hold a tensor for a while.


class _Roomy(NamedTuple):
    """Tensors of one shape, each with a storage of its own."""

    tensors: list[weakref.ref[torch.Tensor]]
    addresses: list[int]
    capacity: int
    starts: list[weakref.ref[torch.Tensor]]  # what they were made from


@dataclass
class Savings:
    """What one module's loops could have saved so far."""

    copied_bytes: int = 0
    refusals: int = 0  # steps in a row that had to be undone


@dataclass
class _Loop:
    savings: Savings
    made: list[_Roomy] = field(default_factory=list)
    latest: dict[int, _Roomy] = field(default_factory=dict)  # by the id of the first tensor. Each is extended once.
    unsettled: list[_Roomy] = field(default_factory=list)


loops: dict[int, _Loop] = {}  # by thread


@contextlib.contextmanager
def during_a_loop(savings: Savings) -> Iterator[None]:
    thread = threading.get_ident()
    if thread in loops:
        yield
        return
    loops[thread] = loop = _Loop(savings)
    try:
        yield
    finally:
        del loops[thread]
        _compact(loop.made)


def allocate(
    dim: int, shape: tuple[int, ...], dtype: torch.dtype, *starts: torch.Tensor
) -> tuple[list[torch.Tensor], int, int]:
    """The results, the size along `dim` that their strides allow, and how many of the starts' last rows to copy."""
    length = starts[0].shape[dim]
    loop = loops.get(threading.get_ident())
    if loop is None or not _pays(loop.savings, math.prod(shape) * dtype.itemsize, len(starts)):
        strides = dense_strides(shape)
        return [torch.empty_strided(shape, strides, dtype=dtype) for _ in starts], shape[dim], length
    last = loop.latest.pop(id(starts[0]), None)
    if last and shape[dim] <= last.capacity and _are_untouched(last, starts, dim):
        capacity, copied, strides = last.capacity, LEAST_COPIED, starts[0].stride()
        results = [start.as_strided(shape, strides).data for start in starts]  # a view would keep its base alive
    else:
        capacity, copied = shape[dim] * 3 // 2, length
        results = [
            torch.empty(replaced(shape, dim, capacity), dtype=dtype).narrow(dim, 0, shape[dim]).data for _ in starts
        ]
    addresses = [result.data_ptr() for result in results]
    roomy = _Roomy(list(map(weakref.ref, results)), addresses, capacity, list(map(weakref.ref, starts)))
    loop.made.append(roomy)
    loop.unsettled.append(roomy)
    return results, capacity, copied


def _pays(savings: Savings, size: int, count: int) -> bool:
    if size < _LEAST_BYTES or savings.refusals >= _MOST_REFUSALS:
        return False
    savings.copied_bytes += size * count
    return savings.copied_bytes >= _WORTH_A_COMPILE


def _are_untouched(last: _Roomy, starts: Sequence[torch.Tensor], dim: int) -> bool:
    """The starts all have one shape and the same strides, as guards have seen."""
    strides = dense_strides(replaced(starts[0].shape, dim, last.capacity))
    return (
        len(starts) == len(last.tensors)
        and starts[0].stride() == tuple(strides)
        and all(
            start is made() and start.data_ptr() == address and torch_private.has_its_storage_alone(start)
            for start, made, address in zip(starts, last.tensors, last.addresses)
        )
    )


def settle(is_finished: bool) -> None:
    """Comes between a graph and any code of the program's. Then it is known whether the starts are gone."""
    if (loop := loops.get(threading.get_ident())) is None or not loop.unsettled:
        return
    made, loop.unsettled = loop.unsettled, []
    if not is_finished or any(start() is not None for roomy in made for start in roomy.starts):
        loop.savings.refusals += 1
        _compact(loop.made)
    else:
        loop.savings.refusals = 0
    loop.made = [roomy for roomy in loop.made if any(tensor() is not None for tensor in roomy.tensors)]
    loop.latest |= {id(roomy.tensors[0]()): roomy for roomy in made}
    loop.latest = {key: roomy for key, roomy in loop.latest.items() if roomy.tensors[0]() is not None}


def _compact(made: Sequence[_Roomy]) -> None:
    """Gives them eager's strides, and memory of their own."""
    for roomy in made:
        for reference, address in zip(roomy.tensors, roomy.addresses):
            if (tensor := reference()) is not None and tensor.data_ptr() == address:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)
