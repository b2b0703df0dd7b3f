"""Every family of kernel compiles for every processor, and runs on a narrower target and any number of threads."""

import platform

import llvmlite.binding as llvm
import pytest
import torch
from native_kernels.families import FAMILIES
from oracle import cases, check_native

import torchwick
from torchwick.host import target
from torchwick.host.settings import CodeSettings
from torchwick.kernels.mt19937 import mask_drawer
from torchwick.llvm import emitting, jit
from torchwick.llvm.launcher import Launcher
from torchwick.llvm.renderer import render
from torchwick.schedule import pipeline
from torchwick.schedule.pipeline import schedule

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


def arguments(shapes, *extents):
    return [torch.randn(shape) / 4 for shape in shapes(*extents)]


@pytest.fixture
def forced(monkeypatch):
    def force(name):
        monkeypatch.setenv("TORCHWICK_TARGET", name)
        target.host.cache_clear()

    yield force
    target.host.cache_clear()


def elf_machine(entry, baseline):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return emitting.object_code(jit.with_callees(entry, ()), emitting.target_machine(baseline))[18]


@pytest.mark.linux
@cases("family", FAMILIES)
def test_compiling_for_other_processors(family, monkeypatch, uncached):
    machines = []

    def for_every_target(partition, roots, host, **options):
        for name in ("avx512", "neon"):
            other = target.BASELINES[name]
            launcher = Launcher(
                schedule(partition, roots, other), other, CodeSettings.current()._replace(has_openmp=True)
            )
            machines.append(elf_machine(launcher.entry().function, other))
        return schedule(partition, roots, host, **options)

    monkeypatch.setattr(pipeline, "schedule", for_every_target)
    check_native(family[0], *arguments(family[1], 19, 21, 10, 2), **TOLERANCE)
    assert set(machines) == {62, 183}


@pytest.mark.linux
def test_the_mask_drawer_compiles_for_aarch64():
    assert elf_machine(render(mask_drawer()), target.BASELINES["neon"]) == 183


@cases("family", FAMILIES)
def test_the_narrowest_target_on_any_number_of_threads(family, forced):
    forced("neon" if platform.machine() == "aarch64" else "avx2")
    assert target.host().vector_bytes <= 32
    function, tensors, usual = family[0], arguments(family[1], 130, 90, 24, 3), torch.get_num_threads()
    compiled, want = torchwick.compile(function, fullgraph=True), function(*tensors)
    try:
        for threads in (1, 3, 8):
            torch.set_num_threads(threads)
            torch.testing.assert_close(got := compiled(*tensors), want, rtol=1e-3, atol=1e-3)
            torch.testing.assert_close(compiled(*tensors), got, rtol=0, atol=0)
    finally:
        torch.set_num_threads(usual)
    assert torchwick.stats(compiled).kernels and not torchwick.stats(compiled).fallbacks


def test_without_native_code_a_graph_runs_on_pytorchs_kernels(forced):
    forced("z80")
    compiled, x = torchwick.compile(lambda x: x.sin() + 1), torch.randn(4)
    with pytest.warns(torchwick.TraceWarning, match="TORCHWICK_TARGET is 'z80'"):
        assert compiled(x).equal(x.sin() + 1)
    assert torchwick.stats(compiled).fallbacks == ("aten.sin.default", "aten.add.Tensor")
