"""Functions of the loop IR that CPython can call, as it does those with the flag `METH_FASTCALL`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchwick.host.target import host
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import INT, Value, pointer
from torchwick.llvm.jit import jit_for
from torchwick.llvm.renderer import render

OBJECT = INT  # the address of a Python object. Zero as a result raises the exception that has been set.


def start_builtin(name: str) -> tuple[Builder, Value]:
    """Gives the array of its arguments."""
    k = Builder(name)
    k.parameter("self", OBJECT)
    arguments = k.parameter("arguments", pointer(OBJECT.dtype))
    k.parameter("count")
    return k, arguments


def as_builtin(function: Function) -> Callable[..., Any]:
    jit = jit_for(host())
    jit.add(rendered := render(function))
    return jit.builtin(rendered.name)
