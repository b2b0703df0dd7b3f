"""Turns LLVM IR into machine code in this process, and a compiled entry point into a Python builtin."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import json
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from torchwick import cache, interrupts, pyruntime
from torchwick.native import threads
from torchwick.native.codegen.builder import Function
from torchwick.native.target import Target

_PYTHON_API = ("PyLong_AsVoidPtr", "PyBool_FromLong", "PyEval_SaveThread", "PyEval_RestoreThread")
_NUMBER_API = ("PyLong_AsLongLong", "PyFloat_AsDouble", "PyErr_Occurred")
_METH_FASTCALL = 0x80

_in_llvm = pyruntime.brief_lock(llvm.ffi.lib._lock._lock)  # llvmlite's own, which it holds during each call


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def module_text(functions: list[Function]) -> str:
    outside = {callee.declaration for function in functions for callee in function.callees if callee not in functions}
    declarations = outside.union(*(function.declarations for function in functions))
    return "\n".join([*sorted(declarations), *(function.text for function in functions)])


def with_callees(function: Function, known: Container[str]) -> list[Function]:
    """The function and all that it needs, less the known ones."""
    found: dict[Function, None] = {}
    pending = [function]
    while pending:
        function = pending.pop()
        if function not in found and function.name not in known:
            found[function] = None
            pending += function.callees
    return list(found)


def target_machine(target: Target) -> Any:
    description = llvm.Target.from_triple(target.triple)
    return description.create_target_machine(target.cpu, target.features, opt=2, codemodel="jitdefault", jit=True)


def object_code(functions: list[Function], machine: Any) -> bytes:
    module = llvm.parse_assembly(module_text(functions))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # LLVM would abort the process on IR that is malformed
    return bytes(machine.emit_object(module))


class _Object(NamedTuple):
    """An object file."""

    names: list[str]  # of its functions
    needs: list[str]  # the keys of the objects that it calls into
    code: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(self[:2]).encode() + b"\n" + self.code

    @staticmethod
    def of(stored: bytes) -> _Object:
        header, _, code = stored.partition(b"\n")
        names, needs = json.loads(header)
        return _Object(names, needs, code)


class Jit:
    """Holds all the machine code made for one target. Functions are named by content, so each is compiled once."""

    def __init__(self, target: Target) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        for name in _PYTHON_API + _NUMBER_API:
            llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
        for name, address in threads.openmp_symbols().items():
            llvm.add_symbol(name, address)
        self.identity = f"{target} {llvm.llvm_version_info}"
        self._machine = target_machine(target)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        self._homes: dict[str, str] = {}  # for each function, the key of the object that holds it
        self._loaded: set[str] = set()
        self._definitions: dict[str, _MethodDefinition] = {}  # CPython keeps pointers to these

    def add(self, entry: Function) -> str:
        """Compiles or fetches what is new of the function and its callees. Gives a key for `load`."""
        if functions := with_callees(entry, self._homes.keys()):
            names = [function.name for function in functions]
            called = (callee.name for function in functions for callee in function.callees)
            needs = sorted({self._homes[name] for name in called if name in self._homes})
            key = hashlib.sha256(f"{self.identity} {names} {needs}".encode()).hexdigest()
            if not self.load(key):
                interrupts.safe_point()
                made = _Object(names, needs, object_code(functions, self._machine))
                cache.keep(key, made.to_bytes())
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
                found[key] = _Object.of(stored)
                pending += found[key].needs
        self._link(found)
        return True

    def _link(self, objects: dict[str, _Object]) -> None:
        files = [llvm.ObjectFileRef.from_data(made.code) for made in objects.values()]
        with _in_llvm:
            for file in files:
                self._engine.add_object_file(file)
            self._engine.finalize_object()
            for key, made in objects.items():
                self._homes.update(dict.fromkeys(made.names, key))
                self._loaded.add(key)

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def builtin(self, name: str) -> Callable[..., Any]:
        if name not in self._definitions:
            self._definitions[name] = _MethodDefinition(b"torchwick_native", self.address(name), _METH_FASTCALL, None)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        make_builtin = signature(("PyCFunction_NewEx", ctypes.pythonapi))
        builtin: Callable[..., Any] = make_builtin(ctypes.addressof(self._definitions[name]), None, None)
        return builtin


jit_for = functools.cache(Jit)
