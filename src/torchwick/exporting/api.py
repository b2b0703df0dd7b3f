"""`export`."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import is_tensor_subclass, require_strided
from torchwick.errors import GraphBreak, Unsupported, calling_location, describe
from torchwick.exporting import ordering, sizes
from torchwick.exporting.capturing import Whole, capture_whole
from torchwick.frontend.values import UsesSubclass, is_atom
from torchwick.host import pyruntime
from torchwick.runtime.declared_sizes import declared
from torchwick.runtime.fitting import Limit
from torchwick.runtime.patterns import Fixed, Pattern, Scalar, Signature, Slot, pattern_of, tips
from torchwick.runtime.program import Method, Program, Variant, is_method_name, mirror, module_of, state_of, tables_of


def export(model: Any, args: Any, kwargs: Mapping[str, Any] | None = None, *, dynamic: Any = False) -> Program:
    """Captures a model whole, with its branches and loops on tensors, and returns a `Program` that `save` can write.

    Args:
        model: a module or a function, or a dict of them, which become the program's methods and share their weights.
            Then `args`, `kwargs` and `dynamic` are dicts by the same names.
        args: a tuple of example arguments.
        kwargs: example keyword arguments.
        dynamic: True lets every size vary that the model allows to. A dict gives, by argument name, a list of the
            dimensions that vary, or a dict from each of those to None or to its `(min, max)`. For an int or a float it
            gives True or `(min, max)`.
    """
    if isinstance(model, Mapping) and not callable(model):
        calls = _calls_by_name(model, args, kwargs or {}, dynamic)
    else:
        calls = {"forward": (model, args, kwargs or {}, dynamic)}
    # The caller's modes are left out, so that only the model's own `no_grad` shows in the graph.
    with pyruntime.compiling, pyruntime.suited_to_compiling(), torch.inference_mode(False), torch.enable_grad():
        found = {name: _captures(*call) for name, call in calls.items()}
    owners = {name: _owners(calls[name][0], wholes) for name, (wholes, _) in found.items()}
    state = state_of(root := _joined(owners))
    names = {id(tensor): name for name, tensor in state.items()}
    for wholes, _ in found.values():
        for value, tensor in (pair for whole in wholes for pair in whole.graph._graph.constants.items()):
            value.name = names.get(id(tensor), "")
    methods = {
        name: Method([Variant.of(whole.graph, state, whole.frozen) for whole in wholes], limits)
        for name, (wholes, limits) in found.items()
    }
    return Program(root, methods)


def _calls_by_name(models: Mapping[str, Any], args: Any, kwargs: Any, dynamic: Any) -> dict[str, tuple[Any, ...]]:
    if not models:
        raise ValueError("export() needs at least one method")
    for name in models:
        if not is_method_name(name):
            raise ValueError(f"{name!r} cannot name a method: it must be a public identifier that a Program lacks")
    for label, table in (("args", args), ("kwargs", kwargs)):
        _require_by_method(label, table, models)
    if isinstance(dynamic, Mapping) and dynamic.keys().isdisjoint(models):  # by argument, in whichever methods have it
        taken = {name: _given(model, args.get(name, ()), kwargs.get(name)) for name, model in models.items()}
        if unknown := set(dynamic).difference(*taken.values()):
            raise ValueError(f"`dynamic` names `{min(unknown)}`, which is neither a method nor an argument")
        dynamic = {name: {key: dims for key, dims in dynamic.items() if key in taken[name]} for name in models}
    elif type(dynamic) is bool:
        dynamic = dict.fromkeys(models, dynamic)
    _require_by_method("dynamic", dynamic, models)
    return {
        name: (model, args.get(name, ()), kwargs.get(name) or {}, dynamic.get(name, False))
        for name, model in models.items()
    }


def _require_by_method(label: str, table: Any, models: Mapping[str, Any]) -> None:
    if not isinstance(table, Mapping) or not table.keys() <= models.keys():
        raise TypeError(f"with several methods, `{label}` must be a dict by their names: {', '.join(models)}")


def _given(model: Any, args: Any, kwargs: Any) -> set[str]:
    count = len(args) if isinstance(args, tuple | list) else 1
    return {*_positional(model, count)[:count], *(kwargs or ())}


def _positional(model: Any, count: int) -> list[str]:
    """The names of its positional parameters, and at least so many."""
    try:
        parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names + [f"arg{place}" for place in range(len(names), count)]


def _captures(model: Any, args: Any, kwargs: Any, dynamic: Any) -> tuple[list[Whole], list[Limit]]:
    if not callable(model):
        raise TypeError(f"export() takes a function, a module or a dict of them, not a {type(model).__name__}")
    if not isinstance(args, torch.Tensor | tuple | list) or not isinstance(kwargs, Mapping):
        raise TypeError("export() takes a tuple of example arguments, and a dict of example keyword arguments")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    try:
        signature, examples = _signature(model, args, dict(kwargs), dynamic)
        slots = {
            name: [tip for _, tip in tips(part) if isinstance(tip, Slot)] for name, part in signature.patterns.items()
        }
        if isinstance(dynamic, Mapping):
            numbers = {name for name in slots if any(slot.scalar for slot in slots[name])}
            dynamic = {name: dims for name, dims in dynamic.items() if name not in numbers}
        groups = declared(dynamic, {name: [slot.number for slot in slots[name]] for name in slots}, examples)
        capture = functools.partial(capture_whole, model, signature, len(args))
        exploration = sizes.Exploration(capture, examples, groups)
        wholes = exploration.captures()
        ordering.note_what_counts(model, signature, len(args), exploration, wholes[0])
        return wholes, sizes.limits_of(groups)
    except Unsupported as reason:
        cause = f"`{getattr(model, '__qualname__', type(model).__name__)}` cannot be exported: {reason.cause}"
        raise GraphBreak(describe(cause, reason.location or calling_location(), reason.remedy)) from None


def _signature(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: Any
) -> tuple[Signature, list[torch.Tensor]]:
    positional = _positional(model, len(args))
    if twice := kwargs.keys() & positional[: len(args)]:
        raise TypeError(f"the example gives `{min(twice)}` both by position and by name")
    given = dict(zip(positional, args)) | kwargs
    examples = list[torch.Tensor]()

    def slot_for(part: Any) -> int | None:
        if not isinstance(part, torch.Tensor):
            return None
        if is_tensor_subclass(type(part)):
            raise UsesSubclass(type(part), "it is an argument")
        require_strided(part)
        examples.append(part)
        return len(examples) - 1

    def pattern_for(name: str) -> Pattern:
        value = given[name]
        if type(value) not in (int, float) or not isinstance(dynamic, Mapping) or dynamic.get(name, False) is False:
            return pattern_of(value, slot_for)
        scalar = _scalar(name, value, dynamic[name])
        examples.append(scalar.as_tensor(value, name))
        return Slot(len(examples) - 1, scalar)

    patterns = {name: pattern_for(name) for name in dict.fromkeys([*positional, *given]) if name in given}
    for path, tip in (tip for name, pattern in patterns.items() for tip in tips(pattern, name)):
        if isinstance(tip, Fixed) and not (is_atom(tip.value) or callable(tip.value) or isinstance(tip.value, Enum)):
            cause = f"`{path}` is a {type(tip.value).__name__}, whose contents a call could not check"
            raise Unsupported(cause, "Pass tensors and plain values, in tuples, lists, dicts or plain objects.")
    return Signature(tuple(positional), patterns, len(examples)), examples


def _scalar(name: str, example: float, bounds: Any) -> Scalar:
    bounds = (None, None) if bounds is True or not bounds else bounds
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not is_pair or not all(end is None or (type(end) in (int, float) and math.isfinite(end)) for end in bounds):
        raise TypeError(f"`dynamic` takes for the number `{name}` True or (min, max), not {bounds!r}")
    return Scalar(type(example), *bounds)


def _owners(model: Any, wholes: list[Whole]) -> list[torch.nn.Module]:
    """The modules whose names the weights get: the model itself, or the outermost that a function uses."""
    if isinstance(getattr(model, "__self__", model), torch.nn.Module):
        return [module_of(model)]
    return _outermost(module for whole in wholes for module in whole.modules if state_of(module))


def _outermost(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    distinct = {id(module): module for module in modules}
    inner = {id(part) for module in distinct.values() for part in module.modules() if part is not module}
    return [module for key, module in distinct.items() if key not in inner]


def _joined(owners: dict[str, list[torch.nn.Module]]) -> torch.nn.Module:
    """One tree of all the members. Where their names clash, each module goes under the name of its method."""
    roots = _outermost(module for modules in owners.values() for module in modules)
    joined = torch.nn.Module()
    if len(roots) == 1:
        return roots[0]
    members: dict[str, Any] = {}
    entries = [entry for root in roots for table in tables_of(root) for entry in table.items()]
    clashes = any(members.setdefault(name, member) is not member for name, member in entries)
    children: Callable[..., Any] = tables_of(joined)[2].setdefault
    for root in roots:
        name, modules = next((name, each) for name, each in owners.items() if any(root is one for one in each))
        label = name if len(modules) == 1 else f"{name}_{[id(one) for one in modules].index(id(root))}"
        mirror(root, children(label, torch.nn.Module()) if clashes else joined)
    joined.training = any(root.training for root in roots)
    return joined
