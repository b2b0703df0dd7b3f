"""The facts about a processor from which vector widths and tile sizes are derived."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from torchwick.errors import Unsupported

CACHE_LINE = 64


class NoNativeCode(Unsupported):
    """Not for this graph alone, so the user is told."""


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


# The oldest processors that have each set of instructions.
BASELINES = {
    "avx512": Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 64, 32),
    "avx2": Target("x86_64-unknown-linux-gnu", "haswell", "", 32, 16),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32),
}


def _supported(features: Mapping[str, bool]) -> list[str]:
    """Widest first."""
    if platform.machine() == "aarch64":
        return ["neon"]
    needs = {"avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl"), "avx2": ("avx2", "fma", "f16c", "bmi2")}
    return [name for name, needed in needs.items() if all(map(features.get, needed))]


@functools.cache
def host() -> Target:
    """This processor, unless `TORCHWICK_TARGET` names a narrower one."""
    if sys.platform != "linux":
        raise NoNativeCode(f"there is no native code for {sys.platform}")
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    supported, chosen = _supported(features), os.environ.get("TORCHWICK_TARGET", "").lower()
    if not supported:
        raise NoNativeCode(f"there is no native code for this {platform.machine()} processor")
    if chosen and chosen not in supported:
        raise NoNativeCode(f"TORCHWICK_TARGET is {chosen!r}, and this processor has {' and '.join(supported)}")
    if chosen:
        return dataclasses.replace(BASELINES[chosen], triple=llvm.get_process_triple())
    own = {"triple": llvm.get_process_triple(), "cpu": llvm.get_host_cpu_name(), "features": features.flatten()}
    return dataclasses.replace(BASELINES[supported[0]], **own)
