"""The layer that keeps a `torch.library` op out of the graph if the op has effects.

A graph that fails is run again in eager, and a write may be put off or made to a copy. That is invisible for ATen's
ops, but such an op runs the program's own code, which must run once, in its turn. So it is a break.
"""

from __future__ import annotations

from typing import Any

from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.schema import behaviour, is_custom
from torchwick.errors import Unsupported


class BreakingAtCustomWrites:
    def __init__(self, below: Handler) -> None:
        self.below = below

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if is_custom(op) and (behaviour(op).writes or not behaviour(op).returns):
            raise Unsupported(
                f"`{op}` has effects, which a graph that fails could not take back",
                "With fullgraph=True it stays in the graph, and a call that fails runs it again.",
            )
        return self.below.handle(op, args, kwargs)
