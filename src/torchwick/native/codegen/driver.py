"""The function that runs a schedule's kernels in order, and the CPython builtin that starts it on every thread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torchwick.native.codegen.attention import emit_attention
from torchwick.native.codegen.builder import Builder, Function
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.codegen.matmul import emit_matmul
from torchwick.native.codegen.nests import emit_loops, emit_scan
from torchwick.native.kernels import Attention, Kernel, Loops, Matmul, Scan
from torchwick.native.schedule.memory import aligned
from torchwick.native.schedule.pipeline import ARENA, FLAG, Schedule
from torchwick.native.target import CACHE_LINE, Target

# In scalar operations: what outweighs a barrier, and what outweighs waking the team or giving up the GIL.
_WORTH_SHARING, _WORTH_A_TEAM = 150_000, 500_000
_LARGEST_STACK_ARENA = 16_384

_EMITTERS: dict[type, Callable[[Emitter, Any, bool], None]] = {
    Loops: emit_loops,
    Scan: emit_scan,
    Matmul: emit_matmul,
    Attention: emit_attention,
}


class KernelCode(NamedTuple):
    function: Function
    scratch_bytes: int
    work: int
    parallel: bool


class Entry(NamedTuple):
    """A builtin that takes the address of each tensor, and returns whether all checks held."""

    function: Function
    takes_workspace: bool  # after the tensors come the workspace's address and the number of threads
    arena_bytes: int
    scratch_bytes: int  # per thread, after the arena


@functools.lru_cache(maxsize=4096)
def kernel_code(kernel: Kernel, slots: int, target: Target) -> KernelCode:
    emitter, work = Emitter(slots, target), kernel.work
    parallel = work >= _WORTH_SHARING and len(kernel.variables) > isinstance(kernel, Scan)
    _EMITTERS[type(kernel)](emitter, kernel, parallel)
    return KernelCode(emitter.builder.finish(type(kernel).__name__.lower()), emitter.scratch_bytes, work, parallel)


def entry_code(schedule: Schedule, target: Target, has_team: bool) -> Entry:
    codes = [kernel_code(launch.kernel, len(launch.arguments), target) for launch in schedule.launches]
    # Each thread's memory starts with its progress counters, one for each launch.
    scratch_bytes = aligned(8 * len(codes)) + max([CACHE_LINE, *(code.scratch_bytes for code in codes)])
    long = sum(code.work for code in codes) >= _WORTH_A_TEAM
    team = has_team and long and any(code.parallel for code in codes)
    takes_workspace = long or not schedule.tensors or schedule.arena_bytes + scratch_bytes > _LARGEST_STACK_ARENA
    body = _body(schedule, codes, scratch_bytes, team)

    # The table holds the arguments, then the status flag.
    count = len(schedule.tensors)
    builder = Builder(["ptr %self", "ptr %args", "i64 %count"], returns="ptr")
    table = builder.stack(8 * (count + 3))
    workspace, threads, flag = (builder.offset("ptr", table, count + extra) for extra in range(3))
    with builder.loop(0, count + 2 * takes_workspace, carried=[("i1", "1")]) as loop:
        number = builder.emit(f"load ptr, ptr {builder.offset('ptr', '%args', loop.counter)}")
        address = builder.call("ptr", "PyLong_AsVoidPtr", ("ptr", number))
        builder.do(f"store ptr {address}, ptr {builder.offset('ptr', table, loop.counter)}")
        # A tensor whose storage was freed has no address.
        loop.carried[0] = builder.emit(f"and i1 {loop.carried[0]}, {builder.emit(f'icmp ne ptr {address}, null')}")
    builder.do(f"store i8 {builder.emit(f'zext i1 {loop.carried[0]} to i8')}, ptr {flag}")
    if not takes_workspace:
        builder.do(f"store ptr {builder.stack(schedule.arena_bytes + scratch_bytes)}, ptr {workspace}")
    with builder.when(loop.carried[0]):
        size = builder.emit(f"load i64, ptr {threads}") if team else 1
        if any(code.parallel for code in codes):
            with builder.loop(0, size) as member:
                start = builder.integer(
                    "add", builder.integer("mul", member.counter, scratch_bytes), schedule.arena_bytes
                )
                builder.clear(builder.offset("i8", builder.emit(f"load ptr, ptr {workspace}"), start), 8 * len(codes))
        state = builder.call("ptr", "PyEval_SaveThread") if long else None
        if team:
            size = builder.emit(f"trunc i64 {size} to i32")
            builder.call(
                "void", "GOMP_parallel", ("ptr", builder.refer(body)), ("ptr", table), ("i32", size), ("i32", 0)
            )
        else:
            builder.invoke(builder.refer(body), (), [table])
        if state:
            builder.call("void", "PyEval_RestoreThread", ("ptr", state))
    held = builder.emit(f"zext i8 {builder.emit(f'load i8, ptr {flag}')} to i64")
    function = builder.finish("entry", builder.call("ptr", "PyBool_FromLong", ("i64", held)))
    return Entry(function, takes_workspace, schedule.arena_bytes, scratch_bytes)


def _body(schedule: Schedule, codes: list[KernelCode], scratch_bytes: int, team: bool) -> Function:
    builder, count = Builder(["ptr %table"]), len(schedule.tensors)

    def team_member(query: str) -> str:
        return builder.emit(f"sext i32 {builder.call('i32', query)} to i64")

    def base(which: int | str) -> str:
        entry = builder.offset("ptr", "%table", {ARENA: count, FLAG: count + 2}.get(str(which), which))
        return entry if which == FLAG else builder.emit(f"load ptr, ptr {entry}")

    # The team may be smaller than was asked for, so each thread asks.
    thread, threads = (team_member("omp_get_thread_num"), team_member("omp_get_num_threads")) if team else ("0", "1")
    own_part = builder.integer("add", builder.integer("mul", thread, scratch_bytes), schedule.arena_bytes)
    counters, is_first = builder.offset("i8", base(ARENA), own_part), builder.emit(f"icmp eq i64 {thread}, 0")
    first_counters = builder.offset("i8", base(ARENA), schedule.arena_bytes)
    scratch = builder.offset("i8", counters, aligned(8 * len(codes)))
    for position, (code, (_, arguments, commits)) in enumerate(zip(codes, schedule.launches)):
        if team and position and (code.parallel or codes[position - 1].parallel):
            builder.call("void", "GOMP_barrier")
        alone = team and not code.parallel
        with contextlib.ExitStack() as conditions:
            if alone:
                conditions.enter_context(builder.when(is_first))
            if commits:  # they come last, so every check has run by now
                held = builder.emit(f"load i8, ptr {base(FLAG)}")
                conditions.enter_context(builder.when(builder.emit(f"icmp ne i8 {held}, 0")))
            buffers = [builder.offset("i8", base(which), offset) for which, offset in arguments]
            integers = thread, 1 if alone else threads, scratch_bytes // 8
            pointers = builder.offset("i64", first_counters, position), scratch, *buffers
            builder.invoke(builder.refer(code.function), integers, pointers)
    return builder.finish("run")
