"""The disk cache saves work, and nothing that happens to it changes a result."""

import concurrent.futures
import contextlib
import functools
import os
import sys
import time

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_native

import torchwick
from torchwick.host import cache, importing
from torchwick.llvm import allocating, building, emitting, executable, jit
from torchwick.runtime.function import Compiler
from torchwick.schedule import pipeline


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWICK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHWICK_CACHE_MB", "1")
    return tmp_path / "code"


@pytest.fixture
def compiles_when_new(monkeypatch):
    """Runs some programs as a new process would, and says how many schedules and object files that took."""
    made = []
    monkeypatch.setattr(Compiler, "_entries_for", lambda *args: None)  # or no back end would be asked
    allocating._allocate()  # which is made once in a process
    for module, name in ((pipeline, "schedule"), (emitting, "Emission")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, real=real, **options: made.append(real) or real(*args, **options)
        )

    def run(scale=2.0):
        made.clear()
        engines = functools.cache(jit.Jit)
        for module in (building, executable):
            monkeypatch.setattr(module, "jit_for", engines)
        check_native(lambda x, w: (x @ w).relu(), torch.randn(20, 30), torch.randn(30, 40))
        check_native(lambda x, w: (x @ w).relu().sum(0) * scale, torch.randn(20, 30), torch.randn(30, 40))
        return len(made)

    return run


def test_a_warm_cache_skips_the_back_end(compiles_when_new, folder):
    assert (compiles_when_new(), compiles_when_new(), compiles_when_new(scale=3.0)) == (4, 0, 2)
    assert sys.platform == "win32" or not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@contextlib.contextmanager
def set_for_a_while(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SETTINGS = {
    "default dtype": (
        (torch.set_default_dtype, torch.float64, torch.float32),
        lambda x, step: x.long() + 1_700_000_020 > 1_700_000_010.0 + step,
    ),
    "flush to zero": ((torch.set_flush_denormal, True, False), lambda x, step: (x + 1e-40).log() + step),
    "flush to zero, in Python": (
        (torch.set_flush_denormal, True, False),
        lambda x, step: x + (1e-300 / (1e10 + step) > 0),
    ),
}


@cases("case", SETTINGS)
@pytest.mark.parametrize("order", [1, -1])
def test_code_made_under_one_setting_does_not_serve_another(case, order):
    setting, function = case
    x, lasting, results = torch.zeros(2), torchwick.compile(function, fullgraph=True), []
    for context in [contextlib.nullcontext(), set_for_a_while(*setting)][::order]:
        with context:
            results.append(function(x, order))
            for compiled in (lasting, torchwick.compile(function, fullgraph=True)):
                assert_same(compiled(x, order), results[-1])
                assert_compiled(compiled, native=True)
    assert not torch.equal(*results)


def test_the_compilers_sources_count_by_their_contents(tmp_path, monkeypatch):
    def digest(text, time_of_file, is_upgrade=False):
        monkeypatch.setattr(importing, "_IMPORTED_AT", time.time() - 60 if is_upgrade else time.time() + 60)
        source.write_text(text)
        os.utime(source, (time_of_file, time_of_file))
        return importing.sources_digest.__wrapped__()

    source = tmp_path / "kernels.py"
    monkeypatch.setattr(importing, "_PACKAGE", tmp_path)
    assert importing.sources_digest.__wrapped__() is None
    assert digest("a = 1", 0) == digest("a = 1", 1000) != digest("a = 2", 0)
    assert digest("a = 3", time.time() - 1 if sys.platform == "win32" else 0, is_upgrade=True) is None


DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xa5"),
    "removed": lambda path: path.unlink(),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "another's contents": lambda path: path.write_bytes(max(set(path.parent.iterdir()) - {path}).read_bytes()),
}
if sys.platform != "win32":
    DAMAGE["writable by others"] = lambda path: path.chmod(0o666)


@cases("damage", DAMAGE)
def test_a_damaged_entry_costs_a_recompile(compiles_when_new, folder, damage):
    compiles_when_new()
    damage(max(folder.iterdir(), key=lambda path: path.stat().st_size))
    assert compiles_when_new() > 0


@pytest.mark.linux
def test_a_folder_that_others_can_write_to_is_not_used(compiles_when_new, folder):
    compiles_when_new()
    folder.chmod(0o777)
    assert compiles_when_new() == 4


def test_a_cache_that_cannot_be_written_to(compiles_when_new, folder):
    folder.write_text("in the way")
    assert (compiles_when_new(), compiles_when_new()) == (4, 4)


def test_the_least_recently_used_go_first_and_other_files_stay(folder):
    folder.mkdir(mode=0o700)
    (folder / "notes.txt").write_text("mine")
    (folder / "partial-killed").write_bytes(b"x" * 500_000)
    os.utime(folder / "partial-killed", (0, 0))
    for number in range(30):
        cache.keep(str(number), bytes(100_000))
        os.utime(cache.entries()[-1][2], (number + 1, number + 1))
        assert cache.fetch("0") is not None
    assert sum(size for _, size, _ in cache.entries()) <= cache.limit()
    assert cache.fetch("29") is not None and cache.fetch("1") is None
    assert (folder / "notes.txt").exists() and not (folder / "partial-killed").exists()


@pytest.mark.linux
def test_racing_writers_leave_whole_entries():
    def race(number):
        cache.keep("key", bytes([number]) * 50_000)
        return len(set(cache.fetch("key")))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(race, range(100))) == {1}
