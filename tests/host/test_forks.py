import gc
import multiprocessing
import signal
import sys
import threading
import types

import llvmlite.binding as llvm
import pytest
import torch
from host.pausing import PATIENCE, paused
from oracle import assert_compiled, assert_same

import torchwick
from torchwick.dispatch.tracing import Tracing
from torchwick.host import openmp, pyruntime
from torchwick.llvm import drawing, jit

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"), pytest.mark.usefixtures("uncached")]


@pytest.fixture(autouse=True)
def _with_a_pool():
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.randn(300, 300).exp().sort()
    yield
    torch.set_num_threads(usual)


def with_fallback(x):
    """Large enough for PyTorch's kernel to want its threads."""
    return (x * 2).sort().values.softmax(-1)


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


def worker(compiled, x):
    """It runs what the parent has, and compiles something new, on a thread of its own too."""
    settings = gc.isenabled(), sys.getrecursionlimit(), signal.getsignal(signal.SIGINT)

    def work():
        assert (gc.isenabled(), sys.getrecursionlimit(), signal.getsignal(signal.SIGINT)) == settings
        assert_same(compiled(x), with_fallback(x))
        fresh = torchwick.compile(lambda x: torch.dropout(x.cos() * 1.25, 0.5, True).sum() * 0)
        (thread := threading.Thread(target=fresh, args=(x,))).start()
        thread.join()
        assert fresh(x) == 0
        assert_compiled(compiled)
        assert_compiled(fresh)

    return work


@pytest.mark.parametrize("can_pause", [True, False])
def test_a_child_of_a_warm_parent_runs_fallback_ops(can_pause, monkeypatch):
    compiled, x = torchwick.compile(with_fallback), torch.randn(300, 300)
    want = compiled(x)
    assert torchwick.stats(compiled).fallbacks
    if not can_pause:  # as with an old OpenMP
        monkeypatch.setattr(openmp, "_library", object)
    in_child(worker(compiled, x))
    assert torch.get_num_threads() == 2
    assert_same(compiled(x), want, rtol=0, atol=0)


def test_every_child_keeps_its_threads():
    def work():
        assert openmp.team_size() == 2

    for _ in range(3):
        in_child(work)


def test_a_pool_that_restarts_itself_need_not_pause(monkeypatch):
    llvms = types.SimpleNamespace(omp_pause_resource_all=lambda kind: 1, __kmpc_fork_call=None)
    monkeypatch.setattr(openmp, "_library", lambda: llvms)
    test_every_child_keeps_its_threads()


@pytest.mark.parametrize("stage", [(Tracing, "handle"), (jit.Jit, "add_after")], ids=["capture", "code"])
def test_a_fork_in_the_middle_of_a_compile(stage, monkeypatch):
    monkeypatch.setattr(pyruntime, "_FORK_PATIENCE", 0.01)
    compiled, x = torchwick.compile(with_fallback), torch.randn(300, 300)
    work = worker(compiled, x)
    with paused(monkeypatch, *stage, lambda: compiled(x)) as other:
        in_child(work)
    assert_same(other.result(), with_fallback(x))


def test_a_fork_while_the_main_thread_compiles(monkeypatch):
    def forking(module, example_inputs):
        (thread := threading.Thread(target=lambda: done.append(in_child(work)))).start()
        thread.join()
        return module

    monkeypatch.setattr(pyruntime, "_FORK_PATIENCE", 0.01)
    work, done = worker(torchwick.compile(with_fallback), torch.randn(300, 300)), []
    torchwick.compile(torch.sin, backend=forking)(torch.ones(2))
    assert done


@pytest.mark.parametrize(
    "lock", [pyruntime.compiling, llvm.ffi.lib._lock, drawing._drawing], ids=["all", "llvm", "draw"]
)
def test_a_fork_while_another_thread_holds_a_lock(lock):
    def hold():
        with lock:
            taken.set()
            threading.Event().wait(0.1)

    taken, work = threading.Event(), worker(torchwick.compile(with_fallback), torch.randn(300, 300))
    (thread := threading.Thread(target=hold)).start()
    taken.wait()
    in_child(work)
    thread.join()


@pytest.mark.parametrize("is_warm", [False, True])
def test_dataloader_workers(is_warm):
    compiled, data = torchwick.compile(with_fallback), torch.randn(4, 300, 300)
    if is_warm:
        compiled(data[0])
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": PATIENCE}
    loader = torch.utils.data.DataLoader(data, batch_size=None, collate_fn=compiled, **options)
    assert_same(torch.stack(list(loader)), with_fallback(data))
