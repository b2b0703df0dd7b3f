"""What a caller, and the attempts before, tell one attempt at a capture."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchwick.frontend.execution.retries import Findings
from torchwick.frontend.guards.dynamic import DynamicValues


@dataclass(frozen=True)
class CapturePlan:
    """How to go about one attempt at a capture."""

    history: DynamicValues = field(default_factory=DynamicValues)
    may_take_hints: bool = True  # values may be read from tensors, to serve as examples
    defers_text: bool = True  # a dynamic number is not put into a string until the string is needed
    is_transformed: bool = False  # `torch.func` is active around the call, and will see the graph's ops
    is_exported: bool = False  # the graph will be captured again, so PyTorch must be able to differentiate its ops
    is_native: bool = False  # the graph goes to our back end. Any other runs eager's own ops best.
    carries_subclasses: bool = False  # a tensor subclass may be passed around, and its uses are breaks
    traces_wrappers: bool = True  # but those that wrap plain tensors have their overrides interpreted
    speculated: frozenset[int] = frozenset()  # the branches on a tensor, in order of arrival, that are not merged
    may_break: bool = False  # so a step that a graph could only repeat at a risk is left out of it
    inlines_compiled: bool = True  # or else a call of compiled code is a break
    keeps_collectives: bool = False  # the back end runs the graph once for each call, and never for itself
    is_trial: bool = False  # nothing is kept but what the program reads and writes
    findings: Findings = field(default_factory=Findings)
    stop_at: int | None = None  # by the clock
    desugar_from: int | None = None  # from then on, a break can interrupt any call that `desugaring.py` knows
