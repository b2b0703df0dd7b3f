"""Reads the guard function back: what each guard means, and which one a call fails. None of it runs on a warm call."""

from __future__ import annotations

import ast
import collections
import functools
import gc
import re
import reprlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchwick.errors import Location
from torchwick.frontend.values import MISSING, is_atom
from torchwick.ir.types import TensorType, dense_strides
from torchwick.pysource import FunctionWriter

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\b[cv]\d+\b""")
_PASSED_THROUGH = re.compile(r"\._(?:modules|parameters|buffers)(?=\.)|^[\w.<>]*__globals__\.")
_PLUMBING = re.compile(r"^$|^\.|^_|__|\.keys\b|\(\)$|\.stack\[|^exception$|_hooks\b|\._(modules|parameters|buffers)\b")
_MODES = {"torch.is_grad_enabled()": "grad mode", "torch.is_inference_mode_enabled()": "inference mode"}

_SIZED = (tuple, list, dict, set, collections.OrderedDict, collections.deque)
_SAME_BASES = "has the same base classes"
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


class _Reading(NamedTuple):
    subject: str  # an expression, or nothing when the claim is a whole sentence
    claim: str
    is_routine: bool = False
    measures: bool = False  # it is about the subject's length


def plain_label(label: str) -> str:
    return _PASSED_THROUGH.sub("", label)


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


class GuardWords:
    def __init__(self, writer: FunctionWriter, labels: dict[str, str], places: dict[str, Location | None]) -> None:
        self._writer, self._labels, self._places = writer, labels, places

    def __iter__(self) -> Iterator[Guard]:
        for condition, location in self._places.items():
            subject, claim, is_routine, _ = self._read(condition)
            label = self._label(subject)
            is_routine |= bool(subject and label not in _MODES and _PLUMBING.search(label))
            yield Guard(f"{self._name(subject)} {claim}" if subject else claim, location, is_routine)

    def __call__(self, args: Any, kwargs: Any) -> Recompile:
        """Runs the guards a line at a time, since the one that fails is usually among the first."""
        scope = self._writer.namespace | {"args": args, "kwargs": kwargs}
        for position, line in enumerate(self._writer.lines):
            condition = _condition_in(line)
            try:
                if not condition:
                    exec(line, scope)
                elif not eval(condition, scope):
                    return self._failure(condition, scope)
            except Exception:
                condition = next(filter(None, map(_condition_in, self._writer.lines[position:])), "")
                subject = self._read(condition).subject or line.partition(" = ")[0]
                return Recompile(f"{self._name(subject)} is gone", self._places.get(condition), _KEEP)
        cause = "Python decides something from a tensor's values, and they now lead another way"
        return Recompile(cause, None, "Keep the decision in tensors, with torch.where or torchwick.cond.")

    def _failure(self, condition: str, scope: dict[str, Any]) -> Recompile:
        (subject, claim, _, measures), location = self._read(condition), self._places[condition]
        if not subject:
            symbols = dict.fromkeys(re.findall(r"\bs\d+\b", condition))
            now = "".join(f"; {self._spelled(name)} is now {scope[name]}" for name in symbols if name in scope)
            remedy = _SMALL if re.fullmatch(r"s\d+ >= 2", condition) else _KEEP
            return Recompile(f"it assumed that {claim}{now}", location, remedy)
        value = eval(subject, scope)
        now = f"has length {len(value)}" if measures and type(value) in _SIZED else f"is {shown(value)}"
        remedy = _NUMBER if type(value) in (int, float) else _KEEP
        if shape := re.match(r"(\w+\.shape == \(.*?\)) and ", condition):
            remedy = _KEEP if eval(shape[1], scope) else _SMALL if {0, 1} & set(value.shape) else _SIZES
        now = f"is {'on' if value else 'off'}" if self._label(subject) in _MODES else now
        before = re.sub(r"^has", "had", re.sub(r"^is", "was", claim))
        after = f", and now {now}" if now != claim and (claim.startswith("is") or now.startswith("has")) else ""
        after = ", and now has" if claim.startswith("has no ") else after
        how = "" if claim == _SAME_BASES or now == claim else f": it {before}{after}"
        return Recompile(f"{self._name(subject)} has changed{how}", location, remedy)

    def _read(self, condition: str) -> _Reading:
        known = self._writer.namespace

        def match(pattern: str) -> re.Match[str] | None:
            return re.fullmatch(pattern, condition)

        if found := match(r"len\(args\) == (\d+)"):
            return _Reading("", f"the number of arguments by position is {found[1]}", True)
        if found := match(r"not kwargs|tuple\(kwargs\) == (c\d+)"):
            names = ", ".join(map(repr, known[found[1]])) if found[1] else "none"
            return _Reading("", f"the keyword arguments are {names}", True)
        if found := match(r"type\((\w+)\) is (c\d+) and c\d+\(\1\) == c\d+"):
            return _Reading(found[1], f"is a plain {known[found[2]].__name__}, on the same kind of device", True)
        if found := match(r"(\w+)\.shape == \((.*?),?\) and (.*) is (c\d+) and \1\.requires_grad is (\w+)"):
            strides = ", ".join(re.findall(r"stride\(\d+\) == (.*?) and ", found[3]))
            if fixed := re.search(r"stride\(\) == (\(.*?\))", found[3]):
                strides = _odd_strides(tuple(ast.literal_eval(f"[{found[2]}]")), ast.literal_eval(fixed[1]))
            shape, strides = f"[{self._spelled(found[2])}]", self._spelled(strides)
            return _Reading(found[1], f"is {_tensor(known[found[4]], shape, strides, found[5] == 'True')}")
        if found := match(r"type\((\w+)\) is (?:int|str) and \1 == (.*)") or match(r"(\w+) is (c\d+) or c\d+\(.*"):
            return _Reading(found[1], f"is {self._spelled(found[2])}")
        if found := match(r"type\((.*)\) is (c\d+)"):
            return _Reading(found[1], f"is {_an(known[found[2]].__name__)}", True)
        if found := match(r"(c\d+)\.__mro__ is c\d+"):
            return _Reading(found[1], _SAME_BASES, True)
        if found := match(r"len\(set\(map\(id, \((.*), \)\)\)\) == \d+"):
            return _Reading("", f"{', '.join(map(self._name, found[1].split(', ')))} are different objects", True)
        if found := match(r"(?:len|c\d+)\((\w+)\) == (\d+)"):
            return _Reading(found[1], f"has length {found[2]}", measures=True)
        if found := match(r"(.*) not in (\w+)"):
            return _Reading(found[2], f"has no {self._spelled(found[1])}", True)
        if found := match(r"abs\((s\d+)\) < \d+|0 < abs\((s\d+)\) < inf"):
            kind = "any int that is not huge" if found[1] else "any finite float but zero"
            return _Reading("", f"{self._spelled(found[1] or found[2])} is {kind}")
        if found := match(r"(.*) is not (\w+)"):
            return _Reading(found[1], f"is another object than {self._name(found[2])}", True)
        if found := match(r"(.*) is (\w+)"):
            is_value = found[2] in ("None", "True", "False") or isinstance(known.get(found[2]), torch.dtype)
            same = self._spelled(found[2]) if is_value or found[2] in known else f"the same as {self._name(found[2])}"
            same = {"True": "on", "False": "off"}[same] if self._label(found[1]) in _MODES else same
            return _Reading(found[1], f"is {same}", not is_value)
        return _Reading("", self._spelled(condition), not re.search(r"\bs\d+\b", condition))

    @functools.cached_property
    def _tables(self) -> dict[str, str]:
        """Names for the tables of attributes. An object's has the object's own label, and a class's has none."""
        known, names = self._writer.namespace, {}
        classes = (part for value in known.values() if type(value) is tuple for part in value)
        owners = {_table_behind(vars(cls)): cls for cls in classes if issubclass(type(cls), type)}
        for code, value in known.items():
            if type(value) is types.MappingProxyType and (cls := owners.get(_table_behind(value))):
                names[code] = f"the class `{cls.__name__}`"
        for line in self._writer.lines:
            variable, _, expression = line.partition(" = ")
            if (field := self._field(expression)).endswith(".__dict__`"):
                names[variable] = field
        return names

    def _field(self, code: str) -> str:
        """The name of what a descriptor reads, if the code is such a read."""
        found = re.fullmatch(r"(c\d+)\((\w+)\)", code)
        if not found or type(getter := self._writer.namespace[found[1]]) is not types.MethodWrapperType:
            return ""
        return f"`{self._label(found[2]) or self._spelled(found[2]).strip('`')}.{getter.__self__.__name__}`"  # type: ignore[attr-defined]

    @functools.cached_property
    def _cells(self) -> tuple[str, ...]:
        """The variables that the compiled function closes over."""
        root = next((self._writer.namespace.get(code) for code, label in self._labels.items() if label == "self"), None)
        return root.__code__.co_freevars if type(root) is types.FunctionType else ()

    def _label(self, code: str) -> str:
        label = plain_label(self._labels.get(code, ""))
        if (cell := re.match(r"self\.__closure__\[(\d+)\]", label)) and int(cell[1]) < len(self._cells):
            return self._cells[int(cell[1])] + label[cell.end() :]
        return label

    def _name(self, code: str) -> str:
        if entry := re.fullmatch(r"(\w+)\['(\w+)'\]", code):
            table = self._name(entry[1])
            if not self._label(code) or table.endswith("__globals__`"):
                return f"`{entry[2]}`" if table.endswith("__globals__`") else f"`{entry[2]}` of {table}"
        if code in self._tables:
            return self._tables[code]
        if label := self._label(code):
            if pending := re.fullmatch(r"(.*)\.stack(\[\d+\])+", label):
                return f"an intermediate value in `{pending[1]}`"
            return _MODES.get(label, f"`{label}`")
        if field := self._field(code):
            return field
        return self._spelled(code) if code in self._writer.namespace or not code.isidentifier() else "an object"

    def _spelled(self, code: str) -> str:
        """With names in place of the guard function's variables. Strings stay as they are."""

        def spell(token: re.Match[str]) -> str:
            if token[0] in self._writer.namespace:
                return shown(self._writer.namespace[token[0]])
            return self._label(token[0]) or token[0]

        return re.sub(rf"{_TOKEN.pattern}|\bs\d+\b", spell, code)


def _table_behind(proxy: Any) -> int:
    return id(gc.get_referents(proxy)[0])


def _condition_in(line: str) -> str:
    return line.removeprefix("if not (").removesuffix("): return") if line.startswith("if not (") else ""
