"""A compiled module, method or callable object, used as its original would be."""

import abc
import collections
import copy
import functools
import inspect
import io
import pickle
import types
import warnings
import weakref

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, scenario
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import torchwick

X = torch.arange(2.0)


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@scenario()
def test_forward_can_be_wrapped_again_and_again(wrap):
    model, results = wrap(mlp()), []
    for shift in (1, 2):
        model.forward = functools.partial(lambda inner, shift, x: inner(x) + shift, model.forward, shift)
        results += [model(X), model.forward(X)]
    del model.forward
    return results, model(X)


@scenario()
def test_forwards_function_can_be_rebound(wrap):
    model, other = wrap(mlp()), mlp()
    function = model.forward.__func__
    model.forward = types.MethodType(lambda self, x: function(self, x) * 2, model)
    return model(X), function(other, X), wrap(lambda x: function(other, x))(X)


@scenario()
def test_new_modules_of_its_class(wrap):
    model = wrap(mlp())
    made = [model[:2], model[1:], model + mlp(), model * 2, model.__class__(nn.Tanh()), type(model)(nn.Tanh())]
    return model(X), [module(X) for module in made], [pickled(module)(X) for module in made], repr(model)


@scenario()
def test_changes_to_a_container(wrap):
    model = wrap(mlp())
    model(X)
    model.append(nn.ReLU())
    model[0] = nn.Sigmoid()
    del model[1]
    return model(X), len(model), model.get_submodule("0") is model[0]


REPARAMETRIZATIONS = {
    "weight_norm": (parametrizations.weight_norm, parametrize.remove_parametrizations),
    "orthogonal": (parametrizations.orthogonal, parametrize.remove_parametrizations),
    "hooked weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "pruning": (functools.partial(prune.l1_unstructured, name="weight", amount=2), prune.remove),
}


@cases("change", REPARAMETRIZATIONS)
@pytest.mark.parametrize("is_on_original", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_parametrization_reaches_both(change, is_on_original):
    def observe(wrap):
        torch.manual_seed(0)
        original = nn.Linear(2, 2)
        model, seen = wrap(original), []
        for step in (lambda module: None, change[0], lambda module: change[1](module, "weight")):
            step(original if is_on_original else model)
            seen += [model(X), original(X), model.weight.detach(), model.state_dict(), model.__class__.__name__]
        return model, seen

    model, seen = observe(torchwick.compile)
    assert_same(seen, observe(lambda module: module)[1])
    assert_compiled(model)


@scenario()
def test_a_lazy_module_that_has_been_run(wrap):
    original = nn.LazyLinear(3)
    model = wrap(original)
    original(X)
    return model(X), model.__class__, isinstance(model, nn.Linear)


@scenario()
def test_copies_have_their_own_state(wrap):
    model = wrap(nn.LeakyReLU(0.1))
    copies = [copy.copy(model), copy.deepcopy(model), pickled(model)]
    for slope, other in enumerate(copies):
        other.negative_slope = slope
    return [module(-X) for module in (model, *copies)]


@scenario()
def test_a_module_that_refers_to_itself_is_copied_once(wrap):
    model = wrap(nn.Linear(2, 2))
    model.owners = [model]
    return model(X), [(other.owners[0] is other, other(X)) for other in (copy.deepcopy(model), pickled(model))]


class Recorder:
    def __init__(self):
        self.modules = []

    def __call__(self, module, *rest):
        self.modules.append(module)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_hook_is_given_the_module_that_it_was_put_on(kind):
    original, hooks = nn.Linear(2, 2), [Recorder(), Recorder()]
    model = torchwick.compile(original)
    handles = [getattr(module, f"register_{kind}_hook")(hook) for module, hook in zip((original, model), hooks)]
    for _ in range(2):
        model(X.clone().requires_grad_()).sum().backward()
        handles[1].remove()
    assert [hook.modules for hook in hooks] == [[original, original], [model]]
    assert torchwick.stats(model).compiles


@scenario()
def test_a_hook_can_be_found_and_copied(wrap):
    model, hook = wrap(nn.Tanh()), Recorder()
    model.register_forward_hook(hook)
    other = copy.deepcopy(model)
    model(X), other(X)
    (found,), (copied,) = model._forward_hooks.values(), other._forward_hooks.values()
    return found == hook, isinstance(found, Recorder), found.modules == [model], copied.modules == [other]


def test_compiling_makes_no_class_that_the_program_hears_of():
    heard = []

    class Registering(abc.ABCMeta):
        def __init__(cls, name, *args, **kwargs):
            heard.append(name)

    class Base(nn.Module, metaclass=Registering):
        def __init_subclass__(cls, *, key):
            heard.append(key)

    class Shift(Base, key="shift"):
        def forward(self, x):
            return super(self.__class__, self).extra_repr(), x + 1

    model = torchwick.compile(Shift(), fullgraph=True)
    assert_same(model(X), ("", X + 1))
    assert heard == ["Base", "shift", "Shift"]
    assert isinstance(model, Base) and not isinstance(Shift(), type(model)) and isinstance(Shift(), Shift)
    assert_compiled(model, native=True)


class Slotted(nn.Module):
    __slots__ = ("scale",)

    def __init__(self):
        super().__init__()
        self.scale, self.first, self.holder = 2, nn.Linear(2, 2), nn.Sequential()

    def forward(self, x):
        return self.first(x) * self.scale

    def tie(self):
        self.holder.tied = self.first


@scenario()
def test_slots_and_tying(wrap):
    model = wrap(Slotted())
    model.scale += 1
    model.tie()
    return model(X), model.scale, model.holder.tied is model.first


@scenario()
def test_attributes_of_a_compiled_module_inside_another_capture(wrap):
    model = torchwick.compile(nn.LeakyReLU(0.1))

    @wrap
    def run(x):
        model.negative_slope += 1
        return model(x), model.forward(x), model.__class__, isinstance(model, nn.LeakyReLU)

    return run(-X), run(-X), model.negative_slope


def scaled(model, x):
    return nn.Linear.forward(model, x) * 2


class Scaled:
    def __init__(self, model):
        self.model, self.factor = model, 2

    def __call__(self, x):
        return nn.Linear.forward(self.model, x) * self.factor


FORWARDS = {
    "method": lambda model: model.forward,
    "partial": lambda model: functools.partial(scaled, model),
    "object": Scaled,
}


@cases("forward", FORWARDS)
@pytest.mark.parametrize("copier", [copy.deepcopy, pickled])
def test_a_copy_of_a_model_with_a_compiled_forward_has_its_own_weights(forward, copier):
    model = nn.Linear(2, 2)
    want = forward(model)(X)
    model.forward = torchwick.compile(forward(model), fullgraph=True)
    other = copier(model)
    nn.init.zeros_(other.weight), nn.init.zeros_(other.bias)
    assert_same((model(X), other(X).detach()), (want, torch.zeros(2)))
    assert_compiled(model.forward)


@scenario()
def test_a_callable_objects_attributes(wrap):
    run = wrap(Scaled(nn.Linear(2, 2)))
    run.factor += 1
    return run(X), run.factor, wrap(lambda x: run(x) + 1)(X)


@scenario()
def test_a_compiled_method_is_a_method(wrap):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    method = wrap(model.forward)
    about = inspect.ismethod(method), method.__self__ is model, method.__name__, inspect.signature(method)
    return about, method(X), method.__func__(other, X), weakref.WeakMethod(method)()(X), wrap(lambda x: method(x))(X)


@pytest.mark.parametrize("is_scheduled_first", [False, True])
def test_a_scheduler_and_a_compiled_step(is_scheduled_first):
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if is_scheduled_first else None
    step = optimizer.step = torchwick.compile(optimizer.step)
    schedule = schedule or torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    weight.grad = torch.ones(3)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            optimizer.step()
            schedule.step()
    assert weight.tolist() == [-0.5] * 3
    assert_compiled(step, native=True)


def test_saving_a_whole_compiled_module():
    model, file = torchwick.compile(nn.Sequential(collections.OrderedDict(layer=nn.Linear(2, 2)))), io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(loaded(X), model(X))
    assert_compiled(loaded)
