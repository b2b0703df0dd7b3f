"""The compiled callable: finds the variant whose guards pass, or makes one, and runs it as a transaction."""

from __future__ import annotations

import functools
import logging
import threading
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchwick import pyruntime, torch_private
from torchwick.dispatch.replay import Runner
from torchwick.errors import GraphBreak, Location, Unsupported, describe, warn
from torchwick.frontend.capture import Captured, GivenUp, Raises, capture
from torchwick.frontend.guards import Check, Source
from torchwick.frontend.library.registry import handles
from torchwick.frontend.rebuilding import Finish
from torchwick.runtime.backends import Backend, Tally, as_transaction

logger = logging.getLogger("torchwick")

RECOMPILE_LIMIT = 64

# The hash-consing tables and LLVM are shared, so one thread compiles at a time. Running takes no lock.
_compiling = threading.RLock()
_all_compilers: weakref.WeakSet[Compiler] = weakref.WeakSet()


@dataclass(frozen=True)
class Stats:
    """What has happened to a compiled callable so far."""

    compiles: int  # graphs captured
    breaks: int  # places where a graph was split
    eager_calls: int  # calls that ran eagerly because they could not be captured
    kernels: int  # native kernels in all its graphs
    fallbacks: tuple[str, ...]  # the ops that its graphs run on PyTorch's kernels


@dataclass(frozen=True)
class Settings:
    backend: Backend
    fullgraph: bool
    disabled: bool
    recompile_limit: int = RECOMPILE_LIMIT
    warns: bool = True


class _Variant(NamedTuple):
    check: Check
    run: Runner | None = None  # None when calls like this one cannot be captured
    finish: Finish | None = None
    reason: Unsupported | None = None


class Compiler:
    """Everything that has been compiled for one callable."""

    def __init__(self, target: Callable[..., Any], settings: Settings) -> None:
        self.target, self.settings = target, settings
        self.reset()
        _all_compilers.add(self)

    def reset(self) -> None:
        self._variants: tuple[_Variant, ...] = ()
        self._tally = Tally()
        self._compiles = self._eager_calls = 0
        self._warned: set[tuple[str, Location | None]] = set()

    def stats(self) -> Stats:
        return Stats(self._compiles, 0, self._eager_calls, self._tally.kernels, tuple(self._tally.fallbacks))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.settings.disabled:
            return self.target(*args, **kwargs)
        if torch_private.is_intercepted():
            reason = Unsupported("a PyTorch mode, transform or tracer is active", "Call the function outside it.")
            return self._give_up(reason, args, kwargs)
        variants = self._variants
        for variant in variants:
            if (fetched := variant.check(args, kwargs)) is not None:
                return self._run(variant, fetched, args, kwargs)
        return self._call_cold(variants, args, kwargs)

    def _run(self, variant: _Variant, fetched: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, run, finish, reason = variant
        if run is None or finish is None:
            assert reason is not None
            return self._give_up(reason, args, kwargs)
        try:
            outputs = run(*fetched[0])
        except Exception as error:
            reason = Unsupported(f"the graph failed while it ran ({type(error).__name__}: {error})", "")
        else:
            return finish(outputs, fetched[1])
        # Nothing was committed. Eager now raises its own exception, into the program's own handlers.
        result = self.target(*args, **kwargs)
        self._report(reason)
        return result

    def _call_cold(self, tried: tuple[_Variant, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _compiling:
            outcome = self._find_or_compile(tried, args, kwargs)
        if isinstance(outcome, Raises):
            return self._raise_eagerly(outcome, args, kwargs)
        if outcome is None:
            limit = self.settings.recompile_limit
            remedy = "Pad inputs to a few sizes, or raise options={'recompile_limit': ...}."
            self._report(Unsupported(f"it has reached its limit of {limit} captures", remedy))
            return self.target(*args, **kwargs)
        if (fetched := outcome.check(args, kwargs)) is None:
            return self._give_up(Unsupported("what it reads changed while it was being captured", ""), args, kwargs)
        return self._run(outcome, fetched, args, kwargs)

    def _find_or_compile(
        self, tried: tuple[_Variant, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Variant | Raises | None:
        for variant in self._variants[: len(self._variants) - len(tried)]:  # made while this thread waited
            if variant.check(args, kwargs) is not None:
                return variant
        if len(self._variants) >= self.settings.recompile_limit:
            return None
        with pyruntime.suited_to_compiling():
            outcome = capture(self.target, args, kwargs)
            if isinstance(outcome, Raises):
                return outcome
            variant = self._variant_for(outcome)
        self._variants = (variant, *self._variants)
        return variant

    def _variant_for(self, outcome: Captured | GivenUp) -> _Variant:
        if isinstance(outcome, GivenUp):
            logger.debug("capture was given up", exc_info=outcome.reason)
            return _Variant(outcome.check, reason=outcome.reason.without_frames())
        run = self.settings.backend(outcome.graph, outcome.needs_autograd, self._tally)
        self._compiles += 1
        return _Variant(outcome.check, as_transaction(outcome.graph, run, outcome.autocast), outcome.finish)

    def _give_up(self, reason: Unsupported, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._forbid_under_fullgraph(reason)
        self._report(reason)
        return self.target(*args, **kwargs)

    def _raise_eagerly(self, outcome: Raises, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.target(*args, **kwargs)
        # Only the capture failed, then.
        with _compiling:
            self._variants = (_Variant(outcome.check, reason=outcome.reason), *self._variants)
        self._forbid_under_fullgraph(outcome.reason)
        self._report(outcome.reason)
        return result

    def _forbid_under_fullgraph(self, reason: Unsupported) -> None:
        if self.settings.fullgraph:
            cause = f"`{self._name}` cannot be captured as one graph: {reason.cause}"
            remedy = f"{reason.remedy} Without fullgraph=True it runs eagerly.".strip()
            raise GraphBreak(describe(cause, reason.location or self._location, remedy))

    def _report(self, reason: Unsupported) -> None:
        self._eager_calls += 1
        location = reason.location or self._location
        if self.settings.warns and (reason.cause, location) not in self._warned:
            self._warned.add((reason.cause, location))
            warn(f"`{self._name}` runs eagerly: {reason.cause}", location, reason.remedy)

    @property
    def _name(self) -> str:
        return getattr(self.target, "__qualname__", type(self.target).__name__)

    @property
    def _location(self) -> Location | None:
        code = getattr(getattr(self.target, "forward", self.target), "__code__", None)
        return Location(code.co_filename, code.co_firstlineno) if code else None


def reset_all() -> None:
    with _compiling:
        for compiler in list(_all_compilers):
            compiler.reset()


@handles(Compiler.call)
def _inline_when_nested(vm: Any, compiler: Compiler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compiled code that is called during a capture becomes part of that capture."""
    target = vm.heap.pin(compiler).target
    return vm.call(vm.heap.adopt(target, Source(vm.heap.guards.constant(target), "")), *args, **kwargs)


def compiled_function(compiler: Compiler) -> types.FunctionType:
    """A real function, so that it binds as a method and pickles by name."""

    @functools.wraps(compiler.target, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return compiler.call(args, kwargs)

    compiled.torchwick_compiler = compiler  # type: ignore[attr-defined]
    return compiled  # type: ignore[return-value]
