"""Where a piece of a call starts: at the call, or at frames that a break left behind.

A stored capture needs no interpreter, so that is imported only when it is used.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torchwick.frontend.execution.frames import Suspension
from torchwick.frontend.guards import predicates
from torchwick.frontend.guards.sources import ARGS, KWARGS, Item
from torchwick.host.pysource import positional_names

if TYPE_CHECKING:
    from torchwick.frontend.breaks.interface import CaptureState


@dataclass(slots=True)
class Invocation:
    """`args` and `kwargs` are what the guard function gets."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Any

    def run_plainly(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def interpret(self, vm: CaptureState) -> Any:
        heap = vm.heap
        guards = vm.heap.guards
        names = positional_names(self.function, len(self.args))
        guards.require(predicates.ArgumentCount(len(self.args)))
        guards.require(predicates.Keywords(guards.constant(tuple(self.kwargs))))
        args = tuple(heap.adopt(value, Item(ARGS, guards.constant(n), names[n])) for n, value in enumerate(self.args))
        kwargs = {
            name: heap.adopt(value, Item(KWARGS, guards.constant(name), name)) for name, value in self.kwargs.items()
        }
        return vm.tail_call(heap.adopt_constant(self.function, "self"), args, kwargs)


class Resumption(NamedTuple):
    args: Any  # the frames
    kwargs: Any  # the exception that is being handled

    def run_plainly(self) -> Any:
        from torchwick.frontend.breaks.concrete import finish_plainly

        return finish_plainly(Suspension(self.args, self.kwargs))

    def interpret(self, vm: CaptureState) -> Any:
        from torchwick.frontend.breaks.resuming import resume

        return resume(vm, self.args, self.kwargs)


Start = Invocation | Resumption
