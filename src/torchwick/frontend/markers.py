"""The functions with which a program steers its own capture, in our spelling and PyTorch's."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torchwick import torch_private
from torchwick.errors import Unsupported
from torchwick.frontend import attributes, bodies

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

Function = TypeVar("Function", bound=Callable[..., Any])


def graph_break() -> None:
    """Splits the graph here. In eager it does nothing."""


def disable(fn: Function) -> Function:
    """Returns a function that compiled code calls eagerly, at the cost of a break."""
    if not callable(fn):
        raise TypeError(f"disable() takes a function, not a {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return cast(Function, disabled)


class Role(enum.Enum):
    BREAK = "the program asks for a break"
    DISABLE = "the program calls a function that is marked as disabled"
    SCAN = "PyTorch's `associative_scan` calls its own compiler, so ours stands in for it"
    IGNORE = "PyTorch's markers inside its optimizers and `checkpoint` are meant for its own compiler"
    SKIP = "once PyTorch's compiler has run, each new module reports to it"


# By file and name, since PyTorch's are not loaded until a program uses them.
_ROLES = {
    (__file__, graph_break.__qualname__): Role.BREAK,
    (__file__, "disable.<locals>.disabled"): Role.DISABLE,
    torch_private.BREAK_MARKER: Role.BREAK,
    torch_private.DISABLE_MARKER: Role.DISABLE,
    torch_private.MODULE_TAGGER: Role.SKIP,
    torch_private.ASSOCIATIVE_SCAN: Role.SCAN,
    torch_private.INTERNAL_DISABLE_MARKER: Role.IGNORE,
    torch_private.DYNAMO_WRAPPER: Role.IGNORE,  # what `torch.compile` was given becomes part of this capture
}


def _carry_on(*args: Any) -> None:
    pass


def _is_of_optimizer(code: types.CodeType) -> bool:
    return code.co_filename.startswith(torch_private.OPTIMIZERS_FOLDER)


def role_of(code: types.CodeType) -> Role | None:
    return _ROLES.get((code.co_filename, code.co_qualname))


def target(vm: Interpreter, marker: types.FunctionType, role: Role) -> Any:
    """What to call in the marker's place."""
    if role is Role.SCAN:
        return vm.heap.constant(bodies.associative_scan)
    if role is Role.SKIP or (role is Role.BREAK and vm.frame and _is_of_optimizer(vm.frame.code)):
        return vm.heap.constant(_carry_on)
    # Once PyTorch's compiler has run, parts of the optimizers are marked as disabled too.
    if role is Role.DISABLE and _is_of_optimizer(getattr(inspect.unwrap(marker), "__code__", marker.__code__)):
        vm.heap.pin(marker)
    elif role is not Role.IGNORE:
        raise Unsupported(role.value, "Remove the marker.")
    return attributes.get_attribute(vm, marker, "__wrapped__")
