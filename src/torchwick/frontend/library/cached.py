"""Calls of `functools.cache` and `lru_cache` functions.

A hit is a read of the cache, which the guards repeat without calling anything. On a miss the body must run for real,
once: during the capture if nothing could tell (`ordering.py`), and otherwise at a break.
"""

from __future__ import annotations

import collections
import functools
import inspect
import types
import weakref
from typing import Any

import torch

from torchwick.errors import Unsupported, is_installed, is_library
from torchwick.frontend.guards.dynamic import DynamicValues
from torchwick.frontend.library import ordering
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import attributes, lru_caches, numbers
from torchwick.frontend.values import MISSING, ExemptBreak, TailCall, name_of

# Each costs a compile. An entry that keeps being evicted gets a break, whose code serves every later miss.
_MOST_FILLS = 2
_fills: weakref.WeakKeyDictionary[DynamicValues, collections.Counter[Any]] = weakref.WeakKeyDictionary()


@handles(attributes.CACHED_FUNCTION.__call__)
def call_cached(vm: CallContext, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not lru_caches.can_be_read() or not vm.heap.tracked(wrapper):
        return MISSING
    cache = lru_caches.Cache(vm.heap.pin(wrapper))
    guards = vm.heap.guards
    is_routine = _is_routine(cache.body)
    if cache.limit == 0 or (vm.plan.is_trial and not is_routine):
        return TailCall(vm.heap.adopt_constant(cache.body), args, kwargs)
    if _holds_dynamic_sizes((*args, *kwargs.values())) and _reads_only_code(cache.body):
        return _uncached(vm, cache.body, args, kwargs)
    args, kwargs = vm.heap.real_arguments(wrapper, args, kwargs)
    call = functools.partial(wrapper, *args, **kwargs)
    key = cache.key(args, kwargs)
    entries = guards.constant(cache.entries, f"{name_of(wrapper)}()")
    source = guards.applied(cache.lookup, entries, key, MISSING)
    if (result := _looked_up(cache, key)) is MISSING:
        if vm.is_in_subgraph and vm.plan.is_exported and not is_routine:  # the branch may never be taken
            return TailCall(vm.heap.adopt_constant(cache.body), tuple(map(vm.heap.constant, args)), kwargs)
        if not (
            _has_room(vm, cache, call, key) and (is_routine or ordering.may_run_early(vm, cache.body, args, kwargs))
        ):
            guards.identity(source, MISSING)
            raise ExemptBreak(f"the cached function `{name_of(wrapper)}` has to run", "Call it once beforehand.")
        result = _fill(vm, call, key)
        vm.plan.findings.cached_calls_made = len(vm.cached_calls) + 1
        vm.plan.findings.made_for_real.add((id(wrapper), key))
    if is_routine:  # another process may lack the entry, and nothing can tell what it evicts there
        guards.prepare(call)
    elif (id(wrapper), key) in vm.plan.findings.made_for_real:
        code = getattr(inspect.unwrap(cache.body), "__code__", None)
        if not (code and is_installed(code.co_filename)):
            vm.heap.tie_to_process("a call of the program's own cached function")
        guards.prepare(functools.partial(_fill_if_there_is_room, call))
    vm.cached_calls.append(None if is_routine or vm.is_in_subgraph else call)
    return vm.heap.adopt(result, source)


def _holds_dynamic_sizes(arguments: tuple[Any, ...], is_nested: bool = False) -> bool:
    tuples = (argument for argument in arguments if type(argument) in (tuple, torch.Size))
    return (is_nested and any(map(numbers.is_dynamic, arguments))) or any(_holds_dynamic_sizes(t, True) for t in tuples)


def _reads_only_code(body: Any) -> bool:
    """Of what is outside it. With a variable, a fresh result could differ from the one in the cache."""
    if type(body) is not types.FunctionType or body.__closure__:
        return False
    named = (body.__globals__[name] for name in body.__code__.co_names if name in body.__globals__)
    return all(isinstance(value, types.FunctionType | types.ModuleType | type) for value in named)


def _uncached(vm: CallContext, body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Libraries cache their arithmetic on shapes. Doing it again keeps the sizes symbolic."""
    tracing = vm.dispatcher.route.tracing
    assert tracing is not None
    effects, nodes = len(vm.heap.effects), len(tracing.graph.nodes)
    result = vm.call(vm.heap.adopt_constant(body), *args, **kwargs)
    if len(vm.heap.effects) > effects or any(node.outputs for node in tracing.graph.nodes[nodes:]):
        raise Unsupported(f"the cached `{name_of(body)}` is given sizes that vary, and has effects or makes tensors")
    return result


def _is_routine(body: Any) -> bool:
    """Whether it depends on nothing that the program changes."""
    inner = inspect.unwrap(body) if type(body) is types.FunctionType else body
    is_of_library = type(inner) is types.FunctionType and is_library(inner.__code__.co_filename)
    return is_of_library or attributes.has_constant_result(body)


def _looked_up(cache: lru_caches.Cache, key: Any) -> Any:
    try:
        return cache.lookup(cache.entries, key, MISSING)
    except TypeError:
        raise Unsupported("a cached function is given something that cannot be hashed") from None


def _has_room(vm: CallContext, cache: lru_caches.Cache, call: functools.partial[Any], key: Any) -> bool:
    """A new entry must not evict one that this capture has read."""
    if cache.is_full and sum(used.func is call.func for used in filter(None, vm.cached_calls)) >= (cache.limit or 0):
        return False
    return _fills.get(vm.plan.history, collections.Counter())[id(call.func), hash(key)] < _MOST_FILLS


def _fill(vm: CallContext, call: functools.partial[Any], key: Any) -> Any:
    _fills.setdefault(vm.plan.history, collections.Counter())[id(call.func), hash(key)] += 1
    for earlier in filter(None, vm.cached_calls[vm.plan.findings.cached_calls_made :]):
        earlier()
    try:
        with vm.modes.as_the_program_set_them():
            return call()
    except Exception as error:
        raise ExemptBreak(f"`{name_of(call.func)}` raised {type(error).__name__}", "") from error


def _fill_if_there_is_room(call: functools.partial[Any]) -> None:
    if not lru_caches.Cache(call.func).is_full:
        call()


class Uses:
    """Repeats the hits of a call, so that a cache counts them and evicts what eager would."""

    def __init__(self, vm: CallContext) -> None:
        self.calls = list(filter(None, vm.cached_calls))
        self._due = list(filter(None, vm.cached_calls[vm.plan.findings.cached_calls_made :]))

    def __call__(self) -> None:
        due = self._due
        self._due = self.calls
        for call in due:
            call()
