"""`compile`, `stats` and `reset`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import torch

from torchwick.native import workspace
from torchwick.runtime.backends import BACKENDS
from torchwick.runtime.foreign import ForeignBackend
from torchwick.runtime.function import Compiler, compiled_function, reset_all
from torchwick.runtime.module import compiled_module
from torchwick.runtime.settings import RECOMPILE_LIMIT, Settings, Stats

Model = TypeVar("Model", bound=Callable[..., Any])

_MODES = (None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@overload
def compile(
    model: Model,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | ForeignBackend = "native",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> Model: ...


@overload
def compile(
    model: None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | ForeignBackend = "native",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> Callable[[Model], Model]: ...


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | ForeignBackend = "native",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """Returns a function, method or module that gives eager's results from compiled code. It compiles when called.

    Args:
        model: what to compile. Leave it out to get a decorator.
        fullgraph: raise `GraphBreak` for a step that cannot be captured, instead of splitting the graph there.
        dynamic: None lets a size or a number vary from its second value on, True from the first, and False never.
        backend: "native" (or "inductor") for machine code; "eager" (or "aot_eager") to run the captured graph on
            PyTorch's kernels; or a function that takes an FX module and example inputs, and returns a callable.
        mode: any mode of `torch.compile`. They all give the same code.
        options: "recompile_limit" is the number of captures at one place after which new kinds of call run eagerly.
            "check": True compares each graph with eager on every call, and raises an `Error` at a difference.
            Other keys are ignored, so that options written for `torch.compile` do no harm.
        disable: run eagerly.
    """
    foreign, backend = (backend, "eager") if callable(backend) else (None, backend)
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: give a function, or one of {', '.join(map(repr, BACKENDS))}")
    if mode not in _MODES:
        raise ValueError(f"unknown mode {mode!r}: choose one of {', '.join(map(repr, _MODES))}")
    limit = (options or {}).get("recompile_limit", RECOMPILE_LIMIT)
    if type(limit) is not int or limit < 1:
        raise ValueError(f"the option 'recompile_limit' must be a positive integer, not {limit!r}")
    settings = Settings(BACKENDS[backend], fullgraph, disable, limit, dynamic, foreign=foreign)
    if (options or {}).get("check"):
        from torchwick.runtime.verifying import checked_backend

        if foreign:
            raise ValueError("the option 'check' is for torchwick's own back ends")
        settings = dataclasses.replace(settings, backend=functools.partial(checked_backend, settings.backend))
    return functools.partial(_wrap, settings=settings) if model is None else _wrap(model, settings)


def _wrap(model: Any, settings: Settings) -> Any:
    if not callable(model):
        raise TypeError(f"compile() takes a function, a method or a module, not a {type(model).__name__}")
    if isinstance(model, torch.nn.Module):
        earlier = _compiler_of(model)
        return compiled_module(earlier.target if earlier else model, settings)  # type: ignore[arg-type]
    return compiled_function(Compiler(model, settings))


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
    workspace.release_all()
