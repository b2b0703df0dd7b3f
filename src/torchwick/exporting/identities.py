"""Turns a program's tests such as `query is key` into checks."""

from __future__ import annotations

from typing import Any

from torchwick.dispatch import checks
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.exporting.layouts import StrideUses
from torchwick.frontend.objects.heap import TrackedObject
from torchwick.frontend.vm.interpreter import Interpreter
from torchwick.runtime.unseen.frames import is_pytorchs


def watch_identities(vm: Interpreter, layouts: StrideUses) -> None:
    watcher = _Watcher(vm, layouts)
    vars(vm.heap).update(
        identical=watcher.identical, single_out=watcher.single_out, rely_on_identity=watcher.rely_on_identity
    )


class _Watcher:
    """Stands before the three ways in which the heap is asked which object a tensor is."""

    def __init__(self, vm: Interpreter, layouts: StrideUses) -> None:
        self._vm = vm
        self._layouts = layouts
        heap = vm.heap
        self._identical = heap.identical
        self._single_out = heap.single_out
        self._rely_on_identity = heap.rely_on_identity
        self._keys: dict[int, Any] = {}  # the tensors whose `id` or hash was taken

    def identical(self, first: Any, second: Any) -> bool:
        answer = self._identical(self._layouts.original_of(first), self._layouts.original_of(second))
        if first is not second and type(first) is type(second) is FakeTensor:
            self._vm.heap.journal.cancel()
        if first is not second and self._depends_on_the_call(first) and self._depends_on_the_call(second):
            self._check(first, second, answer)
        return answer

    def single_out(self, value: Any) -> Any:
        self._note_key(value)
        return self._single_out(value)

    def rely_on_identity(self, tracked: TrackedObject) -> None:
        self._note_key(tracked.stand_in)
        self._rely_on_identity(tracked)

    def _note_key(self, value: Any) -> None:
        if type(value) is FakeTensor:
            self._vm.heap.journal.cancel()
        if id(value) not in self._keys and self._depends_on_the_call(value) and self._vm.heap.tracked(value):
            for other in self._keys.values():
                self._check(other, value, False)
            self._keys[id(value)] = value

    def _depends_on_the_call(self, value: Any) -> bool:
        if type(value) is not FakeTensor or self._vm.frame is None or is_pytorchs(self._vm.frame.code):
            return False
        return self._vm.heap.tracked(value) is not None or id(value) in self._layouts.originals

    def _check(self, first: FakeTensor, second: FakeTensor, is_same: bool) -> None:
        one, other = self._vm.heap.tracked(first), self._vm.heap.tracked(second)
        if one and other:
            if {id(one.value), id(other.value)}.isdisjoint(map(id, self._layouts.arguments)):
                return  # two weights
            self._layouts.compared.append((one.value, other.value))
        tracing = self._vm.tracing if one and other else self._vm.dispatcher.route.tracing
        assert tracing is not None
        tracing.record(checks.expect_identity, (first, second, is_same), None)
