"""The entries for one place in one kind of program, and the list of them."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from torchwick.frontend.breaks.starts import Invocation, Resumption
from torchwick.frontend.guards.fast_path import GuardCheck
from torchwick.frontend.objects.provenance import Provenance
from torchwick.host import cache, torch_private
from torchwick.host.importing import sources_digest
from torchwick.host.settings import CodeSettings
from torchwick.runtime.caching import pickling
from torchwick.runtime.caching.descriptions import description_of
from torchwick.runtime.caching.guards import StoredGuards, bound_guards, store_guards
from torchwick.runtime.caching.references import Reference, ReferenceReader, ReferenceWriter, Unstorable
from torchwick.runtime.faults import Faults
from torchwick.runtime.variants import Site, Variant

logger = logging.getLogger("torchwick")

_MOST_LISTED = 32
_MOST_TRIED = 8
_PROCESS = os.urandom(8).hex()


class _Listed(NamedTuple):
    key: str
    history: str  # what its site had seen before it was captured
    arguments: str  # the types of the call's tensors
    process: str


class _Entry(NamedTuple):
    references: Sequence[Reference]
    given: Sequence[int]
    guards: StoredGuards
    ending: bytes  # the rest of the variant, and its site's history
    code: tuple[Sequence[Reference], bytes]  # which needs none of the program's objects, and so has its own references


class Entries:
    def __init__(self, site: Site, start: Invocation | Resumption, options: Any, faults: Faults) -> None:
        """`options` are all else that the capture and its machine code depend on."""
        self._site = site
        self._faults = faults
        if isinstance(start, Invocation):
            self._given = [start.function]
            place: Any = _build_of(start.function), len(start.args), *start.kwargs
        else:
            self._given = [part for frame in start.args for part in (frame.code, frame.globals, frame.builtins)]
            place = [(description_of(frame.code), frame.position, *frame.locals) for frame in start.args]
        versions = sources_digest(), sys.version, sys.flags.optimize, torch.__version__, numpy.__version__
        self._key = f"captures {versions} {torch.version.git_version} {CodeSettings.current()} {options} {place}"
        self._history = _digest(site.history.summary())
        arguments = (*start.args, *start.kwargs.values()) if isinstance(start, Invocation) else ()
        self._arguments = repr([(x.shape, x.dtype) for x in arguments if type(x) is torch.Tensor and not x.is_nested])

    def _listed(self) -> list[_Listed]:
        stored = cache.fetch(self._key)
        return pickle.loads(stored) if stored else []

    def find(self, args: Any, kwargs: Any) -> Variant | None:
        """A variant whose guards the call passes.

        One of this process's own must be what a capture would give now, or one callable's compiles would depend on
        which others had been called.
        """
        listed = [each for each in self._listed() if each.history == self._history or each.process != _PROCESS]
        listed = [each for each in listed if each.key not in self._site.loaded]
        listed.sort(key=lambda each: (each.history != self._history, each.arguments != self._arguments))
        for key, *_ in listed[:_MOST_TRIED]:
            try:
                if stored := cache.fetch(key):
                    variant = self._loaded(pickle.loads(stored), args, kwargs)
                    self._site.loaded.add(key)
                    return variant
            except Exception as error:  # a guard may raise anything
                logger.debug("a stored capture does not apply: %r", error)
        return None

    def _loaded(self, entry: _Entry, args: Any, kwargs: Any) -> Variant:
        references = ReferenceReader(entry.references)
        for place, value in zip(entry.given, self._given, strict=True):
            references.bind(place, value)
        program = bound_guards(entry.guards, references, args, kwargs)
        own = ReferenceReader(entry.code[0])
        own.moved_files = references.moved_files
        variant, history = pickling.loads(entry.ending, references)
        run, tally = pickling.loads(entry.code[1], own, {"faults": self._faults})
        self._site.history.absorb(history)
        return Variant(GuardCheck(program), *variant)._replace(run=run, tally=tally, is_loaded=True)

    def keep(self, variant: Variant, provenance: Provenance) -> None:
        """Its code is stored again whenever more of that has been compiled."""
        with _if_storable():
            self._keep(variant, provenance)

    def _keep(self, variant: Variant, provenance: Provenance) -> None:
        if provenance.ties_to_process:
            raise Unstorable(provenance.ties_to_process)
        program = variant.check.program
        known = list(program.constants.values())
        references = ReferenceWriter(self._given, known, provenance)
        codes = [value for value in (*self._given, *known) if type(value) is types.CodeType]
        writer = pickling.Writer(references, codes)
        guards = store_guards(program, writer)
        ending = writer.dumps((variant._replace(run=None, tally=None)[1:], self._site.history))
        key = f"capture {_digest(self._key, self._history, self._arguments, guards, references.references)}"
        given, before = references.given, list(references.references)
        run, tally = variant.run, variant.tally
        assert tally is not None

        def store() -> None:
            own = ReferenceWriter((), (), Provenance())
            code = pickling.Writer(own).dumps((run, tally), {id(tally.faults): "faults"})
            if nameless := [reference.description for reference in own.references if reference.recipe is None]:
                raise Unstorable(f"its code holds {nameless[0]}, which has no name")
            if b" at 0x" in code + ending:
                raise Unstorable("it holds the text of an address")
            cache.keep(key, pickle.dumps(_Entry(before, given, guards, ending, (own.references, code))))

        store()
        others = [each for each in self._listed() if each.key != key][: _MOST_LISTED - 1]
        cache.keep(self._key, pickle.dumps([_Listed(key, self._history, self._arguments, _PROCESS), *others]))
        tally.on_more_code = _if_storable()(store)


@contextlib.contextmanager
def _if_storable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.debug("a capture cannot be stored: %s", error, exc_info=type(error) is not Unstorable)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(pickle.dumps(parts)).hexdigest()


def _build_of(function: Any) -> str:
    """Keeps apart the entries of programs that cannot be alike. The guards decide about the rest."""
    owner = function.__self__ if type(function) is types.MethodType else function
    parts = [description_of(function.__func__ if type(function) is types.MethodType else function)]
    pending, seen = [owner], set()
    while pending:
        if issubclass(type(module := pending.pop()), torch.nn.Module) and id(module) not in seen:
            seen.add(id(module))
            parameters, _, children = (vars(module).get(name, {}) for name in torch_private.MODULE_MEMBER_TABLES)
            weights = (weight for weight in parameters.values() if type(weight) is torch.nn.Parameter)
            parts.append(f"{type(module).__name__} {[tuple(weight.shape) for weight in weights]}")
            pending += children.values()
    return _digest("\n".join(parts))
