"""What `compile` gives for a method, or for another callable that has state. A copy of it has the copy's state."""

from __future__ import annotations

import copy
import functools
import types
from typing import Any

from torchwick.runtime.function import Compiler, compiled_function, like_function
from torchwick.runtime.settings import Settings

_UNBOUND = object()  # the key of a part


def compiled_callable(target: Any, settings: Settings) -> Any:
    if isinstance(target, types.MethodType):
        return _compiled_method(target, settings)
    binds = hasattr(type(target), "__get__") and not isinstance(target, functools.partial)
    is_function = binds or isinstance(target, types.BuiltinFunctionType | type)
    return compiled_function(Compiler(target, settings)) if is_function else CompiledObject(target, settings)


def _compiled_method(method: types.MethodType, settings: Settings) -> types.MethodType:
    """A real method, whose function can be bound to another object. Guards are quickest on its first owner."""
    compiler = Compiler(method, settings)
    owner = method.__self__
    unbound = compiler.parts[_UNBOUND] = compiled_function(Compiler(method.__func__, settings))

    def compiled(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return compiler.call(args, kwargs) if self is owner else unbound(self, *args, **kwargs)

    return types.MethodType(like_function(compiled, method.__func__, compiler), owner)


class CompiledObject:
    """For a `functools.partial`, or an instance of a class with `__call__`. The attributes are the original's."""

    torchwick_compiler: Compiler

    def __init__(self, target: Any, settings: Settings) -> None:
        name = getattr(target, "__name__", type(target).__name__)
        vars(self).update(torchwick_compiler=Compiler(target, settings), __name__=name, __qualname__=name)
        functools.update_wrapper(self, target, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.torchwick_compiler.call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.torchwick_compiler.target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        target = self.torchwick_compiler.target
        if hasattr(target, name) and not name.startswith("__"):
            setattr(target, name, value)
        else:
            object.__setattr__(self, name, value)

    def __copy__(self) -> CompiledObject:
        return CompiledObject(copy.copy(self.torchwick_compiler.target), self.torchwick_compiler.settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledObject:
        return CompiledObject(copy.deepcopy(self.torchwick_compiler.target, memo), self.torchwick_compiler.settings)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return CompiledObject, (self.torchwick_compiler.target, self.torchwick_compiler.settings)
