"""Puts guards into words: what each one means, and which one a call fails. None of it runs on a warm call."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import reprlib
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torchwick.errors import Location
from torchwick.frontend.guards import labels, predicates, sources
from torchwick.frontend.guards.predicates import GuardProgram, Predicate
from torchwick.frontend.guards.sources import Constant, Source, Variable
from torchwick.frontend.values import MISSING, is_atom, metadata_of
from torchwick.ir.symbolic import FUNCTIONS, Symbolic, text_with_names
from torchwick.ir.types import TensorType, dense_strides

_MODES = {"torch.is_grad_enabled()": "grad mode", "torch.is_inference_mode_enabled()": "inference mode"}

_SIZED = (tuple, list, dict, set, collections.OrderedDict, collections.deque)
_KEEP = "Keep it the same between calls, or let each kind of call compile once."
_SIZES = "A size varies from its second value on, so this settles. dynamic=True lets it vary from the first."
_SMALL = "Sizes of 0 and 1 get their own code. Warm it up with such a call."
_NUMBER = "A number varies from its second value on, unless Python needs it, as in range(n). Or pass a tensor."


class Guard(NamedTuple):
    """One assumption of a graph."""

    text: str
    location: Location | None  # where the program first relied on it
    is_routine: bool  # it is about classes, code, hooks or PyTorch's switches, and seldom fails

    def __str__(self) -> str:
        return self.text


class Recompile(NamedTuple):
    """Why the code for an earlier call did not serve a later one."""

    cause: str
    location: Location | None
    remedy: str

    def __str__(self) -> str:
        return self.cause


class _Claim(NamedTuple):
    subject: Source | None
    text: str  # what "is" or "has" the subject. Without one, a whole sentence.
    is_routine: bool = False


def shown(value: Any) -> str:
    """Runs none of the program's code."""
    kind = type(value)
    if value is MISSING:
        return "absent"
    if kind in (torch.Tensor, torch.nn.Parameter) and not value.is_nested:
        type_ = TensorType.of(value)
        return _tensor(
            value.dtype, str(list(type_.shape)), _odd_strides(type_.shape, type_.strides), value.requires_grad
        )
    if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
        return f"`{value.__name__}`"
    return reprlib.repr(value) if is_atom(value) else _an(kind.__name__)


def _an(name: str) -> str:
    return f"{'an' if name[:1].lower() in 'aeio' else 'a'} {name}"


def _tensor(dtype: torch.dtype, shape: str, strides: str, needs_gradients: bool) -> str:
    parts = [f"{_an(str(dtype).removeprefix('torch.'))} tensor of shape {shape}", strides and f"with strides {strides}"]
    return " ".join(filter(None, parts + ["that needs gradients"] * needs_gradients))


def _odd_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
    return "" if strides == dense_strides(shape) else str(strides)


class GuardExplanations:
    def __init__(self, program: GuardProgram) -> None:
        self._program = program

    def __iter__(self) -> Iterator[Guard]:
        for step in self._program.steps:
            if isinstance(step, Predicate):
                subject, text, is_routine = self._claim(step)
                if subject:
                    label = self._label(subject.code)
                    is_routine |= label not in _MODES and labels.is_plumbing(label)
                    text = f"{self._name(subject)} {text}"
                yield Guard(text, step.location, is_routine)

    def __call__(self, args: Any, kwargs: Any) -> Recompile:
        position, scope = self._run(args, kwargs)
        if position == len(self._program.steps):
            cause = "Python decides something from a tensor's values, and they now lead another way"
            return Recompile(cause, None, "Keep the decision in tensors, with torch.where or torchwick.cond.")
        step = self._program.steps[position]
        if scope is not None and isinstance(step, Predicate):
            with contextlib.suppress(Exception):
                return self._failure(step, scope)
        return self._loss(position)

    def share_passed(self, args: Any, kwargs: Any) -> float:
        """How near a call comes to passing."""
        return self._run(args, kwargs)[0] / len(self._program.steps)

    def _run(self, args: Any, kwargs: Any) -> tuple[int, dict[str, Any] | None]:
        """The place of the first step that fails, and the variables by then, unless that step raises."""
        scope = FUNCTIONS | {sources.ARGS.code: args, sources.KWARGS.code: kwargs}
        for position, step in enumerate(self._program.steps):
            try:
                if isinstance(step, Variable):
                    scope[step.code] = step.definition.read(scope)
                elif not step.holds(scope):
                    return position, scope
            except Exception:
                return position, None
        return len(self._program.steps), scope

    def _loss(self, position: int) -> Recompile:
        """For a step that raises. The first guard from there on is about what it would have fetched."""
        steps = self._program.steps[position:]
        guard = next((step for step in steps if isinstance(step, Predicate)), None)
        subject = steps[0] if isinstance(steps[0], Variable) else steps[0].source
        if guard:
            subject = self._claim(guard).subject or subject
        return Recompile(f"{self._name(subject)} is gone", guard.location if guard else None, _KEEP)

    def _failure(self, guard: Predicate, scope: dict[str, Any]) -> Recompile:
        subject, claim, _ = self._claim(guard)
        if subject is None:
            now = "".join(f"; {self._label(name) or name} is now {scope[name]}" for name in _symbols_in(guard))
            remedy = _SMALL if type(guard) is predicates.IsAtLeastTwo else _KEEP
            return Recompile(f"it assumed that {claim}{now}", guard.location, remedy)
        value = subject.read(scope)
        remedy = _NUMBER if type(value) in (int, float) else _KEEP
        if type(guard) is predicates.HasTensorType and len(guard.shape) == value.ndim:
            expected = eval(repr(guard.shape), scope)
            if changed := [size for size, old in zip(value.shape, expected) if size != old]:
                remedy = _SMALL if min(changed) < 2 else _SIZES
        how = self._change(guard, claim, value)
        return Recompile(f"{self._name(subject)} has changed{how}", guard.location, remedy)

    def _change(self, guard: Predicate, claim: str, value: Any) -> str:
        if self._label(guard.source.code) in _MODES:
            now = f"is {'on' if value else 'off'}"
        elif type(guard) is predicates.HasLength:
            now = f"has length {len(value)}" if type(value) in _SIZED else ""
        else:
            now = "has" if type(guard) is predicates.Lacks else f"is {shown(value)}"
        if type(guard) is predicates.HasBases or now == claim:
            return ""
        verb, _, rest = claim.partition(" ")
        return f": it {'was' if verb == 'is' else 'had'} {rest}" + (f", and now {now}" if now else "")

    def _claim(self, guard: Predicate) -> _Claim:
        source = guard.source
        match guard:
            case predicates.ArgumentCount(count=count):
                return _Claim(None, f"the number of arguments by position is {count}", True)
            case predicates.Keywords(names=names):
                return _Claim(None, f"the keyword arguments are {', '.join(map(repr, names.value)) or 'none'}", True)
            case predicates.HasTensorKind(cls=cls):
                return _Claim(source, f"is a plain {cls.value.__name__}, on the same kind of device", True)
            case predicates.HasTensorType(shape=shape, strides=strides):
                odd = self._numbers(strides) if guard.is_dynamic else _odd_strides(shape, strides)
                tensor = _tensor(guard.dtype.value, f"[{self._numbers(shape)}]", odd, guard.requires_grad)
                return _Claim(source, f"is {tensor}")
            case predicates.IsAtom(atom=atom):
                return _Claim(source, f"is {self._shown(atom)}")
            case predicates.HasType(other=Constant(value=kind)):
                return _Claim(source, f"is {_an(kind.__name__)}", True)
            case predicates.HasBases():
                return _Claim(source, "has the same base classes", True)
            case predicates.HasLength(length=length):
                return _Claim(source, f"has length {length}")
            case predicates.HasNoHooks():
                return _Claim(None, f"{labels.quoted(self._label(source.code) or 'a module')} has no hooks", True)
            case predicates.Lacks(key=key):
                return _Claim(source, f"has no {self._shown(key)}", True)
            case predicates.Is(other=Constant(value=value)) if self._label(source.code) in _MODES:
                return _Claim(source, f"is {'on' if value else 'off'}")
            case predicates.Is(other=Constant(value=value)):
                is_value = type(value) in (types.NoneType, bool, torch.dtype)
                return _Claim(source, f"is {self._shown(guard.other)}", not is_value)
            case predicates.Is(other=other):
                return _Claim(source, f"is the same as {self._name(other)}", True)
            case predicates.IsNot(other=other):
                return _Claim(source, f"is another object than {self._name(other)}", True)
            case predicates.AreDistinct():
                return _Claim(None, f"{', '.join(map(self._name, guard.sources))} are different objects", True)
            case predicates.Equals(source=Variable(definition=sources.Result(function=Constant(value=reader)))) if (
                reader is metadata_of
            ):
                return _Claim(None, f"{self._name(source)} keeps its shape, strides and dtype")
            case predicates.Equals(other=other):
                return _Claim(None, f"{self._shown(source)} == {self._shown(other)}", True)
            case predicates.IsOrdinaryNumber(kind=kind):
                which = "any int that is not huge" if kind is int else "any finite float but zero"
                return _Claim(None, f"{self._shown(source)} is {which}")
            case predicates.IsAtLeastTwo():
                return _Claim(None, f"{self._shown(source)} >= 2")
            case predicates.Holds(condition=condition):
                return _Claim(None, self._numbers([condition]))
        raise AssertionError(f"a {type(guard).__name__} has no words")

    # Names

    @functools.cached_property
    def _class_tables(self) -> dict[int, type]:
        """The class that each table of attributes belongs to. Such a table has no label."""
        orders = (value for value in self._program.constants.values() if type(value) is tuple)
        return {_table_behind(vars(cls)): cls for order in orders for cls in order if issubclass(type(cls), type)}

    @functools.cached_property
    def _cells(self) -> dict[str, str]:
        """The names of the variables that the compiled function closes over, by their labels."""
        codes = (code for code, label in self._program.labels.items() if label == "self")
        root = self._program.constants.get(next(codes, ""))
        names = root.__code__.co_freevars if type(root) is types.FunctionType else ()
        return {f"self.__closure__[{place}]": name for place, name in enumerate(names)}

    def _label(self, code: str) -> str:
        label = labels.plain_label(self._program.labels.get(code, ""))
        cell, bracket, rest = label.partition("]")
        return self._cells[cell + bracket] + rest if cell + bracket in self._cells else label

    def _name(self, source: Source) -> str:
        label = self._label(source.code)
        match source:
            case sources.Item(base=base, key=Constant(value=str(key))) if (
                base.code.isidentifier() and key.isidentifier()
            ):
                table = self._name(base)
                if table.endswith("__globals__`"):
                    return f"`{key}`"
                if not label:
                    return f"`{key}` of {table}"
            case Constant(value=value) if type(value) is types.MappingProxyType:
                if cls := self._class_tables.get(_table_behind(value)):
                    return f"the class `{cls.__name__}`"
            case Variable(definition=sources.Field() as field) if field.descriptor.__name__ == "__dict__":
                return self._field_name(field)  # its label is its owner's
        if label:
            return _MODES.get(label) or labels.quoted(label)
        if isinstance(source, sources.Field):
            return self._field_name(source)
        return "an object" if isinstance(source, Variable | sources.Parameter) else self._shown(source)

    def _field_name(self, field: sources.Field) -> str:
        owner = self._label(field.base.code) or self._shown(field.base).strip("`")
        return f"`{owner}.{field.descriptor.__name__}`"

    def _shown(self, source: Source) -> str:
        """As an expression, with labels in place of variables."""
        match source:
            case Constant(value=value) if source.code in self._program.constants:
                return shown(value)
            case Variable():
                return self._label(source.code) or source.code
            case sources.Attribute(base=base, name=name):
                return f"{self._shown(base)}.{name}"
            case sources.Item(base=base, key=key):
                return f"{self._shown(base)}[{self._shown(key)}]"
            case sources.Field(base=base, getter=getter):
                return f"{self._shown(getter)}({self._shown(base)})"
            case sources.Result(function=function, arguments=arguments, keywords=keywords):
                listed = [*map(self._shown, arguments), *([f"**{self._shown(keywords)}"] if keywords else [])]
                return f"{self._shown(function)}({', '.join(listed)})"
            case sources.IsNone(base=base):
                return f"({self._shown(base)} is None)"
        return source.code

    def _numbers(self, numbers: Iterable[Any]) -> str:
        def name_of(symbol: Symbolic) -> str:
            return self._label(symbol.text) or symbol.text

        return ", ".join(text_with_names(number, name_of) for number in numbers)


def _table_behind(proxy: Any) -> int:
    return id(gc.get_referents(proxy)[0])


def _symbols_in(guard: Predicate) -> list[str]:
    """In the order in which its words have them."""
    if isinstance(guard, predicates.Holds):
        met: dict[str, str] = {}
        text_with_names(guard.condition, lambda symbol: met.setdefault(symbol.text, ""))
        return list(met)
    return [guard.source.code] if isinstance(guard.source, sources.Symbol) else []
