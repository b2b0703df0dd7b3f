"""The layer that sees to it that nothing in a graph can fail after a collective, since the call could not run again.

Such an op is a break, and so raises eager's own exception after eager's own effects.
"""

from __future__ import annotations

from typing import Any

from torchwick.dispatch import collectives
from torchwick.dispatch.collectives import Collective
from torchwick.dispatch.decomposing import Lowering
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.inference import covers
from torchwick.dispatch.schema import TypedOp, behaviour, functional_twin
from torchwick.errors import Unsupported
from torchwick.frontend.vm.hints import DataDependentHints
from torchwick.ir.regions import ControlFlow, CustomBackward
from torchwick.ops import primitives
from torchwick.ops.table import aten

_CANNOT_FAIL = aten.bernoulli_.float, aten.native_dropout.default, aten.lift_fresh_copy.default, primitives.data


class AfterCollectives:
    def __init__(self, below: Handler, hints: DataDependentHints, may_break: bool) -> None:
        self.below = below
        self._hints = hints
        self._may_break = may_break
        self._is_committed = False

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if type(op) is Collective:
            if self._hints.count:
                raise Unsupported(
                    "a collective follows a read of a tensor's value, which a later call may contradict", ""
                )
            self._is_committed = True
            return self._hints.handle(op, args, kwargs)
        regions = getattr(op, "regions", None)
        if isinstance(regions, ControlFlow) and any(map(collectives.are_in, regions.graphs.values())):
            raise Unsupported("a collective is inside a branch or a loop on a tensor", "")
        if self._is_committed and self._may_break and _may_fail(op, args, kwargs):
            raise Unsupported(f"`{op}` could fail, and the collective before it cannot be taken back", "")
        return self.below.handle(op, args, kwargs)


def _may_fail(op: Any, args: Args, kwargs: Kwargs) -> bool:
    """For some data, that is. An op without a rule might."""
    if isinstance(op, TypedOp):
        return not isinstance(getattr(op, "regions", None), CustomBackward)
    if behaviour(op).is_view or op in _CANNOT_FAIL:
        return False
    if not covers(op, args, kwargs):
        return True
    Lowering(parts := _Parts()).handle(functional_twin(op) or op, args, kwargs)
    return primitives.check in parts.ops


class _Parts:
    def __init__(self) -> None:
        self.ops: set[Any] = set()

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        self.ops.add(op)
        return Faking().handle(op, args, kwargs)
