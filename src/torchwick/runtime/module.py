"""A compiled module: a second handle on the user's module, whose calls go through the compiler."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from typing import Any

import torch

from torchwick.frontend import attributes
from torchwick.frontend.guards import Source
from torchwick.frontend.library.registry import handles
from torchwick.frontend.values import TailCall
from torchwick.runtime.function import Compiler, compiled_function
from torchwick.runtime.settings import Settings

# By the id of the base. A class may hold weights, as a parametrized module's does, so it must be free to go.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def compiled_module(module: torch.nn.Module, settings: Settings) -> torch.nn.Module:
    """It shares the module's `__dict__`, so the two never disagree about weights, hooks or mode."""
    base: type = type(module)
    twin: Any = object.__new__(_classes.get(id(base)) or _classes.setdefault(id(base), _compiled_class(base)))
    object.__setattr__(twin, "__dict__", module.__dict__)
    object.__setattr__(twin, "torchwick_compiler", Compiler(module, settings))
    return twin  # type: ignore[no-any-return]


def _part(compiler: Compiler, key: Any, target: Any) -> Any:
    """The compiled form of a submodule, or of `forward`."""
    part = compiler.parts.get(key)
    if part is None or part.torchwick_compiler.target != target:
        is_module = isinstance(target, torch.nn.Module)
        settings = compiler.settings
        made = compiled_module(target, settings) if is_module else compiled_function(Compiler(target, settings))
        if part is None:
            return compiler.parts.setdefault(key, made)  # threads that race must share one
        part = compiler.parts[key] = made
    return part


def _is_method_of(twin: Any, frame: types.FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_argcount) and frame.f_locals.get(code.co_varnames[0]) is twin


def _compiled_class(base: Any) -> type:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.torchwick_compiler.call(args, kwargs)

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiler = self.torchwick_compiler
        return _part(compiler, "forward", compiler.target.forward)(*args, **kwargs)

    def __getattr__(self: Any, name: str) -> Any:
        """The module's own methods get its submodules compiled. Anyone else gets the submodules themselves."""
        member = base.__getattr__(self, name)
        is_plain_module = isinstance(member, torch.nn.Module) and not hasattr(type(member), "torchwick_compiler")
        return (
            _part(self.torchwick_compiler, name, member)
            if is_plain_module and _is_method_of(self, sys._getframe(1))
            else member
        )

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if any(value is part for part in self.torchwick_compiler.parts.values()):
            value = value.torchwick_compiler.target
        base.__setattr__(self, name, value)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return compiled_module, (self.torchwick_compiler.target, self.torchwick_compiler.settings)

    handles(forward.__code__)(_call_original)  # type: ignore[attr-defined]
    handles(__getattr__.__code__)(_original)
    handles(__setattr__.__code__)(_set_on_original)
    namespace = {method.__name__: method for method in (__call__, __getattr__, __setattr__, __reduce_ex__)}
    namespace |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace["forward"] = forward
    if issubclass(base, torch.nn.parallel.DistributedDataParallel):  # it runs as it is, and gets its module compiled
        del namespace["__call__"], namespace["forward"]
    return type(base)(base.__name__, (base,), namespace | {"__slots__": ("torchwick_compiler",)})  # type: ignore[no-any-return]


def _call_original(vm: Any, method: Any, twin: Any, /, *args: Any, **kwargs: Any) -> Any:
    return TailCall(_original(vm, method, twin, "forward"), args, kwargs)


def _set_on_original(vm: Any, method: Any, *args: Any) -> Any:
    (base,) = (cell.cell_contents for cell in vm.heap.pin(method).__closure__)
    return TailCall(vm.classes.lookup(base, "__setattr__"), args, {})


def _original(vm: Any, method: Any, twin: Any, name: str) -> Any:
    """Inside a capture, everything is compiled anyway."""
    module = vm.heap.pin(twin).torchwick_compiler.target
    return attributes.get_attribute(vm, vm.heap.adopt(module, Source(vm.heap.guards.constant(module), "")), name)
