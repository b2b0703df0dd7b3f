"""Every family of kernel compiles to Mach-O, and imports only what macOS, CPython and PyTorch's wheel export."""

import ctypes
import pathlib
import zipfile

import llvmlite.binding as llvm
import pytest
import torch
from llvm import mach_o
from native_kernels.families import FAMILIES
from oracle import cases
from torch.nn import functional

import torchwick
from torchwick.host import libraries, openmp, target, torch_private
from torchwick.host.settings import CodeSettings
from torchwick.kernels.mt19937 import mask_drawer
from torchwick.llvm import emitting, jit
from torchwick.llvm.launcher import Launcher
from torchwick.llvm.renderer import render
from torchwick.schedule import pipeline
from torchwick.schedule.pipeline import schedule

pytestmark = [pytest.mark.linux, pytest.mark.sweep]

WHEELS = sorted(pathlib.Path(__file__).parents[2].glob(".pythons/macos/torch-*.whl"))
APPLE = target.Target("arm64-apple-darwin23.0.0", "apple-m2", "", target.NEON_I8MM | target.NEON_BF16)
LIBSYSTEM = {*libraries.C_LIBRARY, "bzero", "clock_gettime", "memset_pattern16"}
OPENMP = {*openmp.GNU_INTERFACE, *openmp.QUERIES}


def library_math(x, y):
    return x.sin() + x.cos() + x.tan() + x.sinh() + x.cosh() + x.pow(y) + x.fmod(y) + x.hypot(y)


def narrow_math(x, y):
    return (x.half() + y.bfloat16()).round().half(), x.long() // y.long().clamp(min=1), x.double().half()


def quantized(precision):
    model = torchwick.quantize(torch.nn.Linear(128, 64), precision)
    return model, lambda a, b, c, d: [(a, 128)]


def pairs(a, b, c, d):
    return [(a, b)] * 2


PROGRAMS = {name: lambda family=family: family for name, family in FAMILIES.items()} | {
    "library math": lambda: (lambda x, y: (library_math(x, y), library_math(x.double(), y.double())), pairs),
    "narrow math": lambda: (narrow_math, pairs),
    "winograd": lambda: (functional.conv2d, lambda a, b, c, d: [(1, 48, 18, 18), (48, 48, 3, 3)]),
    "decoding": lambda: (functional.linear, lambda a, b, c, d: [(1, 256), (256, 256)]),
    **{precision: lambda precision=precision: quantized(precision) for precision in ("bfloat16", "int8", "int4")},
}


def imports_of(entry):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return mach_o.symbols(emitting.object_code(jit.with_callees(entry, ()), emitting.target_machine(APPLE)))[1]


def assert_exported(imports):
    others = imports - LIBSYSTEM - OPENMP
    assert all(name.startswith("Py") and hasattr(ctypes.pythonapi, name) for name in others), others


@cases("make", PROGRAMS)
def test_a_family(make, monkeypatch, uncached):
    imports = set()

    def for_apple_too(partition, roots, host, **options):
        launcher = Launcher(schedule(partition, roots, APPLE), APPLE, CodeSettings.current()._replace(has_openmp=True))
        imports.update(imports_of(launcher.entry().function))
        return schedule(partition, roots, host, **options)

    monkeypatch.setattr(pipeline, "schedule", for_apple_too)
    function, shapes = make()
    with torch.no_grad():
        torchwick.compile(function, fullgraph=True)(*map(torch.randn, shapes(130, 90, 24, 3)))
    assert imports
    assert_exported(imports)


def test_the_mask_drawer():
    assert_exported(imports_of(render(mask_drawer())))


@pytest.mark.skipif(not WHEELS, reason="`make test-macos` downloads the wheel")
def test_the_wheel_exports_what_is_asked_of_it():
    wanted = {
        "libomp": OPENMP,
        "libtorch_cpu": {torch_private.C_EMPTY_STRIDED, torch_private.C_RELEASE, "aoti_torch_dtype_float32"},
        "libtorch_python": {torch_private.C_WRAP},
    }
    with zipfile.ZipFile(WHEELS[-1]) as wheel:
        for library, names in wanted.items():
            assert names <= mach_o.symbols(wheel.read(f"torch/lib/{library}.dylib"))[0]
