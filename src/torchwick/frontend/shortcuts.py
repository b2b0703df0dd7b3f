"""Makes the guards of a hot function quick.

Most guards read a model's own objects, which hardly ever change. Once they have passed often enough, those objects'
memory is compared with a snapshot instead, in native code. If it differs the guards run in full, so nothing is assumed.
"""

from __future__ import annotations

import array
import collections
import itertools
import logging
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

from torchwick import pyruntime, torch_private
from torchwick.errors import Unsupported
from torchwick.frontend import footprints
from torchwick.frontend.guard_words import GuardWords
from torchwick.frontend.values import NATIVE_METHOD_TYPES, is_atom, parts_of, same_atom
from torchwick.pysource import FunctionWriter

_FIRST_SNAPSHOT = 20  # calls. A snapshot costs about as much as that many runs of the guards.
_LONG_LIVED = 200  # calls. After that, a change is taken to be an event, like `train()`, and no habit.
_NAME = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(\bis (?:not )?)?\b([cvs]\d+|args|kwargs)\b([(.\[]?)""")
# The two guards of a tensor whose sizes are fixed.
_TENSOR = re.compile(
    r"if not \((type\((v\d+)\) is c\d+) and (.*)\): return\n"
    r"if not \((\2\.shape == \([\d, ]*\) and \2\.stride\(\) == \([\d, ]*\) and \S+ is c\d+) and (.*)\): return"
)
_CONTAINERS = (dict, collections.OrderedDict, types.MappingProxyType, list, tuple, frozenset)


def _reads_only_its_argument(function: Any) -> bool:
    if type(function) is types.MethodWrapperType and function.__name__ == "__get__":
        field: Any = function.__self__
        if issubclass(field.__objclass__, type):
            return False
        is_stored = type(field) is types.MemberDescriptorType or field.__name__ == "__dict__"
        return is_stored or field.__objclass__ in footprints.SELF_CONTAINED
    if type(function) in NATIVE_METHOD_TYPES:
        return function.__objclass__ in _CONTAINERS
    return any(function is reader for reader in (same_atom, parts_of, torch_private.dispatch_keys))


class Check:
    """`run(args, kwargs)` gives what the guards fetch, or None when one fails."""

    def __init__(self, writer: FunctionWriter, result: str, explain: GuardWords) -> None:
        self._writer, self._result, self.explain = writer, result, explain
        self._in_full = _guarded(writer, [*writer.lines, f"return locals() if shows else {result}"], "shows=False")
        self.run: Callable[..., Any] = self._slowly
        self._wait, self._patience, self._snapshot = _FIRST_SNAPSHOT, 1, _Snapshot()
        self._restless: set[int] = set()  # the ids of objects that keep changing
        self._replaced: set[str] = set()  # variables that keep getting other objects

    def __call__(self, args: Any, kwargs: Any) -> Any:
        return self.run(args, kwargs)

    def let_go(self) -> None:
        """A snapshot keeps what it watches alive. If that has changed, it may be a model that has been replaced."""
        if self._snapshot.rechecked or self._snapshot.changed():
            self.run, self._wait, self._snapshot = self._slowly, _FIRST_SNAPSHOT, _Snapshot()

    def _slowly(self, args: Any, kwargs: Any) -> Any:
        if (fetched := self._in_full(args, kwargs)) is not None:
            self._wait -= 1
            if self._wait == 0 and pyruntime.compiling.acquire(blocking=False):
                try:
                    self._renew_if_possible(args, kwargs)
                finally:
                    pyruntime.compiling.release()
                    self._wait = self._patience
            self._wait = self._wait or self._patience
        return fetched

    def _renew_if_possible(self, args: Any, kwargs: Any) -> None:
        with pyruntime.suited_to_compiling():
            try:
                self._renew(args, kwargs)
            except (Unsupported, Exception):  # as where there is no native code. Only speed is lost.
                logging.getLogger("torchwick").debug("guards will run in full", exc_info=True)
                self.run = self._in_full

    def _renew(self, args: Any, kwargs: Any) -> None:
        variables, old, new = self._in_full(args, kwargs, True), self._snapshot, _Snapshot()
        if not footprints.is_usable():
            self.run = self._in_full
        elif variables is not None:
            if old.lines and old.uses[0] < _LONG_LIVED:
                self._restless.update(old.changed())
                self._replaced.update(name for name in old.rechecked if variables[name] is not old.steady[name])
                self._patience *= 2
            new.take(self._writer, variables, self._restless, self._replaced)
            # Another thread may have changed something meanwhile.
            if (again := self._in_full(args, kwargs, True)) is not None and new.matches(again):
                self.run = new.function(self._writer, self._result, variables, self._slowly)
                self._snapshot = new


def _guarded(writer: FunctionWriter, lines: list[str], *more_parameters: str) -> Callable[..., Any]:
    body = ["try:", *(f" {line}" for line in lines), "except Exception:", " return"]
    return writer.build(["args", "kwargs", *more_parameters], body)


class _Snapshot:
    def __init__(self) -> None:
        self.lines: list[str] = []  # those that must still run
        self.steady: dict[str, Any] = {}  # variables that stay what they are while the words do
        self.rechecked: list[str] = []  # of those, the ones that a line still fetches, and compares
        self.uses = [0]
        self._words: dict[int, list[tuple[int, int]] | None] = {}  # by the id of their object

    def take(self, writer: FunctionWriter, variables: dict[str, Any], restless: set[int], replaced: set[str]) -> None:
        known = dict(writer.namespace)
        for line in writer.lines:
            target, _, expression = ("", "", line) if line.startswith("if not") else line.partition(" = ")
            read = _objects_read(expression, known)
            is_fixed = read is not None and target not in replaced and not target.startswith("s")
            if not (is_fixed and all(id(part) not in restless and self._watch(part) for part in read or ())):
                self.lines.append(line)
                if is_fixed and target:
                    self.rechecked.append(target)
                    self.lines.append(f"if {target} is not earlier_{target}: return slowly(args, kwargs)")
            if is_fixed and target:
                known[target] = self.steady[target] = variables[target]

    def _watch(self, value: Any) -> bool:
        if id(value) not in self._words:
            addresses = footprints.footprint(value)
            self._words[id(value)] = None if addresses is None else [(at, footprints.word_at(at)) for at in addresses]
        return self._words[id(value)] is not None

    def matches(self, variables: dict[str, Any]) -> bool:
        held = self.steady.items()
        return all(variables[name] is value or type(value) is tuple or is_atom(value) for name, value in held)

    def changed(self) -> list[int]:
        watched = self._words.items()
        return [key for key, words in watched if any(footprints.word_at(at) != word for at, word in words or ())]

    def function(self, writer: FunctionWriter, result: str, variables: Any, slowly: Any) -> Callable[..., Any]:
        from torchwick.native.comparing import words_unchanged

        tables: list[array.array[int]] = []

        def table_of(pairs: Iterable[tuple[int, int]]) -> int:
            tables.append(array.array("Q", [*itertools.chain.from_iterable(pairs), 0]))
            return tables[-1].buffer_info()[0]

        def by_words(guards: re.Match[str]) -> str:
            is_tensor, name, keys, layout, rest = guards.groups()
            words = footprints.type_words(variables[name])
            is_alike = f"is_alike({table_of(words)}, {name})" if words else "False"
            return f"if not ({is_tensor} and ({is_alike} or ({keys} and {layout})) and {rest}): return"

        watched = table_of(pair for words in self._words.values() for pair in words or ())
        lines = [f"if not unchanged({watched}): return slowly(args, kwargs)"]
        lines += [*_TENSOR.sub(by_words, "\n".join(self.lines)).split("\n"), "uses[0] += 1", f"return {result}"]
        own: Any = {"unchanged": words_unchanged(), "is_alike": words_unchanged(footprints.tensor_layout().pointer)}
        own |= {"tables": tables, "slowly": slowly, "uses": self.uses}
        own |= {f"earlier_{name}": self.steady[name] for name in self.rechecked}
        return _guarded(FunctionWriter(writer.name, writer.namespace | self.steady | own), lines)


def _objects_read(expression: str, known: dict[str, Any]) -> list[Any] | None:
    """None if it depends on anything else: the call's arguments, or a query."""
    read = []
    for compared, name, following in _NAME.findall(expression):
        if name and (name not in known or (following == "(" and not _reads_only_its_argument(known[name]))):
            return None
        if name and following != "(" and (following or not compared):
            read.append(known[name])
    return read
