"""Takes the frames and generators that a break left behind into a new capture."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torchwick.frontend.breaks import relays
from torchwick.frontend.breaks.interface import CaptureState
from torchwick.frontend.bytecode.decoder import NULL
from torchwick.frontend.execution.frames import Frame, stack_label
from torchwick.frontend.guards.sources import ARGS, KWARGS, Attribute, Item, Parameter, Source
from torchwick.frontend.objects.generators import Generator, Snapshot
from torchwick.frontend.objects.heap import Heap
from torchwick.frontend.values import MISSING


def resume(vm: CaptureState, left: list[Frame], handling: BaseException | None) -> Any:
    vm.handling = vm.heap.adopt(handling, Parameter(KWARGS.code, "exception"))
    frames = []
    for depth, frame in enumerate(left):
        source = vm.heap.guards.element(ARGS, depth)
        if frame.generator:
            frames.append(_taken_over(vm, frame.generator, Attribute(source, "generator", "")).frame)
        else:
            frames.append(_adopted(vm.heap, frame, source))
    return vm.resume(frames)


def generator_behind(vm: CaptureState, real: Any) -> Generator | None:
    """The capture's copy of a generator that an earlier piece left behind. None for one that CPython runs."""
    tracked = vm.heap.tracked(real)
    ours = relays.behind(real)
    if tracked is None or ours is None:
        return None
    return _taken_over(vm, ours, vm.heap.guards.applied(relays.behind, tracked.source))


def _taken_over(vm: CaptureState, ours: Generator, source: Source) -> Generator:
    heap = vm.heap
    source = vm.heap.guards.stored(source)
    heap.adopt(ours, source)
    if ours not in vm.taken_over:
        frame = Attribute(source, "frame")
        heap.guards.equality(heap.guards.applied(_place, source), _place(ours))
        heap.guards.identity(Attribute(frame, "code", ""), ours.frame.code)
        copy = vm.taken_over[ours] = Generator(vm, _adopted(heap, ours.frame, frame))
        copy.resumptions = ours.progress[0]
        copy.frame.finished = ours.frame.finished
        copy.frame.generator = copy if ours.is_running else None
        copy.handling = heap.adopt(ours.handling, Attribute(source, "handling", "exception"))
        copy.outer = heap.adopt(ours.outer, Attribute(source, "outer", "exception"))
        tracked = heap.tracked(ours)
        assert tracked is not None
        heap.log(tracked, _restore, ours, Snapshot(copy))
    return vm.taken_over[ours]


def _place(ours: Generator) -> tuple[Any, ...]:
    frame = ours.frame
    return frame.position, frame.finished, ours.is_running, bool(ours.resumptions), id(frame.globals), *frame.locals


def _restore(ours: Generator, state: tuple[Frame, Any]) -> None:
    relays.restore(ours, *state)


def _adopted(heap: Heap, frame: Frame, origin: Source) -> Frame:
    def entry(part: str, key: int | str, label: str) -> Source:
        return Item(Attribute(origin, part), heap.guards.constant(key), label)

    def on_stack(place: int, value: Any) -> Any:
        source = entry("stack", place, stack_label(frame, place))
        if value is NULL or value is MISSING:
            heap.guards.identity(source, value)
            return value
        return heap.adopt(value, source)

    unread = {name: Unread(value, entry("locals", name, name)) for name, value in frame.locals.items()}
    stack = [on_stack(place, value) for place, value in enumerate(frame.stack)]
    spaces = heap.constant(frame.globals), heap.constant(frame.builtins)
    return Frame(frame.code, frame.program, *spaces, _Variables(heap, unread), stack, frame.position, is_resumable=True)


@dataclass
class Unread:
    """A variable that the piece has not looked at. It needs no guard, and is passed on as it is."""

    value: Any
    source: Source


class _Variables(dict[str, Any]):
    def __init__(self, heap: Heap, unread: dict[str, Unread]) -> None:
        super().__init__(unread)
        self._heap = heap

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if type(value) is Unread:
            value = self[name] = self._heap.adopt(value.value, value.source)
        return value

    def pop(self, name: str, default: Any = None) -> Any:
        if name not in self:
            return default
        value = self[name]
        del self[name]
        return value
