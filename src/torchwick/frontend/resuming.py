"""Where a capture starts: at a call, or at frames that a break left behind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torchwick.frontend import relays
from torchwick.frontend.concrete import finish_plainly
from torchwick.frontend.decoder import NULL
from torchwick.frontend.frames import Frame, Suspension
from torchwick.frontend.generators import Generator, Snapshot
from torchwick.frontend.guards import ARGS, KWARGS, Source
from torchwick.frontend.heap import Heap
from torchwick.frontend.values import MISSING
from torchwick.pysource import positional_names

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


@dataclass(slots=True)
class Call:
    """`args` and `kwargs` are what the guard function gets."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Any

    def run_plainly(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def interpret(self, vm: Interpreter) -> Any:
        heap, guards, names = vm.heap, vm.heap.guards, positional_names(self.function, len(self.args))
        guards.require(f"len({ARGS}) == {len(self.args)}")
        guards.require(f"tuple({KWARGS}) == {guards.constant(tuple(self.kwargs))}" if self.kwargs else f"not {KWARGS}")
        args = tuple(heap.adopt(value, Source(f"{ARGS}[{n}]", names[n])) for n, value in enumerate(self.args))
        kwargs = {name: heap.adopt(value, Source(f"{KWARGS}[{name!r}]", name)) for name, value in self.kwargs.items()}
        return vm.tail_call(heap.adopt(self.function, Source(guards.constant(self.function), "self")), args, kwargs)


class Resumption(NamedTuple):
    args: Any  # the frames
    kwargs: Any  # the exception that is being handled

    def run_plainly(self) -> Any:
        return finish_plainly(Suspension(self.args, self.kwargs))

    def interpret(self, vm: Interpreter) -> Any:
        vm.handling = vm.heap.adopt(self.kwargs, Source(KWARGS, "exception"))
        frames = []
        for depth, frame in enumerate(self.args):
            if frame.generator:
                frames.append(_taken_over(vm, frame.generator, Source(f"{ARGS}[{depth}].generator", "")).frame)
            else:
                frames.append(_adopted(vm.heap, frame, f"{ARGS}[{depth}]"))
        return vm.resume(frames)


def generator_behind(vm: Interpreter, real: Any) -> Generator | None:
    """The capture's copy of a generator that an earlier piece left behind. None for one that CPython runs."""
    older, ours = vm.heap.older(real), relays.behind(real)
    if older is None or ours is None:
        return None
    return _taken_over(vm, ours, vm.heap.guards.applied(relays.behind, older.source))


def _taken_over(vm: Interpreter, ours: Generator, source: Source) -> Generator:
    heap, source = vm.heap, vm.heap.guards.stored(source)
    heap.adopt(ours, source)
    if ours not in vm.taken_over:
        heap.guards.require(f"{heap.guards.constant(_place)}({source.code}) == {heap.guards.constant(_place(ours))}")
        heap.guards.identity(Source(f"{source.code}.frame.code", ""), ours.frame.code)
        copy = vm.taken_over[ours] = Generator(vm, _adopted(heap, ours.frame, f"{source.code}.frame"))
        copy.resumptions, copy.frame.finished = ours.progress[0], ours.frame.finished
        copy.frame.generator = copy if ours.is_running else None
        copy.handling = heap.adopt(ours.handling, Source(f"{source.code}.handling", "exception"))
        copy.outer = heap.adopt(ours.outer, Source(f"{source.code}.outer", "exception"))
        older = heap.older(ours)
        assert older is not None
        heap.log(older, _restore, ours, Snapshot(copy))
    return vm.taken_over[ours]


def _place(ours: Generator) -> tuple[Any, ...]:
    frame = ours.frame
    return frame.position, frame.finished, ours.is_running, bool(ours.resumptions), id(frame.globals), *frame.locals


def _restore(ours: Generator, state: tuple[Frame, Any]) -> None:
    relays.restore(ours, *state)


def _adopted(heap: Heap, frame: Frame, code: str) -> Frame:
    def on_stack(place: int, value: Any) -> Any:
        source = Source(f"{code}.stack[{place}]", f"{frame.code.co_name}.stack[{place}]")
        if value is NULL or value is MISSING:
            heap.guards.identity(source, value)
            return value
        return heap.adopt(value, source)

    unread = {name: Unread(value, Source(f"{code}.locals[{name!r}]", name)) for name, value in frame.locals.items()}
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
