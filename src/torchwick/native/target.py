"""The facts about a processor from which vector widths and tile sizes are derived."""

from __future__ import annotations

import functools
import platform
import sys
from dataclasses import dataclass

from torchwick.errors import Unsupported

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    def lanes(self, itemsize: int = 4) -> int:
        return self.vector_bytes // itemsize

    @property
    def has_mask_registers(self) -> bool:
        return self.vector_bytes == 64

    @property
    def tile_vectors(self) -> int:
        """The width of a register tile, which leaves room for six rows."""
        return self.registers // 8


@functools.cache
def host() -> Target:
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    machine = platform.machine()
    if sys.platform != "linux":
        raise Unsupported(f"there is no native code for {sys.platform}")
    if machine == "aarch64":
        vector_bytes, registers = 16, 32
    elif all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        vector_bytes, registers = 64, 32
    elif all(features.get(name) for name in ("avx2", "fma", "f16c")):
        vector_bytes, registers = 32, 16
    else:
        raise Unsupported(f"there is no native code for this {machine} processor")
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)
