"""Evaluates scalar expressions inside the loops of a kernel.

An expression is emitted in the outermost loop that binds all its variables, and only once. That one rule is all the
code motion there is, and it is what runs a norm's reductions once per row. An expression is a vector exactly when one
of its variables belongs to a vectorised loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchwick.host.target import Target
from torchwick.ir.index import ZERO, Atom, Computed, Index, Quotient, Var, volume
from torchwick.ir.scalar import TRUE, Scalar, identity, load, working_dtype
from torchwick.ir.sizes import is_multiple, known_at_most, known_equal
from torchwick.ir.types import Size
from torchwick.kernels import arithmetic, costs, spans
from torchwick.kernels.ir.builder import Builder, negated
from torchwick.kernels.ir.statements import Compound, Team
from torchwick.kernels.ir.values import BYTES, INT, Integer, Range, Type, Value, pointer
from torchwick.schedule.memory import aligned

_LONGEST_FLOAT32_SUM = 2048  # beyond this many terms per lane, rounding would grow visibly past eager's
_SHORT_BODY = 12  # a reduction this small waits on its accumulator, unless it has several


class _Binding(NamedTuple):
    value: Integer  # that of the first lane
    block: Compound
    lanes: int = 0
    mask: Value | None = None  # the lanes that are in range; None when all are
    in_range: Integer | None = None  # how many are


class Term(NamedTuple):
    """What a pass of a reduction's loops brings to one of its totals."""

    total: int
    factors: tuple[Scalar, ...]  # two for a `dot`, and else one


class Emitter:
    """Builds one kernel. It takes its team, this thread's scratch memory, and a pointer for each slot."""

    def __init__(self, name: str, slots: int, target: Target, is_parallel: bool) -> None:
        self.builder = k = Builder(name)
        self.target = target
        self.is_parallel = is_parallel
        thread, threads = k.parameters("thread", "threads")
        self.team = Team(thread, threads, k.parameter("counters", pointer(torch.int64)), k.parameter("counter_stride"))
        self._scratch = k.parameter("scratch", BYTES)
        self._buffers = [k.parameter(f"p{slot}", BYTES) for slot in range(slots)]
        self.scratch_bytes = 0
        self.short_loop = 32  # vectors, for which a second copy of the body is not worth compiling
        self._bindings: dict[Var, _Binding] = {}

    # Loops and buffers

    def scratch(self, count: Size, dtype: torch.dtype) -> Value:
        """Memory of this thread's own. Use the result as a pointer, or as the source of a `cell`."""
        with self.builder.inside(self.builder.entry):
            start = self._scratch + self.scratch_bytes
        self.scratch_bytes += aligned(count * dtype.itemsize)
        return start.pointing_to(arithmetic.memory_dtype(dtype))

    def bind(self, var: Var, value: Integer) -> None:
        self._bindings[var] = _Binding(value, self.builder.block)

    def bind_flat(self, variables: Sequence[Var], position: Integer) -> None:
        """Binds nested loops' variables from one counter."""
        for var in reversed(variables[1:]):
            extent = self.builder.size(var.extent)
            self.bind(var, position % extent)
            position //= extent
        if variables:
            self.bind(variables[0], position)

    def index_of(self, value: Integer, extent: Size) -> Index:
        """Lets indices refer to a value, which lies below `extent`."""
        var = Var(f"at{len(self._bindings)}", extent)
        self.bind(var, value)
        return var.index

    def tasks(self, count: Integer, worth_stealing: Integer = 1) -> contextlib.AbstractContextManager[Value]:
        if self.is_parallel:
            return self.builder.parallel_loop(self.team, count, worth_stealing)
        return self.builder.loop(0, count, name="task")

    @contextlib.contextmanager
    def loop(
        self, var: Var, within: Range, lanes: int = 0, carry: list[Value] | None = None, is_whole: bool = False
    ) -> Iterator[Value]:
        """A vectorised loop must start at a multiple of `lanes`, and stop at one or at the variable's extent.

        `is_whole` promises that it stops at one.
        """
        k = self.builder
        outer = self._bindings.get(var)
        with k.loop(*within, lanes or 1, carry=carry, name=var.text) as counter:
            self._bindings[var] = _Binding(counter, k.block, lanes)
            if lanes and not is_whole and not is_multiple(var.extent, lanes):
                is_one_pass = type(within[0]) is type(within[1]) is int and 0 < within[1] - within[0] < lanes
                count = within[1] - within[0] if is_one_pass else (within[1] - counter).apply("min", lanes)
                self._bindings[var] = _Binding(counter, k.block, lanes, k.first_lanes(count, lanes), count)
            yield counter
        if outer is not None:
            self._bindings[var] = outer

    def peeled(self, var: Var, within: Range, lanes: int) -> list[tuple[Range, bool]]:
        """Cuts a loop that may be long into its whole vectors, which need no mask, and the rest."""
        if not lanes or known_at_most(var.extent, self.short_loop * lanes) or is_multiple(var.extent, lanes):
            return [(within, False)]
        start, stop = within
        cut = self.builder.max(start, self.builder.size(stop) & -lanes)
        return [((start, cut), True), ((cut, stop), False)]

    def _vector_var(self, variables: Iterable[Var]) -> Var | None:
        return next((var for var in variables if self._bindings[var].lanes), None)

    def _lanes(self, variables: Iterable[Var]) -> int:
        return max((self._bindings[var].lanes for var in variables), default=0)

    def _block(self, variables: Iterable[Var]) -> Compound:
        blocks = (self._bindings[var].block for var in variables)
        return max(blocks, key=lambda block: block.depth, default=self.builder.entry)

    def _once(self, key: Any, variables: Iterable[Var], make: Callable[[], Value]) -> Value:
        block = self._block(variables)
        if key not in block.memo:
            with self.builder.inside(block):
                block.memo[key] = make()
        return block.memo[key]  # type: ignore[no-any-return]

    # Scalars

    def value(self, scalar: Scalar, lanes: int) -> Value:
        if scalar.op == "const":
            number = float(scalar.detail) if scalar.dtype.is_floating_point else int(scalar.detail)
            return self.builder.constant(number, Type(working_dtype(scalar.dtype), lanes))
        own_lanes = self._lanes(scalar.vars)
        value = self._once(scalar, scalar.vars, lambda: self._compute(scalar, own_lanes))
        return value if own_lanes == lanes else self._once((scalar, lanes), scalar.vars, lambda: value.splat(lanes))

    def define(self, scalar: Scalar, value: Value) -> None:
        """Gives an expression of the innermost open loop a value that was worked out in another way."""
        self.builder.block.memo[scalar] = value

    def _compute(self, scalar: Scalar, lanes: int) -> Value:
        k = self.builder
        op = scalar.op
        if op == "load":
            return arithmetic.from_memory(self._load(scalar, lanes), scalar.dtype)
        if op == "stored":
            self.store(scalar.args[1], scalar.args[0])
            return self.value(scalar.args[0], lanes)
        if op == "number":
            return arithmetic.reinterpreted(k.given(scalar.detail), scalar.dtype)
        if scalar.bound:
            return self.reduce_together(scalar, [Term(0, scalar.args)], scalar.bound, lanes)[0]
        if op == "and" and lanes and self._is_range_test(scalar):
            return self._signs(scalar, lanes) >= 0
        if op in ("index", "nonneg"):
            number = self.index(scalar.detail, lanes, _index_dtype(scalar.detail, lanes))
            return number.to(torch.int64) if op == "index" else number >= 0
        if op == "cast" and scalar.args[0].op == "index" and scalar.dtype.is_floating_point:
            index = scalar.args[0].detail  # AVX2 converts 64-bit integers one at a time
            return arithmetic.cast(k, self.index(index, lanes, _index_dtype(index, lanes)), scalar.dtype)
        operands = [self.value(arg, lanes) for arg in scalar.args]
        if op in ("where", "choose"):
            return k.select(*operands)  # type: ignore[no-any-return]
        if op == "cast":
            return arithmetic.cast(k, operands[0], scalar.dtype)
        if op == "bitcast":
            return arithmetic.reinterpreted(operands[0], scalar.dtype)
        if op == "library":
            return arithmetic.or_library(k, scalar.detail, *operands)
        return arithmetic.apply(k, op, *operands)

    def _is_range_test(self, condition: Scalar) -> bool:
        is_conjunction = condition.op == "and" and condition.dtype == torch.bool
        return any(map(self._is_range_test, condition.args)) if is_conjunction else condition.op == "nonneg"

    def _signs(self, condition: Scalar, lanes: int) -> Value:
        """Negative where the condition fails. Without mask registers, these combine much faster than booleans."""

        def make() -> Value:
            if condition.op == "and":
                return self._signs(condition.args[0], lanes) | self._signs(condition.args[1], lanes)
            if condition.op == "nonneg" and _index_dtype(condition.detail, lanes) == torch.int32:
                return self.index(condition.detail, lanes, torch.int32)
            return self.value(condition.to(torch.int32) - 1, lanes)

        return self._once(("signs", condition, lanes), condition.vars, make)

    # Indices

    def index(self, index: Index, lanes: int = 0, dtype: torch.dtype = torch.int64) -> Value:
        """With no lanes, a vectorised variable counts as its first lane."""
        if not index.terms:
            return self._size(index.constant, lanes, dtype)
        return self._once((index, lanes, dtype), index.vars, lambda: self._sum(index, lanes, dtype))

    def _size(self, size: Size, lanes: int, dtype: torch.dtype) -> Value:
        if type(size) is int:
            return self.builder.constant(size, Type(dtype, lanes))
        return self._once((size, lanes, dtype), (), lambda: self.builder.operand(size, INT).to(dtype).splat(lanes))

    def _sum(self, index: Index, lanes: int, dtype: torch.dtype) -> Value:
        if lanes and not self._lanes(index.vars):
            return self.index(index, 0, dtype).splat(lanes)
        # The innermost term is added last, so that the sum of the others moves out of its loop.
        atom, factor = max(index.terms, key=lambda term: self._block(term[0].vars).depth)
        rest = index - atom.index * factor
        if rest is not ZERO:
            return self.index(rest, lanes, dtype) + self.index(atom.index * factor, lanes, dtype)
        if known_equal(factor, 1):
            return self._atom(atom, lanes, dtype)
        return self.index(atom.index, lanes, dtype) * self._size(factor, lanes, dtype)

    def _atom(self, atom: Atom, lanes: int, dtype: torch.dtype) -> Value:
        if isinstance(atom, Computed):
            return self.value(atom.value, lanes).to(dtype)
        if isinstance(atom, Quotient):
            wide = _index_dtype(atom.dividend, lanes) if type(atom.divisor) is int else torch.int64
            return self._floor_divide(atom, lanes, wide).to(dtype)
        assert isinstance(atom, Var)
        if not lanes:
            return self.builder.operand(self._bindings[atom].value, INT).to(dtype)
        return self.index(atom.index, 0, dtype).splat(lanes) + range(lanes)

    def _floor_divide(self, quotient: Quotient, lanes: int, dtype: torch.dtype) -> Value:
        dividend = self.index(quotient.dividend, lanes, dtype)
        divisor = self._size(quotient.divisor, lanes, dtype)
        if known_at_most(0, quotient.dividend.low):
            return dividend // divisor
        sign = dividend >> (8 * dtype.itemsize - 1)
        return ((dividend ^ sign) // divisor) ^ sign  # for negative x, x // n is ~(~x // n)

    # Memory

    def pointer(self, source: Hashable, address: Index, dtype: torch.dtype) -> Value:
        if address is ZERO:
            base = source if isinstance(source, Value) else self._buffers[source]  # type: ignore[call-overload]
            return base.pointing_to(arithmetic.memory_dtype(dtype))

        def make() -> Value:
            innermost = self._block(address.vars)
            near = Index.of(term for term in address.terms if self._block(term[0].vars) is innermost)
            step = near if near.terms else address
            return self.pointer(source, address - step, dtype) + self.index(step)

        return self._once((source, address, dtype), address.vars, make)

    def address_of(self, access: Scalar) -> Value:
        """Of a cell, or of a vector's first."""
        return self.pointer(access.detail[0], access.indices[0], access.dtype)

    def _base_and_offsets(self, access: Scalar, along: Var) -> tuple[Value, Value]:
        """For lanes whose cells are not consecutive."""
        source, (address,) = access.detail
        lanes = self._bindings[along].lanes
        spread = Index.of(term for term in address.terms if along in term[0].vars)
        base = self.pointer(source, address - spread, access.dtype)
        return base, self.index(spread, lanes, _index_dtype(spread, lanes))

    def _mask(self, condition: Scalar, along: Var) -> Value | None:
        binding = self._bindings[along]
        if condition is TRUE:
            return binding.mask
        own = self.value(condition, binding.lanes)
        if binding.mask is None:
            return own
        return self._once(("mask", condition), {along, *condition.vars}, lambda: own & binding.mask)

    def _load(self, read: Scalar, lanes: int) -> Value:
        k = self.builder
        (condition,) = read.args
        (address,) = read.indices
        along = self._vector_var(read.vars)
        if along is None:
            place = self.address_of(read)
            if condition is not TRUE:
                place = k.select(self.value(condition, 0), place, self._scratch.pointing_to(place.type.dtype))
            return place.load()
        if condition is TRUE and address.is_uniform(along, lanes):
            return self.address_of(read).load().splat(lanes)
        mask = self._mask(condition, along)
        if address.stride(along) == 1:
            return spans.load_masked(k, self.target, self.address_of(read), lanes, mask)
        if offsets := spans.lane_offsets(address, along, lanes):
            key = "cells", condition, *offsets
            cells = self._once(key, {along, *condition.vars}, lambda: spans.cell_mask(k, offsets, mask))
            return spans.load_span(k, self.target, self.address_of(read), offsets, cells)
        base, spread = self._base_and_offsets(read, along)
        return base.gather(spread, mask)

    def reload(self, place: Scalar) -> Value:
        """A load that stays in the innermost open loop, for memory that the loop writes to."""
        return self._compute(place, self._lanes(place.vars))

    def store(self, place: Scalar, value: Scalar | Value) -> None:
        """Stores from within the innermost open loop."""
        k = self.builder
        if isinstance(value, Scalar) and value.op == "tuple":
            self._store_neighbours(place, value.args)
            return
        lanes = self._lanes(place.vars)
        stored = self._for_memory(value, place.dtype, lanes)
        if (along := self._vector_var(place.vars)) is None:
            self.address_of(place).store(stored)
            return
        binding = self._bindings[along]
        stride = place.indices[0].stride(along)
        has_span = type(stride) is int and stride > 1 and self.target.has_mask_registers
        if has_span and (offsets := spans.lane_offsets(place.indices[0], along, lanes)):
            spans.store_span(self.address_of(place), offsets, stored, spans.cell_mask(k, offsets, binding.mask, True))
        elif stride != 1:
            base, spread = self._base_and_offsets(place, along)
            base.scatter(spread, stored, binding.mask)
        elif binding.in_range is None or self.target.has_mask_registers:
            self.address_of(place).store(stored, binding.mask)
        else:
            target = self.address_of(place)
            with k.when(k.equal(binding.in_range, lanes)):
                target.store(stored)
            with k.when(negated(k.equal(binding.in_range, lanes))):
                spans.store_first(k, target, stored, binding.in_range)

    def _store_neighbours(self, place: Scalar, values: Sequence[Scalar]) -> None:
        source, (address,) = place.detail
        along = self._vector_var(place.vars)
        if along is None or not known_equal(address.stride(along), len(values)):
            for offset, value in enumerate(values):
                self.store(cell(source, address + offset, place.dtype), value)
            return
        binding = self._bindings[along]
        vector = spans.interleaved([self._for_memory(value, place.dtype, binding.lanes) for value in values])
        count = binding.in_range
        mask = None if count is None else self.builder.first_lanes(count * len(values), vector.type.lanes)
        self.address_of(place).store(vector, mask)

    def _for_memory(self, value: Scalar | Value, dtype: torch.dtype, lanes: int) -> Value:
        """LLVM does not see that rounding to bfloat16 again changes nothing."""
        if isinstance(value, Value):
            return arithmetic.to_memory(self.builder, value, dtype)
        if value.dtype == dtype == torch.bfloat16 and _is_rounded(value):
            return arithmetic.upper_half(self.value(value, lanes))
        return arithmetic.to_memory(self.builder, self.value(value, lanes), dtype)

    # Reductions

    def reduce_together(
        self, model: Scalar, terms: Sequence[Term], variables: Sequence[Var], lanes: int
    ) -> list[Value]:
        """Several totals of the kind and dtype of `model`, in one nest of loops.

        Inside a vectorised loop each lane has its own. Elsewhere the reduction vectorises itself.
        """
        k = self.builder
        kind = model.detail[0]
        count = 1 + max(term.total for term in terms)
        order = costs.by_locality(variables, terms[0].factors)
        order, width = (order, lanes) if lanes else self._vectorised(terms[0].factors, order, is_alone=count == 1)
        chain = volume(model.bound) // (1 if lanes else width or 1)
        long_sum = kind == "add" and model.dtype == torch.float32 and not known_at_most(chain, _LONGEST_FLOAT32_SUM)
        dtype = torch.float64 if long_sum else model.dtype

        def fold(remaining: list[Var], firsts: list[Value]) -> list[Value]:
            totals = firsts.copy()
            if not remaining:
                for at, factors in terms:
                    totals[at] = _accumulated(k, kind, totals[at], *(self.value(x.to(dtype), width) for x in factors))
                return totals
            var, *inner = remaining
            own_width = 0 if lanes or inner else width
            for within, is_whole in self.peeled(var, (0, var.extent), own_width):
                with self.loop(var, within, own_width, totals, is_whole):
                    mask = self._bindings[var].mask
                    pairs = zip(fold(inner, totals), totals)
                    totals[:] = [new if mask is None else k.select(mask, new, old) for new, old in pairs]
            return totals

        results = fold(order, [self.value(identity(kind, dtype), width)] * count)
        if width != lanes:
            results = [arithmetic.fold_lanes(k, kind, result) for result in results]
        return [result.to(model.dtype) for result in results] if long_sum else results

    def _vectorised(self, factors: Sequence[Scalar], order: list[Var], is_alone: bool) -> tuple[list[Var], int]:
        """The order with the cheapest loop to vectorise innermost, and its lanes."""
        native = self.target.lanes()
        along = min(reversed(order), key=lambda var: costs.evaluation_cost(factors, 1, var, native))
        is_short = sum(1 for _ in costs.shallow(factors)) <= _SHORT_BODY
        is_long = type(along.extent) is int and along.extent >= 8 * native
        unrolling = 4 if is_long else 1 if type(along.extent) is int else 2
        while is_long and -along.extent % (native * unrolling) > along.extent // 4:  # or too many lanes would be idle
            unrolling //= 2
        widest = 4 * native
        if unrolling == 4 and along.extent <= self.short_loop * widest and along.extent % widest == widest // 2:
            unrolling = 2  # which needs no mask
        width = lanes_for(along, native * (unrolling if is_short and is_alone else 1))
        return [*(var for var in order if var is not along), along], width


def _is_rounded(value: Scalar) -> bool:
    return all(map(_is_rounded, value.args[1:])) if value.op == "where" else value.op in ("cast", "load")


def _accumulated(k: Builder, kind: str, total: Value, term: Value, factor: Value | None = None) -> Value:
    if factor is None:
        return arithmetic.apply(k, kind, total, term)
    if total.type.dtype.is_floating_point:
        return term.apply("fma", factor, total)
    return arithmetic.apply(k, kind, total, arithmetic.apply(k, "mul", term, factor))


def cell(source: Hashable, address: Index, dtype: torch.dtype) -> Scalar:
    """An expression for memory that a kernel has a pointer to."""
    return load(source, (address,), dtype)


def lanes_for(var: Var, most: int) -> int:
    if type(var.extent) is not int:
        return most
    return min(most, 1 << (var.extent - 1).bit_length()) if var.extent > 1 else 0


def _index_dtype(index: Index, lanes: int) -> torch.dtype:
    """Vectors of 32-bit indices take half the registers, and can be divided without leaving them."""
    fits = lanes and known_at_most(1 - 2**30, index.low) and known_at_most(index.high, 2**30 - 1)
    return torch.int32 if fits else torch.int64
