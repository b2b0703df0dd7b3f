"""Turns LLVM IR into machine code in this process, and a compiled entry point into a Python builtin."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from torchwick.native import threads
from torchwick.native.codegen.builder import Function
from torchwick.native.target import Target

_PYTHON_API = ("PyLong_AsVoidPtr", "PyBool_FromLong", "PyEval_SaveThread", "PyEval_RestoreThread")
_NUMBER_API = ("PyLong_AsLongLong", "PyFloat_AsDouble", "PyErr_Occurred")
_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def module_text(functions: list[Function]) -> str:
    outside = {callee.declaration for function in functions for callee in function.callees if callee not in functions}
    declarations = outside.union(*(function.declarations for function in functions))
    return "\n".join([*sorted(declarations), *(function.text for function in functions)])


def with_callees(function: Function, known: set[str]) -> list[Function]:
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


class Jit:
    """Holds all the machine code made for one target. Functions are named by content, so each is compiled once."""

    def __init__(self, target: Target) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        for name in _PYTHON_API + _NUMBER_API:
            llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
        for name, address in threads.openmp_symbols().items():
            llvm.add_symbol(name, address)
        self._machine = target_machine(target)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        self._compiled: set[str] = set()
        self._definitions: dict[str, _MethodDefinition] = {}  # CPython keeps pointers to these

    def address(self, entry: Function) -> int:
        if functions := with_callees(entry, self._compiled):
            module = llvm.parse_assembly(module_text(functions))
            module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
            module.verify()  # LLVM would abort the process on IR that is malformed
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._machine.emit_object(module)))
            self._engine.finalize_object()
            self._compiled.update(function.name for function in functions)
        return int(self._engine.get_function_address(entry.name))

    def builtin(self, entry: Function) -> Callable[..., bool]:
        if entry.name not in self._definitions:
            definition = _MethodDefinition(b"torchwick_native", self.address(entry), _METH_FASTCALL, None)
            self._definitions[entry.name] = definition
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        make_builtin = signature(("PyCFunction_NewEx", ctypes.pythonapi))
        builtin: Callable[..., bool] = make_builtin(ctypes.addressof(self._definitions[entry.name]), None, None)
        return builtin


jit_for = functools.cache(Jit)
