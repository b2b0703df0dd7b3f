"""Stores guards, and checks them for the first time in another process, where their constants are still unknown."""

from __future__ import annotations

import collections
import copyreg
import io
import pickle
from typing import Any, NamedTuple

from torchwick.frontend.guards import predicates
from torchwick.frontend.guards.predicates import GuardProgram, Predicate
from torchwick.frontend.guards.sources import ARGS, KWARGS, Constant, Variable
from torchwick.ir.symbolic import FUNCTIONS
from torchwick.runtime.caching import pickling
from torchwick.runtime.caching.references import DoesNotApply, ReferenceReader

# What each of these finds, where the constant that it is compared with should be.
_FOUND: dict[type, Any] = {
    predicates.Is: lambda value: value,
    predicates.HasType: type,
    predicates.HasBases: vars(type)["__mro__"].__get__,
}


class _Constants:
    """By their code: the place of a reference, or a pickle."""

    references: ReferenceReader

    def __init__(self) -> None:
        self.stored: dict[str, int | bytes] = {}
        self.values: dict[str, Any] = {}

    def value(self, code: str) -> Any:
        if code not in self.values:
            stored = self.stored[code]
            is_place = isinstance(stored, int)
            self.values[code] = self.references[stored] if is_place else pickling.loads(stored, self.references)  # type: ignore[arg-type,index]
        return self.values[code]


class _StoredConstant(Constant):
    """It has no value until one is needed."""

    __slots__ = ("constants",)

    def __init__(self, constants: _Constants, code: str, label: str) -> None:
        self.constants = constants
        self.code = code
        self.label = label

    def __getattr__(self, name: str) -> Any:
        if name != "value":
            raise AttributeError(name)
        self.value = self.constants.value(self.code)
        return self.value


class StoredGuards(NamedTuple):
    program: bytes
    constants: dict[str, int | bytes]


def store_guards(program: GuardProgram, writer: pickling.Writer) -> StoredGuards:
    """There are very many steps, so only their constants are looked at in Python."""
    stored: dict[str, int | bytes] = {}
    placeholder = _Constants()

    def reduce_constant(constant: Constant) -> Any:
        value, code = constant.value, constant.code
        if code not in program.constants:  # a literal
            return Constant, (value, code, constant.label)
        if code not in stored:
            stored[code] = writer.references.place_of(value) if writer.is_reference(value) else writer.dumps(value)
        return _StoredConstant, (placeholder, code, constant.label)

    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    reducers: dict[type, Any] = dict.fromkeys([Constant, _StoredConstant], reduce_constant)
    pickler.dispatch_table = {**copyreg.dispatch_table, **pickling.SYMBOLIC_TYPES, **reducers}
    pickler.dump((placeholder, program._replace(constants={})))
    return StoredGuards(file.getvalue(), stored)


def bound_guards(stored: StoredGuards, references: ReferenceReader, args: Any, kwargs: Any) -> GuardProgram:
    """Raises unless the call passes them."""
    constants, program = pickle.loads(stored.program)
    constants.stored, constants.references = stored.constants, references
    preparations = collections.defaultdict(list)
    for position, action in program.preparations:
        preparations[position].append(action)
    scope = FUNCTIONS | {ARGS.code: args, KWARGS.code: kwargs}
    for position, step in enumerate(program.steps):
        for action in preparations.get(position, ()):
            action.read(scope)
        if isinstance(step, Variable):
            scope[step.code] = step.definition.read(scope)
            continue
        if find := _FOUND.get(type(step)):
            place = stored.constants.get(step.other.code)
            if type(place) is int and not references.is_bound(place):
                references.bind(place, find(step.source.read(scope)))
        if not step.holds(scope):
            raise DoesNotApply(f"`{step.source.label}` fails `{step.code}`")
    for step in program.steps if references.moved_files else ():
        if isinstance(step, Predicate) and step.location:
            step.location = references.location(*step.location)
    return program._replace(constants=FUNCTIONS | {code: constants.value(code) for code in stored.constants})  # type: ignore[no-any-return]
