"""The compiled callable: finds the variant whose guards pass, or makes one, and runs it as a transaction."""

from __future__ import annotations

import functools
import gc
import inspect
import logging
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torchwick.errors import (
    CheckFailed,
    GraphBreak,
    GuardFailed,
    Location,
    Mismatch,
    Unsupported,
    describe,
    is_library,
)
from torchwick.frontend.breaks.starts import Invocation, Resumption, Start
from torchwick.frontend.execution.frames import Suspension, stack_label
from torchwick.frontend.execution.plan import CapturePlan
from torchwick.frontend.guards.explanations import Recompile
from torchwick.frontend.library.registry import handles
from torchwick.frontend.outcomes import Captured, GivenUp, Raises
from torchwick.frontend.values import TailCall
from torchwick.host import cache, dump, interrupts, pyruntime, torch_private
from torchwick.host.compatibility import Unavailable
from torchwick.host.importing import sources_digest
from torchwick.host.torch_private import IS_PROFILING, PROFILER_STATE
from torchwick.ir.printer import format_graph
from torchwick.llvm import appending, timing, workspace
from torchwick.runtime import stance
from torchwick.runtime.backends import BACKENDS, named_backend, native_backend
from torchwick.runtime.caching.entries import Entries
from torchwick.runtime.dynamo_reset import ResetListener
from torchwick.runtime.faults import NOT_FAULTS, Faults
from torchwick.runtime.foreign import hand_over
from torchwick.runtime.interim import interim_variant, start_native_variant
from torchwick.runtime.loops import Usage
from torchwick.runtime.runners import Tally, eager_backend, native_target
from torchwick.runtime.settings import RECOMPILE_LIMIT, Settings, Stats, total_of
from torchwick.runtime.variants import Site, Variant, variant_of

logger = logging.getLogger("torchwick")

_MOST_SPECULATIONS = 8  # variants that assume things about values; after that, reading a value is a break
_MOST_UNUSED_VARIANTS = 12  # in a row that have served one call each. No more are compiled until one serves another.
_MOST_IDLE_PIECES = 16  # in a row with no ops between uses of a tensor subclass; it has then spread to every tensor
_MISSED: Any = object()
_TRANSFORMED, _FORCED = object(), object()  # the keys of parts

_compiling = pyruntime.compiling
_all_compilers: weakref.WeakSet[Compiler] = weakref.WeakSet()


class Compiler:
    """Everything that has been compiled for one callable."""

    def __init__(self, target: Callable[..., Any], settings: Settings) -> None:
        self.target = target
        self.settings = settings
        self.parts: dict[Any, Any] = {}  # what was compiled on its behalf, each with a `torchwick_compiler`
        self.allowance = 0  # if it is optional, how many compiles it may have had by now
        self.reset()
        _all_compilers.add(self)

    def reset(self) -> None:
        self._entry = Site(self.settings.dynamic, trusts_errors=True)
        self._sites: dict[Any, Site] = {}
        is_quiet = self.settings.is_quiet or self.settings.is_optional
        self._faults = Faults(self.name, self.location, self.settings.fullgraph, is_quiet)
        self.usage = Usage()
        self._tallies: list[Tally] = []
        self._idle_pieces = 0
        self._stops_for_numbers = False
        self.recompiles: list[Recompile] = []
        self._compiles = self._loaded = self._eager_calls = 0
        self._breaks: set[tuple[str, Location | None]] = set()

    def expect_sequences(self) -> None:
        self._entry.history.expects_sequences = True

    def stats(self) -> Stats:
        kernels = sum(tally.kernels for tally in self._tallies)
        fallbacks = tuple(dict.fromkeys(op for tally in self._tallies for op in tally.fallbacks))
        if self.settings.is_optional:  # the rest would have run in CPython and PyTorch anyway
            return Stats(self._compiles, 0, 0, kernels, (), self._loaded)
        own = Stats(self._compiles, len(self._breaks), self._eager_calls, kernels, fallbacks, self._loaded)
        return total_of([own, *(part.torchwick_compiler.stats() for part in list(self.parts.values()))])

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_profiled: bool = False) -> Any:
        chosen = stance.current()
        if self.settings.disabled or chosen.stance == "force_eager":
            return self.target(*args, **kwargs)
        if chosen.backend is not None and self._can_be_forced_to(chosen.backend):
            return self._forced_to(chosen.backend)(*args, **kwargs)
        if PROFILER_STATE[IS_PROFILING] and not is_profiled:
            with torch_private.profiled(f"torchwick: {self.name}"):
                return self.call(args, kwargs, True)
        result = self._enter(self._entry, Invocation(args, kwargs, self.target))
        while True:
            if appending.loops:
                appending.settle(is_finished=type(result) is not Suspension)
            if type(result) is not Suspension:
                return result
            _stepper()(result)
            site = self._sites.get(place := result.place)
            site = site or self._sites.setdefault(place, self._site_after(result))
            result = self._enter(site, Resumption(result.frames, result.handling))

    def _site_after(self, suspension: Suspension) -> Site:
        site = Site(self.settings.dynamic, trusts_errors=False)
        if self._stops_for_numbers:
            frame = suspension.frames[-1]
            site.history.varying_result = stack_label(frame, len(frame.stack) - 1)
        return site

    def _enter(self, site: Site, start: Start) -> Any:
        if torch_private.is_intercepted():
            if not torch_private.is_only_transformed():
                return self._give_up(Unsupported("a PyTorch mode or tracer is active", "Call it outside."), start)
            if not self.settings.is_transformed:
                return (
                    self._under_transforms()(*start.args, **start.kwargs)
                    if type(start) is Invocation
                    else start.run_plainly()
                )
        variants = site.variants
        # `checkpoint` repeats a call, and needs the same tensors saved. Only the oldest variant that fits stays so.
        for variant in variants[::-1] if len(variants) > 1 and torch_private.has_saving_hooks() else variants:
            fetched = variant.check.run(start.args, start.kwargs)
            if (
                fetched is not None
                and (result := self._run(variant, fetched, start, variant.speculates)) is not _MISSED
            ):
                if variant is not variants[0] and self.settings.is_optional:  # or a loop's last pass would stay first
                    site.variants = (variant, *(other for other in site.variants if other is not variant))
                return result
        return self._enter_cold(site, variants, start)

    def variant_ahead(self, call: Invocation, varying: Mapping[int, Mapping[int, Any]]) -> Variant | Raises | None:
        """For a call that is not made. None if the compile fails, or the limit has been reached.

        `varying` has, by the id of a tensor, a key for each dimension that is to have a symbol.
        """
        site = self._entry
        with _compiling:
            _pytorchs_reset.listen()
            for attempts_left in (2, 1, 0):  # a first import may add a name that the capture has found absent
                for variant in site.variants:
                    if variant.check(call.args, call.kwargs) is not None and variant.has_symbols_for(call, varying):
                        return variant
                if not attempts_left or len(site.variants) >= self.settings.recompile_limit:
                    break
                with site.history.declaring(varying):
                    outcome = self._compile_or_note(site, call, may_put_off=False)
                if not isinstance(outcome, Variant):
                    return outcome
        return None

    def _under_transforms(self) -> Any:
        """A transform must see each op, so these graphs are replayed on PyTorch's kernels."""
        return self._variation(
            _TRANSFORMED, backend=eager_backend, foreign=None, fullgraph=False, is_quiet=True, is_transformed=True
        )

    def _can_be_forced_to(self, backend: Any) -> bool:
        """PyTorch's stance may name a back end that only it has."""
        is_ours = callable(backend) or backend in BACKENDS
        return is_ours and not self.settings.is_forced and not self.settings.is_quiet

    def _forced_to(self, backend: Any) -> Any:
        foreign = backend if callable(backend) else None
        return self._variation((_FORCED, backend), backend=named_backend(backend), foreign=foreign, is_forced=True)

    def _variation(self, key: Any, **changes: Any) -> Any:
        """The same callable, compiled under other settings."""
        if key not in self.parts:
            self.parts.setdefault(key, compiled_function(Compiler(self.target, replace(self.settings, **changes))))
        return self.parts[key]

    def _run(self, variant: Variant, fetched: Any, start: Start, may_miss: bool) -> Any:
        if variant.run is None or variant.finish is None:
            assert variant.reason is not None
            return self._give_up(variant.reason, start)
        held = interrupts.Held() if variant.trains else None
        try:
            outputs = variant.run(*fetched[0])
        except (torch_private.RecomputedEnough, Mismatch):
            raise
        except interrupts.Interrupted as interrupted:
            raise interrupted.error from None
        except CheckFailed as error:
            if may_miss:
                return _MISSED
            failure: Unsupported | Exception = Unsupported(f"the graph failed while it ran ({error})", "")
        except Exception as error:
            failure = error
        else:
            return variant.finish(outputs, fetched[1])
        finally:
            if held:
                held.release()
        # Nothing was committed. Eager now raises its own exception, into the program's own handlers.
        result = start.run_plainly()
        if not isinstance(failure, Unsupported):  # eager has not raised it, so it was not the program's own
            self._report(None)
            self._faults.note(failure, "runs eagerly", "its compiled code")
        elif not variant.catches:
            self._report(failure)
        return result

    def _enter_cold(self, site: Site, tried: tuple[Variant, ...], start: Start) -> Any:
        chosen = stance.current().stance
        if self.settings.is_optional and (chosen != "default" or self._compiles >= self.allowance):
            return start.run_plainly()
        if chosen == "fail_on_recompile":
            cause = f"`{self.name}` has no code for this call, and the stance is 'fail_on_recompile'"
            raise GuardFailed(describe(cause, self.location, "Warm it up with calls like this one first."))
        if chosen == "eager_on_recompile" or len(tried) >= self.settings.recompile_limit:
            self._report(None if chosen == "eager_on_recompile" else self._at_limit(site, start))
            return start.run_plainly()
        if self._compiles_do_not_pay(tried):
            guard = tried[0].check.explain(start.args, start.kwargs)
            cause = f"none of its last {_MOST_UNUSED_VARIANTS} compiles has served a second call, and now {guard}"
            self._report(Unsupported(cause, "Keep that the same between calls, or raise recompile_limit to go on."))
            return start.run_plainly()
        if chosen in stance.DELAYING and type(start) is Invocation and not tried and not site.has_delayed:
            site.delay(start)
            self._report(None)
            return start.run_plainly()
        if site.is_faulty:
            self._report(None)
            return start.run_plainly()
        with _compiling:
            _pytorchs_reset.listen()
            outcome = self._compile_or_note(site, start) if site.variants is tried and not site.is_faulty else None
        if outcome is None:  # it failed, or another thread has compiled while this one waited
            return self._enter(site, start)
        if isinstance(outcome, Raises):
            return self._raise_eagerly(site, outcome, start)
        if (fetched := outcome.check(start.args, start.kwargs)) is None:
            if not site.has_retried:  # a first import may have added a name that the capture had found absent
                site.has_retried = True
                return self._enter(site, start)
            return self._give_up(Unsupported("what it reads changed while it was being captured", ""), start)
        try:
            result = self._run(outcome, fetched, start, may_miss=outcome.is_loaded and outcome.speculates)
        except Exception:
            if outcome.speculates:  # or else each bad input would leave a variant behind
                site.replace(outcome)
            raise
        if result is _MISSED:  # it was captured with other data
            site.replace(outcome)
            self._count(outcome, -1)
            return self._enter(site, start)
        return result

    def _compiles_do_not_pay(self, variants: tuple[Variant, ...]) -> bool:
        """A caller who has set any of these means to have many variants."""
        settings = self.settings
        if settings.fullgraph or settings.dynamic is False or settings.recompile_limit != RECOMPILE_LIMIT:
            return False
        latest = variants[:_MOST_UNUSED_VARIANTS]
        return len(latest) == _MOST_UNUSED_VARIANTS and all(variant.check.passes <= 1 for variant in latest)

    def _at_limit(self, site: Site, start: Start) -> Unsupported:
        guard = site.variants[0].check.explain(start.args, start.kwargs)
        cause = (
            f"it has reached its limit of {self.settings.recompile_limit} captures; the last does not apply, as {guard}"
        )
        return Unsupported(cause, "Keep that the same between calls, or raise options={'recompile_limit': ...}.")

    def _compile_or_note(self, site: Site, start: Start, may_put_off: bool = True) -> Variant | Raises | None:
        with torch_private.profiled(f"torchwick compile: {self.name}"), pyruntime.suited_to_compiling():
            try:
                with dump.compile_of(self.name):
                    in_background = self.settings.in_background and may_put_off
                    return pyruntime.with_room_for_frames(self._compile, site, start, in_background)
            except Unavailable:
                site.is_faulty = True
            except NOT_FAULTS:
                raise
            except (Exception, Unsupported) as error:
                site.is_faulty = not self.settings.fullgraph
                self._faults.note(error, "runs eagerly")
        return None

    def _compile(self, site: Site, start: Start, in_background: bool) -> Variant | Raises:
        if site.variants:
            self._note_recompile(site.variants, start)
        plan = self._plan_for(site)
        entries = self._entries_for(site, start, plan)
        if not entries or not (variant := entries.find(start.args, start.kwargs)):
            with torch_private.saving_hooks_set_aside(), torch_private.transforms_set_aside():
                from torchwick.frontend.capture import capture  # a stored capture needs no interpreter

                outcome = capture(start, plan, may_break=plan.may_break, trusts_errors=site.trusts_errors)
                if isinstance(outcome, Raises):
                    return outcome
                if in_background and isinstance(outcome, Captured) and self._has_only_our_back_end:
                    return self._compile_in_background(site, outcome, entries)
                variant = self._variant_for(outcome)
                if entries and isinstance(outcome, Captured):
                    entries.keep(variant, outcome.provenance)
                # The capture's garbage holds the frames' values, and delays their cleanup.
                if type(start) is Resumption:
                    del outcome
                    gc.collect(0)
        return self._add(site, variant)

    def _plan_for(self, site: Site) -> CapturePlan:
        settings = self.settings
        may_break = not (settings.fullgraph or settings.is_quiet)
        speculations = sum(variant.speculates for variant in site.variants)
        carries_subclasses = may_break and self._idle_pieces < _MOST_IDLE_PIECES
        runs_once = settings.backend in (native_backend, eager_backend) and not settings.foreign
        return CapturePlan(
            site.history,
            may_take_hints=(speculations < _MOST_SPECULATIONS or not may_break) and not settings.is_transformed,
            is_transformed=settings.is_transformed,
            is_native=settings.is_native,
            carries_subclasses=carries_subclasses,
            traces_wrappers=carries_subclasses or not may_break,
            may_break=may_break,
            inlines_compiled=not settings.is_optional,
            keeps_collectives=runs_once and not settings.is_transformed,
        )

    def _add(self, site: Site, variant: Variant) -> Variant:
        self._count(variant, 1)
        for earlier in site.variants:
            earlier.check.let_go()
        site.variants = (variant, *site.variants)
        return variant

    def _compile_in_background(self, site: Site, captured: Captured, entries: Entries | None) -> Variant:
        interim = self._add(site, interim_variant(captured))

        def deliver(native: Variant | None) -> None:
            if native and entries:
                entries.keep(native, captured.provenance)
            with _compiling:
                site.replace(interim, *filter(None, [native]))
                was_reset = not any(tally is interim.tally for tally in self._tallies)
                if native and native.tally and not was_reset:
                    self._tallies = [*self._tallies, native.tally]

        start_native_variant(captured, self._faults, not self.settings.is_optional, deliver)
        return interim

    @property
    def _has_only_our_back_end(self) -> bool:
        """And nobody is watching its compiles."""
        is_watched = dump.is_wanted() or timing.wanted.get() is not None
        return self.settings.backend is native_backend and self.settings.is_native and not is_watched

    def _entries_for(self, site: Site, start: Start, plan: CapturePlan) -> Entries | None:
        if not (self._has_only_our_back_end and cache.limit() and sources_digest()):
            return None
        switches = {name: value for name, value in vars(plan).items() if type(value) is bool}
        options = switches, self.settings.dynamic, site.trusts_errors, str(native_target())
        return Entries(site, start, options, self._faults)

    def _count(self, variant: Variant, change: int) -> None:
        if variant.tally is None:
            return
        self._compiles += change
        self._loaded += change * variant.is_loaded
        self._tallies = [tally for tally in self._tallies if tally is not variant.tally] + [variant.tally] * change
        self._idle_pieces = 0 if variant.has_ops else self._idle_pieces + variant.stops_at_subclass
        self._stops_for_numbers = variant.stops_for_numbers  # of the latest, whose break is the next new site
        if variant.broken_by:
            cause, location, remedy = variant.broken_by
            logger.info("%s", describe(f"`{self.name}` has a break: {cause}", location, remedy))
            self._breaks.add((cause, location))

    def _note_recompile(self, variants: tuple[Variant, ...], start: Start) -> None:
        explanations = [variant.check.explain for variant in variants]
        nearest = max(explanations, key=lambda explain: explain.share_passed(start.args, start.kwargs))
        why = nearest(start.args, start.kwargs)
        resumed = [frame.location for frame in start.args] if type(start) is Resumption else []
        where = next((place for place in resumed[::-1] if not is_library(place.file)), self.location)
        why = why._replace(location=why.location or where)
        if why not in self.recompiles and len(self.recompiles) < RECOMPILE_LIMIT:
            self.recompiles.append(why)
        logger.info("%s", describe(f"`{self.name}` compiles again: {why.cause}", why.location, why.remedy))

    def _variant_for(self, outcome: Captured | GivenUp) -> Variant:
        if isinstance(outcome, GivenUp):
            logger.debug("capture was given up", exc_info=outcome.reason)
            return Variant(outcome.check, reason=outcome.reason.without_frames())
        tally = Tally(faults=self._faults)
        dump.write("captured.txt", lambda: format_graph(outcome.graph))
        if self.settings.foreign:
            run = hand_over(self.settings.foreign, outcome.graph, outcome.examples)
        elif self.settings.backend is native_backend:
            run = native_backend(outcome.graph, outcome.tape, tally, may_append=not self.settings.is_optional)
        else:
            run = self.settings.backend(outcome.graph, outcome.tape, tally)
        logger.debug("`%s` has compiled a graph of %d ops", self.name, len(outcome.graph.nodes))
        check = outcome.make_check()
        dump.write("guards.txt", lambda: "\n".join(map(str, check.explain)))
        return variant_of(outcome, check, run, tally)

    def _give_up(self, reason: Unsupported, start: Start) -> Any:
        self._forbid_under_fullgraph(reason)
        self._report(reason)
        return start.run_plainly()

    def _raise_eagerly(self, site: Site, outcome: Raises, start: Start) -> Any:
        result = start.run_plainly()
        # Only the capture failed, then. Next time the failing op becomes a break, if it can.
        with _compiling:
            if not (site.trusts_errors and outcome.exits) or self.settings.fullgraph or self.settings.is_quiet:
                site.variants = (Variant(outcome.check, reason=outcome.reason.without_frames()), *site.variants)
            site.trusts_errors = False
        self._forbid_under_fullgraph(outcome.reason)
        self._report(outcome.reason)
        return result

    def _forbid_under_fullgraph(self, reason: Unsupported) -> None:
        if self.settings.fullgraph and not isinstance(reason, Unavailable):
            cause = f"`{self.name}` cannot be captured as one graph: {reason.cause}"
            remedy = f"{reason.remedy} Without fullgraph=True this step runs eagerly.".strip()
            raise GraphBreak(describe(cause, reason.location or self.location, remedy))

    def _report(self, reason: Unsupported | None) -> None:
        self._eager_calls += 1
        if reason is not None:
            self._faults.note_eager_call(reason)

    @property
    def name(self) -> str:
        return self.settings.name or getattr(self.target, "__qualname__", type(self.target).__name__)

    @property
    def location(self) -> Location | None:
        function = getattr(self.target, "forward", self.target)
        code = getattr(inspect.unwrap(function) if inspect.isroutine(function) else function, "__code__", None)
        return Location(code.co_filename, code.co_firstlineno) if code else None


@functools.cache
def _stepper() -> Callable[[Suspension], None]:
    with _compiling, pyruntime.suited_to_compiling():
        from torchwick.frontend.breaks.concrete import take_one_step
    return take_one_step


def reset_all() -> None:
    with _compiling:
        for compiler in list(_all_compilers):
            compiler.reset()
    workspace.release_all()


_pytorchs_reset = ResetListener(reset_all)

torch_private.hidden_from_dynamo(Compiler.call)


@handles(Compiler.call)
def _inline_when_nested(vm: Any, compiler: Compiler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compiled code that is called during a capture becomes part of that capture."""
    require_inlining(vm)
    target = vm.heap.pin(compiler).target
    return TailCall(vm.heap.adopt_constant(target), args, kwargs)


def require_inlining(vm: Any) -> None:
    if not vm.plan.inlines_compiled:
        raise Unsupported("the program calls code that is compiled already", "")


def compiled_function(compiler: Compiler) -> types.FunctionType:
    """A real function, so that it binds as a method and pickles by name."""

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return compiler.call(args, kwargs)

    return like_function(compiled, compiler.target, compiler)


def like_function(compiled: Any, original: Any, compiler: Compiler) -> types.FunctionType:
    """Gives it the original's name and attributes, but for the marks with which PyTorch's compiler looks through it."""
    if inspect.isfunction(original):
        vars(compiled).update({name: value for name, value in vars(original).items() if "dynamo" not in name})
    functools.update_wrapper(compiled, original, updated=())
    compiled.torchwick_compiler = compiler
    return compiled  # type: ignore[no-any-return]
