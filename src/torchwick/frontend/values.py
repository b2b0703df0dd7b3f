"""The kinds of value that the interpreter tells apart. Values are plain Python objects, with fakes for tensors."""

from __future__ import annotations

import enum
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy
import torch

from torchwick.errors import Location, Unsupported, is_library
from torchwick.host import torch_private

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "MISSING"})()

# Immutable, and guarded by value.
ATOM_TYPES: set[type] = {  # a library's own values join them when it is imported
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, bool, int, float, complex, str, bytes, range),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(numpy.bool_, numpy.int32, numpy.int64, numpy.float32, numpy.float64, re.Pattern),
}
NATIVE_METHOD_TYPES = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
FIELD_TYPES = (types.GetSetDescriptorType, types.MemberDescriptorType)

_PERMANENT_TYPES = (type, types.ModuleType, types.CodeType, types.UnionType, *NATIVE_METHOD_TYPES, *FIELD_TYPES)
_IMMUTABLE_TYPE_FLAG = 1 << 8


def is_atom(value: object) -> bool:
    """Tuples and slices of atoms count too."""
    kind = type(value)
    if kind is tuple or kind is slice or kind is torch.Size:
        return all(map(is_atom, parts_of(value)))
    return kind in ATOM_TYPES


def parts_of(value: Any) -> tuple[Any, ...]:
    return (value.start, value.stop, value.step) if type(value) is slice else tuple(tuple.__iter__(value))


def from_parts(kind: Any, parts: Any) -> Any:
    """Makes a slice or any kind of tuple, without running Python code."""
    if kind is slice:
        return slice(*parts)
    return kind(parts) if hasattr(kind, "n_sequence_fields") or kind is torch.Size else tuple.__new__(kind, parts)


def parts_of_caller(caller: Any) -> tuple[Any, ...]:
    """The name, arguments and named arguments of an `operator.methodcaller`."""
    make, args = caller.__reduce__()
    return (args[0], args[1:], ()) if make is type(caller) else (make.args[0], args, tuple(make.keywords.items()))


def same_atom(first: Any, second: Any) -> bool:
    """Stricter than `==`: 1 is not True or 1.0, 0.0 is not -0.0, and NaN is itself."""
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is tuple or kind is slice:
        mine, theirs = parts_of(first), parts_of(second)
        return len(mine) == len(theirs) and all(map(same_atom, mine, theirs))
    return (
        repr(first) == repr(second)
        if issubclass(kind, float | complex | range | numpy.floating)
        else bool(first == second)
    )


def is_permanent(value: object) -> bool:
    """Whether an object is known by its identity alone, and is never made during a capture."""
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        owner = type(value.__self__)  # type: ignore[attr-defined]
        return issubclass(owner, types.NoneType | type | types.ModuleType) or owner.__module__ == "pybind11_builtins"
    return issubclass(kind, _PERMANENT_TYPES)


def is_constant_key(key: object) -> bool:
    return type(key) is str or is_atom(key) or is_permanent(key) or issubclass(type(key), enum.Enum)


def metadata_of(wrapper: torch.Tensor, has_sizes: bool = True) -> tuple[Any, ...]:
    """All that a wrapper subclass holds besides its attributes, read without running its code."""
    with torch_private.functions_disabled():
        layout = (wrapper.shape, wrapper.stride()) if has_sizes else ()
        kind = wrapper.dtype, wrapper.device, wrapper.requires_grad, torch_private.dispatch_keys(wrapper)
        return *layout, wrapper.storage_offset(), *kind


def sized_like(wrapper: torch.Tensor) -> torch.Tensor:
    """A plain tensor without data, which guards can ask about its sizes."""
    shape, strides, *_ = metadata_of(wrapper)
    return torch.empty_strided(shape, strides, dtype=torch.uint8, device="meta")


def is_frozen_class(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def name_of(function: Any) -> str:
    if issubclass(type(function), type) or not _has_attribute_hooks(type(function)):
        name = getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__)
        module = getattr(function, "__module__", None)
    else:
        name, module = type(function).__name__, type(function).__module__
    return f"{module}.{name}" if module and module != "builtins" else str(name)


def _has_attribute_hooks(cls: type) -> bool:
    """Of the program's, which a message is no reason to run."""
    hooks = (vars(base).get(name) for base in cls.__mro__ for name in ("__getattr__", "__getattribute__"))
    return any(type(hook) is types.FunctionType and not is_library(hook.__code__.co_filename) for hook in hooks)


class Uncapturable(Unsupported):
    """A break would not help, so the call runs eagerly from here on."""


class UsesSubclass(Unsupported):
    """A tensor subclass may give any op a meaning of its own, so each step that looks at one runs for real."""

    def __init__(self, kind: type, obstacle: str = "") -> None:
        cause = f"the program uses a `{kind.__name__}`, which is a tensor subclass"
        super().__init__(f"{cause}, and {obstacle}" if obstacle else cause, "Use plain tensors.")


class NextItem(Unsupported):
    """An iterator from before the piece must be advanced for real. That is part of the break that left it behind."""


class ExemptBreak(Unsupported):
    """The step can be captured, but this time it must run at its own moment. So `fullgraph=True` allows the break."""


class PicksNumbers(Unsupported):
    """The call is left to CPython, and the numbers that it returns will vary."""


class NeedsText(Unsupported):
    """A string that was put off is needed after all."""


class LazyString:
    """A string that is made only after the graph has run, as `function(*args)`, since it shows values from it."""

    def __init__(self, function: Callable[..., str], *args: Any) -> None:
        self.function = function
        self.args = args


class Choice:
    """The result of a `min` or `max` that a tensor decides. A side is a 0-d tensor, a number or another choice.

    Or it is a bool that a tensor decides, with the sides True and False.
    """

    def __init__(self, test: Any, if_true: Any, if_false: Any, demand: Callable[[], NoReturn]) -> None:
        self.test = test
        self.if_true = if_true
        self.if_false = if_false
        self.demand = demand  # for any use that needs to know the side


class DeferredCall:
    """Stands for the object that `function(*args)` gives after the graph has run."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function = function
        self.args = args


class Output(NamedTuple):
    """A tensor just as the graph gives it."""

    tensor: Any


class Token:
    """Stands for the token of a context variable that the program has set."""

    def __init__(self, variable: Any, value: Any, earlier: Token | None, location: Location | None) -> None:
        self.location = location
        self.variable = variable
        self.value = value
        self.earlier = earlier


class TailCall(NamedTuple):
    """A handler's way to say that the call is just another call. A break inside that one can then be resumed."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Counted:
    """A native iterator that can be remade from its arguments and the number of items taken."""

    def __init__(self, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.iterator = natively(kind, *args, **kwargs)
        self.args = args
        self.kwargs = kwargs
        self.taken = 0

    def __iter__(self) -> Counted:
        return self

    def __next__(self) -> Any:
        self.taken += 1
        return next(self.iterator)


class Super:
    """The program's `super` objects. A real one would reject a stand-in."""

    def __init__(self, start: type, instance: Any) -> None:
        self.start = start
        self.instance = instance


class Raised(BaseException):
    """An exception of the interpreted program, on its way to the program's handlers.

    Being wrapped keeps it apart from a fault in the interpreter, which the program must never catch.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.frame: Any = None  # the innermost one that it has passed through


class Fault(BaseException):
    """An exception of torchwick's own, on its way out of the capture.

    Native code and PyTorch may lie on that way. Unwrapped, it would pass for their exception, and so for the program's.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error


def natively(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls C code for the program, with arguments through which it can reach no Python code and no tracked state."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Raised(error.with_traceback(None)) from None


def raising(run: Callable[..., Any], *args: Any) -> Any:
    """Runs a machine for a caller in CPython, who gets the program's exception unwrapped."""
    try:
        return run(*args)
    except Raised as raised:
        error = raised.error
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
