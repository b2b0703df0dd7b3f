"""Hands out a kernel's tasks. Cores are rarely equally fast, so a thread that ends its own run helps with the others'.

Each thread has a counter of how many tasks of its run have been taken. `%progress` points to the first thread's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torchwick.native.codegen.builder import Builder, Integer


@contextlib.contextmanager
def tasks(builder: Builder, count: Integer, parallel: bool, worth_helping: Integer = 1) -> Iterator[Integer]:
    """Loops over this thread's tasks. It joins another's run only while `worth_helping` tasks are left there."""
    if not parallel:
        with builder.loop(0, count) as task:
            yield task.counter
        return
    with builder.loop(0, "%threads") as visit:
        owner = builder.integer("srem", builder.integer("add", "%thread", visit.counter), "%threads")
        start, stop = builder.share(count, owner)
        counter = builder.offset("i64", "%progress", builder.integer("mul", owner, "%progress_stride"))
        reached = builder.integer("add", start, builder.emit(f"load atomic i64, ptr {counter} monotonic, align 8"))
        is_worth = builder.emit(f"icmp sge i64 {builder.integer('sub', stop, reached)}, {worth_helping}")
        is_own = builder.emit(f"icmp eq i64 {visit.counter}, 0")
        with builder.when(builder.emit(f"or i1 {is_own}, {is_worth}")), builder.forever() as leave_unless:
            taken = builder.integer("add", start, builder.emit(f"atomicrmw add ptr {counter}, i64 1 monotonic"))
            leave_unless(builder.emit(f"icmp slt i64 {taken}, {stop}"))
            yield taken
