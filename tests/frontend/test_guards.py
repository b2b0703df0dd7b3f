"""Whatever a program read is looked at again on every call. The counts show that nothing else is."""

import collections
import functools
import os
import types

import torch
from oracle import scenario
from torch import nn

X = torch.arange(4.0)
SCALE = 2


@scenario(compiles=3)
def test_globals_and_the_builtins_that_they_shadow(wrap):
    global SCALE
    SCALE = 2
    run = wrap(lambda x: abs(x - 2) * SCALE)
    seen = [run(X), run(X)]
    SCALE = torch.tensor(3.0)
    seen.append(run(X))
    globals()["abs"] = torch.neg
    seen.append(run(X))
    del globals()["abs"]
    return [*seen, run(X)]


@scenario(compiles=2)
def test_a_closure_made_for_each_call_compiles_once_per_code(wrap):
    def adder(offset):
        return lambda x: x + offset

    run = wrap(lambda function, x: function(x))
    return [run(adder(torch.tensor(n)), X) for n in range(3)], run(lambda x: -x, X)


@scenario(compiles=3)
def test_a_function_whose_code_or_defaults_change(wrap):
    def helper(x, mode="floor"):
        return x.div(2, rounding_mode=mode)

    run = wrap(lambda x: helper(x))
    seen = [run(X)]
    helper.__defaults__ = (None,)
    seen.append(run(X))
    helper.__code__ = (lambda x, mode: x * 7).__code__
    return [*seen, run(X)]


@scenario(compiles=5)
def test_attributes_that_appear_move_and_vanish(wrap):
    class Base:
        pass

    class Other:
        pick = "other"

    class Settings(Base):
        pass

    settings = Settings()
    run = wrap(lambda x: (x + 1, getattr(settings, "pick", None)))
    seen = [run(X)]
    for owner in (Base, Settings, settings):
        owner.pick = type(owner).__name__ + getattr(owner, "__name__", "")
        seen.append(run(X))
    del settings.pick, Settings.pick
    seen.append(run(X))
    Settings.__bases__ = (Other,)
    return [*seen, run(X)]


@scenario(compiles=5)
def test_equal_numbers_of_another_type_or_sign(wrap):
    run = wrap(lambda x, n: (x.long() * n, torch.copysign(x, torch.tensor(n))))
    return [run(X, number) for number in (0, False, 0.0, -0.0, float("nan"), float("nan"))]


@scenario(compiles=3)
def test_containers_are_guarded_only_as_far_as_they_are_read(wrap):
    options, log = {"op": "neg", "unread": 0}, []

    @wrap
    def run(x):
        log.append(x + 1)
        return getattr(x, options["op"])() if "skip" not in options else x

    seen = [run(X)]
    for change in ({"unread": 1}, {"op": "exp"}, {"skip": True}):
        options.update(change)
        seen.append(run(X))
    return seen, log


@scenario(compiles=4)
def test_length_and_order(wrap):
    run = wrap(lambda parts: torch.cat(list(parts.values())) * len(next(iter(parts))))
    tables = [{"a": X, "bb": -X}, {"a": -X, "bb": X}, {"bb": X, "a": -X}, {"a": X}, collections.OrderedDict(a=X)]
    return [run(table) for table in tables]


@scenario(compiles=2)
def test_two_arguments_that_are_sometimes_one_object(wrap):
    @wrap
    def run(first, second):
        first.value = first.value + 1
        return second.value * 2

    a, b = types.SimpleNamespace(value=X + 1), types.SimpleNamespace(value=X + 2)
    return run(a, b), run(a, a), run(b, a)


@scenario(compiles=5)
def test_tensor_properties(wrap):
    run = wrap(lambda x: x.view(-1)[: x.shape[0]] * 2 if x.is_contiguous() else x + x.stride(0))
    base = torch.randn(3, 4)
    return [run(x) for x in (base, base + 1, base.double(), base.T, base[0], base.clone().requires_grad_())]


@scenario(compiles=2)
@torch.no_grad()
def test_weights_are_never_baked_in(wrap):
    layer = nn.Linear(4, 2)
    run = wrap(layer)
    seen = [run(X)]
    layer.weight.detach().numpy()[0] = 5
    seen.append(run(X))
    layer.weight.data = torch.randn(2, 4)
    seen.append(run(X))
    layer.bias = nn.Parameter(torch.randn(2))
    seen.append(run(X))
    layer.bias = None
    return [*seen, run(X)]


@scenario(compiles=5)
@torch.no_grad()
def test_a_modules_structure_mode_and_hooks(wrap):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    run = wrap(net)
    seen = [run(X)]
    net.eval()
    seen.append(run(X))
    net.append(nn.Tanh())
    seen.append(run(X))
    with net[0].register_forward_pre_hook(lambda module, args: args[0] * 3):
        seen.append(run(X))
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
        seen.append(run(X))
    return [*seen, run(X)]


@scenario(compiles=2)
def test_the_default_dtype(wrap):
    run = wrap(lambda: torch.ones(2) + torch.arange(2) / 3)
    seen = [run()]
    torch.set_default_dtype(torch.float64)
    try:
        return [*seen, run()]
    finally:
        torch.set_default_dtype(torch.float32)


@scenario(compiles=2)
def test_the_environment(wrap):
    run = wrap(lambda x: -x if os.environ.get("TORCHWICK_TEST_FLAG") else x + 1)
    seen = [run(X)]
    os.environ["TORCHWICK_TEST_FLAG"] = "1"
    try:
        return [*seen, run(X)]
    finally:
        del os.environ["TORCHWICK_TEST_FLAG"]


@scenario(compiles=2)
def test_a_cached_function_whose_cache_is_cleared(wrap):
    answers = iter(["neg", "exp"])
    choose = functools.cache(lambda: next(answers))
    run = wrap(lambda x: getattr(x, choose())())
    seen = [run(X), run(X)]
    choose.cache_clear()
    return [*seen, run(X)]
