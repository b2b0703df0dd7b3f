"""Turns LLVM IR into machine code in this process, and a compiled entry point into a Python builtin."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import marshal
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from torchwick.host import cache, interrupts, libraries, openmp, pyruntime, remaking
from torchwick.host.compatibility import ABSENT, resolve, using_llvmlite
from torchwick.host.target import Target
from torchwick.llvm import emitting
from torchwick.llvm.renderer import Rendered

_PYTHON_API = ("PyLong_AsVoidPtr", "PyBool_FromLong", "PyEval_SaveThread", "PyEval_RestoreThread")
_BYTES_API = ("PyBytes_AsString", "PyBytes_Size")
_NUMBER_API = ("PyLong_AsLongLong", "PyLong_FromLongLong", "PyFloat_AsDouble", "PyErr_Occurred")
_SIGNAL_API = ("PyOS_InterruptOccurred",)
_METH_FASTCALL = 0x80

_llvmlites_lock = resolve("llvm.ffi.lib._lock._lock", llvm)  # which it holds during each call
_in_llvm = pyruntime.brief_lock(None if _llvmlites_lock is ABSENT else _llvmlites_lock)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@using_llvmlite()
def import_function(library: Any, name: str) -> None:
    """Lets machine code call it."""
    llvm.add_symbol(name, libraries.address(library, name))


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


class _Object(NamedTuple):
    """The object files that were made in one go."""

    names: list[str]  # of their functions
    needs: list[str]  # the keys of the objects that they call into
    files: list[bytes]


class Jit:
    """Holds all the machine code made for one target. Functions are named by content, so each is compiled once."""

    @using_llvmlite()
    def __init__(self, target: Target) -> None:
        for name in _PYTHON_API + _BYTES_API + _NUMBER_API + _SIGNAL_API:
            import_function(ctypes.pythonapi, name)
        for name, address in (openmp.openmp_symbols() | libraries.system_symbols()).items():
            llvm.add_symbol(name, address)
        self.identity = f"{target} {llvm.llvm_version_info} in parts"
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
        if functions := with_callees(entry, self._homes.keys()):
            names = [function.name for function in functions]
            called = (callee.name for function in functions for callee in function.callees)
            needs = sorted({self._homes[name] for name in called if name in self._homes})
            key = hashlib.sha256(f"{self.identity} {names} {needs}".encode()).hexdigest()
            if not self.load(key):
                interrupts.safe_point()
                made = _Object(names, needs, emitting.object_files(functions, self._target))
                cache.keep(key, marshal.dumps(tuple(made)))
                self._link({key: made})
        return self._homes[entry.name]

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
        files = [llvm.ObjectFileRef.from_data(file) for made in objects.values() for file in made.files]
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
