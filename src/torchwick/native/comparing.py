"""A builtin that says whether some words of memory still hold what they did."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torchwick.native.codegen.builder import Builder
from torchwick.native.jit import jit_for
from torchwick.native.target import host


@functools.cache
def words_unchanged(pointer_at: int | None = None) -> Callable[..., bool]:
    """It takes the address of (address, word) pairs, which end with a null one, and stops at the first difference.

    With `pointer_at` it also takes an object. The addresses then count from the pointer so many bytes into that.
    """
    builder = Builder(["ptr %self", "ptr %args", "i64 %count"], returns="ptr")
    cursor, base = builder.stack(8), "0"
    if pointer_at is not None:
        holder = builder.emit(f"load ptr, ptr {builder.offset('ptr', '%args', 1)}")
        base = builder.emit(f"load i64, ptr {builder.offset('i8', holder, pointer_at)}")
    table = builder.call("ptr", "PyLong_AsVoidPtr", ("ptr", builder.emit("load ptr, ptr %args")))
    builder.do(f"store ptr {table}, ptr {cursor}")
    with builder.forever() as leave_unless:
        pair = builder.emit(f"load ptr, ptr {cursor}")
        address = builder.emit(f"load ptr, ptr {pair}")
        leave_unless(builder.emit(f"icmp ne ptr {address}, null"))
        places = builder.offset("i8", address, base), builder.offset("i64", pair, 1)
        found, wanted = (builder.emit(f"load i64, ptr {place}") for place in places)
        leave_unless(builder.compare("eq", found, wanted))
        builder.do(f"store ptr {builder.offset('i64', pair, 2)}, ptr {cursor}")
    is_at_end = builder.emit(f"zext i1 {builder.emit(f'icmp eq ptr {address}, null')} to i64")
    function = builder.finish("compare", builder.call("ptr", "PyBool_FromLong", ("i64", is_at_end)))
    jit_for(host()).add(function)
    return jit_for(host()).builtin(function.name)
