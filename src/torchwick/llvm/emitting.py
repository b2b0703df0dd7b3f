"""Has LLVM make object files, on every core."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import os
from typing import Any

import llvmlite.binding as llvm

from torchwick.host import background
from torchwick.host.compatibility import using_llvmlite
from torchwick.host.target import Target
from torchwick.llvm.renderer import Rendered, module_text

_WORTH_A_THREAD = 30_000  # characters of LLVM's text


@using_llvmlite()
def target_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    description = llvm.Target.from_triple(target.triple)
    # A second path for each division of small numbers can take a fifth of LLVM's time, and AMD's dividers need none.
    features = target.llvm_features + ",-idivq-to-divl" * ("sse4a" in target.features)
    return description.create_target_machine(target.cpu, features, opt=2, codemodel="jitdefault", jit=True)


def _module(functions: list[Rendered], machine: Any) -> Any:
    module = llvm.parse_assembly(module_text(functions), llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()  # LLVM would abort the process on IR that is malformed
    return module


@using_llvmlite()
def object_code(functions: list[Rendered], machine: Any) -> bytes:
    """llvmlite takes one lock for all its calls. This one needs none, as it has its context and machine to itself."""
    library = llvm.ffi.lib
    module = _module(functions, machine)
    if (emit := getattr(library.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)) is None:
        return bytes(machine.emit_object(module))
    with llvm.ffi.OutputString() as error:
        if not (buffer := emit(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


@using_llvmlite()
def assembly(functions: list[Rendered], machine: Any) -> str:
    return str(machine.emit_assembly(_module(functions, machine)))


def object_files(functions: list[Rendered], target: Target) -> list[bytes]:
    """They may call into each other, and so must be linked together."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores - background.is_in_a_job(), sum(map(_cost, functions)) // _WORTH_A_THREAD, len(functions))
    if threads > 1:
        with contextlib.suppress(RuntimeError):  # no pool takes work once the main thread has ended
            return _on_threads(functions, target, threads)
    return [object_code(functions, target_machine(target))]


def _on_threads(functions: list[Rendered], target: Target, threads: int) -> list[bytes]:
    # More parts than threads, longest first, since the length of a function's text only hints at its time.
    parts: list[list[Rendered]] = [[] for _ in range(min(2 * threads, len(functions)))]
    for function in sorted(functions, key=_cost, reverse=True):
        min(parts, key=lambda part: sum(map(_cost, part))).append(function)
    machines = [target_machine(target) for _ in parts]
    with concurrent.futures.ThreadPoolExecutor(threads, "torchwick LLVM") as pool:
        return list(pool.map(object_code, parts, machines))


def _cost(function: Rendered) -> int:
    return len(function.text)
