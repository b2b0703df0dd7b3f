"""`compile`, `stats` and `reset`."""

from __future__ import annotations

import dataclasses
import difflib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack, overload

import torch

from torchwick.errors import calling_location, warn
from torchwick.runtime.backends import named_backend
from torchwick.runtime.callables import compiled_callable
from torchwick.runtime.foreign import ForeignBackend
from torchwick.runtime.function import Compiler, reset_all
from torchwick.runtime.module import compiled_module
from torchwick.runtime.settings import RECOMPILE_LIMIT, Settings, Stats

Model = TypeVar("Model", bound=Callable[..., Any])

_MODES = (None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_OPTIONS = ("background", "check", "recompile_limit")
_TYPO_LIKENESS = 0.75


class _Arguments(TypedDict, total=False):
    fullgraph: bool
    dynamic: bool | None
    backend: str | ForeignBackend | None
    mode: str | None
    options: Mapping[str, Any] | None
    name: str | None
    disable: bool
    recompile_limit: int | None
    isolate_recompiles: bool
    dynamic_shapes: Any
    shapes_spec: Any


@overload
def compile(model: Model, **arguments: Unpack[_Arguments]) -> Model: ...


@overload
def compile(model: None = None, **arguments: Unpack[_Arguments]) -> Callable[[Model], Model]: ...


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | ForeignBackend | None = "native",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    dynamic_shapes: Any = None,
    shapes_spec: Any = None,
) -> Any:
    """Returns a function, method or module that gives eager's results from compiled code. It compiles when called.

    Args:
        model: what to compile. Leave it out to get a decorator.
        fullgraph: raise `GraphBreak` for a step that cannot be captured, instead of splitting the graph there.
        dynamic: None lets a size or a number vary from its second value on, True from the first, and False never.
        backend: "native" (or "inductor", or None) for machine code; "eager" (or "aot_eager") to run the captured graph
            on PyTorch's kernels; or a function that takes an FX module and example inputs, and returns a callable.
        mode: any mode of `torch.compile`. They all give the same code.
        options: "check": True compares each graph with eager on every call, and raises an `Error` at a difference.
            "background": True makes machine code on another thread, and meanwhile runs graphs on PyTorch's kernels.
            "recompile_limit" is the argument of that name. A key that is close to one of these warns. The others are
            ignored, so that options written for `torch.compile` do no harm.
        name: what warnings, logs and the profiler call it.
        disable: run eagerly.
        recompile_limit: the number of captures at one place after which new kinds of call run eagerly.
        isolate_recompiles: changes nothing, as each result of `compile` always has its own captures and limit.
        dynamic_shapes: changes nothing, as `dynamic` decides which sizes vary.
        shapes_spec: the name of `dynamic_shapes` in PyTorch 2.13.
    """
    if mode not in _MODES:
        raise ValueError(f"unknown mode {mode!r}: choose one of {', '.join(map(repr, _MODES))}")
    options = _checked_options({} if options is None else options)
    limit = options.get("recompile_limit", RECOMPILE_LIMIT) if recompile_limit is None else recompile_limit
    if type(limit) is not int or limit < 1:
        raise ValueError(f"the option 'recompile_limit' must be a positive integer, not {limit!r}")
    foreign = backend if callable(backend) else None
    settings = Settings(named_backend(backend), fullgraph, disable, limit, dynamic, foreign=foreign, name=name)
    settings = dataclasses.replace(settings, in_background=bool(options.get("background")))
    if options.get("check"):
        from torchwick.runtime.verifying import checked_backend

        if foreign:
            raise ValueError("the option 'check' is for torchwick's own back ends")
        settings = dataclasses.replace(settings, backend=functools.partial(checked_backend, settings.backend))
    return functools.partial(_wrap, settings=settings) if model is None else _wrap(model, settings)


def _checked_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not a {type(options).__name__}")
    for key in options.keys() - _OPTIONS:
        for meant in difflib.get_close_matches(str(key).lower(), _OPTIONS, 1, _TYPO_LIKENESS):
            warn(f"the option {key!r} is unknown, and is ignored", calling_location(), f"Did you mean {meant!r}?")
    return options


def _wrap(model: Any, settings: Settings) -> Any:
    if not callable(model):
        raise TypeError(f"compile() takes a function, a method or a module, not a {type(model).__name__}")
    if isinstance(model, torch.nn.Module):
        earlier = _compiler_of(model)
        return compiled_module(earlier.target if earlier else model, settings)  # type: ignore[arg-type]
    return compiled_callable(model, settings)


def _compiler_of(compiled: Any) -> Compiler | None:
    compiler = getattr(compiled, "torchwick_compiler", None)
    return compiler if isinstance(compiler, Compiler) else None


def stats(compiled: Callable[..., Any]) -> Stats:
    """Counts for something that `compile` returned: `compiles`, `breaks`, `eager_calls`, `kernels` and `fallbacks`."""
    compiler = _compiler_of(compiled)
    if compiler is None:
        raise TypeError(f"stats() takes a result of torchwick.compile, and this {type(compiled).__name__} is not one")
    return compiler.stats()


def reset() -> None:
    """Forgets every captured graph and count, and frees the working memory. The next calls compile again."""
    reset_all()
