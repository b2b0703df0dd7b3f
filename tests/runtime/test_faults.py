"""Failures inside torchwick, and systems that it has no code for."""

import functools
import platform
import sys

import pytest
import torch
from oracle import assert_compiled, assert_same, cases

import torchwick
from torchwick.frontend import capture
from torchwick.frontend.guards import fast_path
from torchwick.host import target
from torchwick.llvm import jit
from torchwick.runtime import native, runners, variants

pytestmark = pytest.mark.usefixtures("uncached")

STAGES = {
    "capture": (capture, "check_graph"),
    "differentiation": (native, "differentiate"),
    "code": (jit.Jit, "add_after"),
    "runtime": (variants, "as_transaction"),
}


def fail(*args):
    raise KeyError("a fault")


def assert_works(compiled):
    """Each call has one effect, and eager's results."""
    for size in (2, 2, 3, 4):
        x, log = torch.randn(size, requires_grad=True), []
        got, want = compiled(x, log), logged(x, log)
        assert_same((got, torch.autograd.grad(got, x), log), (want, torch.autograd.grad(want, x), [size, size]))


def logged(x, log):
    log.append(x.shape[0])
    return x.sin().sum()


@cases("stage", STAGES)
def test_a_fault_falls_back_with_one_warning(stage, monkeypatch):
    monkeypatch.setattr(*stage, fail)
    with pytest.warns(torchwick.TraceWarning, match="KeyError: 'a fault'") as warned:
        assert_works(torchwick.compile(logged))
    assert len(warned) == 1


@cases("stage", STAGES)
def test_a_fault_is_raised_under_fullgraph(stage, monkeypatch):
    compiled, log = torchwick.compile(logged, fullgraph=True), []
    with monkeypatch.context() as patch, pytest.raises(torchwick.Error, match="a fault") as raised:
        patch.setattr(*stage, fail)
        compiled(torch.ones(2, requires_grad=True), log)
    assert type(raised.value.__cause__) is KeyError
    assert not log
    assert_works(compiled)
    assert_compiled(compiled, native=True)


def test_a_fault_in_a_late_backward_compile(monkeypatch):
    x = torch.zeros(2, requires_grad=True)
    loss = torchwick.compile(logged)(x, [])
    monkeypatch.setattr(jit.Jit, "add_after", fail)
    with pytest.warns(torchwick.TraceWarning, match="a fault"):
        loss.backward()
    assert x.grad.tolist() == [1, 1]


def test_a_fault_in_quickening_the_guards_costs_only_speed(monkeypatch):
    monkeypatch.setattr(fast_path._Snapshot, "take", fail)
    compiled = torchwick.compile(torch.sin)
    for _ in range(30):
        assert compiled(torch.zeros(1)) == 0
    assert_compiled(compiled, compiles=1)


@pytest.mark.parametrize("backend", [fail, lambda module, example_inputs: None])
def test_another_back_end_that_fails(backend):
    with pytest.warns(torchwick.TraceWarning, match="runs eagerly") as warned:
        assert_works(torchwick.compile(logged, backend=backend))
    assert len(warned) == 1


@pytest.mark.parametrize("system", ["freebsd14", "riscv64"])
def test_another_system_runs_the_graph_on_pytorchs_kernels(system, monkeypatch):
    def host():
        with monkeypatch.context() as patch:
            if system == "freebsd14":
                patch.setattr(sys, "platform", system)
            else:
                patch.setattr(platform, "machine", lambda: system)
                patch.setattr("llvmlite.binding.get_host_cpu_features", dict)
            return target.host.__wrapped__()

    monkeypatch.setattr(runners, "host", functools.cache(host))
    compiled = torchwick.compile(logged, fullgraph=True)
    with pytest.warns(torchwick.TraceWarning, match=f"PyTorch's kernels.*{system}") as warned:
        assert_works(compiled)
    assert len(warned) == 1
    assert_compiled(compiled)
    assert not torchwick.stats(compiled).kernels
