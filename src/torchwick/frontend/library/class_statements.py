"""Classes that the program defines while it is captured. Like any new object, they need no guards."""

from __future__ import annotations

import builtins
import types
from typing import TYPE_CHECKING, Any

from torchwick.errors import Unsupported
from torchwick.frontend import protocols
from torchwick.frontend.decoder import decode
from torchwick.frontend.frames import Frame
from torchwick.frontend.library.registry import handles
from torchwick.frontend.values import MISSING, is_permanent, natively

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


@handles(builtins.__build_class__)
def build_class(vm: Interpreter, body: types.FunctionType, name: str, /, *bases: Any, **options: Any) -> Any:
    if options or not all(isinstance(base, type) for base in bases):
        raise Unsupported("the program defines a class with keywords or generic bases", "Define it outside.")
    metaclass: type = type
    for base in bases:
        metaclass = type(base) if vm.classes.is_subclass(type(base), metaclass) else metaclass
    if vm.classes.lookup(metaclass, "__prepare__") is not vars(type)["__prepare__"]:
        raise Unsupported(f"the program defines a class of the kind `{metaclass.__name__}`", "Define it outside.")
    assert vm.frame is not None
    code, cells = body.__code__, dict(zip(body.__code__.co_freevars, body.__closure__ or ()))
    frame = Frame(code, decode(code), vm.frame.globals, vm.frame.builtins, cells)
    vm.run(frame)
    return protocols.invoke(vm, metaclass, "__call__", name, bases, frame.namespace)


@handles(type.__new__)
def make_class(vm: Interpreter, metaclass: type, name: str, bases: tuple[type, ...], namespace: Any) -> Any:
    """CPython itself calls the hooks of the bases and the members, so there must be none written in Python."""
    members = dict(vm.shadows.contents(namespace))
    hooks = [vm.classes.lookup(base, "__init_subclass__") for base in bases]
    hooks += [vm.classes.lookup(vm.classes.type_of(member), "__set_name__") for member in members.values()]
    if not all(hook is MISSING or is_permanent(hook) for hook in hooks):
        raise Unsupported("the program defines a class that has `__init_subclass__` or `__set_name__` to run")
    made = natively(type.__new__, metaclass, name, bases, members)
    vm.heap.new_classes[id(made)] = made
    return made


@handles(type.__init__)
def initialise_class(vm: Interpreter, *args: Any) -> None:
    """It only checks its arguments."""
