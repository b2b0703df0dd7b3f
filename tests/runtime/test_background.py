"""The option "background"."""

import gc
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from oracle import assert_compiled, assert_same
from torch import nn

import torchwick
from torchwick.host import background, pyruntime
from torchwick.runtime import native

pytestmark = pytest.mark.usefixtures("uncached")


def in_background(function, **options):
    return torchwick.compile(function, options={"background": True}, **options)


def run_script(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=False)


@pytest.fixture
def gate(monkeypatch):
    """Lowering waits until this is set."""
    event, lower = threading.Event(), native.lower
    monkeypatch.setattr(native, "lower", lambda *args, **kwargs: event.wait(60) and lower(*args, **kwargs))
    yield event
    event.set()
    background.wait()


def test_calls_do_not_wait_for_the_back_end(gate):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout()).requires_grad_(False)
    compiled, inputs = in_background(model), [torch.randn(rows, 8) for rows in (2, 3, 4, 1)]

    def results(function):
        torch.manual_seed(0)
        return list(map(function, inputs))

    assert_same(results(compiled), results(model), atol=0, rtol=0)
    assert torchwick.stats(compiled) == type(torchwick.stats(compiled))(3, 0, 0, 0, ())
    gate.set()
    background.wait()
    assert_same(results(compiled), results(model))
    assert torchwick.stats(compiled).kernels and gc.isenabled()
    assert_compiled(compiled, compiles=3)


def test_gradients_before_and_after_the_switch(gate):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(3, 8)
    compiled = in_background(model)
    early = compiled(x).sum()
    gate.set()
    background.wait()
    kernels, late = torchwick.stats(compiled).kernels, compiled(x).sum()
    for loss in (early, late):
        assert_same(*(torch.autograd.grad(each, list(model.parameters())) for each in (loss, model(x).sum())))
    assert "Compiled" in late.grad_fn.next_functions[0][0].name() and torchwick.stats(compiled).kernels == kernels


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_failure_warns_once(monkeypatch, fullgraph):
    monkeypatch.setattr(native, "lower", lambda *args, **kwargs: 1 / 0)
    compiled = in_background(lambda x: x + 1, fullgraph=fullgraph)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in (2, 3, 3):
            assert_same(compiled(torch.zeros(size)), torch.ones(size))
            background.wait()
    if getattr(sys.flags, "context_aware_warnings", False):
        pytest.skip("the other thread's warnings are not recorded")
    assert [each.category for each in caught] == [torchwick.TraceWarning] and "ZeroDivision" in str(caught[0].message)


def test_code_made_under_another_default_dtype_is_dropped(gate):
    compiled, x = in_background(lambda x: x / 2), torch.arange(4)
    compiled(x)
    torch.set_default_dtype(torch.float64)
    try:
        gate.set()
        background.wait()
    finally:
        torch.set_default_dtype(torch.float32)
    for _ in range(2):
        assert_same(compiled(x), x / 2)
        background.wait()
    assert_compiled(compiled, native=True)


def test_a_reset_forgets_the_job(gate):
    compiled = in_background(lambda x: x + 1)
    compiled(torch.ones(2))
    torchwick.reset()
    gate.set()
    background.wait()
    assert (torchwick.stats(compiled).compiles, torchwick.stats(compiled).kernels) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.linux
def test_a_forked_child_compiles_for_itself(gate, monkeypatch):
    monkeypatch.setattr(pyruntime, "_FORK_PATIENCE", 0.05)
    compiled, x = in_background(lambda x: x.exp() + 1), torch.ones(5)
    compiled(x)
    if not (child := os.fork()):
        gate.__init__()
        gate.set()
        compiled(x)
        background.wait()
        os._exit(not (torchwick.stats(compiled).kernels and compiled(x).allclose(x.exp() + 1) and gc.isenabled()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("ending", ["pass", "raise KeyboardInterrupt"])
def test_an_exit_during_a_compile_is_clean(ending):
    script = f"""
import time, torch, torchwick
model = torch.nn.Sequential(*(torch.nn.Linear(8 + n, 9 + n) for n in range(200)))
torchwick.compile(model, options={{"background": True}})(torch.ones(3, 8))
time.sleep(0.1)
{ending}
"""
    finished = run_script(script)
    assert finished.returncode in (0, -2, 0xC000013A) and "torchwick" not in finished.stderr


def test_an_exit_during_a_traced_backward_pass_is_clean():
    finished = run_script("""
import threading, time, torch
from torchwick.host import background, interrupts

class Endless(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, gradient):
        has_begun.set()
        while True:
            interrupts.safe_point()

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

def work():
    x = torch.ones(2, requires_grad=True)
    seeds = [torch.ones(2) for _ in range(200)]
    for seed in seeds:
        seed.holds = Slow()
    torch.autograd.backward([*(x.exp() for _ in seeds), Endless.apply(x)], [*seeds, torch.ones(2)])

has_begun = threading.Event()
background.start(work, lambda: None)
has_begun.wait()
""")
    assert (finished.returncode, finished.stderr) == (0, "")


def test_an_exit_waits_for_a_job_to_free_its_tensors():
    finished = run_script("""
import threading, torch
from torchwick.host import background
ending = threading.Event()
class Held:
    def __del__(self):
        ending.set()
        print(sum(torch.ones(10_000).sum().item() for _ in range(2000)))
background.start(lambda held=Held(): None, when_lost=print)
ending.wait()
""")
    assert (finished.returncode, finished.stdout.strip()) == (0, "20000000.0")


def test_a_thread_compiles_after_the_main_one_has_ended():
    finished = run_script("""
import threading, torch, torchwick
compiled = torchwick.compile(torch.nn.Sequential(*(torch.nn.Linear(80 + n, 81 + n) for n in range(8))))
def serve():
    threading.main_thread().join()
    compiled(torch.ones(30, 80))
    print(torchwick.stats(compiled).fallbacks, torchwick.stats(compiled).kernels > 0)
threading.Thread(target=serve).start()
""")
    assert finished.stdout.strip() == "() True"
