"""The layer that replaces composite ops with primitives, and puts each primitive's data check before it."""

from __future__ import annotations

from typing import Any

from torchwick.dispatch.faking import infer_call
from torchwick.dispatch.layers import Args, Dispatcher, Kwargs, Layer
from torchwick.ops import own
from torchwick.ops.table import DECOMPOSITIONS, PRIMITIVES


class Decomposing:
    def __init__(self, below: Layer) -> None:
        self.below = below
        self._dispatcher = Dispatcher(self)

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op in DECOMPOSITIONS and infer_call(op, args, kwargs).covered:
            with self._dispatcher:
                return DECOMPOSITIONS[op](*args, **kwargs)
        precondition = PRIMITIVES[op].precondition if op in PRIMITIVES else None
        if precondition and infer_call(op, args, kwargs).covered:
            with self._dispatcher:
                holds = precondition(*args, **kwargs)
                holds = holds.all() if holds is not None and holds.ndim else holds
            if holds is not None:
                self.below.handle(own.check, (holds,), {})
        return self.below.handle(op, args, kwargs)
