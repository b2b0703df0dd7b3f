"""`warm_up`: compiles for calls that have not been made."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from torchwick.errors import Error, GraphBreak, GuardFailed, Location, Unsupported, describe
from torchwick.frontend.breaks.starts import Invocation
from torchwick.frontend.guards.predicates import Holds
from torchwick.frontend.guards.sources import Symbol
from torchwick.frontend.outcomes import Raises
from torchwick.host import background
from torchwick.host.pysource import positional_names
from torchwick.ir.graph import Graph
from torchwick.ir.symbolic import FUNCTIONS, Symbolic, substituted
from torchwick.passes.assumptions import solve_equalities
from torchwick.runtime import declared_sizes
from torchwick.runtime.declared_sizes import Group, Sizes
from torchwick.runtime.function import Compiler
from torchwick.runtime.program import Program
from torchwick.runtime.variants import Variant

_LONGEST_SWEEP = 4096  # sizes of one dimension that are each tried
_MOST_CANDIDATES = 50_000
_MOST_REFUSALS = 16


def warm_up(compiled: Callable[..., Any], /, *args: Any, dynamic: Any = False, **kwargs: Any) -> None:
    """Compiles for a call like `compiled(*args, **kwargs)`, without making it, and under any stance.

    Args:
        compiled: a result of `compile`.
        dynamic: the dimensions that vary, as for `export`. No call with sizes in their ranges then has to compile.

    Raises:
        GraphBreak: if the call has a break, since what follows that can be compiled only by running up to it.
        GuardFailed: if each size of a range needs a variant, and that is more than `recompile_limit` allows.
    """
    compiler = getattr(compiled, "torchwick_compiler", None)
    if not isinstance(compiler, Compiler) or isinstance(compiled, Program):
        raise TypeError(f"warm_up() takes a result of torchwick.compile, and this {type(compiled).__name__} is not one")
    calls = _Calls(compiler.target, args, kwargs, dynamic)
    if not compiler.settings.disabled:
        background.wait()
        _Sweep(compiler, calls).run()


class _Calls:
    """The example, at any sizes."""

    def __init__(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], dynamic: Any) -> None:
        self._example = Invocation(tuple(args), kwargs, target)
        named = dict(zip(positional_names(target, len(args)), args)) | kwargs
        self._tensors = list({id(x): x for x in pytree.tree_leaves(named) if isinstance(x, torch.Tensor)}.values())
        places = {id(tensor): place for place, tensor in enumerate(self._tensors)}
        inputs = {
            name: [places[id(x)] for x in pytree.tree_leaves(arg) if id(x) in places] for name, arg in named.items()
        }
        self._groups = declared_sizes.declared(dynamic, inputs, self._tensors)
        self.given: Sizes = {group: group.example for dims in self._groups for group in dims.values()}

    def shapes(self, sizes: Sizes) -> list[list[int]]:
        pairs = zip(self._tensors, self._groups)
        return [[sizes[dims[dim]] if dim in dims else size for dim, size in enumerate(x.shape)] for x, dims in pairs]

    def at(self, sizes: Sizes) -> tuple[Invocation, dict[int, dict[int, Group]]]:
        """Also gives the dimensions that vary, by the id of their tensor."""
        resized = {
            id(x): x if list(x.shape) == shape else declared_sizes.resized(x, shape)
            for x, shape in zip(self._tensors, self.shapes(sizes))
        }
        call = self._example
        if sizes != self.given:
            args, kwargs = pytree.tree_map(lambda leaf: resized.get(id(leaf), leaf), (call.args, call.kwargs))
            call = Invocation(args, kwargs, call.function)
        return call, {id(x): dims for x, dims in zip(resized.values(), self._groups) if dims}


class _Coverage(NamedTuple):
    """The sizes that one variant serves."""

    fixed: Sizes
    symbols: dict[Group, Symbolic]
    conditions: list[tuple[Symbolic, Any]]  # each with its code

    def first_broken(self, sizes: Sizes) -> Any:
        """None if it serves them."""
        scope = FUNCTIONS.copy()
        for group, size in sizes.items():
            if size != self.fixed[group] if group in self.fixed else size < 2:
                return group, size if size < 2 else None
            if group in self.symbols and scope.setdefault(self.symbols[group].text, size) != size:
                return group
        return next((condition.text for condition, code in self.conditions if not eval(code, scope)), None)


def _coverage_of(variant: Variant, call: Invocation, varying: dict[int, dict[int, Group]], sizes: Sizes) -> _Coverage:
    program = variant.check.program
    scope = program.interpreted(call.args, call.kwargs, True)
    symbols = variant.symbols_for(scope, varying)
    others = {step.symbol: scope[step.code] for step in program.steps if isinstance(step, Symbol)}
    others = {symbol: value for symbol, value in others.items() if symbol not in set(symbols.values())}
    conditions = (substituted(step.condition, others) for step in program.steps if isinstance(step, Holds))
    coded = [(each, compile(each.text, "<torchwick guard>", "eval")) for each in conditions if type(each) is Symbolic]
    return _Coverage({group: size for group, size in sizes.items() if group not in symbols}, symbols, coded)


class _Sweep:
    def __init__(self, compiler: Compiler, calls: _Calls) -> None:
        self._compiler = compiler
        self._calls = calls
        self._covered: list[_Coverage] = []
        self._needed: list[Sizes] = []  # those that have had a variant made for them

    def run(self) -> None:
        given = self._calls.given
        small = [group for group in given if given[group] < 2 and group.allows(2)]
        # A size of 1 gets no symbol, so it would not show which dimensions must agree.
        for widened in (small, [group for group in small if group.is_named or group.dim == 0]):
            if widened and not self._covered:
                self._compile(given | dict.fromkeys(widened, 2))
        if self._is_unserved(given) and (reason := self._compile(given)):
            raise self._error(GraphBreak, reason.cause, reason.location, reason.remedy)
        refused: list[Any] = []
        while len(refused) < _MOST_REFUSALS and (sizes := next(self._unserved(refused), None)):
            if self._compile(sizes):
                refused.append(self._covered[0].first_broken(sizes))

    def _compile(self, sizes: Sizes) -> Unsupported | None:
        """Gives the reason if the program raises for such a call."""
        call, varying = self._calls.at(sizes)
        variant = self._compiler.variant_ahead(call, varying)
        if isinstance(variant, Raises):
            return variant.reason
        if variant is None:
            cause = "its compile has failed, or it has reached its `recompile_limit`"
            raise self._error(Error, cause, None, "Narrow the ranges, or raise that limit.")
        if variant.tally and variant.tally.compile_backward:
            variant.tally.compile_backward()
        if reason := variant.reason:
            raise self._error(GraphBreak, reason.cause, reason.location, reason.remedy)
        if variant.broken_by:
            raise self._error(GraphBreak, *variant.broken_by)
        self._covered.append(_coverage_of(variant, call, varying, sizes))
        self._needed.append(sizes)
        return None

    def _error(self, kind: type[Error], cause: str, location: Location | None, remedy: str) -> Error:
        compiler = self._compiler
        return kind(describe(f"`{compiler.name}` cannot be warmed up: {cause}", location or compiler.location, remedy))

    def _is_unserved(self, sizes: Sizes) -> bool:
        return all(coverage.first_broken(sizes) is not None for coverage in self._covered)

    def _unserved(self, refused: list[Any]) -> Iterator[Sizes]:
        candidates = itertools.islice(self._candidates(), _MOST_CANDIDATES)
        for sizes in (each for each in candidates if all(group.allows(size) for group, size in each.items())):
            is_wanted = self._is_unserved(sizes) and self._covered[0].first_broken(sizes) not in refused
            if is_wanted and sum(map(math.prod, self._calls.shapes(sizes))) <= declared_sizes.LARGEST_PROBE:
                yield sizes

    def _candidates(self) -> Iterator[Sizes]:
        """From each call that needed a variant, every size of each dimension. Those that are tied move together."""
        first = self._covered[0]
        solved = solve_equalities(Graph(outer_symbols=list(first.symbols.values())))
        free = {group: symbol for group, symbol in first.symbols.items() if symbol not in solved}
        conditions = [condition for coverage in self._covered for condition, _ in coverage.conditions]
        edges = sorted({edge for condition in conditions for edge in declared_sizes.edges_of(condition)})
        fixed = [group for group, symbol in first.symbols.items() if type(solved.get(symbol)) is int and group.is_named]
        for group in fixed:
            if group.most is None or group.most - group.least >= self._compiler.settings.recompile_limit:
                cause = f"dimension {group.dim} of `{group.argument}` needs a variant for each size"
                remedy = "Narrow its range, or replace len(), int() and loops over it with tensor ops or scan."
                raise self._error(GuardFailed, cause, None, remedy)
        for start, group in itertools.product(self._needed, [*free, *fixed]):
            most = group.least + _LONGEST_SWEEP if group.most is None else group.most
            for size in (*range(group.least, min(most, group.least + _LONGEST_SWEEP) + 1), *edges, most):
                sizes = start | {group: size}
                numbers = {symbol: sizes[each] for each, symbol in free.items()}
                tied = {each: solved[symbol] for each, symbol in first.symbols.items() if symbol in solved}
                yield sizes | {each: substituted(to, numbers) for each, to in tied.items() if type(to) is not int}
