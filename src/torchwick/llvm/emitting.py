"""Has LLVM make object files, on every core."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import os
import threading
from typing import Any

import llvmlite.binding as llvm

from torchwick.host import background
from torchwick.host.compatibility import using_llvmlite
from torchwick.host.target import Target
from torchwick.llvm.renderer import Rendered, module_text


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


class Emission:
    """The making of one object file. Only `run` is for another thread, which then needs the GIL just once.

    llvmlite takes one lock for all its calls. That one needs none, as it has its context and machine to itself.
    """

    @using_llvmlite()
    def __init__(self, functions: list[Rendered], machine: Any) -> None:
        self._machine = machine
        self._module = _module(functions, machine)
        self._emit = getattr(llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
        self._error = llvm.ffi.OutputString()
        self._buffer: Any = None
        self._claim = threading.Lock()  # a pool that fails to start a thread may still run what it was given

    @using_llvmlite()
    def run(self) -> None:
        if self._emit and self._claim.acquire(blocking=False):
            self._buffer = self._emit(self._machine, self._module, 1, self._error)

    @using_llvmlite()
    def file(self) -> bytes:
        if not self._emit:
            return bytes(self._machine.emit_object(self._module))
        if not (buffer := self._buffer):
            raise RuntimeError(str(self._error))
        library = llvm.ffi.lib
        try:
            return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
        finally:
            library.LLVMPY_DisposeMemoryBuffer(buffer)


def object_code(functions: list[Rendered], machine: Any) -> bytes:
    (emission := Emission(functions, machine)).run()
    return emission.file()


@using_llvmlite()
def assembly(functions: list[Rendered], machine: Any) -> str:
    return str(machine.emit_assembly(_module(functions, machine)))


class Workers:
    """Threads that run emissions while the caller goes on writing kernels."""

    def __init__(self) -> None:
        self._pool: concurrent.futures.ThreadPoolExecutor | None = None
        self._running: list[concurrent.futures.Future[None]] = []

    def start(self, emission: Emission, is_last: bool) -> None:
        if not (self._pool or is_last) and (count := _cores() - background.is_in_a_job()) > 1:
            self._pool = concurrent.futures.ThreadPoolExecutor(count, "torchwick LLVM")
        with contextlib.suppress(RuntimeError):  # no pool takes work once the main thread has ended
            if self._pool:
                self._running.append(self._pool.submit(emission.run))
                return
        emission.run()

    def wait(self) -> None:
        for future in self._running:
            future.result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
