"""The guards' fast path must refuse whatever the guards refuse: each kind of object, under each kind of change."""

import collections
import contextlib
import dataclasses
import enum
import functools
import random
import sys
import types

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, outcome
from torch import nn

import torchwick
from torchwick.frontend.guards import fast_path

HOT = fast_path._FIRST_SNAPSHOT + 2


def derived(base, *args, **namespace):
    return lambda: type("Derived", (base,), namespace)(*args)


def enum_member(*bases):
    return lambda: enum.Enum("Level", {"LOW": 1}, type=bases[0] if bases else None).LOW


HOLDERS = {
    "object": derived(object),
    "slots": derived(object, __slots__=("scale",)),
    "slots and a dict": derived(object, __slots__=("other", "__dict__")),
    "module": nn.Module,
    "Python module": lambda: types.ModuleType("settings"),
    "namespace": types.SimpleNamespace,
    "dataclass": lambda: dataclasses.make_dataclass("Settings", [])(),
    "class": lambda: type("Settings", (), {}),
    "function": lambda: lambda: None,
    "partial": lambda: functools.partial(abs),
    "empty OrderedDict": collections.OrderedDict,
    "OrderedDict": lambda: collections.OrderedDict(key=1),
    "tensor": lambda: torch.ones(2),
    "parameter": lambda: nn.Parameter(torch.ones(2)),
    "enum": enum_member(),
    "int enum": enum_member(int),
    "named tuple": derived(collections.namedtuple("Pair", "first second"), 1, 2),
    **{base.__name__: derived(base) for base in (dict, list, set, float, str, Exception, collections.deque)},
    **{base.__name__: derived(base, value) for base, value in [(tuple, (1, 2, 3)), (int, 2**70), (bytes, b"abc")]},
}


def with_a_property(holder):
    holder.__class__ = type("Other", (type(holder),), {"__slots__": (), "scale": property(lambda self: 7.0)})


ATTRIBUTE_CHANGES = {
    "set": lambda holder: setattr(holder, "scale", 3.0),
    "deleted": lambda holder: delattr(holder, "scale"),
    "set in the dict": lambda holder: vars(holder).update(scale=4.0),
    "dict cleared": lambda holder: vars(holder).pop("scale"),
    "dict swapped": lambda holder: setattr(holder, "__dict__", vars(holder) | {"scale": 5.0}),
    "dict deleted": lambda holder: delattr(holder, "__dict__"),
    "class swapped": with_a_property,
}


def edit():
    return torch.ones(2, 3, requires_grad=True)


def swapped_with(make):
    return lambda tensor: torch.utils.swap_tensors(tensor, make())


TENSORS = {
    "plain": lambda: torch.ones(2, 3),
    "frozen": lambda: nn.Parameter(torch.ones(2, 3)).requires_grad_(False),
    "trained": lambda: nn.Parameter(torch.ones(2, 3)),
    "detached": lambda: edit().detach(),
    "computed": lambda: edit() * 2,
    "view": lambda: torch.ones(4, 3)[:2],
    "many dimensions": lambda: torch.ones(1, 1, 1, 1, 2, 3),
}
TENSOR_CHANGES = {
    "gains a grad_fn": lambda tensor: tensor.add_(edit()),
    "gains one through a view": lambda tensor: tensor[...].mul_(edit()),
    "gains one through its base": lambda tensor: tensor._base.mul_(torch.ones((), requires_grad=True)),
    "loses its grad_fn": lambda tensor: tensor.detach_(),
    "requires_grad": lambda tensor: tensor.requires_grad_(not tensor.requires_grad),
    "a gradient": lambda tensor: setattr(tensor, "grad", torch.ones_like(tensor)),
    "transposed": lambda tensor: tensor.transpose_(-1, -2),
    "resized": lambda tensor: tensor.resize_(5, 3).fill_(1),
    "restrided": lambda tensor: tensor.as_strided_((2, 3), (1, 2)),
    "set": lambda tensor: tensor.set_(torch.arange(4.0)),
    "dtype": lambda tensor: setattr(tensor, "data", tensor.data.double()),
    "dtype of one width": lambda tensor: setattr(tensor, "data", tensor.data.int()),
    "negated lazily": lambda tensor: setattr(tensor, "data", tensor.data._neg_view()),
    "swapped": swapped_with(lambda: torch.ones(3, 2).double()),
    "swapped for a meta tensor": swapped_with(lambda: torch.ones(2, 3, device="meta")),
    "class": lambda tensor: setattr(
        tensor, "__class__", torch.Tensor if type(tensor) is nn.Parameter else nn.Parameter
    ),
}

CONTAINERS = {
    "list": lambda: [1.0, 2.0, 3.0],
    "derived list": derived(list, [1.0, 2.0, 3.0]),
    "deque": lambda: collections.deque([1.0, 2.0, 3.0]),
    "derived deque": derived(collections.deque, [1.0, 2.0, 3.0]),
    "set": lambda: {1, 2, 3},
    "derived set": derived(set, range(9)),
    "dict": lambda: {1: 1.0, 2: 2.0},
    "derived dict": derived(dict, {1: 1.0, 2: 2.0}),
    "OrderedDict": lambda: collections.OrderedDict({1: 1.0, 2: 2.0}),
    "derived OrderedDict": derived(collections.OrderedDict, {1: 1.0, 2: 2.0}),
    "defaultdict": lambda: collections.defaultdict(float, {1: 1.0, 2: 2.0}),
}
CONTAINER_CHANGES = {
    "item": lambda items: items.__setitem__(1, 9.0),
    "removed": lambda items: items.__delitem__(1),
    "removed and added": lambda items: items.__setitem__(1, items.pop(1)),
    "member": lambda items: (items.discard(2), items.add(18)),
    "appended": lambda items: items.append(4.0),
    "reversed": lambda items: items.reverse(),
    "rotated": lambda items: items.rotate(),
    "moved": lambda items: items.move_to_end(1),
    "cleared": lambda items: items.clear(),
}


def read_attribute(holder, x):
    return x * getattr(holder, "scale", -1.0)


def read_tensor(tensor, x):
    return tensor * x[0], type(tensor) is nn.Parameter


def read_autograd(tensor, x):
    return x + (tensor.is_leaf and tensor.grad is None)


def read_container(items, x):
    values = items.values() if isinstance(items, dict) else items
    return x + sum(place * value for place, value in enumerate(values, 1)) + len(items)


def with_a_scale(make):
    def made():
        holder = make()
        holder.scale = 2.0
        return holder

    return made


SUBJECTS = {
    **{f"a {name}'s attribute": (with_a_scale(m), read_attribute, ATTRIBUTE_CHANGES) for name, m in HOLDERS.items()},
    **{f"a {name} tensor": (make, read_tensor, TENSOR_CHANGES) for name, make in TENSORS.items()},
    **{f"a {name} tensor's gradient": (TENSORS[name], read_autograd, TENSOR_CHANGES) for name in ("frozen", "trained")},
    **{f"a {name}": (make, read_container, CONTAINER_CHANGES) for name, make in CONTAINERS.items()},
}


def is_on_the_fast_path(compiled):
    return any(variant.check._snapshot.uses[0] for variant in compiled.torchwick_compiler._entry.variants)


def assert_both_paths_agree(make, read, changes):
    """The function is made hot before each of the changes. One that the object does not allow is passed over."""
    subject, x = make(), torch.ones(2)

    def function(x):
        return read(subject, x)

    compiled = torchwick.compile(function, backend="eager", dynamic=False)
    for position, (name, change) in enumerate(changes):
        for _ in range(HOT):
            outcome(compiled, x)
        assert position > 0 or is_on_the_fast_path(compiled)
        with contextlib.suppress(AttributeError, TypeError, RuntimeError, LookupError):
            change(subject)
        for variant in compiled.torchwick_compiler._entry.variants:
            fast, full = (check((x,), {}) is None for check in (variant.check.run, variant.check._in_full))
            assert fast == full, name
        assert_same(outcome(compiled, x), outcome(function, x))
    assert_compiled(compiled)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@cases("subject", SUBJECTS)
def test_each_change(subject):
    make, read, changes = subject
    for change in changes.items():
        assert_both_paths_agree(make, read, [change])


class Settings:
    def __init__(self):
        self.scale = 2.0


def store_attribute(holder, value):
    holder.scale = value


def store_item(holder, value):
    vars(holder)["scale"] = value


def store_global(holder, value):
    global scale
    scale = value


def with_its_own_dict():
    holder = Settings()
    holder.__dict__ = {"scale": 2.0}
    return holder


SPECIALISED_STORES = {
    "inline attribute": (Settings, store_attribute),
    "attribute in a dict": (with_its_own_dict, store_attribute),
    "item of inline attributes": (Settings, store_item),
    "item": (with_its_own_dict, store_item),
    "slot": (with_a_scale(HOLDERS["slots"]), store_attribute),
    "global": (lambda: sys.modules[__name__], store_global),
}


@cases("case", SPECIALISED_STORES)
def test_a_store_that_cpython_has_specialised(case):
    make, store = case
    store = types.FunctionType(store.__code__.replace(), globals())  # which nothing has specialised yet
    trained, subject = make(), make()
    for _ in range(200):
        store(trained, 2.0)
    assert_both_paths_agree(lambda: subject, read_attribute, [("stored", lambda holder: store(holder, 3.0))])


def move_to_end(holder):
    scale = holder.scale
    del holder.scale
    holder.scale = scale


def outgrow(holder):
    for number in range(40):
        setattr(holder, f"extra{number}", 1.0)


INLINE_CHANGES = {
    "set": lambda holder: setattr(holder, "shift", 7.0),
    "added": lambda holder: setattr(holder, "extra", 1.0),
    "deleted": lambda holder: delattr(holder, "shift"),
    "moved": move_to_end,
    "outgrown": outgrow,
}


@cases("change", INLINE_CHANGES)
def test_a_dict_whose_values_lie_in_its_instance(change):
    holder = type("Inline", (Settings,), {})()
    holder.shift = 5.0
    changes = [("first", lambda _: change(holder)), ("second", lambda _: setattr(holder, "scale", 9.0))]
    assert_both_paths_agree(lambda: vars(holder), read_container, changes)


def test_a_dict_that_outlives_its_instance():
    holders = [Settings()]
    changes = [("freed", lambda _: holders.clear()), ("set", lambda items: items.update(scale=3.0))]
    assert_both_paths_agree(lambda: vars(holders[0]), read_container, changes)


def test_two_functions_that_watch_one_dict_both_notice_a_change():
    settings, x = {"scale": 2.0}, torch.ones(2)
    functions = [lambda x: x * settings["scale"], lambda x: x + settings["scale"]]
    compiled = [torchwick.compile(function, backend="eager", dynamic=False) for function in functions]
    for one in compiled * HOT:
        one(x)
    assert all(map(is_on_the_fast_path, compiled))
    settings["scale"] = 3.0
    for one, function in zip(compiled, functions):
        for _ in range(HOT):  # the first watches the dict anew before the second has looked
            assert_same(one(x), function(x))
        assert_compiled(one, compiles=2)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@cases("subject", SUBJECTS)
def test_random_runs_of_changes(subject):
    make, read, changes = subject
    for _ in range(3):
        assert_both_paths_agree(make, read, random.choices(list(changes.items()), k=5))
