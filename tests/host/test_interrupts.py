"""Ctrl-C."""

import _thread
import functools
import gc
import itertools
import operator
import signal
import sys
import threading

import pytest
import torch
from host.pausing import PATIENCE, paused
from oracle import assert_compiled, assert_same
from torch import nn

import torchwick
from torchwick.host import pyruntime, torch_private
from torchwick.llvm import executable, jit
from torchwick.llvm.status import Status

pytestmark = pytest.mark.usefixtures("uncached")


def state():
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch_private.dispatch_modes()
    keys = repr(torch._C._dispatch_tls_local_exclude_set())
    return gc.isenabled(), sys.getrecursionlimit(), signal.getsignal(signal.SIGINT), keys, modes


class Pressing:
    """Presses Ctrl-C as the compile's nth Python call begins, and counts the calls from there on."""

    def __init__(self, at):
        self.at, self.calls = at, 0

    def __call__(self, frame, event, arg):
        if pyruntime._usual is not None:
            self.calls += 1
            if self.calls == self.at:
                signal.raise_signal(signal.SIGINT)

    def run(self, function, *args):
        sys.settrace(self)
        try:
            return function(*args)
        finally:
            sys.settrace(None)


def test_an_interrupt_anywhere_in_a_compile_leaves_all_usable():
    def step(run):
        return torch.autograd.grad(run(x), model.weight)

    def new_function():
        scale = next(scales)  # so that there is new machine code to make

        def function(x):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                shift = x.mean()
            return (model(x - shift).tanh() * scale).sum()

        return function

    model, x, scales, before = nn.Linear(4, 4), torch.randn(3, 4), itertools.count(1.5), state()
    step(torchwick.compile(new_function()))
    (whole := Pressing(0)).run(step, torchwick.compile(new_function()))
    for at in range(1, whole.calls * 9 // 10, whole.calls // 14):
        function, pressing = new_function(), Pressing(at)
        compiled = torchwick.compile(function, fullgraph=True)
        with pytest.raises(KeyboardInterrupt):
            pressing.run(step, compiled)
        assert pressing.calls - at < whole.calls / 4
        assert state() == before
        assert_same(step(compiled), step(function))
        assert_compiled(compiled, native=True)


def test_an_interrupt_inside_another_back_end():
    def backend(module, example_inputs):
        if not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)
            pytest.fail("it was put off")
        return module

    compiled, pressed, before = torchwick.compile(torch.sin, backend=backend), [], state()
    with pytest.raises(KeyboardInterrupt):
        compiled(torch.zeros(2))
    assert (state(), compiled(torch.zeros(2)).tolist()) == (before, [0, 0])
    assert_compiled(compiled)


def test_a_second_interrupt_stops_a_compile_that_is_stuck(monkeypatch):
    def stuck(*args):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("both were put off")

    monkeypatch.setattr(jit.Jit, "add_after", stuck)
    before = state()
    with pytest.raises(KeyboardInterrupt):
        torchwick.compile(torch.sin)(torch.zeros(2))
    assert state() == before


def press_soon():
    threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()


def test_an_interrupt_while_waiting_for_another_threads_compile(monkeypatch):
    compiled, x = torchwick.compile(torch.cos), torch.zeros(2)
    with paused(monkeypatch, jit.Jit, "add_after", lambda: compiled(x)) as other, pytest.raises(KeyboardInterrupt):
        press_soon()
        compiled(x)
    assert_same(compiled(x), other.result(PATIENCE))


@pytest.mark.parametrize("trains", [False, True])
def test_an_interrupt_ends_an_endless_loop(trains):
    def function(x):
        while x.sum() > 1:
            x = x / 2
        with torch.no_grad():
            weight.add_(1)
        return x

    weight = torch.zeros(1, requires_grad=trains)
    compiled = torchwick.compile(function, fullgraph=True)
    compiled(torch.tensor([4.0]))
    with pytest.raises(KeyboardInterrupt):
        press_soon()
        compiled(torch.tensor([torch.inf]))
    assert (compiled(torch.tensor([8.0])).item(), weight.item()) == (1, 2)
    assert_compiled(compiled, compiles=1)


class PressingInNativeCode:
    """Presses Ctrl-C as a native call begins, and keeps how each call ended."""

    def __init__(self, monkeypatch):
        self.statuses, self.is_armed, self._run = [], False, executable.run_with_workspace
        monkeypatch.setattr(executable, "run_with_workspace", self)
        monkeypatch.setattr(executable, "poll_interval", lambda: 1)

    def __call__(self, builtin, *arguments):
        def pressed(*arguments):
            # No bytecode runs between the two, so Python's own handler cannot come first.
            steps = [_thread.interrupt_main, functools.partial(builtin, *arguments)]
            self.statuses += map(operator.call, steps[not self.is_armed :])
            self.is_armed = False
            return self.statuses[-1]

        return self._run(pressed, *arguments)


@pytest.fixture
def long_call(monkeypatch):
    def function(x):
        for _ in range(4):
            x = (x @ weight).tanh()
        with torch.no_grad():
            total.add_(x.sum())
        return x

    def make(trains, dynamic):
        total.requires_grad_(trains)
        compiled = torchwick.compile(function, fullgraph=True, dynamic=dynamic)
        return compiled, function, total, PressingInNativeCode(monkeypatch)

    weight, total = torch.randn(700, 700) / 25, torch.zeros(())
    return make


@pytest.mark.parametrize(("trains", "dynamic"), [(False, False), (True, False), (False, True)])
def test_an_interrupt_stops_a_native_call_between_kernels(long_call, trains, dynamic):
    (compiled, function, total, pressing), x = long_call(trains, dynamic), torch.randn(800, 700)
    compiled(x)
    before, pressing.is_armed = total.item(), True
    with pytest.raises(KeyboardInterrupt):
        compiled(x)
    assert (pressing.statuses[-1], total.item()) == (Status.INTERRUPTED, before)
    assert_same(compiled(x), function(x), atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, native=True)


def test_a_native_call_goes_on_after_a_handler_that_does_not_raise(long_call):
    (compiled, _, total, pressing), x, seen = long_call(False, False), torch.randn(800, 700), []
    want = compiled(x)
    once, pressing.is_armed = total.item(), True
    usual = signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    try:
        assert_same(compiled(x), want, atol=0, rtol=0)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert (seen, total.item()) == ([signal.SIGINT], 2 * once)
    assert pressing.statuses[-2:] == [Status.INTERRUPTED, Status.DONE]
    assert_compiled(compiled, native=True)


def test_a_handlers_own_exception_leaves_a_native_backward(monkeypatch):
    def layers(x):
        for _ in range(4):
            x = (x @ weight).tanh()
        return x.sum()

    def time_is_up(number, frame):
        raise TimeoutError

    weight, x = (torch.randn(700, 700) / 25).requires_grad_(), torch.randn(800, 700)
    compiled, pressing = torchwick.compile(layers, fullgraph=True), PressingInNativeCode(monkeypatch)
    compiled(x).backward()
    loss, pressing.is_armed = compiled(x), True
    usual = signal.signal(signal.SIGINT, time_is_up)
    try:
        with pytest.raises(TimeoutError):
            loss.backward()
    finally:
        signal.signal(signal.SIGINT, usual)
    assert pressing.statuses[-1] == Status.INTERRUPTED
    assert_compiled(compiled, native=True)
