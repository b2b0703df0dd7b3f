"""What differs between Linux, Windows and macOS, and the self-test that comes first on the last two."""

import functools
import os
import subprocess
import sys
import warnings

import pytest
import torch
from oracle import assert_compiled, assert_same, check_native

import torchwick
from torchwick.host import openmp, self_test, target
from torchwick.report.command import main


@pytest.fixture
def untried(monkeypatch, tmp_path):
    """A system that needs the self-test. Each call of the result stands for a new process."""
    monkeypatch.setenv("TORCHWICK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(self_test, "is_needed", lambda: True)

    def run():
        monkeypatch.setattr(self_test, "outcome", functools.cache(self_test.outcome.__wrapped__))
        target.host.cache_clear()
        compiled, x = torchwick.compile(lambda x: x.sin() + 1, fullgraph=True), torch.randn(3, 4)
        with warnings.catch_warnings(record=True, action="always") as warned:
            for rows in (3, 2, 1):
                assert_same(compiled(x[:rows]), x[:rows].sin() + 1)
        return torchwick.stats(compiled).kernels > 0, [str(warning.message) for warning in warned]

    yield run
    target.host.cache_clear()


def children(monkeypatch, script=None):
    started, run = [], subprocess.run

    def start(command, **options):
        started.append(command)
        return run([sys.executable, "-c", script] if script else command, **options)

    monkeypatch.setattr(subprocess, "run", start)
    return started


def test_the_self_test_runs_once(untried, monkeypatch):
    started = children(monkeypatch)
    assert [untried(), untried(), len(started)] == [(True, []), (True, []), 1]


def test_after_a_crash_of_the_self_test_graphs_run_on_pytorchs_kernels(untried, monkeypatch):
    started = children(monkeypatch, "import os, sys; print('illegal instruction', file=sys.stderr); os._exit(132)")
    for _ in range(2):
        is_native, (warning,) = untried()
        assert not is_native and "failed its self-test (it ended with code 132: illegal instruction)" in warning
    assert len(started) == 1


def test_a_frozen_application_is_not_started_again(untried, monkeypatch):
    started = children(monkeypatch, "pass")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert not untried()[0] and not started
    monkeypatch.delattr(sys, "frozen")
    assert untried()[0]  # that was no verdict


def test_the_doctor(capsys, monkeypatch):
    children(monkeypatch, "pass")
    monkeypatch.setattr(self_test, "outcome", self_test.outcome.__wrapped__)
    assert main(["doctor"]) == 0
    facts = dict(map(str.strip, line.split(":", 1)) for line in capsys.readouterr().out.splitlines())
    assert facts["PyTorch"] == torch.__version__ and facts["Self-test"] == "passed"
    assert "float32 x float32" in facts["Kernels"] and facts.keys() > {"Features", "Threads", "Cache", "llvmlite"}
    monkeypatch.setenv("TORCHWICK_TARGET", "z80")
    assert main(["doctor"]) == 1 and "Native code: none: TORCHWICK_TARGET is 'z80'" in capsys.readouterr().out


def test_native_code_has_pytorchs_threads():
    assert openmp.openmp_symbols()
    check_native(lambda x, y: (x @ y).softmax(-1), torch.randn(300, 200) / 9, torch.randn(200, 300))


def test_a_frame_of_several_pages():
    """Its arena lies on the stack, which Windows grows only a page at a time."""
    check_native(lambda x: x.cumsum(0).flip(0).cumsum(0), torch.rand(3000), rtol=1e-4, atol=0)


def test_paths_and_a_console_outside_ascii(tmp_path):
    (folder := tmp_path / "модель 模型").mkdir()
    program = torchwick.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    for _ in range(2):  # the second replaces a file that is in use
        torchwick.save(program, folder / "сеть.wick")
        program = torchwick.load(folder / "сеть.wick")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "TORCHWICK_CACHE_DIR": str(folder)}
    for command in (["show", folder / "сеть.wick"], ["cache"]):
        finished = subprocess.run([sys.executable, "-m", "torchwick", *command], env=environment, capture_output=True)
        assert finished.returncode == 0 and rb"\u6a21" in finished.stdout, finished.stderr


def test_the_cache_and_a_report_outside_ascii(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWICK_CACHE_DIR", str(folder := tmp_path / "кэш"))
    (source := tmp_path / "模型.py").write_text("def double(x):\n    return x * 2  # 倍\n", encoding="utf-8")
    exec(compile(source.read_text(encoding="utf-8"), str(source), "exec"), namespace := {})
    for loaded in (0, 1):
        compiled = torchwick.compile(namespace["double"])
        compiled(torch.ones(2))
        assert_compiled(compiled, native=True)
        assert torchwick.stats(compiled).loaded == loaded and any(folder.rglob("*"))
    report = torchwick.explain(namespace["double"])(torch.ones(2))
    assert "倍" in report.to_html() and report.kernels[0].seconds > 0
