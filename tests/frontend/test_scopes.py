"""Inference mode, a default device and attention's kernels, set inside the compiled function."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, check, check_scenario, outcome, scenario
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchwick

X = torch.arange(3.0)


def state():
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.backends.cuda.flash_sdp_enabled()


@cases("outer", {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode})
def test_inference_mode_gives_inference_tensors(outer):
    def observe(wrap):
        model = nn.Linear(3, 3)

        @wrap
        def run(x):
            before = model(x)
            with torch.inference_mode():
                inner, view, inside = model(x), x[1:], state()
            return (before, inner, inner[1:], view, inner + before, inner * 2), inside, state()

        with outer():
            tensors, *states = run(X)
        return tensors, states, [t.is_inference() for t in tensors], tensors[1][1:].data_ptr() == tensors[2].data_ptr()

    check_scenario(observe, compiles=1)


def test_a_decorated_step_updates_its_own_state_natively():
    @torchwick.compile(fullgraph=True)
    @torch.inference_mode()
    def step(x, total=None):
        return x * 2 if total is None else total.add_(x)

    total = step(X)
    assert step(X, total) is total and total.is_inference()
    torch.testing.assert_close(total, X * 3)
    assert_compiled(step, native=True)


@scenario(compiles=1)
def test_leaving_inference_mode_for_a_while(wrap):
    weight = torch.ones(3, requires_grad=True)

    @wrap
    @torch.inference_mode()
    def run(x):
        with torch.inference_mode(False):
            tracked = weight * x
        return tracked, tracked * 2

    return [(result, result.is_inference()) for result in run(X)]


@cases("use", {"written": lambda made, weight: made.add_(1), "saved": lambda made, weight: made * weight})
def test_an_inference_tensor_is_refused_as_in_eager(use):
    def run(x, weight):
        with torch.inference_mode():
            made = x + 1
        return use(made, weight)

    weight = torch.ones(3, requires_grad=True)
    assert outcome(torchwick.compile(run), X, weight) is outcome(run, X, weight) is RuntimeError


SCOPES = {"inference": torch.inference_mode, "kernels": lambda: sdpa_kernel(SDPBackend.MATH)}


@cases("scope", SCOPES)
def test_a_break_inside_sees_the_mode(scope):
    def run(x):
        with scope():
            y = x + 1
            inside = torchwick.disable(state)()
            y = y * 2
        return y, y.is_inference(), inside, state(), x * 3

    compiled = torchwick.compile(run)
    for _ in range(2):
        assert_same(compiled(X), run(X))
    assert_compiled(compiled)


@cases("scope", SCOPES | {"device": lambda: torch.device("meta")})
def test_an_exception_leaves_the_mode(scope):
    def run(x, count):
        with scope():
            return x.view(count)

    before = state()
    assert outcome(torchwick.compile(run, fullgraph=True), X, 2) is RuntimeError
    assert state() == before and torch.ones(1).is_cpu


KERNELS = {
    "math": sdpa_kernel(SDPBackend.MATH),
    "flash": sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True),
}


@cases("kernels", KERNELS)
def test_sdpa_kernel_as_a_decorator(kernels):
    attend = kernels(lambda q: (F.scaled_dot_product_attention(q, q, q), state()))
    check(lambda q: (attend(q), state()), torch.randn(2, 5, 3, 8).transpose(1, 2), native=True)


def test_sdpa_kernel_that_leaves_no_kernel_raises():
    def attend(q):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return F.scaled_dot_product_attention(q, q, q)

    q = torch.randn(1, 2, 3, 8)
    assert outcome(torchwick.compile(attend), q) is outcome(attend, q)


@pytest.mark.parametrize("name", ["cpu", "meta"])
def test_a_default_device(name):
    def run(x):
        with torch.device(name) as device:
            made = torch.ones(3) + torch.arange(3), torch.tensor([1.0]), torch.zeros(2, device="cpu"), x * 2
            with torch.device("cpu"):
                inner = torch.full((2,), 3)
            default = torch.get_default_device()
        return made, inner, device, default, torch.ones(1)

    check(run, X)


def test_pytorchs_version():
    def run(x):
        version = torch.__version__
        compared = version >= "2.1", version < (1, 13), version < "10.0", version == "2", version != "2"
        return x + 1, compared, version.split(".")[0], version.startswith("2"), "+" in version, f"{version}"

    check(run, X, native=True)
