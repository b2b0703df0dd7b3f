"""Makes the guards of a hot function quick.

Most guards read a model's own objects, which hardly ever change. Once they have passed often enough, those objects'
memory is compared with a snapshot instead, in native code. If it differs the guards run in full, so nothing is assumed.
"""

from __future__ import annotations

import array
import collections
import itertools
import logging
import types
from collections.abc import Callable, Iterable
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.guards import footprints, predicates, sources
from torchwick.frontend.guards.explanations import GuardExplanations
from torchwick.frontend.guards.predicates import GuardProgram, Step, lines_of
from torchwick.frontend.guards.sources import Constant, Source, Variable
from torchwick.frontend.values import NATIVE_METHOD_TYPES, is_atom, metadata_of, parts_of
from torchwick.host import memory, optimizer_state, pyruntime
from torchwick.host.pysource import FunctionWriter

_FIRST_SNAPSHOT = 4  # calls. It costs about thirty runs of the guards, but what has had so many calls will have more.
_LONG_LIVED = 200  # calls. After that, a change is taken to be an event, like `train()`, and no habit.
_FEW_STEPS = 100
_INTERPRETED_RUNS = 200
_CONTAINERS = (dict, collections.OrderedDict, types.MappingProxyType, list, tuple, frozenset)


class GuardCheck:
    """`run(args, kwargs)` gives what the guards fetch, or None when one fails."""

    def __init__(self, program: GuardProgram) -> None:
        self.program = program
        self.explain = GuardExplanations(program)
        self._runs_left = _INTERPRETED_RUNS
        self._in_full: Callable[..., Any] = self._compiled() if len(program.steps) <= _FEW_STEPS else self._interpreted
        self.run: Callable[..., Any] = self._slowly
        self._wait = _FIRST_SNAPSHOT
        self.passes = 0  # counted only while the guards run in full
        self._patience = _FIRST_SNAPSHOT
        self._snapshot = _Snapshot()
        self._restless: set[int] = set()  # the ids of objects that keep changing
        self._replaced: set[str] = set()  # variables that keep getting other objects

    def __call__(self, args: Any, kwargs: Any) -> Any:
        return self.run(args, kwargs)

    def _compiled(self) -> Callable[..., Any]:
        lines = [*lines_of(self.program.steps), f"return locals() if shows else {self.program.result}"]
        return _guarded(self.program.constants, lines, "shows=False")

    def _interpreted(self, args: Any, kwargs: Any, shows: bool = False) -> Any:
        """As a rule the fast path takes over before compiling all the steps would pay."""
        self._runs_left -= 1
        if self._runs_left <= 0:
            self._in_full = self._compiled()
        return self.program.interpreted(args, kwargs, shows)

    def let_go(self) -> None:
        """A snapshot keeps what it watches alive. If that has changed, it may be a model that has been replaced."""
        if self._snapshot.rechecked or self._snapshot.changed():
            self.run = self._slowly
            self._wait = _FIRST_SNAPSHOT
            self._snapshot = _Snapshot()

    def _slowly(self, args: Any, kwargs: Any) -> Any:
        if (fetched := self._in_full(args, kwargs)) is not None:
            self.passes += 1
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
                self.run = self._in_full = self._compiled()

    def _renew(self, args: Any, kwargs: Any) -> None:
        variables = self._in_full(args, kwargs, True)
        old = self._snapshot
        new = _Snapshot()
        if not footprints.is_usable():
            self.run = self._in_full = self._compiled()
        elif variables is not None:
            comparers = _comparers()  # before the snapshot, since a first import changes `sys.modules`
            if old.steps and old.uses[0] < _LONG_LIVED:
                self._restless.update(old.changed())
                self._replaced.update(name for name in old.rechecked if variables[name] is not old.steady[name])
                self._patience *= 2
            new.take(self.program, variables, self._restless, self._replaced)
            # Another thread may have changed something meanwhile, or a source may make its object anew.
            if (again := self._in_full(args, kwargs, True)) is None:
                return
            if unsteady := new.differing(again):
                self._replaced.update(unsteady)
            else:
                self.run = new.function(self.program, variables, comparers | {"slowly": self._slowly})
                self._snapshot = new


def _comparers() -> dict[str, Any]:
    from torchwick.llvm.comparing import words_unchanged

    return {"unchanged": words_unchanged(), "is_alike": words_unchanged(memory.tensor_layout().pointer)}


def _guarded(known: dict[str, Any], lines: list[str], *more_parameters: str) -> Callable[..., Any]:
    body = ["try:", *(f" {line}" for line in lines), "except Exception:", " return"]
    return FunctionWriter("guards", known).build([sources.ARGS.code, sources.KWARGS.code, *more_parameters], body)


class _Snapshot:
    def __init__(self) -> None:
        self.steps: list[Step] = []  # those that must still run
        self.steady: dict[str, Any] = {}  # variables that stay what they are while the words do
        self.rechecked: list[str] = []  # of those, the ones that a step still fetches, and compares
        self.uses = [0]
        self._words: dict[int, list[tuple[int, int]] | None] = {}  # by the id of their object
        self._watched: list[Any] = []  # or their memory could be freed

    def take(self, program: GuardProgram, variables: dict[str, Any], restless: set[int], replaced: set[str]) -> None:
        for step in program.steps:
            read = None if step.code in replaced else _objects_read(step, self.steady)
            is_settled = read is not None and all(id(part) not in restless and self._watch(part) for part in read)
            if not is_settled:
                self.steps.append(step)
            if read is not None and isinstance(step, Variable):
                self.steady[step.code] = variables[step.code]
                if not is_settled:
                    self.rechecked.append(step.code)

    def _watch(self, value: Any) -> bool:
        if id(value) not in self._words:
            self._watched.append(value)
            addresses = footprints.footprint(value)
            self._words[id(value)] = None if addresses is None else [(at, memory.word_at(at)) for at in addresses]
        return self._words[id(value)] is not None

    def differing(self, variables: dict[str, Any]) -> list[str]:
        held = self.steady.items()
        return [name for name, old in held if not (variables[name] is old or type(old) is tuple or is_atom(old))]

    def changed(self) -> list[int]:
        watched = self._words.items()
        return [key for key, words in watched if any(memory.word_at(at) != word for at, word in words or ())]

    def function(self, program: GuardProgram, variables: Any, helpers: dict[str, Any]) -> Callable[..., Any]:
        tables: dict[str, bytes] = {}

        def table_of(pairs: Iterable[tuple[int, int]]) -> str:
            name = f"table{len(tables)}"
            tables[name] = array.array("Q", [*itertools.chain.from_iterable(pairs), 0]).tobytes()
            return name

        def by_words(kind: predicates.HasTensorKind, type: predicates.HasTensorType) -> str:
            """One line for the two guards of a tensor whose sizes are fixed."""
            words = memory.type_words(variables[kind.source.code])
            is_alike = f"is_alike({table_of(words)}, {kind.source.code})" if words else "False"
            has_type = f"{is_alike} or ({kind.keys_test} and {type.type_test})"
            return f"if not ({kind.class_test} and ({has_type}) and {type.gradient_test}): return"

        def kind_by_words(kind: predicates.HasTensorKind) -> str:
            is_alike = f"is_alike({table_of(memory.key_words(variables[kind.source.code]))}, {kind.source.code})"
            return f"if not ({kind.class_test} and ({is_alike} or {kind.keys_test})): return"

        watched = table_of(pair for words in self._words.values() for pair in words or ())
        earlier = {f"earlier_{name}": self.steady[name] for name in self.rechecked}
        lines = [f"if not unchanged({watched}): return slowly(args, kwargs)"]
        for previous, step in zip([None, *self.steps], self.steps):
            match previous, step:
                case predicates.HasTensorKind() as kind, predicates.HasTensorType(is_dynamic=False) as type if (
                    kind.source is type.source and isinstance(kind.source, Variable)
                ):
                    lines[-1] = by_words(kind, type)
                case _, predicates.HasTensorKind(source=Variable()) as kind:
                    lines.append(kind_by_words(kind))
                case _, Variable(code=name) if name in self.steady:
                    lines += [*lines_of([step]), f"if {name} is not earlier_{name}: return slowly(args, kwargs)"]
                case _:
                    lines += lines_of([step])
        lines += ["uses[0] += 1", f"return {program.result}"]
        return _guarded(program.constants | self.steady | earlier | tables | helpers | {"uses": self.uses}, lines)


def _objects_read(step: Step, steady: dict[str, Any]) -> list[Any] | None:
    """Those whose contents decide the step. None if it depends on anything else: the call's arguments, or a query."""
    match step:
        case sources.Symbol() | predicates.HasTensorType(is_dynamic=True):
            return None
        case Variable(definition=source):
            return _read_to_find([source], steady)
        case predicates.Is() | predicates.IsNot():
            return _read_to_find([step.source, step.other], steady)
        case predicates.HasNoHooks(tables=tables):
            namespace = _values_of([step.source], steady)
            return namespace and [*namespace, *(namespace[0][name] for name in tables)]
        case predicates.AreDistinct():
            return _read_to_find(step.sources, steady)
        case predicates.HasLength(measure=Constant(value=measure)) if not _is_reader(measure):
            return None
        case predicates.Lacks(key=other) | predicates.Equals(other=other):
            return _values_of([step.source, other], steady)
    return _values_of([step.source], steady)


def _read_to_find(wanted: Iterable[Source], steady: dict[str, Any]) -> list[Any] | None:
    """For sources of which only the identity matters."""
    opened: list[Source] = []
    for source in wanted:
        match source:
            case Constant():
                pass
            case Variable() if source.code in steady:
                pass
            case sources.Item():
                opened += [source.base, source.key]
            case sources.Attribute(name="__func__" | "__self__" | "__qualname__"):  # of a method
                opened.append(source.base)
            case sources.Field() if _is_stored(source.descriptor):
                opened.append(source.base)
            case sources.Contents() if _is_reader(source.reader.value):
                opened.append(source.base)
            case sources.Result(keywords=None) if _is_reader(source.function.value):
                opened += source.arguments
            case _:
                return None
    return _values_of(opened, steady)


def _values_of(opened: list[Source], steady: dict[str, Any]) -> list[Any] | None:
    values = []
    for source in opened:
        if isinstance(source, Constant):
            values.append(source.value)
        elif source.code in steady:
            values.append(steady[source.code])
        else:
            return None
    return values


def _is_stored(field: Any) -> bool:
    """Whether a descriptor only gives what is in its object's own memory."""
    if issubclass(field.__objclass__, type):
        return False
    is_slot = type(field) is types.MemberDescriptorType or field.__name__ == "__dict__"
    return is_slot or field.__objclass__ in footprints.SELF_CONTAINED


def _is_reader(function: Any) -> bool:
    """Whether it looks at nothing but its arguments."""
    if type(function) in NATIVE_METHOD_TYPES:
        return function.__objclass__ in _CONTAINERS
    return any(function is reader for reader in (parts_of, metadata_of, optimizer_state.present_or_first))
