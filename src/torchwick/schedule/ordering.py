"""Orders the kernels so that large buffers die early.

Fusion puts an inlined value where its reader is. Where many chunks are reduced and then concatenated, every chunk would
stay alive until the end.
"""

from __future__ import annotations

from collections.abc import Collection

from torchwick.ir.graph import Value
from torchwick.ir.sizes import typical
from torchwick.ops.table import aten
from torchwick.schedule.steps import Accesses, Step

_WORTH_MOVING = 65_536  # bytes


def freeing_early(steps: list[Step], outside: Collection[Value]) -> list[Step]:
    """A step that frees more than it makes goes right after the last step that it must follow."""
    accesses = Accesses(steps)
    ranks: list[tuple[int, ...]] = []
    for position, step in enumerate(steps):
        dying = [value for value in step.reads - step.writes if accesses.readers[value][-1] == position]
        dying = [value for value in dying if value not in outside]
        new = [value for value in step.writes if accesses.writers[value][0] == position and value not in outside]
        if step.writes_input or _bytes(dying) < _bytes(new) + _WORTH_MOVING:
            ranks.append((position,))
            continue
        awaited = [accesses.writers[value] for value in step.reads | set(filter(_is_overwritten, step.writes))]
        awaited += [accesses.readers[value] for value in (*step.writes, *dying)]
        earlier = (ranks[other] for others in awaited for other in others if other < position)
        ranks.append((*max(earlier), position))
    return [steps[rank[-1]] for rank in sorted(ranks)]


def _is_overwritten(value: Value) -> bool:
    """The parts of a concatenation may be stored in any order."""
    return value.node is None or value.node.op is not aten.cat.default


def _bytes(values: list[Value]) -> int:
    return sum(typical(value.type.numel) * value.type.dtype.itemsize for value in values)
