"""Leaves rejection sampling to CPython: a function that only picks numbers, in a loop that compares random draws.

Each count of passes would otherwise be another variant of the whole graph around it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.schema import behaviour
from torchwick.frontend.bytecode.flow import flow_of
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.values import PicksNumbers
from torchwick.ir.graph import Node, leaves
from torchwick.ir.sizes import known_at_most

_FEW_ELEMENTS = 64


def is_in_a_loop(frame: Frame) -> bool:
    return frame.position - 1 in flow_of(frame.code).reachable([frame.position], [])


def refuse_sampler(frame: Frame, nodes: Sequence[Node], result: Any) -> None:
    """For a frame that has compared numbers from data in a loop, and recorded these nodes."""
    values = (value for node in nodes for value in (*node.inputs, *node.outputs))
    is_light = all(known_at_most(value.type.numel, _FEW_ELEMENTS) for value in values)
    if is_light and any(behaviour(node.op).is_random for node in nodes) and not [*leaves(FakeTensor, result)]:
        cause = f"`{frame.code.co_qualname}` picks numbers in a loop whose course is random"
        raise PicksNumbers(cause, "It does no work worth compiling, so this costs little.")
