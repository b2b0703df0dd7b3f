"""A compiled module: a second handle on the user's module, whose calls go through the compiler."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchwick.runtime.function import Compiler, Settings


def compiled_module(module: torch.nn.Module, settings: Settings) -> torch.nn.Module:
    """It shares the module's `__dict__`, so the two never disagree about weights, hooks or mode."""
    base: type = type(module)
    twin: Any = object.__new__(_compiled_class(base))
    object.__setattr__(twin, "__dict__", module.__dict__)
    object.__setattr__(twin, "torchwick_compiler", Compiler(module, settings))
    return twin  # type: ignore[no-any-return]


@functools.cache
def _compiled_class(base: type) -> type:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.torchwick_compiler.call(args, kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return compiled_module, (self.torchwick_compiler.target, self.torchwick_compiler.settings)

    namespace = {
        "__slots__": ("torchwick_compiler",),
        "__call__": __call__,
        "__reduce_ex__": __reduce_ex__,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
    }
    return type(base)(base.__name__, (base,), namespace)
