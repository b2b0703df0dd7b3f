"""The function that runs a schedule's kernels in order, and the CPython builtin that starts it on every thread."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torchwick.ir.sizes import known_at_most
from torchwick.ir.symbolic import Symbolic, apply
from torchwick.native.codegen.attention import emit_attention
from torchwick.native.codegen.attention_backward import emit_attention_backward
from torchwick.native.codegen.builder import Builder, Function, Integer
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.codegen.matmul import emit_matmul
from torchwick.native.codegen.nests import emit_loops, emit_scan
from torchwick.native.codegen.scatter import emit_scatter
from torchwick.native.kernels import AttentionBackward, AttentionForward, Kernel, Loops, Matmul, Scan, Scatter
from torchwick.native.schedule.memory import aligned
from torchwick.native.schedule.pipeline import ARENA, FLAG, Schedule
from torchwick.native.target import CACHE_LINE, Target

# In scalar operations: what outweighs a barrier, and what outweighs waking the team or giving up the GIL.
_WORTH_SHARING, _WORTH_A_TEAM = 150_000, 500_000
_LARGEST_STACK_ARENA = 16_384

_EMITTERS: dict[type, Callable[[Emitter, Any, bool], None]] = {
    Loops: emit_loops,
    Scan: emit_scan,
    Scatter: emit_scatter,
    Matmul: emit_matmul,
    AttentionForward: emit_attention,
    AttentionBackward: emit_attention_backward,
}


class KernelCode(NamedTuple):
    function: Function
    scratch_bytes: int
    work: int
    parallel: bool
    numbers: list[Symbolic]


class Entry(NamedTuple):
    """A builtin that takes the values of `numbers` and each tensor's address, and returns whether all checks held."""

    function: Function
    numbers: list[Symbolic]
    takes_workspace: bool  # after the tensors come the workspace's address and the number of threads
    arena_bytes: int
    scratch_bytes: int  # per thread, after the arena


@functools.lru_cache(maxsize=4096)
def kernel_code(kernel: Kernel, slots: int, target: Target) -> KernelCode:
    emitter, work = Emitter(slots, target), kernel.work
    parallel = not known_at_most(work, _WORTH_SHARING - 1) and len(kernel.variables) > kernel.serial_loops
    _EMITTERS[type(kernel)](emitter, kernel, parallel)
    function = emitter.builder.finish(type(kernel).__name__.lower())
    return KernelCode(function, emitter.scratch_bytes, work, parallel, emitter.builder.numbers)


class _Table:
    """What the entry passes to the threads: the tensors, the workspace, the team's size, the flag, and then numbers."""

    def __init__(self, tensors: int) -> None:
        self.workspace, self.threads, self.flag = range(tensors, tensors + 3)
        self.slots: dict[Symbolic, int] = {}

    def reader(self, parameters: list[str]) -> Builder:
        """For a function that has the table as %table."""

        def fetch(number: Symbolic) -> str:
            slot = self.slots.setdefault(number, self.flag + 1 + len(self.slots))
            return builder.emit(f"load i64, ptr {builder.offset('i64', '%table', slot)}")

        builder = Builder(parameters, fetch=fetch)
        return builder


def entry_code(schedule: Schedule, target: Target, has_team: bool, is_timed: bool = False) -> Entry:
    """A timed entry takes one more address after the tensors', where it stores readings of the clock."""
    codes = [kernel_code(launch.kernel, len(launch.arguments), target) for launch in schedule.launches]
    # Each thread's memory starts with its progress counters, one for each launch.
    needs = dict.fromkeys([CACHE_LINE, *(code.scratch_bytes for code in codes)])
    scratch_bytes = aligned(8 * len(codes)) + functools.reduce(functools.partial(apply, "max"), needs)
    work, table = sum(code.work for code in codes), _Table(len(schedule.tensors) + is_timed)
    long = not known_at_most(work, _WORTH_A_TEAM - 1)
    team = has_team and long and any(code.parallel for code in codes)
    memory = schedule.arena_bytes + scratch_bytes
    takes_workspace = long or not schedule.tensors or type(memory) is not int or memory > _LARGEST_STACK_ARENA
    body = _body(schedule, codes, table, scratch_bytes, team)
    if long or any(code.parallel for code in codes):
        body = _starter(body, table, schedule.arena_bytes, scratch_bytes, len(codes), work, team)
    function = _builtin(body, table, None if takes_workspace else memory)
    return Entry(function, list(table.slots), takes_workspace, schedule.arena_bytes, scratch_bytes)


def _builtin(run: Function, table: _Table, stack_bytes: int | None) -> Function:
    """Fills the table from Python's arguments. Without `stack_bytes`, they include the workspace."""
    builder = Builder(["ptr %self", "ptr %args", "i64 %count"], returns="ptr")
    cells = builder.stack(8 * (table.flag + 1 + len(table.slots)))

    def argument(position: Integer) -> tuple[str, str]:
        return "ptr", builder.emit(f"load ptr, ptr {builder.offset('ptr', '%args', position)}")

    for position, (number, slot) in enumerate(table.slots.items()):
        kind, read = ("double", "PyFloat_AsDouble") if type(number.example) is float else ("i64", "PyLong_AsLongLong")
        value = builder.call(kind, read, argument(position))
        builder.do(f"store {kind} {value}, ptr {builder.offset('ptr', cells, slot)}")
    # An integer may have been too large.
    converted = builder.emit(f"icmp eq ptr {builder.call('ptr', 'PyErr_Occurred')}, null") if table.slots else "1"
    with builder.loop(0, table.flag if stack_bytes is None else table.workspace, carried=[("i1", converted)]) as loop:
        given = argument(builder.integer("add", loop.counter, len(table.slots)))
        address = builder.call("ptr", "PyLong_AsVoidPtr", given)
        builder.do(f"store ptr {address}, ptr {builder.offset('ptr', cells, loop.counter)}")
        # A tensor whose storage was freed has no address.
        loop.carried[0] = builder.emit(f"and i1 {loop.carried[0]}, {builder.emit(f'icmp ne ptr {address}, null')}")
    flag = builder.offset("ptr", cells, table.flag)
    builder.do(f"store i8 {builder.emit(f'zext i1 {loop.carried[0]} to i8')}, ptr {flag}")
    if stack_bytes is not None:
        builder.do(f"store ptr {builder.stack(stack_bytes)}, ptr {builder.offset('ptr', cells, table.workspace)}")
    with builder.when(loop.carried[0]):
        builder.invoke(builder.refer(run), (), [cells])
    held = builder.emit(f"zext i8 {builder.emit(f'load i8, ptr {flag}')} to i64")
    result = builder.call("ptr", "PyBool_FromLong", ("i64", held))
    return builder.finish("entry", builder.choose(converted, result, "null", "ptr"))


def _starter(
    body: Function, table: _Table, arena_bytes: int, scratch_bytes: int, counters: int, work: int, team: bool
) -> Function:
    """Clears the progress counters and runs the body: on a team and without the GIL, if this call's work is long."""
    builder = table.reader(["ptr %table"])
    is_long = builder.compare("sge", work, _WORTH_A_TEAM)
    offered = builder.emit(f"load i64, ptr {builder.offset('ptr', '%table', table.threads)}") if team else 1
    size = builder.choose(is_long, offered, 1)
    memory = builder.emit(f"load ptr, ptr {builder.offset('ptr', '%table', table.workspace)}")
    with builder.loop(0, size) as member:
        start = builder.integer("add", builder.integer("mul", member.counter, scratch_bytes), arena_bytes)
        builder.clear(builder.offset("i8", memory, start), 8 * counters)
    state = builder.stack(8)
    with builder.when(is_long):
        builder.do(f"store ptr {builder.call('ptr', 'PyEval_SaveThread')}, ptr {state}")
    if team:
        size = builder.emit(f"trunc i64 {size} to i32")
        builder.call(
            "void", "GOMP_parallel", ("ptr", builder.refer(body)), ("ptr", "%table"), ("i32", size), ("i32", 0)
        )
    else:
        builder.invoke(builder.refer(body), (), ["%table"])
    with builder.when(is_long):
        builder.call("void", "PyEval_RestoreThread", ("ptr", builder.emit(f"load ptr, ptr {state}")))
    return builder.finish("start")


def _when_either(builder: Builder, first: bool | str, second: bool | str) -> contextlib.AbstractContextManager[None]:
    """A condition is a register, or is known already."""
    if first is True or second is True:
        return contextlib.nullcontext()
    return builder.when(builder.emit(f"or i1 {first or 0}, {second or 0}"))


def _body(schedule: Schedule, codes: list[KernelCode], table: _Table, scratch_bytes: int, team: bool) -> Function:
    builder = table.reader(["ptr %table"])

    def team_member(query: str) -> str:
        return builder.emit(f"sext i32 {builder.call('i32', query)} to i64")

    def base(which: int | str) -> str:
        entry = builder.offset("ptr", "%table", {ARENA: table.workspace, FLAG: table.flag}.get(str(which), which))
        return entry if which == FLAG else builder.emit(f"load ptr, ptr {entry}")

    # The team may be smaller than was asked for, so each thread asks.
    thread, threads = (team_member("omp_get_thread_num"), team_member("omp_get_num_threads")) if team else ("0", "1")
    own_part = builder.integer("add", builder.integer("mul", thread, scratch_bytes), schedule.arena_bytes)
    counters, is_first = builder.offset("i8", base(ARENA), own_part), builder.emit(f"icmp eq i64 {thread}, 0")
    first_counters = builder.offset("i8", base(ARENA), schedule.arena_bytes)
    scratch = builder.offset("i8", counters, aligned(8 * len(codes)))
    progress_stride = builder.integer("sdiv", scratch_bytes, 8)
    was_shared: bool | str = False

    def read_clock(position: int) -> None:
        if table.workspace > len(schedule.tensors):
            if team:
                builder.call("void", "GOMP_barrier")
            with builder.when(is_first):
                reading = builder.offset("i64", base(len(schedule.tensors)), 2 * position)
                builder.call("i32", "clock_gettime", ("i32", time.CLOCK_MONOTONIC), ("ptr", reading))

    for position, (code, (_, arguments, commits)) in enumerate(zip(codes, schedule.launches)):
        shared: bool | str = team and code.parallel
        if shared and type(code.work) is not int:
            shared = builder.compare("sge", code.work, _WORTH_SHARING)
        if position and (shared or was_shared):
            with _when_either(builder, shared, was_shared):
                builder.call("void", "GOMP_barrier")
        was_shared = shared
        read_clock(position)
        sharers = builder.choose(shared, threads, 1) if isinstance(shared, str) else threads if shared else 1
        with contextlib.ExitStack() as conditions:
            conditions.enter_context(_when_either(builder, shared or not team, is_first))
            if commits:  # they come last, so every check has run by now
                held = builder.emit(f"load i8, ptr {base(FLAG)}")
                conditions.enter_context(builder.when(builder.emit(f"icmp ne i8 {held}, 0")))
            buffers = [builder.offset("i8", base(which), offset) for which, offset in arguments]
            integers = thread, sharers, progress_stride
            pointers = builder.offset("i64", first_counters, position), scratch, *buffers
            builder.invoke(builder.refer(code.function), integers, pointers, code.numbers)
    read_clock(len(codes))
    return builder.finish("run")
