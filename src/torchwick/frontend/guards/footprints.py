"""The words of memory that change whenever an object does, not counting the objects that it holds.

Little of this is promised by CPython or PyTorch. So `is_usable` tries each kind of change once, and if one goes
unnoticed nothing here is used.
"""

from __future__ import annotations

import collections
import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchwick.frontend.values import is_atom, is_frozen_class, is_permanent
from torchwick.host import dict_versions, memory, torch_private

# All of their state is in the object itself.
SELF_CONTAINED = (
    *(types.FunctionType, types.CellType, types.ModuleType, types.SimpleNamespace),
    *(property, staticmethod, classmethod, functools.partial, collections.OrderedDict, collections.defaultdict),
)
_IMMUTABLE = tuple, frozenset, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType
_OFTEN = 100  # enough times for CPython to specialise an instruction

Experiment = tuple[Any, Callable[[], Any]]  # an object, and a change to it


def footprint(value: Any) -> list[int] | None:
    """Addresses, each of which is valid while those before it are unchanged. None if the object cannot be watched."""
    kind = type(value)
    if kind is dict:
        return _dict_words(value)
    if kind is collections.OrderedDict and not value and not memory.has_attributes(value):
        return [memory.size_word(value)]  # a guard that read its attributes would have given it a `__dict__`
    if kind is types.MappingProxyType:
        return footprint(mapping) if type(mapping := gc.get_referents(value)[0]) is dict else None
    if issubclass(kind, type):
        return memory.class_words(value)
    if issubclass(kind, list):
        return memory.list_words(value)
    if issubclass(kind, torch.Tensor):
        with torch_private.functions_disabled():
            return memory.tensor_words(value)
    if kind in SELF_CONTAINED or not is_frozen_class(kind):
        return memory.own_words(value) + (_dict_words(value) if issubclass(kind, dict) else [])
    return [] if kind in _IMMUTABLE or is_atom(value) or is_permanent(value) else None


def _dict_words(mapping: dict[Any, Any]) -> list[int]:
    inline = memory.inline_value_words(mapping) if dict_versions.MISSES_INLINE_VALUES else []
    return [_versions()(mapping), *inline]


@functools.cache
def _versions() -> Callable[[dict[Any, Any]], int]:
    """Gives the address of a word that each change to a dict changes."""
    if not dict_versions.HAS_WATCHERS:
        return dict_versions.own_version
    from torchwick.llvm.comparing import change_counter

    return dict_versions.Watcher(change_counter).version


@functools.cache
@torch.inference_mode(False)
def is_usable() -> bool:
    if not memory.HAS_KNOWN_HEADER:
        return False
    try:
        experiments = (_on_attributes(), _on_containers(), _on_tensors())
        return _tells_dtypes() and all(_is_noticed(*experiment) for group in experiments for experiment in group)
    except (StopIteration, ValueError, IndexError, RuntimeError):  # a place was not found, or no watcher is left
        return False


def _is_noticed(value: Any, change: Callable[[], Any]) -> bool:
    before = [(address, memory.word_at(address)) for address in footprint(value) or ()]
    change()
    return any(memory.word_at(address) != word for address, word in before)


class _Sample:
    def __init__(self) -> None:
        self.field: Any = None


def _assign(sample: _Sample) -> None:
    sample.field = object()


def _move_to_end(sample: _Sample) -> None:
    value = sample.field
    del sample.field
    sample.field = value


def _on_attributes() -> Iterator[Experiment]:
    """An instance may keep its attributes inline, where a specialised store need not go through its `__dict__`."""
    inline = _Sample()
    apart = _Sample()
    apart.__dict__ = {"field": None}
    for trained, sample in ((_Sample(), inline), (apart, apart)):
        for _ in range(_OFTEN):
            _assign(trained)
        yield vars(sample), functools.partial(_assign, sample)
        yield vars(sample), functools.partial(setattr, sample, "other", 1)
        yield vars(sample), functools.partial(_move_to_end, sample)
        yield vars(sample), functools.partial(delattr, sample, "other")
        yield sample, functools.partial(setattr, sample, "__dict__", {})
    cls = type("Derived", (_Sample,), {})
    yield inline, lambda: setattr(inline, "__class__", cls)
    yield vars(cls), lambda: setattr(cls, "field", 1)
    yield cls, lambda: setattr(cls, "__bases__", (type("Other", (_Sample,), {}),))
    function = lambda: None  # noqa: E731
    yield function, lambda: setattr(function, "__defaults__", (1,))


def _set_item(container: Any) -> None:
    container[0] = object()


def _on_containers() -> Iterator[Experiment]:
    ordered = collections.OrderedDict({0: None, 1: None})
    yield ordered, lambda: ordered.move_to_end(0)
    for container in ([None], {0: None}, ordered):
        for _ in range(_OFTEN):
            _set_item(container)
        yield container, functools.partial(_set_item, container)
        yield container, container.clear


def _on_tensors() -> Iterator[Experiment]:
    tensor = torch.empty(2, 3)
    yield tensor, tensor.t_
    yield tensor, lambda: setattr(tensor, "data", tensor.double())
    yield tensor, tensor.requires_grad_
    yield tensor, lambda: tensor.requires_grad_(False)
    yield tensor, lambda: memory.give_grad_fn(tensor)


def _tells_dtypes() -> bool:
    tensor = torch.empty(2, 3)
    before = memory.type_words(tensor)
    tensor.data = tensor.int()
    return memory.type_words(tensor) != before
