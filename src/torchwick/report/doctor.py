"""`torchwick doctor`: what a bug report should say about the machine."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Iterator

import numpy
import torch
from rich.filesize import decimal

from torchwick import __version__
from torchwick.errors import Unsupported
from torchwick.host import cache, compatibility, openmp, self_test, target
from torchwick.report.findings import counted

_VECTOR_FEATURES = ("avx", "amx", "fma", "f16c", "bmi2", "neon", "dotprod", "i8mm", "bf16", "sve", "sme")


def doctor(options: argparse.Namespace) -> int:
    """Its exit code says whether native code works."""
    facts = dict(_versions())
    try:
        facts |= _native_code()
    except Unsupported as reason:
        facts["Native code"] = f"none: {reason.cause}"
    pool = "PyTorch's OpenMP pool" if openmp.openmp_symbols() else "native code uses one, as PyTorch has no OpenMP"
    facts["Threads"] = f"{torch.get_num_threads()} on {counted(os.cpu_count() or 1, 'processor')}; {pool}"
    facts["Cache"] = f"{cache.folder()}: {cache_contents()} of {decimal(cache.limit())}"
    settings = sorted(name for name in os.environ if name.startswith(("TORCHWICK_", "OMP_", "KMP_")))
    facts["Environment"] = " ".join(f"{name}={os.environ[name]}" for name in settings) or "nothing set"
    for name, fact in facts.items():
        print(f"{name + ':':<13}{fact}")
    return int(facts.get("Self-test") != self_test.PASSED)


def cache_contents() -> str:
    entries = cache.entries()
    return f"{counted(len(entries), 'file')}, {decimal(sum(size for _, size, _ in entries))}"


def _versions() -> Iterator[tuple[str, str]]:
    yield "torchwick", __version__
    yield "Python", f"{platform.python_implementation()} {platform.python_version()}"
    yield "PyTorch", torch.__version__
    yield "NumPy", numpy.__version__
    yield "System", platform.platform()


def _native_code() -> Iterator[tuple[str, str]]:
    with compatibility.using_llvmlite():
        import llvmlite.binding as llvm

        from torchwick.kernels.gemm.microkernels import MICROKERNELS

        yield "llvmlite", f"{compatibility.LLVMLITE.version}, with LLVM {'.'.join(map(str, llvm.llvm_version_info))}"
    found = target.detected()
    yield "Processor", f"{found.cpu}, {found.triple}"
    yield "Features", " ".join(sorted(name for name in found.features if name.startswith(_VECTOR_FEATURES)))
    chosen: dict[str, str] = {}
    for micro in (micro for micro in MICROKERNELS if micro.features <= found.features):
        operands = " x ".join(str(dtype).removeprefix("torch.") for dtype in (micro.a, micro.b))
        telling = micro.features - target.AVX512 or micro.features & {"avx512f"} or micro.features & {"avx2"}
        chosen.setdefault(operands, "+".join(sorted(telling)) or "plain")
    yield "Kernels", ", ".join(f"{operands}: {features}" for operands, features in chosen.items())
    yield "Self-test", self_test.outcome(str(found), is_asked_anew=True)
