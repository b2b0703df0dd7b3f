"""The C functions that native code calls, and where each system keeps them."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import torch  # noqa: F401  (it loads the libraries)

_MATH = "cos", "cosh", "fmod", "hypot", "pow", "sin", "sinh", "tan"
C_LIBRARY = ("memcpy", "memmove", "memset", *_MATH, *(f"{name}f" for name in _MATH))


class _Loaded:
    """Those of some DLLs that are in the process. Windows does not search the ones that a library depends on."""

    def __init__(self, *names: str) -> None:
        find = ctypes.CDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        self._libraries = [ctypes.CDLL(name, handle=handle) for name in names if (handle := find(name))]

    def __getattr__(self, name: str) -> Any:
        for library in self._libraries:
            if hasattr(library, name):
                return getattr(library, name)
        raise AttributeError(name)


@functools.cache
def pytorch() -> Any:
    """Has the functions of PyTorch and of its OpenMP as attributes."""
    if sys.platform == "win32":
        return _Loaded("torch_cpu.dll", "torch_python.dll", "libiomp5md.dll", "libomp.dll")
    return ctypes.CDLL(sys.modules["torch._C"].__file__)


def address(library: Any, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def system_symbols() -> dict[str, int]:
    """Those that LLVM would not find by itself, or would find in an older C library than PyTorch's."""
    if sys.platform != "win32":
        return {}
    library = _Loaded("ucrtbase.dll", "kernel32.dll", "ntdll.dll")
    names = *C_LIBRARY, "__chkstk", "QueryPerformanceCounter", "QueryPerformanceFrequency"
    return {name: address(library, "_hypotf" if name == "hypotf" else name) for name in names}
