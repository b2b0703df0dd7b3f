"""The whole training step as one graph."""

import copy
import math
import os
import signal
import threading

import numpy
import pytest
import torch
from autograd.checks import compare, follows_eager, gradients
from oracle import assert_compiled, assert_same, cases
from torch import nn, optim
from torch.optim import lr_scheduler

import torchwick


def network():
    return nn.Linear(4, 3)


def batch():
    return torch.randn(5, 4), torch.randint(3, (5,))


def stepper(net, optimizer, scheduler=None):
    def step(x, labels):
        loss = nn.functional.cross_entropy(net(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        return loss.detach()

    return step


def state(net, optimizer):
    return copy.deepcopy((dict(net.state_dict()), optimizer.state_dict(), gradients(net)))


@cases(
    "make",
    {
        "sgd": lambda p: optim.SGD(p, 0.1),
        "sgd momentum": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.1, weight_decay=0.1, maximize=True),
        "sgd foreach": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
        "sgd fused": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1, fused=True),
        "adam": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True, maximize=True),
        "adam foreach": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True, foreach=True),
        "adam fused": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True, maximize=True, fused=True),
        "adamw foreach": lambda p: optim.AdamW(p, 0.01, foreach=True),
        "adamw fused": lambda p: optim.AdamW(p, 0.01, fused=True),
        "adamw tensor rate": lambda p: optim.AdamW(p, torch.tensor(0.01)),
        "sgd tensor rate": lambda p: optim.SGD(p, torch.tensor(0.1), momentum=0.9),
        "groups": lambda p: optim.AdamW([{"params": p[:1], "lr": 0.03, "weight_decay": 0}, {"params": p[1:]}], 0.01),
    },
)
def test_optimizers(make):
    def scenario(wrap):
        net = network()
        optimizer = make(list(net.parameters()))
        step, scheduler, losses = wrap(stepper(net, optimizer)), lr_scheduler.ExponentialLR(optimizer, 0.9), []
        for _ in range(6):
            losses.append(step(*batch()))
            scheduler.step()
        return losses, state(net, optimizer)

    compare(scenario, most_compiles=2)


@pytest.mark.parametrize("zeroing", ["optimizer first", "module first", "optimizer last"])
@cases(
    "make",
    {
        "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        "sgd foreach": lambda p: optim.SGD(p, 0.1, momentum=0.9, foreach=True),
        "adam": lambda p: optim.Adam(p, 0.01, amsgrad=True),
        "adamw groups": lambda p: optim.AdamW([{"params": p[:1], "weight_decay": 0}, {"params": p[1:]}], foreach=True),
        "adamax": lambda p: optim.Adamax(p),
        "adadelta": lambda p: optim.Adadelta(p),
        "rmsprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
    },
)
def test_the_first_step_needs_no_compile_of_its_own(make, zeroing):
    def scenario(wrap):
        net = network()
        optimizer = make(list(net.parameters()))

        @wrap
        def step(x, labels):
            if zeroing != "optimizer last":
                (net if zeroing == "module first" else optimizer).zero_grad()
            nn.functional.cross_entropy(net(x), labels).backward()
            optimizer.step()
            if zeroing == "optimizer last":
                optimizer.zero_grad()

        states = []
        for number in range(9):
            step(*batch())
            states.append(state(net, optimizer))
            if number == 6:  # by now the guards have their fast path
                optimizer.state.pop(net.bias)
        return states

    compare(scenario, most_compiles=1)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_step_that_looks_at_the_state_sees_when_it_is_made(when):
    def scenario(wrap):
        net = network()
        optimizer = optim.Adam(net.parameters())
        plain = stepper(net, optimizer)

        @wrap
        def step(x, labels):
            count = len(optimizer.state) if when == "before" else None
            plain(x, labels)
            return count, [*optimizer.state[net.bias]], when == "after" and len(optimizer.state)

        return [step(*batch()) for _ in range(3)], state(net, optimizer)

    compare(scenario, most_compiles=2)


@follows_eager(most_compiles=2)
def test_an_empty_state_that_the_program_holds_is_the_one_that_is_filled(wrap):
    net = network()
    optimizer = optim.Adam(net.parameters())
    held, step = optimizer.state[net.bias], wrap(stepper(net, optimizer))
    for _ in range(3):
        step(*batch())
    return held, state(net, optimizer)


@follows_eager(most_compiles=1)
def test_a_weight_without_a_gradient_gets_no_state(wrap):
    net, unused = network(), nn.Parameter(torch.ones(2))
    optimizer = optim.Adam([*net.parameters(), unused])
    step = wrap(stepper(net, optimizer))
    for _ in range(3):
        step(*batch())
    return unused in optimizer.state, state(net, optimizer)


@follows_eager(most_compiles=1)
def test_a_state_that_is_cleared_before_each_step(wrap):
    net = network()
    optimizer = optim.Adam(net.parameters())
    step = wrap(stepper(net, optimizer))
    for _ in range(12):
        optimizer.state.clear()
        step(*batch())
    return state(net, optimizer)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("oddity", ["listed twice", "wider gradient", "transposed gradient"])
def test_a_first_velocity_that_is_not_like_its_weight(oddity):
    def scenario(wrap):
        weight = nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16 if oddity == "wider gradient" else None))
        weight.grad_dtype = torch.float32
        weight.grad = torch.rand(3, 2).t() if oddity == "transposed gradient" else torch.rand(2, 3)
        optimizer = optim.SGD([weight] * (2 if oddity == "listed twice" else 1), 0.1, momentum=0.9)
        step = wrap(optimizer.step)
        for _ in range(3):
            step()
        return weight.detach(), optimizer.state[weight]

    compare(scenario, native=oddity != "wider gradient", most_compiles=2)


def test_the_first_velocity_keeps_the_sign_of_a_zero():
    weight = nn.Parameter(torch.ones(2))
    optimizer = optim.SGD([weight], 0.1, momentum=0.9)
    weight.grad = torch.tensor([0.0, -0.0])
    step = torchwick.compile(optimizer.step, fullgraph=True)
    step()
    assert optimizer.state[weight]["momentum_buffer"].signbit().tolist() == [False, True]
    assert_compiled(step)


def test_a_first_step_that_fails_or_is_only_warmed_up_leaves_no_state():
    net = network()
    optimizer = optim.Adam(net.parameters())
    step = torchwick.compile(stepper(net, optimizer), fullgraph=True)
    x, labels = batch()
    torchwick.warm_up(step, x, labels)
    with pytest.raises(IndexError):
        step(x, labels + 3)
    assert not optimizer.state
    with torchwick.set_stance("fail_on_recompile"):
        for _ in range(3):
            step(x, labels)
    assert optimizer.state[net.bias]["step"] == 3


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("first", [True, False])
def test_zero_grad(first, to_none):
    def scenario(wrap):
        net = network()
        optimizer = optim.SGD(net.parameters(), 0.1, momentum=0.5)

        @wrap
        def step(x, labels):
            if first:
                optimizer.zero_grad(set_to_none=to_none)
            loss = nn.functional.cross_entropy(net(x), labels)
            loss.backward()
            optimizer.step()
            if not first:
                optimizer.zero_grad(set_to_none=to_none)
            return loss.item()

        losses = [step(*batch()) for _ in range(4)]
        return list(map(type, losses)), torch.tensor(losses), state(net, optimizer)

    compare(scenario, most_compiles=2)


def warm_then_cosine(step):
    return step / 4 if step < 4 else 0.5 * (1 + math.cos(math.pi * (step - 4) / 20))


@pytest.mark.parametrize("inside", [False, True])
@cases(
    "schedule",
    {
        "step": lambda o: lr_scheduler.StepLR(o, 3, 0.5),
        "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
        "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 12),
        "linear": lambda o: lr_scheduler.LinearLR(o, 0.1, total_iters=4),
        "milestones": lambda o: lr_scheduler.MultiStepLR(o, [3, 7]),
        "warm-up": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 4, (12 - step) / 8)),
        "warm-up and cosine": lambda o: lr_scheduler.LambdaLR(o, warm_then_cosine),
        "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=14),
    },
)
def test_schedulers(schedule, inside):
    def scenario(wrap):
        net = nn.Linear(4, 3, bias=False)
        optimizer = optim.AdamW(net.parameters(), 0.01)
        scheduler = schedule(optimizer)
        step, rates = wrap(stepper(net, optimizer, scheduler if inside else None)), []
        for _ in range(13):
            step(*batch())
            if not inside:
                scheduler.step()
            rates += scheduler.get_last_lr()
        return rates, scheduler.last_epoch, state(net, optimizer)

    compare(scenario, most_compiles=3)


@follows_eager(most_compiles=3)
def test_a_rate_that_the_step_works_out(wrap):
    net = network()
    optimizer = optim.SGD(net.parameters(), 0.1)
    plain = stepper(net, optimizer)

    @wrap
    def step(count, x, labels):
        rate = math.cos(count / 9) * math.exp(-count / 5) / math.sqrt(count) * math.log(count + 1) * 0.9**count
        optimizer.param_groups[0]["lr"] = rate * count**-1.5 * math.pow(count / 7, 3)
        return plain(x, labels)

    return [step(count, *batch()) for count in range(1, 9)], state(net, optimizer)


@follows_eager(most_compiles=1)
def test_a_rate_from_numpy(wrap):
    net = network()
    optimizer = optim.SGD(net.parameters(), 0.1)
    step, scheduler = wrap(stepper(net, optimizer)), lr_scheduler.LambdaLR(optimizer, lambda n: numpy.cos(n / 9))
    return [(step(*batch()), scheduler.step()) for _ in range(4)], state(net, optimizer)


@follows_eager(most_compiles=1)
def test_an_update_through_data(wrap):
    net = network()

    @wrap
    def step(x, labels):
        nn.functional.cross_entropy(net(x), labels).backward()
        nn.utils.clip_grad_value_(net.parameters(), 0.1)
        for parameter in net.parameters():
            parameter.data -= 0.1 * parameter.grad
        net.zero_grad()

    return [step(*batch()) for _ in range(2)], dict(net.state_dict())


@follows_eager(most_compiles=2, native=False)
def test_a_closure(wrap):
    net = network()
    optimizer = optim.NAdam(net.parameters())

    @wrap
    def step(x, labels):
        def closure():
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(net(x), labels)).backward()
            return loss.detach()

        return optimizer.step(closure)

    return [step(*batch()) for _ in range(3)], state(net, optimizer)


@follows_eager(most_compiles=2)
def test_a_run_moves_between_eager_and_compiled(wrap):
    net = network()
    optimizer = optim.AdamW(net.parameters(), 0.01)
    compiled = wrap(stepper(net, optimizer))
    for _ in range(3):
        compiled(*batch())
        other = optim.AdamW(net.parameters(), 0.5)
        other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        stepper(net, other)(*batch())
        optimizer.load_state_dict(other.state_dict())
    return state(net, optimizer)


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_step_that_fails_changes_nothing(backend):
    net = network()
    optimizer = optim.AdamW(net.parameters(), 0.01)
    step = torchwick.compile(stepper(net, optimizer), fullgraph=True, backend=backend)
    for _ in range(3):
        before = state(net, optimizer)
        with pytest.raises(IndexError, match="out of bounds"):
            step(torch.randn(5, 4), torch.tensor([0, 1, 2, 7, 0]))
        assert_same(state(net, optimizer), before, rtol=0, atol=0)
        step(*batch())
    assert_compiled(step, compiles=1)


def test_an_interrupted_step_is_whole_or_not_at_all():
    """The signal comes from a deferred `print`: after the graph has changed the weights, before the state is made."""

    class Interrupting:
        def write(self, text):
            signal.raise_signal(signal.SIGINT)

    nets, log = [network()], Interrupting()
    nets.append(copy.deepcopy(nets[0]))
    optimizers = [optim.AdamW(net.parameters(), 0.01) for net in nets]
    eager, plain = map(stepper, nets, optimizers)
    step = torchwick.compile(lambda *given: (print("step", file=log), plain(*given)), fullgraph=True)
    for _ in range(3):
        eager(*(given := batch()))
        with pytest.raises(KeyboardInterrupt):
            step(*given)
        assert_same(*map(state, nets, optimizers))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_an_endless_loop_in_a_step_can_be_interrupted(backend):
    def step(weight, limit):
        weight.square().sum().backward()
        with torch.no_grad():
            weight -= weight.grad
        weight.grad = None
        return torchwick.while_loop(lambda count: count != limit, lambda count: (count + 1,), (torch.tensor(0),))

    step, weight = torchwick.compile(step, fullgraph=True, backend=backend), torch.ones(3, requires_grad=True)
    step(weight, torch.tensor(2))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        step(weight, torch.tensor(-1))
    assert weight.tolist() == [-1, -1, -1]


@pytest.fixture(autouse=True)
def _interruptible():
    """A process that was started in the background ignores SIGINT."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)
