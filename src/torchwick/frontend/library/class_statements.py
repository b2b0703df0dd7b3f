"""Classes that the program defines while it is captured. Like any new object, they need no guards."""

from __future__ import annotations

import builtins
import types
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.bytecode.decoder import decode
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import protocols
from torchwick.frontend.values import MISSING, is_permanent, natively


@handles(builtins.__build_class__)
def build_class(vm: CallContext, body: types.FunctionType, name: str, /, *bases: Any, **options: Any) -> Any:
    if type(body) is not types.FunctionType:
        return MISSING
    if options or not all(isinstance(base, type) for base in bases):
        raise Unsupported("the program defines a class with keywords or generic bases", "Define it outside.")
    metaclass: type = type
    for base in bases:
        metaclass = type(base) if vm.classes.is_subclass(type(base), metaclass) else metaclass
    if vm.classes.lookup(metaclass, "__prepare__") is not vars(type)["__prepare__"]:
        raise Unsupported(f"the program defines a class of the kind `{metaclass.__name__}`", "Define it outside.")
    assert vm.frame is not None
    code = body.__code__
    cells = dict(zip(body.__code__.co_freevars, body.__closure__ or ()))
    frame = Frame(code, decode(code), vm.frame.globals, vm.frame.builtins, cells)
    vm.run(frame)
    return protocols.invoke(vm, metaclass, "__call__", name, bases, frame.namespace)


@handles(type.__new__)
def make_class(vm: CallContext, metaclass: type, name: str, bases: tuple[type, ...], namespace: Any) -> Any:
    """CPython itself calls the hooks of the bases and the members, so there must be none written in Python."""
    if type(bases) is not tuple or not issubclass(type(namespace), dict):
        raise Unsupported("`type` is given bases that are no tuple, or members that are no dict")
    members = dict(vm.shadows.contents(namespace))
    hooks = [vm.classes.lookup(base, "__init_subclass__") for base in bases]
    hooks += [vm.classes.lookup(vm.classes.type_of(member), "__set_name__") for member in members.values()]
    if not all(hook is MISSING or is_permanent(hook) for hook in hooks):
        raise Unsupported("the program defines a class that has `__init_subclass__` or `__set_name__` to run")
    made = natively(type.__new__, metaclass, name, bases, members)
    vm.heap.new_classes[id(made)] = made
    return made


@handles(type.__init__)
def initialise_class(vm: CallContext, *args: Any) -> None:
    """It only checks its arguments."""
