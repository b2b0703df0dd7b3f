"""Runs a schedule: a CPython builtin starts a team of threads, which run each kernel in turn."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torchwick.host.settings import CodeSettings
from torchwick.host.target import CACHE_LINE, Target
from torchwick.ir.sizes import known_at_most
from torchwick.ir.symbolic import Symbolic, apply
from torchwick.ir.types import Size
from torchwick.kernels.generating import WORTH_SHARING
from torchwick.kernels.ir.builder import Builder, both, either, negated
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import BYTES, INT, INT32, Condition, Integer, Type, Value, pointer
from torchwick.llvm.builtins import OBJECT, start_builtin
from torchwick.llvm.calls import Call, KernelCode
from torchwick.llvm.renderer import Rendered, render
from torchwick.llvm.status import NEVER, WORK_PER_POLL, Control, Status
from torchwick.llvm.system_calls import barrier, nanoseconds, run_on_team
from torchwick.llvm.tabulating import each_row, switch
from torchwick.schedule.memory import aligned
from torchwick.schedule.pipeline import ARENA, FLAG, Schedule

_WORTH_A_TEAM = 500_000  # scalar operations that outweigh waking the team or giving up the GIL

_MOST_CALLS = 32  # that are written out, and that LLVM optimises. It would take long over more, and gain nothing.
_LARGEST_STACK_ARENA = 16_384
_WORDS = pointer(torch.int64)


class Entry(NamedTuple):
    """A builtin that takes the values of `numbers` and each tensor's address, and returns a `Status`."""

    function: Rendered
    numbers: list[Symbolic]
    takes_workspace: bool  # after the tensors come the workspace's address, the team's size and the poll interval
    arena_bytes: Size
    scratch_bytes: Size  # per thread, after the arena
    work: Size


class _Order(NamedTuple):
    """What the threads do at one launch."""

    polls: Condition
    waits: Condition  # at a barrier
    is_shared: Condition


_Turn = Callable[[Integer, _Order], contextlib.AbstractContextManager[list[Integer]]]


class _Table:
    """The words that the builtin hands to the threads: the tensors' addresses, those named here, and then numbers."""

    def __init__(self, tensors: int) -> None:
        self.workspace = tensors
        self.threads = tensors + 1
        self.poll_interval = tensors + 2
        self.flag = tensors + 3  # its first byte stays set while every check holds
        self.thread_state = tensors + 4  # the caller's, while it has given up the GIL
        self.stop = tensors + 5  # the launch before which Ctrl-C was seen
        self.last_poll = tensors + 6
        self.flag_address = tensors + 7
        self.numbers = tensors + 8
        self.slots: dict[Symbolic, int] = {}

    def start_function(self, name: str) -> tuple[Builder, Value]:
        """It takes the table, and reads its symbolic numbers from there."""
        k = Builder(name, lambda number: words[self.slots.setdefault(number, self.numbers + len(self.slots))])
        words = k.parameter("table", _WORDS)
        return k, words

    def flag_in(self, words: Value) -> Value:
        return (words + self.flag).pointing_to(torch.uint8)


class Launcher:
    def __init__(
        self,
        schedule: Schedule,
        target: Target,
        settings: CodeSettings,
        is_timed: bool = False,
        is_loop: bool = False,
        calls: Sequence[Call] = (),
    ) -> None:
        """Either option adds one address after the tensors': for readings of the clock, or of a loop's `Control`."""
        self._schedule = schedule
        self._target = target
        self._is_timed = is_timed
        self._is_loop = is_loop
        self._table = _Table(len(schedule.tensors) + is_timed + is_loop)
        self._calls = list(calls) or [Call.of(launch, target, settings) for launch in schedule.launches]
        self._codes = codes = [call.code for call in self._calls]
        self._kinds = {call.kind: call for call in self._calls}
        self._is_tabulated = len(codes) > _MOST_CALLS and not is_loop
        self._work = sum(code.work for code in codes)
        self._may_be_long = is_loop or not known_at_most(self._work, _WORTH_A_TEAM - 1)
        self._has_parallel_kernel = any(code.is_parallel for code in codes)
        self._has_team = settings.has_openmp and self._may_be_long and self._has_parallel_kernel
        # Each thread's memory starts with its counters of tasks, one for each launch.
        self._counter_bytes = aligned(8 * len(codes))
        needs = dict.fromkeys([CACHE_LINE, *(code.scratch_bytes for code in codes)])
        self._scratch_bytes = self._counter_bytes + functools.reduce(functools.partial(apply, "max"), needs)

    def entry(self) -> Entry:
        arena_bytes = self._schedule.arena_bytes
        memory = arena_bytes + self._scratch_bytes
        fits_the_stack = type(memory) is int and memory <= _LARGEST_STACK_ARENA
        takes_workspace = self._may_be_long or not self._schedule.tensors or not fits_the_stack
        run = self._body()
        if self._may_be_long or self._has_parallel_kernel:
            run = self._starter(run)
        builtin = self._builtin(run, None if takes_workspace else memory)
        numbers = list(self._table.slots)
        return Entry(render(builtin), numbers, takes_workspace, arena_bytes, self._scratch_bytes, self._work)

    def _builtin(self, run: Function, stack_bytes: int | None) -> Function:
        """Fills the table from Python's arguments. Without `stack_bytes`, they include the workspace."""
        table = self._table
        k, arguments = start_builtin("entry")
        words = k.stack(table.numbers + len(table.slots), torch.int64)
        for position, (number, slot) in enumerate(table.slots.items()):
            if type(number.example) is float:
                words[slot] = k.call_c("PyFloat_AsDouble", Type(torch.float64), arguments[position]).bits_as(INT)
            else:
                words[slot] = k.call_c("PyLong_AsLongLong", INT, arguments[position])
        if table.slots:  # an integer may have been too large
            with k.when(k.call_c("PyErr_Occurred", OBJECT).ne(0)):
                k.leave(k.constant(0, OBJECT))

        def status(value: Integer) -> Value:
            return k.call_c("PyLong_FromLongLong", OBJECT, value)

        with k.loop(0, table.flag if stack_bytes is None else table.workspace) as i:
            words[i] = word = k.call_c("PyLong_AsVoidPtr", INT, arguments[i + len(table.slots)])
            with k.when(word.eq(0)):  # a tensor whose storage was freed has no address
                k.leave(status(Status.CHECK_FAILED.value))
        if stack_bytes is not None:
            words[table.workspace] = k.stack(stack_bytes, torch.uint8).bits_as(INT)
        table.flag_in(words).store(1)
        words[table.flag_address] = table.flag_in(words).bits_as(INT)
        words[table.stop] = NEVER
        k.call(run, words)
        outcome = k.select(table.flag_in(words).load().ne(0), Status.DONE.value, Status.CHECK_FAILED.value)
        return k.finish(status(k.select(words[table.stop].eq(NEVER), outcome, Status.INTERRUPTED.value)))

    def _starter(self, body: Function) -> Function:
        """Clears the counters of tasks and runs the body: on a team and without the GIL, if the work is long."""
        table = self._table
        k, words = table.start_function("start")
        is_long = self._is_loop or k.size(self._work) >= _WORTH_A_TEAM
        threads = k.select(is_long, words[table.threads], 1) if self._has_team else 1
        first_counters = words[table.workspace].bits_as(BYTES) + self._schedule.arena_bytes
        with k.loop(0, threads, name="thread") as thread:
            (first_counters + thread * self._scratch_bytes).clear(8 * len(self._codes))
        words[table.thread_state] = 0
        with k.when(is_long):
            words[table.thread_state] = k.call_c("PyEval_SaveThread", INT)
            words[table.last_poll] = nanoseconds(k, self._target)
        if self._has_team:
            run_on_team(k, self._target, body, words, threads)
        else:
            k.call(body, words)
        with k.when(is_long):
            k.call_c("PyEval_RestoreThread", None, words[table.thread_state])
        return k.finish()

    def _body(self) -> Function:
        table = self._table
        k, words = table.start_function("run")
        thread: Integer = 0
        threads: Integer = 1
        if self._has_team:  # it may be smaller than was asked for, so each thread asks
            thread = k.call_c("omp_get_thread_num", INT32).to(torch.int64)
            threads = k.call_c("omp_get_num_threads", INT32).to(torch.int64)
        if self._is_loop:
            self._run_passes(k, words, thread, threads)
        else:
            self._run_launches(k, words, thread, threads, lambda place: words[place].bits_as(BYTES))
        has_long_kernels = type(self._work) is int and self._work >= _WORTH_A_TEAM * len(self._codes)
        is_worth_optimising = len(self._kinds) <= _MOST_CALLS and not has_long_kernels
        return dataclasses.replace(k.finish(), is_optimised=self._is_loop or is_worth_optimising)

    def _run_passes(self, k: Builder, words: Value, thread: Integer, threads: Integer) -> None:
        control = words[len(self._schedule.tensors)].bits_as(_WORDS)
        is_shared = functools.reduce(either, (self._is_shared(k, code) for code in self._codes))
        with k.when(both(negated(is_shared), negated(k.equal(thread, 0)))):
            k.leave()
        flag = self._table.flag_in(words)
        predicate = k.select(control[Control.PREDICATE].eq(0), flag, control[Control.PREDICATE].bits_as(BYTES))
        counters = words[self._table.workspace].bits_as(BYTES) + self._schedule.arena_bytes
        with k.loop(control[Control.FIRST], control[Control.STOP], name="pass") as number:

            def address(place: int) -> Value:
                walk = control + (Control.WALKS + 2 * place)
                return words[place].bits_as(BYTES) + (number & walk[1]) * walk[0]

            self._run_launches(k, words, thread, threads, address)
            with k.when(is_shared):
                self._barrier(k)
            ends = flag.load().eq(0) | predicate.load().eq(0)
            with k.when(self._has_parallel_kernel):
                (counters + thread * k.size(self._scratch_bytes)).clear(8 * len(self._codes))
            with k.when(is_shared):  # before the next pass takes a task, or writes the predicate again
                self._barrier(k)
            with k.when(ends):
                control[Control.STOP] = number + 1
                k.leave()

    def _is_shared(self, k: Builder, code: KernelCode) -> Condition:
        return self._has_team and code.is_parallel and k.size(code.work) >= WORTH_SHARING

    def _run_launches(
        self, k: Builder, words: Value, thread: Integer, threads: Integer, address: Callable[[int], Value]
    ) -> None:
        """`address` gives that of a tensor, by its place in the call."""
        table = self._table
        is_first = k.equal(thread, 0)

        def base(which: int | str) -> Value:
            if which == FLAG:
                return table.flag_in(words)
            return words[table.workspace].bits_as(BYTES) if which == ARENA else address(int(which))

        first_counters = base(ARENA) + self._schedule.arena_bytes
        scratch = first_counters + (thread * k.size(self._scratch_bytes) + self._counter_bytes)
        counter_stride = k.size(self._scratch_bytes) // 8
        orders = self._orders(k)
        poll = self._poller() if any(order.polls is not False for order in orders) else None

        def read_clock(position: Integer) -> None:
            if self._is_timed:
                self._barrier(k)
                with k.when(is_first):
                    base(len(self._schedule.tensors)).pointing_to(torch.int64)[position] = nanoseconds(k, self._target)

        @contextlib.contextmanager
        def turn(position: Integer, order: _Order) -> Iterator[list[Integer]]:
            """Gives the arguments that every kernel starts with."""
            if poll:
                with k.when(order.polls), k.when(k.call(poll, words, thread, position)):
                    k.leave()
            with k.when(order.waits):
                self._barrier(k)
            read_clock(position)
            with k.when(either(order.is_shared, is_first)):
                counters = first_counters.pointing_to(torch.int64) + position
                yield [thread, k.select(order.is_shared, threads, 1), counters, counter_stride, scratch]

        if self._is_tabulated:
            self._run_from_a_table(k, words, orders, turn)
        else:
            for position, (order, call) in enumerate(zip(orders, self._calls)):
                with turn(position, order) as team:
                    call.emit(k, team, [base(which) + offset for which, offset in call.places])
        read_clock(len(self._codes))

    def _run_from_a_table(self, k: Builder, words: Value, orders: list[_Order], turn: _Turn) -> None:
        """A row has the order, the kind of call, and then a word of the table and an offset for each address."""
        table = self._table
        kinds = list(self._kinds.values())
        numbers = {key: number for number, key in enumerate(self._kinds)}
        words_of: dict[int | str, int] = {place: place for place in range(table.workspace)}
        words_of |= {ARENA: table.workspace, FLAG: table.flag_address}
        rows = [
            [*order, numbers[call.kind], len(call.places)]
            + [number for which, offset in call.places for number in (words_of[which], k.size(offset))]
            for order, call in zip(orders, self._calls)
        ]
        addresses = k.stack(max(len(call.places) for call in kinds), torch.int64)
        with each_row(k, rows) as (position, row):
            polls, waits, is_shared, kind, count = map(row.number, range(5))
            with turn(position, _Order(polls.ne(0), waits.ne(0), is_shared.ne(0))) as team:
                with k.loop(0, count) as i:
                    addresses[i] = words[row.number(i * 2 + 5)] + row.number(i * 2 + 6)

                def emit(number: int) -> None:
                    count = len(kinds[number].places)
                    kinds[number].emit(k, team, [addresses[i].bits_as(BYTES) for i in range(count)])

                switch(k, kind, range(len(kinds)), emit)

    def _orders(self, k: Builder) -> list[_Order]:
        sharing = {kind: self._is_shared(k, call.code) for kind, call in self._kinds.items()}
        shared = [sharing[call.kind] for call in self._calls]
        waiting = [False, *map(functools.cache(either), shared, shared[1:])]
        polls = self._launches_after_a_poll()
        # A poll is a barrier too. Between small kernels of symbolic sizes, it would only slow them down.
        return [
            _Order(waits is False or waits, False, is_shared) if position in polls else _Order(False, waits, is_shared)
            for position, (waits, is_shared) in enumerate(zip(waiting, shared))
        ]

    def _barrier(self, k: Builder) -> None:
        if self._has_team:
            barrier(k, self._target)

    def _launches_after_a_poll(self) -> set[int]:
        """None comes after a write to the caller's tensors, so a call that stops has changed nothing."""
        positions = set()
        work = 0
        for position, (launch, code) in enumerate(zip(self._schedule.launches, self._codes)):
            if work >= WORK_PER_POLL and self._may_be_long and not (self._is_timed or self._is_loop):
                positions.add(position)
                work = 0
            if launch.writes_input:
                break
            work += code.work if type(code.work) is int else WORK_PER_POLL
        return positions

    def _poller(self) -> Function:
        """A barrier, before which the first thread looks for Ctrl-C. It tells every thread whether to stop.

        The position is stored, and not a flag, as a slow thread may read it only after the first has polled again.
        """
        table = self._table
        k, words = table.start_function("poll")
        thread, position = k.parameters("thread", "position")
        state = words[table.thread_state]
        with k.when(thread.eq(0) & state.ne(0)):
            now = nanoseconds(k, self._target)
            with k.when(now - words[table.last_poll] >= words[table.poll_interval]):
                words[table.last_poll] = now
                k.call_c("PyEval_RestoreThread", None, state)
                is_pressed = k.call_c("PyOS_InterruptOccurred", INT32).ne(0)
                k.call_c("PyEval_SaveThread", INT)
                with k.when(is_pressed):
                    words[table.stop] = position
        self._barrier(k)
        return k.finish(words[table.stop] <= position)
