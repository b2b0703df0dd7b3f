"""Computes the new contents of the caller's tensors in place, where nothing can fail or needs the old ones any more.

Otherwise they get a buffer, and are copied last. For an optimizer that would be three more copies of the weights.
"""

from __future__ import annotations

from collections.abc import Collection

from torchwick.ir.graph import Value
from torchwick.ir.index import volume
from torchwick.ir.scalar import Scalar, load
from torchwick.ir.sizes import known_equal
from torchwick.ir.types import Size
from torchwick.schedule.binding import rewrite
from torchwick.schedule.fusion import STATUS
from torchwick.schedule.kernels import Kernel, Loops, Matmul
from torchwick.schedule.steps import Accesses, Step


def tied_to_the_caller(kernels: list[Kernel], writes_input: list[bool], outside: Collection[Value]) -> set[Value]:
    """New contents, and what they are made from element by element. These had best lie as the caller's tensors do."""
    tied: set[Value] = set()
    for kernel, is_write in zip(reversed(kernels), reversed(writes_input)):
        if isinstance(kernel, Loops) and (is_write or kernel.place.detail[0] in tied):
            reads = [part for part in kernel.value.walk() if part.op == "load" and part.vars == kernel.place.vars]
            tied.update(read.detail[0] for read in reads if known_equal(read.detail[0].type.numel, volume(read.vars)))
    return tied.difference(outside, [STATUS])


def written_in_place(steps: list[Step], outside: Collection[Value]) -> list[Step]:
    if not any(step.writes_input for step in steps):
        return steps
    steps = _checks_first(steps)
    accesses = Accesses(steps)
    homes = dict[Value, Value]()
    dropped = set()
    last_check = max(accesses.writers[STATUS], default=-1)
    for step in (step for step in steps if step.writes_input and _is_whole_copy(step.kernel)):
        source, target = step.kernel.value.detail[0], step.kernel.place.detail[0]
        if source in outside or source in homes or (first := accesses.writers[source][0]) <= last_check:
            continue
        maker = steps[first]
        is_in_step = isinstance(maker.kernel, Loops | Matmul) and _is_whole(maker.kernel, source)
        is_in_step = is_in_step and maker.reads_only_at(target, maker.kernel.place) and not _multiplies(maker, target)
        if all(reader < first or (reader == first and is_in_step) for reader in accesses.readers[target]):
            homes[source] = target
            dropped.add(step)

    def moved(scalar: Scalar) -> Scalar:
        is_moved = scalar.op == "load" and scalar.detail[0] in homes
        return load(homes[scalar.detail[0]], scalar.indices, scalar.dtype, scalar.args[0]) if is_moved else scalar

    def in_place(step: Step) -> Step:
        if homes.keys().isdisjoint(step.reads | step.writes):
            return step
        return Step(rewrite(step.kernel, moved), step.writes_input or not step.writes.isdisjoint(homes))

    kept = (in_place(step) for step in steps if step not in dropped)
    return [step for step in kept if not (isinstance(step.kernel, Loops) and step.kernel.value is step.kernel.place)]


def shared_buffers(steps: list[Step], sizes: dict[Value, Size]) -> dict[Value, Value]:
    """A product that is the last to read a residual writes over it, and so fetches each line once, and not twice."""
    accesses = Accesses(steps)
    homes = dict[Value, Value]()
    for position, step in enumerate(steps):
        place = step.kernel.place
        result = place.detail[0]
        if not isinstance(step.kernel, Matmul) or result not in sizes or accesses.writers[result] != [position]:
            continue
        for value in (read.detail[0] for read in step.loads if read.dtype == place.dtype):
            is_dead = max(accesses.readers[value] + accesses.writers[value]) == position
            fits = value in sizes and known_equal(sizes[value], sizes[result])
            if is_dead and fits and step.reads_only_at(value, place) and not _multiplies(step, value):
                homes[result] = value
    return homes


def _checks_first(steps: list[Step]) -> list[Step]:
    """Nothing is written in place before the last check. So the steps that no check needs wait until after it."""
    early: set[Step] = set()
    read: set[Value] = set()
    written = {STATUS}
    for step in reversed(steps):
        if step.writes & read or step.writes & written or step.reads & written:
            early.add(step)
            read |= step.reads
            written |= step.writes
    return sorted(steps, key=lambda step: step not in early)


def _is_whole(kernel: Kernel, value: Value) -> bool:
    return known_equal(volume(kernel.variables), value.type.numel)


def _is_whole_copy(kernel: Kernel) -> bool:
    value = kernel.value
    return value.op == "load" and value.indices == kernel.place.indices and _is_whole(kernel, value.detail[0])


def _multiplies(step: Step, value: Value) -> bool:
    factors = step.kernel.product.walk() if isinstance(step.kernel, Matmul) else ()
    return any(scalar.op == "load" and scalar.detail[0] is value for scalar in factors)
