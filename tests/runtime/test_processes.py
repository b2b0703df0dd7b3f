"""What a compile needs from the machine, and how compiled code behaves beside threads and forks."""

import concurrent.futures
import multiprocessing
import pathlib
import subprocess
import sys

import pytest
import torch
from oracle import assert_compiled, assert_same
from torch import nn

import torchwick


@pytest.mark.linux
def test_a_fresh_process_needs_no_compiler_no_dynamo_and_no_sympy():
    script = pathlib.Path(__file__).with_name("fresh_process.py")
    finished = subprocess.run(
        [sys.executable, script],
        env={"PATH": "", "TORCHWICK_CACHE_MB": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (finished.returncode, finished.stdout) == (0, "transformer\ncnn\n"), finished.stderr


def mlp():
    return nn.Sequential(nn.Linear(96, 200), nn.GELU(), nn.LayerNorm(200), nn.Linear(200, 96)).requires_grad_(False)


def test_threads_share_one_compile_and_no_working_memory():
    model, inputs = mlp(), torch.randn(32, 70, 96)
    compiled = torchwick.compile(model, fullgraph=True)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(torch.stack(list(pool.map(compiled, inputs))), model(inputs))
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(threads):
    model, x, usual = mlp(), torch.randn(70, 96), torch.get_num_threads()
    compiled = torchwick.compile(model, fullgraph=True)
    torch.set_num_threads(threads)
    try:
        assert_same(compiled(x), model(x))
    finally:
        torch.set_num_threads(usual)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.linux
def test_a_forked_child_runs_compiled_code():
    compiled, x = torchwick.compile(mlp(), fullgraph=True), torch.randn(70, 96)
    want = compiled(x).tolist()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(compiled(x).tolist() != want))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def check_in_a_child(compiled, x, want):
    assert_same(compiled(x), want)
    assert_compiled(compiled, native=True)


def test_a_spawned_child_compiles_for_itself(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2])  # where the child finds this module
    compiled, x = torchwick.compile(mlp(), fullgraph=True), torch.randn(70, 96)
    child = multiprocessing.get_context("spawn").Process(target=check_in_a_child, args=(compiled, x, compiled(x)))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


LAZY_NAMES = """
import gc, sys, torch, torchwick

assert gc.isenabled() and not {"llvmlite", "torchwick.runtime.api"} & sys.modules.keys()
assert set(torchwick.__all__) <= set(dir(torchwick)) and not hasattr(torchwick, "absent")
compiled = torchwick.compile(lambda x: x + isinstance(x, torchwick.Program), fullgraph=True)
assert [compiled(torch.ones(())).item() for _ in range(2)] == [1, 1] and torchwick.stats(compiled).compiles <= 2
gc.disable()
assert all(getattr(torchwick, name) for name in torchwick.__all__) and not gc.isenabled()
"""


def test_entry_points_are_imported_when_they_are_first_named():
    subprocess.run([sys.executable, "-c", LAZY_NAMES], check=True)


WARM_START = """
import sys, torch, torchwick

compiled = torchwick.compile(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()))
with torch.no_grad():
    compiled(torch.ones(2, 4))
print(torchwick.stats(compiled).loaded, "torchwick.frontend.objects.heap" in sys.modules)
"""


def test_a_warm_start_does_not_import_the_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWICK_CACHE_DIR", str(tmp_path))
    outputs = [subprocess.check_output([sys.executable, "-c", WARM_START], text=True).split() for _ in range(2)]
    assert outputs == [["0", "True"], ["1", "False"]]


PATCHED_BEFORE_THE_FIRST_CAPTURE = """
import torch, torchwick

net, calls = torch.nn.Linear(2, 2), []
step = torchwick.compile(lambda x: (net.zero_grad(), x + 1)[1], fullgraph=True)
torch.nn.Module.zero_grad = lambda self: calls.append(1)
assert step(torch.ones(1)) == 2 and calls == [1] and torchwick.stats(step).compiles == 1
"""


def test_a_patch_of_pytorch_is_not_taken_for_what_it_replaces():
    subprocess.run([sys.executable, "-c", PATCHED_BEFORE_THE_FIRST_CAPTURE], check=True)


IMPORTED_IN_A_MODE = """
import torch, torchwick
with torch.inference_mode(), torch.device("meta"):
    @torchwick.compile(fullgraph=True)
    def step(x):
        loss = x.square().sum()
        loss.backward()
        return loss
x = torch.ones(3, requires_grad=True)
assert step(x).grad_fn and x.grad.tolist() == [2, 2, 2] and not torchwick.stats(step).eager_calls
"""


def test_the_modes_at_the_first_use_do_not_last():
    subprocess.run([sys.executable, "-c", IMPORTED_IN_A_MODE], check=True)
