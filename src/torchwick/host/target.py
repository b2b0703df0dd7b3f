"""A processor, as the set of its features."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
import sys
from dataclasses import dataclass

import torch

from torchwick.errors import Unsupported
from torchwick.host import self_test
from torchwick.host.compatibility import using_llvmlite

CACHE_LINE = 64
_SYSTEMS = {"linux": "linux", "win32": "windows", "darwin": "darwin"}  # by Python's names, with LLVM's


class NoNativeCode(Unsupported):
    """Not for this graph alone, so the user is told."""


# Features have LLVM's names.
AVX2 = frozenset(["avx2", "fma", "f16c", "bmi2"])
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
AVX_VNNI = AVX2 | {"avxvnni"}
AVX512_VNNI = AVX512 | {"avx512vnni"}
AVX512_BF16 = AVX512 | {"avx512bf16"}
NEON = frozenset(["neon"])
NEON_DOT = NEON | {"dotprod"}
NEON_I8MM = NEON_DOT | {"i8mm"}
NEON_BF16 = NEON | {"bf16"}
_ARM_CAPABILITIES = {"dotprod": "dot", "i8mm": "i8mm", "bf16": "bf16"}  # by PyTorch's names


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    llvm_features: str  # what LLVM may use beyond that processor's own
    features: frozenset[str]  # those that kernels are chosen and shaped by

    @property
    def system(self) -> str:
        return next(name for name in _SYSTEMS.values() if name in self.triple)

    @property
    def vector_bytes(self) -> int:
        return 64 if self.features >= AVX512 else 32 if self.features >= AVX2 else 16

    @property
    def registers(self) -> int:
        return 32 if self.features >= AVX512 or self.features >= NEON else 16

    @property
    def has_mask_registers(self) -> bool:
        return self.features >= AVX512

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.features >= AVX512_BF16 or self.features >= NEON_BF16

    def lanes(self, itemsize: int = 4) -> int:
        return self.vector_bytes // itemsize

    def __str__(self) -> str:
        return f"{self.triple} {self.cpu} {self.llvm_features} {sorted(self.features)}"


# The oldest processors that have each set of features, widest first.
BASELINES = {
    "avx512": Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", AVX512),
    "avx2": Target("x86_64-unknown-linux-gnu", "haswell", "", AVX2),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon", NEON),
}


@functools.cache
def host() -> Target:
    """What native code may be run for."""
    target = detected()
    if self_test.is_needed() and (outcome := self_test.outcome(str(target))) != self_test.PASSED:
        raise NoNativeCode(f"native code has failed its self-test ({outcome}); `torchwick doctor` says more")
    return target


@using_llvmlite()
def detected() -> Target:
    """This processor, unless `TORCHWICK_TARGET` names a narrower one."""
    if sys.platform not in _SYSTEMS:
        raise NoNativeCode(f"there is no native code for {sys.platform}")
    import llvmlite.binding as llvm

    found = llvm.get_host_cpu_features()
    features = frozenset(name for name, is_present in found.items() if is_present)
    unreported = _arm_features() if platform.machine().lower() in ("aarch64", "arm64") else []
    features |= frozenset(unreported)
    supported = [name for name, baseline in BASELINES.items() if baseline.features <= features]
    chosen = os.environ.get("TORCHWICK_TARGET", "").lower()
    if not supported:
        raise NoNativeCode(f"there is no native code for this {platform.machine()} processor")
    if chosen and chosen not in supported:
        raise NoNativeCode(f"TORCHWICK_TARGET is {chosen!r}, and this processor has {' and '.join(supported)}")
    if chosen:
        return dataclasses.replace(BASELINES[chosen], triple=llvm.get_process_triple())
    enabled = ",".join(filter(None, [found.flatten(), *(f"+{name}" for name in unreported)]))
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), enabled, features)


def _arm_features() -> list[str]:
    """LLVM does not ask the system about these."""
    known = torch.cpu.get_capabilities()
    return ["neon", *(name for name, key in _ARM_CAPABILITIES.items() if known.get(key))]


def host_has(features: frozenset[str]) -> bool:
    try:
        return features <= host().features
    except Unsupported:
        return False


def multiplies_bfloat16() -> bool:
    """Whether this processor has an instruction for it."""
    try:
        return host().multiplies_bfloat16
    except Unsupported:
        return False
