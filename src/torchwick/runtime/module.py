"""A compiled module: a second handle on the user's module, whose calls go through the compiler.

It shares the module's `__dict__`, so the two never disagree about weights, hooks or mode.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
import sys
import types
from typing import Any

import torch

from torchwick.frontend.library.registry import handles
from torchwick.frontend.values import TailCall
from torchwick.llvm import appending
from torchwick.runtime import loops
from torchwick.runtime.backends import native_backend
from torchwick.runtime.function import Compiler, compiled_function, require_inlining
from torchwick.runtime.module_hooks import RegistersHooks
from torchwick.runtime.runners import eager_backend
from torchwick.runtime.settings import Settings

_UNCOMPILED = Settings(eager_backend, fullgraph=False, disabled=True)
_COMMON_METHODS = torch.nn.Module.get_submodule.__code__.co_filename


def compiled_module(module: torch.nn.Module, settings: Settings) -> torch.nn.Module:
    twin: Any = object.__new__(_compiled_class(type(module)))
    object.__setattr__(twin, "__dict__", module.__dict__)
    object.__setattr__(twin, "torchwick_compiler", Compiler(module, settings))
    return twin  # type: ignore[no-any-return]


class CompiledModule(RegistersHooks):
    """Each compiled module has a class of its own, which puts this one in front of the original's."""

    __slots__ = ()
    _is_part = False  # it was made for a method of its parent, and must not take the submodule's place

    def __init_subclass__(cls) -> None:
        """Keeps the original's own hook from running, as it may register the class or need arguments."""

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiler = self.torchwick_compiler
        usage = compiler.usage
        usage.calls += 1
        if usage.calls == 1:
            _note_first_caller(compiler, self, sys._getframe().f_back)
        elif not usage.calls % loops.SAMPLING:
            _note_caller(self, sys._getframe().f_back)
        return compiler.call(args, kwargs)

    @property
    def __class__(self: Any) -> Any:
        """The original's. So `self.__class__(...)` makes a plain module, and a class that is derived from it fits."""
        return type(self.torchwick_compiler.target)

    @__class__.setter
    def __class__(self: Any, cls: Any) -> None:
        self.torchwick_compiler.target.__class__ = cls
        _follow_class(self)

    def __getattr__(self: Any, name: str) -> Any:
        """The module's own methods get its submodules compiled. Anyone else gets the submodules themselves."""
        if name == "torchwick_compiler":
            return _adopt(self)
        original = self.torchwick_compiler.target
        if _follow_class(self):
            return getattr(self, name)
        if isinstance(getattr(type(original), name, None), types.MemberDescriptorType):  # a slot is not in `__dict__`
            return getattr(original, name)
        member = type(original).__getattr__(self, name)
        is_plain_module = isinstance(member, torch.nn.Module) and not hasattr(type(member), "torchwick_compiler")
        if is_plain_module and _is_method_of(self, sys._getframe(1)):
            return _part(self.torchwick_compiler, name, member)
        return member

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if isinstance(value, CompiledModule) and value._is_part:
            value = value.torchwick_compiler.target
        if name != "__class__":
            setattr(self.torchwick_compiler.target, name, value)
        if name in ("__class__", "__dict__"):
            object.__setattr__(self, name, value)

    def __delattr__(self: Any, name: str) -> None:
        delattr(self.torchwick_compiler.target, name)

    def __copy__(self: Any) -> Any:
        return compiled_module(copy.copy(self.torchwick_compiler.target), self.torchwick_compiler.settings)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        original = copy.deepcopy(self.torchwick_compiler.target, memo)
        if id(self) not in memo:  # or else the original refers to this one, which has been copied on the way
            memo[id(self)] = compiled_module(original, self.torchwick_compiler.settings)
        object.__setattr__(memo[id(self)], "__dict__", original.__dict__)
        return memo[id(self)]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return compiled_module, (self.torchwick_compiler.target, self.torchwick_compiler.settings)


def _compiled_class(base: Any) -> type:
    namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace["__slots__"] = ("torchwick_compiler",)
    if issubclass(base, torch.nn.parallel.DistributedDataParallel):  # it runs as it is, and gets its module compiled
        namespace["__call__"] = base.__call__
    else:
        namespace["forward"] = _compiled_forward(base)
    # The original's metaclass may register classes too, so only the standard one is run.
    standard = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
    return standard.__new__(type(base), base.__name__, (CompiledModule, base), namespace)  # type: ignore[no-any-return]


def _compiled_forward(base: Any) -> Any:
    """It stands for the class's `forward`. One that is set on the instance may well be a wrapper around this one."""

    @functools.wraps(getattr(base, "forward", None))  # type: ignore[arg-type]
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, CompiledModule):
            return base.forward(self, *args, **kwargs)
        compiler = self.torchwick_compiler
        original = compiler.target
        method = types.MethodType(type(original).forward, original) if "forward" in vars(self) else original.forward
        is_first = "forward" not in compiler.parts
        part = _part(compiler, "forward", method)
        if is_first:
            _note_first_caller(part.torchwick_compiler, self, sys._getframe().f_back)
        return part(*args, **kwargs)

    return forward


def _note_first_caller(compiler: Compiler, twin: Any, frame: types.FrameType | None) -> None:
    """A method such as `generate` or `encode` passes on whatever text it is given."""
    if not frame or torch.is_grad_enabled() or (name := frame.f_code.co_name) == "forward":
        return
    if hasattr(type(twin), name) and _is_method_of(twin, frame):
        compiler.expect_sequences()


def _note_caller(twin: Any, frame: types.FrameType | None) -> None:
    compiler = twin.torchwick_compiler
    base = type(compiler.target)
    if frame and compiler.settings.backend is native_backend and (name := loops.looping_method(base, twin, frame)):
        compiler.usage.passes[name] += loops.SAMPLING
        if name not in vars(type(twin)):
            setattr(type(twin), name, _with_a_loop(getattr(base, name), name))


def _with_a_loop(original: Any, name: str) -> Any:
    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, CompiledModule):
            return original(self, *args, **kwargs)
        compiler = self.torchwick_compiler
        function = getattr(type(compiler.target), name)
        if compiler.usage.passes[name] >= loops.WORTH_COMPILING:
            changes = {"fullgraph": False, "is_quiet": False, "name": None, "recompile_limit": loops.RECOMPILE_LIMIT}
            function = _part(compiler, ("loop", name), function, is_optional=True, **changes)
            function.torchwick_compiler.allowance = compiler.usage.calls // loops.PASSES_PER_COMPILE
        with appending.during_a_loop(compiler.usage.savings):
            return function(self, *args, **kwargs)

    method.__name__ = name
    return method


def _follow_class(twin: Any) -> bool:
    """Says whether the original has had its class changed, as by a parametrization."""
    bases = CompiledModule, type(twin.torchwick_compiler.target)
    has_changed = type(twin).__bases__ != bases
    if has_changed:
        type(twin).__bases__ = bases
    return has_changed


def _adopt(instance: Any) -> Compiler:
    """For an instance that the program has made from `type(compiled)`. It runs eagerly."""
    original: Any = object.__new__(type(instance).__bases__[-1])
    object.__setattr__(original, "__dict__", instance.__dict__)
    object.__setattr__(instance, "torchwick_compiler", compiler := Compiler(original, _UNCOMPILED))
    return compiler


def _part(compiler: Compiler, key: Any, target: Any, **changes: Any) -> Any:
    """The compiled form of a submodule or a method."""
    part = compiler.parts.get(key)
    if part is None or part.torchwick_compiler.target != target:
        made: Any
        if isinstance(target, torch.nn.Module):
            made = compiled_module(target, compiler.settings)
            type(made)._is_part = True
        else:
            made = compiled_function(Compiler(target, dataclasses.replace(compiler.settings, **changes)))
        if part is None:
            return compiler.parts.setdefault(key, made)  # threads that race must share one
        part = compiler.parts[key] = made
    return part


def _is_method_of(twin: Any, frame: types.FrameType) -> bool:
    """Those that every module has, such as `get_submodule`, call no submodule and do not count."""
    code = frame.f_code
    has_self = code.co_argcount > 0 and code.co_filename != _COMMON_METHODS
    return has_self and frame.f_locals.get(code.co_varnames[0]) is twin


# Inside a capture everything is compiled anyway, so the original stands in.


def _original(vm: Any, twin: Any) -> Any:
    module = vm.heap.pin(twin).torchwick_compiler.target
    return vm.heap.adopt_constant(module)


@handles(CompiledModule.__call__)
def _call_module(vm: Any, twin: Any, /, *args: Any, **kwargs: Any) -> Any:
    require_inlining(vm)
    return TailCall(_original(vm, twin), args, kwargs)


@handles(_with_a_loop(_original, "").__code__)
def _call_original_method(vm: Any, method: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not issubclass(type(module), CompiledModule):
        return TailCall(vm.call(getattr, method, "__wrapped__"), (module, *args), kwargs)
    cls = vm.classes.type_of(_original(vm, module))
    return TailCall(vm.classes.lookup(cls, vm.heap.pin(method).__name__), (module, *args), kwargs)


@handles(_compiled_forward(torch.nn.Module).__code__)
def _call_original(vm: Any, forward: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not issubclass(type(module), CompiledModule):
        return TailCall(vm.call(getattr, forward, "__wrapped__"), (module, *args), kwargs)
    from torchwick.frontend.objects import attributes  # a stored capture needs no interpreter

    require_inlining(vm)
    original = _original(vm, module)
    cls = vm.classes.type_of(original)
    return TailCall(attributes.bind(vm, vm.classes.lookup(cls, "forward"), original, cls), args, kwargs)


@handles(CompiledModule.__getattr__)
def _get_from_original(vm: Any, twin: Any, name: str) -> Any:
    return vm.call(getattr, _original(vm, twin), name)
