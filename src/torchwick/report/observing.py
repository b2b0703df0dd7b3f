"""A compiler that takes notes while it works."""

from __future__ import annotations

import copy
import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Any

from torchwick.autograd.backward import Tape
from torchwick.dispatch.replay import Runner
from torchwick.errors import Unsupported
from torchwick.frontend.breaks.starts import Start
from torchwick.frontend.guards.explanations import Recompile
from torchwick.frontend.outcomes import Captured
from torchwick.frontend.values import NextItem
from torchwick.ir.graph import Graph, Node
from torchwick.llvm import timing
from torchwick.report.findings import Fallback, Finding, GraphReport, KernelTime, op_name
from torchwick.report.report import Report
from torchwick.runtime.backends import native_backend
from torchwick.runtime.function import Compiler
from torchwick.runtime.runners import Tally
from torchwick.runtime.settings import Settings


class _Notes(Tally):
    """What is learnt about one graph while it is compiled and run."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.report = GraphReport(graph)
        self.stopwatches: list[timing.Stopwatch] = []

    def count(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            (one := Tally()).count([node])
            self.report.fallbacks += [Fallback(op, node.location) for op in one.fallbacks]

    def timed(self, run: Runner) -> Runner:
        def run_timed(*args: Any) -> tuple[Any, ...]:
            start = time.perf_counter()
            outputs = run(*args)
            self.report.seconds += time.perf_counter() - start
            self.report.calls += 1
            return outputs

        return run_timed

    def so_far(self) -> GraphReport:
        launches = [launch for stopwatch in self.stopwatches for launch in stopwatch.launches]
        kernels = list(map(_kernel_time, launches))
        loops: Any = {kernel[:3]: launch.loops for kernel, launch in zip(kernels, launches)}
        seconds = self.report.seconds - sum(stopwatch.seconds_repeating for stopwatch in self.stopwatches)
        seconds = max(seconds, 0.0)
        fallbacks = list(dict.fromkeys(self.report.fallbacks))
        return dataclasses.replace(self.report, kernels=kernels, seconds=seconds, fallbacks=fallbacks, loops=loops)


def _kernel_time(launch: timing.Timed) -> KernelTime:
    name = f"{launch.kind} [{', '.join(map(str, launch.sizes))}]"
    ops = tuple(dict.fromkeys(map(op_name, launch.nodes)))
    locations = tuple(dict.fromkeys(node.location for node in launch.nodes if node.location))
    return KernelTime(name, ops, locations, launch.calls, launch.seconds)


def _recompiles_of(compiler: Compiler) -> list[Recompile]:
    parts = (part.torchwick_compiler for part in list(compiler.parts.values()))
    return [*compiler.recompiles, *(why for part in parts for why in _recompiles_of(part))]


class Observer(Compiler):
    """Stands in for the model's own compiler, if it has one, since timed code must not serve ordinary calls."""

    def __init__(self, model: Callable[..., Any]) -> None:
        original = getattr(model, "torchwick_compiler", None)
        self._original = original if isinstance(original, Compiler) else Compiler(model, _DEFAULTS)
        self._notes: list[_Notes] = []
        self._broken: dict[Finding, None] = {}
        self._eager: dict[Finding, None] = {}
        self._is_served = False
        changes: Any = {"backend": self._timed_backend, "fullgraph": False, "is_quiet": False, "foreign": None}
        super().__init__(self._original.target, dataclasses.replace(self._original.settings, **changes))

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        result = self.call(args, kwargs)
        recompiles = [Finding(*why) for why in dict.fromkeys([*_recompiles_of(self._original), *self.recompiles])]
        graphs = [notes.so_far() for notes in self._notes if notes.report.ir.nodes]
        return Report(self.name, result, graphs, list(self._broken), recompiles, list(self._eager))

    def _timed_backend(self, graph: Graph, tape: Tape | None, tally: Tally) -> Runner:
        self._notes.append(notes := _Notes(graph))
        notes.faults = tally.faults
        token = timing.wanted.set(notes.stopwatches)
        try:
            return notes.timed(self._original.settings.backend(graph, tape, notes))
        finally:
            timing.wanted.reset(token)

    def _compile(self, site: Any, start: Start, in_background: bool) -> Any:
        place = next((place for place, mine in self._sites.items() if mine is site), None)
        theirs = self._original._entry if site is self._entry else self._original._sites.get(place)
        earlier = theirs.variants if theirs else ()
        self._is_served = any(variant.check(start.args, start.kwargs) is not None for variant in earlier)
        if theirs and earlier and not site.variants:
            site.history = copy.deepcopy(theirs.history)
            self._note_recompile(earlier, start)
        count = len(self._notes)
        began = time.perf_counter()
        outcome = super()._compile(site, start, False)
        for notes in self._notes[count:]:
            notes.report.compile_seconds = time.perf_counter() - began
            notes.report.guards = list(dict.fromkeys(outcome.check.explain))
        return outcome

    def _note_recompile(self, variants: Any, start: Start) -> None:
        if not self._is_served:  # otherwise only this stand-in lacks the code
            super()._note_recompile(variants, start)

    def _variant_for(self, outcome: Any) -> Any:
        if isinstance(outcome, Captured) and (reason := outcome.broken_by) and not isinstance(reason, NextItem):
            self._broken[self._finding(reason)] = None
        return super()._variant_for(outcome)

    def _report(self, reason: Unsupported | None) -> None:
        reason = reason or Unsupported("the stance is 'eager_on_recompile', or an earlier compile failed", "")
        self._eager[self._finding(reason)] = None

    def _finding(self, reason: Unsupported) -> Finding:
        return Finding(reason.cause, reason.location or self.location, reason.remedy)


_DEFAULTS = Settings(native_backend, fullgraph=False, disabled=False)
