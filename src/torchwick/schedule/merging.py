"""Merges an element-wise kernel into the first one that reads its result, if that walks the same elements.

Fusion gives each kernel one result. This makes one pass out of several, such as Adam's two averages and its weight.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection

import torch

from torchwick.ir.graph import Value
from torchwick.ir.index import volume
from torchwick.ir.scalar import Scalar, load
from torchwick.ir.sizes import known_equal
from torchwick.schedule.binding import rewrite
from torchwick.schedule.kernels import Kernel, Loops, Matmul
from torchwick.schedule.steps import Accesses, Step

_LARGEST_KERNEL = 160  # in scalar expressions


def merged(steps: list[Step], outside: Collection[Value]) -> list[Step]:
    """Last to first, so that a kernel sees all the readers of its result as one when they have been merged."""
    accesses = Accesses(steps)
    present = dict(enumerate(steps))
    moved_to: dict[int, int] = {}

    def positions(listed: list[int]) -> set[int]:
        return {moved_to.get(position, position) for position in listed}

    for position, step in reversed(list(enumerate(steps))):
        result = step.kernel.place.detail[0]
        readers = sorted(reader for reader in positions(accesses.readers[result]) if reader > position)
        if not readers or accesses.writers[result] != [position] or not _can_merge(step, present[readers[0]]):
            continue
        reader = present[readers[0]]
        changed = (writer for value in step.reads for writer in positions(accesses.writers[value]))
        if not any(position < writer < readers[0] for writer in changed):
            present[readers[0]] = _merge(step, reader, is_kept=result in outside or len(readers) > 1)
            moved_to[position] = readers[0]
            del present[position]
    return list(present.values())


def with_narrow_copies_merged(kernels: list[Kernel], pinned: Collection[Value]) -> dict[int, Kernel]:
    """Lets a product also store the bfloat16 copy of its result that the next one reads. Loads are still positions.

    Gives the kernels that remain, by their place in the list.
    """
    present = dict(enumerate(kernels))
    writers = Counter(kernel.place.detail[0] for kernel in kernels)
    products = {kernel.place.detail[0]: position for position, kernel in present.items() if isinstance(kernel, Matmul)}
    for position, copy in enumerate(kernels):
        target = copy.place.detail[0]
        if not (isinstance(copy, Loops) and copy.value.op == "cast" and target in pinned and writers[target] == 1):
            continue
        (read,) = copy.value.args
        if read.op != "load" or (read.dtype, copy.place.dtype) != (torch.float32, torch.bfloat16):
            continue
        source = read.detail[0]
        if (
            source in products
            and read.indices == copy.place.indices
            and known_equal(source.type.shape, target.type.shape)
        ):
            product = present[products[source]]
            place = load(target, product.place.indices, copy.place.dtype)
            value = Scalar("stored", read.dtype, (product.value, place), None)
            present[products[source]] = dataclasses.replace(product, value=value)
            del present[position]
    return present


def _can_merge(first: Step, second: Step) -> bool:
    one = first.kernel
    other = second.kernel
    place = first.kernel.place
    if not (isinstance(one, Loops) and isinstance(other, Loops) and known_equal(one.variables, other.variables)):
        return False
    scalars = [*one.walk(), *other.walk()]
    result = place.detail[0]
    if len(scalars) > _LARGEST_KERNEL or any(scalar.bound for scalar in scalars) or first.writes != {result}:
        return False
    if not known_equal(volume(one.variables), result.type.numel) or first.writes_input > second.writes_input:
        return False
    if any(load is not place for load in second.loads if load.detail[0] is result):
        return False
    # The first is evaluated at some point of the second's pass, so only the very last store may change what it reads.
    if not first.reads.isdisjoint(second.writes - {other.place.detail[0]}):
        return False
    inner = [var for var in one.variables if known_equal(place.indices[0].stride(var), 1)]
    addresses = [access.indices[0] for access in (*first.loads, *second.loads, *second.places)]
    runs_along = all(address.is_contiguous(var) for address in addresses for var in inner)
    return runs_along and first.reads_only_at(other.place.detail[0], other.place)


def _merge(first: Step, second: Step, is_kept: bool) -> Step:
    place, value = first.kernel.place, first.kernel.value
    value = Scalar("stored", value.dtype, (value, place), None) if is_kept else value
    return Step(rewrite(second.kernel, lambda scalar: value if scalar is place else scalar), second.writes_input)
