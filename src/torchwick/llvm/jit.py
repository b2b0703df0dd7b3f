"""Turns LLVM IR into machine code in this process, and a compiled entry point into a Python builtin."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import hashlib
import marshal
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from torchwick.host import cache, interrupts, libraries, openmp, pyruntime, remaking, torch_private
from torchwick.host.compatibility import ABSENT, resolve, using_llvmlite
from torchwick.host.target import Target
from torchwick.llvm import emitting
from torchwick.llvm.renderer import Rendered

_PYTHON_API = ("PyLong_AsVoidPtr", "PyBool_FromLong", "PyEval_SaveThread", "PyEval_RestoreThread")
_BYTES_API = ("PyBytes_AsString", "PyBytes_Size")
_NUMBER_API = ("PyLong_AsLongLong", "PyLong_FromLongLong", "PyFloat_AsDouble", "PyErr_Occurred")
_ERROR_API = ("PyErr_NoMemory",)
_SIGNAL_API = ("PyOS_InterruptOccurred",)
_METH_FASTCALL = 0x80
_BATCH_LENGTH = 20_000  # characters of LLVM's text, which repay a thread and an object file

_llvmlites_lock = resolve("llvm.ffi.lib._lock._lock", llvm)  # which it holds during each call
_in_llvm = pyruntime.brief_lock(None if _llvmlites_lock is ABSENT else _llvmlites_lock)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _outside_symbols() -> dict[str, int]:
    """Those that machine code may call."""
    python = (*_PYTHON_API, *_BYTES_API, *_NUMBER_API, *_ERROR_API, *_SIGNAL_API)
    symbols = {name: libraries.address(ctypes.pythonapi, name) for name in python}
    pytorch = libraries.pytorch()
    symbols |= {name: libraries.address(pytorch, name) for name in torch_private.C_ALLOCATION if hasattr(pytorch, name)}
    return symbols | openmp.openmp_symbols() | libraries.system_symbols()


def with_callees(function: Rendered, known: Container[str]) -> list[Rendered]:
    """The function and all that it needs, less the known ones."""
    found: dict[Rendered, None] = {}
    pending = [function]
    while pending:
        function = pending.pop()
        if function not in found and function.name not in known:
            found[function] = None
            pending += function.callees
    return list(found)


def _batches(
    parts: Iterable[Rendered], make_entry: Callable[[], Rendered], known: Container[str]
) -> Iterator[tuple[list[Rendered], bool]]:
    """Each calls only into itself and what is known by then. The last is marked."""
    batch: dict[Rendered, None] = {}
    for part in (part for part in parts if part not in batch and part.name not in known):
        batch |= dict.fromkeys(with_callees(part, known))
        if sum(len(function.text) for function in batch) >= _BATCH_LENGTH:
            yield list(batch), False
            batch = {}
    if batch := batch | dict.fromkeys(with_callees(make_entry(), known)):
        yield list(batch), True


class _Object(NamedTuple):
    names: list[str]  # of its functions
    needs: list[str]  # the keys of the objects that they call into
    file: bytes


class Jit:
    """Holds all the machine code made for one target. Functions are named by content, so each is compiled once."""

    @using_llvmlite()
    def __init__(self, target: Target) -> None:
        for name, address in _outside_symbols().items():
            llvm.add_symbol(name, address)
        self.identity = f"{target} {llvm.llvm_version_info} in batches"
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), emitting.target_machine(target))
        self._homes: dict[str, str] = {}  # for each function, the key of the object that holds it
        self._target = target
        self._builtins: dict[str, Callable[..., Any]] = {}
        self._loaded: set[str] = set()
        self._definitions: dict[str, _MethodDefinition] = {}
        # A builtin points into its definition and the machine code, and owns neither. At exit it can outlive this
        # module, so both must stay until the process is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def add(self, entry: Rendered) -> str:
        """Compiles or fetches what is new of the function and its callees. Gives a key for `load`."""
        return self.add_after((), lambda: entry)

    def add_after(self, parts: Iterable[Rendered], make_entry: Callable[[], Rendered]) -> str:
        """Like `add`. LLVM starts on the first of the entry's callees while the others are still being made.

        `make_entry` is called after the parts, and again for the result.
        """
        homes = collections.ChainMap[str, str]({}, self._homes)
        begun: dict[str, tuple[list[str], list[str], emitting.Emission]] = {}
        with contextlib.closing(emitting.Workers()) as workers:
            for batch, is_last in _batches(parts, make_entry, homes):
                names = [function.name for function in batch]
                called = (callee.name for function in batch for callee in function.callees)
                needs = sorted({homes[name] for name in called if name in homes})
                key = hashlib.sha256(f"{self.identity} {names} {needs}".encode()).hexdigest()
                if not self.load(key):
                    interrupts.safe_point()
                    begun[key] = names, needs, emitting.Emission(batch, emitting.target_machine(self._target))
                    workers.start(begun[key][2], is_last)
                homes.update(dict.fromkeys(names, key))
            workers.wait()
        made = {key: _Object(names, needs, emission.file()) for key, (names, needs, emission) in begun.items()}
        for key, each in made.items():
            cache.keep(key, marshal.dumps(tuple(each)))
        self._link({key: each for key, each in made.items() if key not in self._loaded})
        return homes[make_entry().name]

    def load(self, key: str) -> bool:
        """Links nothing unless all that is needed is there, since LLVM aborts the process over a missing function."""
        found: dict[str, _Object] = {}
        pending = [key]
        while pending:
            if (key := pending.pop()) not in self._loaded and key not in found:
                if (stored := cache.fetch(key)) is None:
                    return False
                found[key] = _Object(*marshal.loads(stored))
                pending += found[key].needs
        self._link(found)
        return True

    @using_llvmlite()
    def _link(self, objects: dict[str, _Object]) -> None:
        files = [llvm.ObjectFileRef.from_data(made.file) for made in objects.values()]
        with _in_llvm:
            for file in files:
                self._engine.add_object_file(file)
            self._engine.finalize_object()
            for key, made in objects.items():
                self._homes.update(dict.fromkeys(made.names, key))
                self._loaded.add(key)

    @using_llvmlite()
    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def builtin(self, name: str) -> Callable[..., Any]:
        with _in_llvm:  # a definition must never be replaced
            return self._builtin(name)

    def _builtin(self, name: str) -> Callable[..., Any]:
        if name not in self._builtins:
            self._definitions[name] = _MethodDefinition(b"torchwick_native", self.address(name), _METH_FASTCALL, None)
            signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
            make_builtin = signature(("PyCFunction_NewEx", ctypes.pythonapi))
            builtin = make_builtin(ctypes.addressof(self._definitions[name]), None, None)
            self._builtins[name] = remaking.made_by(builtin, _stored_builtin, self._target, self._homes[name], name)
        return self._builtins[name]


def _stored_builtin(target: Target, key: str, name: str) -> Callable[..., Any]:
    if not jit_for(target).load(key):
        raise LookupError("its machine code has left the disk cache")
    return jit_for(target).builtin(name)


jit_for = functools.cache(Jit)
