"""What a compiled callable keeps: for each place where a piece of it starts, a variant for each kind of call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torchwick.errors import Location, Unsupported
from torchwick.frontend.breaks.starts import Invocation
from torchwick.frontend.guards.dynamic import DynamicValues
from torchwick.frontend.guards.fast_path import GuardCheck
from torchwick.frontend.guards.sources import Dimension, Source, Symbol
from torchwick.frontend.outcomes import Captured
from torchwick.frontend.values import NextItem, PicksNumbers, UsesSubclass
from torchwick.host.pysource import positional_names
from torchwick.ir.symbolic import Symbolic
from torchwick.runtime.runners import Tally, as_transaction


class Variant(NamedTuple):
    check: GuardCheck
    run: Callable[..., Any] | None = None  # None when calls like this one cannot be captured
    finish: Callable[..., Any] | None = None
    reason: Unsupported | None = None
    speculates: bool = False
    catches: bool = False
    trains: bool = False
    tally: Tally | None = None
    broken_by: tuple[str, Location | None, str] | None = None  # the cause, its place and a remedy
    has_ops: bool = True
    stops_at_subclass: bool = False
    stops_for_numbers: bool = False
    is_loaded: bool = False  # from the disk cache

    def symbols_for(self, scope: dict[str, Any], varying: Mapping[int, Mapping[int, Any]]) -> dict[Any, Symbolic]:
        """By their keys in `varying`. The scope is that of the guards, for a call that has passed them."""
        steps = (step for step in self.check.program.steps if isinstance(step, Symbol))
        sizes: Any = ((step.symbol, step.definition) for step in steps if _is_a_size(step.definition))
        keys = ((varying.get(id(size.base.read(scope)), {}).get(size.dim), symbol) for symbol, size in sizes)
        return {key: symbol for key, symbol in keys if key is not None}

    def has_symbols_for(self, call: Invocation, varying: Mapping[int, Mapping[int, Any]]) -> bool:
        """Whether each of those sizes has one of its own, unless it is below 2 or is never read."""
        scope = self.check.program.interpreted(call.args, call.kwargs, True) if varying else {}
        tensors = [value for value in scope.values() if id(value) in varying]
        symbols = self.symbols_for(scope, varying) if varying else {}
        return all(key in symbols for x in tensors for dim, key in varying[id(x)].items() if x.shape[dim] > 1)


def _is_a_size(source: Source) -> bool:
    return isinstance(source, Dimension) and source.method == "size"


def variant_of(captured: Captured, check: GuardCheck, run: Callable[..., Any], tally: Tally) -> Variant:
    reason = captured.broken_by
    return Variant(
        check,
        as_transaction(captured.graph, run, captured.autocast),
        captured.finish,
        speculates=captured.speculates,
        catches=captured.catches,
        trains=captured.trains,
        tally=tally,
        broken_by=(reason.cause, reason.location, reason.remedy)
        if reason and not isinstance(reason, NextItem)
        else None,
        has_ops=bool(captured.graph.nodes),
        stops_at_subclass=isinstance(reason, UsesSubclass),
        stops_for_numbers=isinstance(reason, PicksNumbers),
    )


class Site:
    """The start of the call, or a place where it goes on after a break."""

    def __init__(self, dynamic: bool | None, trusts_errors: bool) -> None:
        self.variants: tuple[Variant, ...] = ()
        self.history = DynamicValues(dynamic)
        self.trusts_errors = trusts_errors  # an op that fails on fakes is taken to fail in eager too
        self.is_faulty = False  # a compile has failed here, so no more are tried
        self.has_delayed = False
        self.has_retried = False
        self.loaded: set[str] = set()  # the keys of the stored variants that it has had

    def delay(self, call: Invocation) -> None:
        """Only notes a first call's sizes and numbers, so that one compile serves those that turn out to vary."""
        self.has_delayed = True
        names = positional_names(call.function, len(call.args))
        for name, value in [*zip(names, call.args), *call.kwargs.items()]:
            if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
                self.history.tensor_type(name, value, lambda key, example, method, dim: example)
            else:
                self.history.number_varies(name, value, is_argument=True)
        self.history.end_capture()

    def replace(self, old: Variant, *new: Variant) -> None:
        self.variants = tuple(each for variant in self.variants for each in (new if variant is old else [variant]))
