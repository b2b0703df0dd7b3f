"""The layer that replaces ops with their decompositions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torchwick.dispatch.dispatcher import Dispatcher, Layer, Route
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.inference import covers, decomposition_of
from torchwick.ir.graph import map_leaves
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import for_torch
from torchwick.ops import primitives
from torchwick.ops.table import DECOMPOSITIONS, PRIMITIVES


class Decomposing:
    """A decomposition may return NotImplemented, or call the op that it stands for, to keep that op."""

    def __init__(self, below: Handler, table: Mapping[Any, Callable[..., Any]], bottom: Layer = Layer.FAKE) -> None:
        self.below = below
        self._table = table
        self._dispatcher = Dispatcher(Route(self, (bottom,)), takes_every_op=True)
        self._open: set[Any] = set()

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op in self._table and op not in self._open:
            self._open.add(op)
            try:
                result = self._expand(self._table[op], args, kwargs)
            finally:
                self._open.remove(op)
            if result is not NotImplemented:
                return result
        return self.below.handle(op, args, kwargs)

    def _expand(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = map_leaves(Symbolic, for_torch, (args, kwargs))
        with self._dispatcher:
            return function(*args, **kwargs)


class Lowering(Decomposing):
    """Leaves primitives wherever the op table covers a call, and puts each one's data check before it."""

    def __init__(self, below: Handler) -> None:
        super().__init__(below, DECOMPOSITIONS)

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if (decomposition := decomposition_of(op)) and covers(op, args, kwargs):
            return self._expand(decomposition, args, kwargs)
        precondition = PRIMITIVES[op].precondition if op in PRIMITIVES else None
        if precondition and covers(op, args, kwargs):
            with self._dispatcher:
                if (holds := precondition(*map_leaves(Symbolic, for_torch, args), **kwargs)) is not None:
                    primitives.check(holds.all() if holds.ndim else holds)
        return self.below.handle(op, args, kwargs)
