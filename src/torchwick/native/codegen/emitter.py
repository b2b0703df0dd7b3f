"""Evaluates expressions inside loops.

An expression is emitted in the outermost loop that binds all its variables, and only once. That one rule is all the
code motion there is, and it is what runs a norm's reductions once per row. An expression is a vector exactly when one
of its variables belongs to a vectorised loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchwick.ir.index import ZERO, Atom, Computed, Index, Quotient, Var, volume
from torchwick.ir.scalar import TRUE, Scalar, identity, load
from torchwick.ir.sizes import is_multiple, known_at_most, known_equal
from torchwick.ir.types import Size
from torchwick.native.codegen import costs, spans
from torchwick.native.codegen.builder import Block, Builder, Integer, Loop, lane_list, uniform, vector
from torchwick.native.codegen.instructions import Instructions, literal, mangle, memory_type, register_type
from torchwick.native.schedule.memory import aligned
from torchwick.native.target import Target

_CONTEXT = ("i64 %thread", "i64 %threads", "i64 %progress_stride", "ptr %progress", "ptr %scratch")
_LONGEST_FLOAT32_SUM = 2048  # beyond this many terms per lane, rounding would grow visibly past eager's
_SHORT_LOOP = 32  # vectors, for which a second copy of the body is not worth compiling
_SHORT_BODY = 12  # a reduction this small waits on its accumulator, unless it has several


@dataclass(frozen=True)
class _Binding:
    value: Integer  # that of the first lane
    block: Block
    lanes: int = 0
    mask: str | None = None  # the lanes that are in range; None when all are
    count: Integer | None = None  # how many are


class Emitter:
    def __init__(self, slots: int, target: Target) -> None:
        names = [f"%p{slot}" for slot in range(slots)]
        self.builder = Builder([*_CONTEXT, *(f"ptr {name}" for name in names)])
        self.target = target
        self.scratch_bytes = 0
        self.stops: dict[Var, Integer] = {}  # reductions over these variables end early
        self._pointers: dict[Hashable, str] = dict(enumerate(names))
        self._bindings: dict[Var, _Binding] = {}

    # Loops and buffers

    def scratch(self, count: int, dtype: torch.dtype) -> str:
        """Memory of this thread's own. Use the result as a pointer, or as the source of a load."""
        with self.builder.inside(self.builder.entry):
            pointer = self.part_of("%scratch", self.scratch_bytes, torch.uint8)
        self.scratch_bytes += aligned(count * dtype.itemsize)
        return pointer

    def part_of(self, memory: str, offset: Integer, dtype: torch.dtype) -> str:
        pointer = self.builder.offset(memory_type(dtype), memory, offset)
        self._pointers[pointer] = pointer
        return pointer

    def bind(self, var: Var, value: Integer) -> None:
        self._bindings[var] = _Binding(value, self.builder.block)

    def name(self, value: Integer, name: str, extent: int) -> Index:
        """Lets indices refer to a register."""
        var = Var(name, extent)
        self.bind(var, value)
        return var.index

    @contextlib.contextmanager
    def loop(
        self,
        var: Var,
        start: Integer,
        stop: Integer,
        lanes: int = 0,
        carried: Sequence[tuple[str, str]] = (),
        is_whole: bool = False,
    ) -> Iterator[Loop]:
        """A vectorised loop must start at a multiple of `lanes`, and stop at one or at the variable's extent.

        `is_whole` promises that it stops at one.
        """
        outer, builder = self._bindings.get(var), self.builder
        with builder.loop(start, stop, lanes or 1, carried) as loop:
            mask = count = None
            if lanes and not is_whole and (not is_multiple(var.extent, lanes) or var in self.stops):
                count = builder.integer("min", builder.integer("sub", stop, loop.counter), lanes)
                left = builder.splat("i32", builder.emit(f"trunc i64 {count} to i32"), lanes)
                mask = builder.emit(f"icmp slt {lane_list(range(lanes))}, {left}")
            self._bindings[var] = _Binding(loop.counter, loop.block, lanes, mask, count)
            yield loop
        if outer is not None:
            self._bindings[var] = outer

    def pieces(self, var: Var, start: Integer, stop: Integer, lanes: int) -> list[tuple[Integer, Integer, bool]]:
        """Cuts a loop that may be long into its whole vectors, which need no mask, and the rest."""
        if not lanes or known_at_most(var.extent, _SHORT_LOOP * lanes) or is_multiple(var.extent, lanes):
            return [(start, stop, False)]
        cut = self.builder.integer("max", start, self.builder.integer("and", stop, -lanes))
        return [(start, cut, True), (cut, stop, False)]

    def lanes_for(self, var: Var, most: int) -> int:
        if type(var.extent) is not int:
            return most
        return min(most, 1 << (var.extent - 1).bit_length()) if var.extent > 1 else 0

    def _vector_var(self, variables: Iterable[Var]) -> Var | None:
        return next((var for var in variables if self._bindings[var].lanes), None)

    def _lanes(self, variables: Iterable[Var]) -> int:
        return max((self._bindings[var].lanes for var in variables), default=0)

    def _block(self, variables: Iterable[Var]) -> Block:
        blocks = (self._bindings[var].block for var in variables)
        return max(blocks, key=lambda block: block.depth, default=self.builder.entry)

    def _once(self, key: Any, variables: Iterable[Var], make: Callable[[], str]) -> str:
        block = self._block(variables)
        if key not in block.memo:
            with self.builder.inside(block):
                block.memo[key] = make()
        return block.memo[key]

    # Scalars

    def value(self, scalar: Scalar, lanes: int) -> str:
        if scalar.op == "const":
            return literal(scalar.detail, scalar.dtype, lanes)
        own_lanes = self._lanes(scalar.vars)
        name = self._once(scalar, scalar.vars, lambda: self._compute(scalar, own_lanes))
        if own_lanes == lanes:
            return name
        element = register_type(scalar.dtype)
        return self._once((scalar, lanes), scalar.vars, lambda: self.builder.splat(element, name, lanes))

    def _compute(self, scalar: Scalar, lanes: int) -> str:
        op, instructions = scalar.op, Instructions(self.builder, lanes)
        if op == "load":
            return instructions.loaded(self._load(scalar, lanes), scalar.dtype)
        if op == "stored":
            self.store(scalar.args[1], scalar.args[0])
            return self.value(scalar.args[0], lanes)
        if op == "number":
            return instructions.bitcast(self.builder.given(scalar.detail), torch.int64, scalar.dtype)
        if scalar.bound:
            return self._reduce(scalar, lanes)
        if op == "and" and lanes and self._is_range_test(scalar):
            return instructions.apply("le", torch.int32, "zeroinitializer", self._signs(scalar, lanes))
        if op in ("index", "nonneg"):
            dtype = _index_dtype(scalar.detail, lanes)
            number = self.index(scalar.detail, lanes, dtype)
            if op == "index":
                return instructions.cast(number, dtype, torch.int64)
            return instructions.apply("le", dtype, literal("0", dtype, lanes), number)
        operands, dtype = [self.value(arg, lanes) for arg in scalar.args], scalar.args[0].dtype
        if op == "where":
            return instructions.select(operands[0], scalar.dtype, *operands[1:])
        if op in ("cast", "bitcast"):
            return (instructions.cast if op == "cast" else instructions.bitcast)(operands[0], dtype, scalar.dtype)
        if op == "call":
            return instructions.library_call(scalar.detail, dtype, *operands)
        return instructions.apply(op, dtype, *operands)

    def _is_range_test(self, condition: Scalar) -> bool:
        is_conjunction = condition.op == "and" and condition.dtype == torch.bool
        return any(map(self._is_range_test, condition.args)) if is_conjunction else condition.op == "nonneg"

    def _signs(self, condition: Scalar, lanes: int) -> str:
        """Negative where the condition fails. Without mask registers, these combine much faster than booleans."""

        def make() -> str:
            if condition.op == "and":
                parts = [self._signs(part, lanes) for part in condition.args]
                return Instructions(self.builder, lanes).apply("or", torch.int32, *parts)
            if condition.op == "nonneg" and _index_dtype(condition.detail, lanes) == torch.int32:
                return self.index(condition.detail, lanes, torch.int32)
            return self.value(condition.to(torch.int32) - 1, lanes)

        return self._once(("signs", condition, lanes), condition.vars, make)

    # Indices

    def index(self, index: Index, lanes: int = 0, dtype: torch.dtype = torch.int64) -> str:
        """With no lanes, a vectorised variable counts as its first lane."""
        if not index.terms:
            return self._size(index.constant, lanes, dtype)
        return self._once((index, lanes, dtype), index.vars, lambda: self._sum(index, lanes, dtype))

    def _size(self, size: Size, lanes: int, dtype: torch.dtype) -> str:
        if type(size) is int:
            return uniform(register_type(dtype), size, lanes)

        def make() -> str:
            number = Instructions(self.builder, 0).cast(str(self.builder.size(size)), torch.int64, dtype)
            return self.builder.splat(register_type(dtype), number, lanes) if lanes else number

        return self._once((size, lanes, dtype), (), make)

    def _sum(self, index: Index, lanes: int, dtype: torch.dtype) -> str:
        if lanes and not self._lanes(index.vars):
            return self.builder.splat(register_type(dtype), self.index(index, 0, dtype), lanes)
        # The innermost term is added last, so that the sum of the others moves out of its loop.
        atom, factor = max(index.terms, key=lambda term: self._block(term[0].vars).depth)
        rest, instructions = index - atom.index * factor, Instructions(self.builder, lanes)
        if rest is not ZERO:
            parts = self.index(rest, lanes, dtype), self.index(atom.index * factor, lanes, dtype)
            return instructions.apply("add", dtype, *parts)
        if known_equal(factor, 1):
            return self._atom(atom, lanes, dtype)
        return instructions.apply("mul", dtype, self.index(atom.index, lanes, dtype), self._size(factor, lanes, dtype))

    def _atom(self, atom: Atom, lanes: int, dtype: torch.dtype) -> str:
        instructions = Instructions(self.builder, lanes)
        if isinstance(atom, Computed):
            return instructions.cast(self.value(atom.value, lanes), torch.int64, dtype)
        if isinstance(atom, Quotient):
            wide = _index_dtype(atom.dividend, lanes) if type(atom.divisor) is int else torch.int64
            return instructions.cast(self._floor_divide(atom, lanes, wide), wide, dtype)
        assert isinstance(atom, Var)
        if not lanes:
            return instructions.cast(str(self._bindings[atom].value), torch.int64, dtype)
        element = register_type(dtype)
        steps = f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>"
        return instructions.apply(
            "add", dtype, self.builder.splat(element, self.index(atom.index, 0, dtype), lanes), steps
        )

    def _floor_divide(self, quotient: Quotient, lanes: int, dtype: torch.dtype) -> str:
        instructions = Instructions(self.builder, lanes)
        dividend, divisor = self.index(quotient.dividend, lanes, dtype), self._size(quotient.divisor, lanes, dtype)
        if known_at_most(0, quotient.dividend.low):
            return instructions.apply("udiv", dtype, dividend, divisor)
        # For negative x, x // n is ~(~x // n).
        sign = instructions.apply("shr", dtype, dividend, literal(str(8 * dtype.itemsize - 1), dtype, lanes))
        magnitude = instructions.apply("udiv", dtype, instructions.apply("xor", dtype, dividend, sign), divisor)
        return instructions.apply("xor", dtype, magnitude, sign)

    # Memory

    def pointer(self, source: Hashable, address: Index, dtype: torch.dtype) -> str:
        if address is ZERO:
            return self._pointers[source]

        def make() -> str:
            innermost = self._block(address.vars)
            near = Index.of(term for term in address.terms if self._block(term[0].vars) is innermost)
            step = near if near.terms else address
            return self.builder.offset(
                memory_type(dtype), self.pointer(source, address - step, dtype), self.index(step)
            )

        return self._once((source, address, dtype), address.vars, make)

    def _locate(self, access: Scalar, along: Var) -> tuple[str, bool]:
        """A pointer to consecutive cells, or else a vector of pointers."""
        source, (address,) = access.detail
        if address.stride(along) == 1:
            return self.pointer(source, address, access.dtype), True
        lanes = self._bindings[along].lanes
        spread = Index.of(term for term in address.terms if along in term[0].vars)
        dtype = _index_dtype(spread, lanes)
        base, offsets = self.pointer(source, address - spread, access.dtype), self.index(spread, lanes, dtype)
        type = vector(register_type(dtype), lanes)
        return self.builder.emit(f"getelementptr {memory_type(access.dtype)}, ptr {base}, {type} {offsets}"), False

    def _mask(self, condition: Scalar, along: Var) -> str | None:
        binding = self._bindings[along]
        if condition is TRUE:
            return binding.mask
        own, in_range = self.value(condition, binding.lanes), binding.mask
        if in_range is None:
            return own
        join = Instructions(self.builder, binding.lanes).apply
        return self._once(("mask", condition), {along, *condition.vars}, lambda: join("and", torch.bool, own, in_range))

    def _load(self, read: Scalar, lanes: int) -> str:
        builder, element, along = self.builder, memory_type(read.dtype), self._vector_var(read.vars)
        if along is not None and read.args[0] is TRUE and read.indices[0].is_uniform(along, lanes):
            pointer = self.pointer(read.detail[0], read.indices[0], read.dtype)
            return builder.splat(element, builder.emit(f"load {element}, ptr {pointer}, align 1"), lanes)
        if along is None:
            pointer = self.pointer(read.detail[0], read.indices[0], read.dtype)
            if read.args[0] is not TRUE:
                pointer = builder.emit(f"select i1 {self.value(read.args[0], 0)}, ptr {pointer}, ptr %scratch")
            return builder.emit(f"load {element}, ptr {pointer}, align 1")
        address, type, mask = read.indices[0], vector(element, lanes), self._mask(read.args[0], along)
        if address.stride(along) != 1 and (offsets := spans.lane_offsets(address, along, lanes)):
            key, variables = ("cells", read.args[0], *offsets), {along, *read.args[0].vars}
            cells = self._once(key, variables, lambda: spans.cell_mask(builder, offsets, mask))
            return spans.load_span(builder, element, self.pointer(read.detail[0], address, read.dtype), offsets, cells)
        place, consecutive = self._locate(read, along)
        if consecutive and mask is None:
            return builder.emit(f"load {type}, ptr {place}, align 1")
        name, where, guard = _masked_access("load" if consecutive else "gather", element, lanes, place, mask)
        return builder.call(type, name, where, ("i32", 1), guard, (type, "zeroinitializer"))

    def reload(self, place: Scalar) -> str:
        """A load that stays in the innermost open loop, for memory that the loop writes to."""
        return self._compute(place, self._lanes(place.vars))

    def store(self, place: Scalar, value: Scalar) -> None:
        """Stores from within the innermost open loop."""
        self.store_register(place, self.value(value, self._lanes(place.vars)))

    def store_register(self, place: Scalar, value: str) -> None:
        builder, element, along = self.builder, memory_type(place.dtype), self._vector_var(place.vars)
        lanes = self._lanes(place.vars)
        type, value = vector(element, lanes), Instructions(builder, lanes).storable(value, place.dtype)
        if along is None:
            target, consecutive, mask = self.pointer(place.detail[0], place.indices[0], place.dtype), True, None
        else:
            (target, consecutive), mask = self._locate(place, along), self._bindings[along].mask
        plain = f"store {type} {value}, ptr {target}, align 1"
        if consecutive and mask is None:
            builder.do(plain)
        elif along and consecutive and (count := self._bindings[along].count) and not self.target.has_mask_registers:
            with builder.when(builder.compare("eq", count, lanes)):
                builder.do(plain)
            with builder.when(builder.compare("ne", count, lanes)):
                spans.store_first(builder, element, lanes, value, target, count)
        else:
            name, where, guard = _masked_access("store" if consecutive else "scatter", element, lanes, target, mask)
            builder.call("void", name, (type, value), where, ("i32", 1), guard)

    # Reductions

    def _reduce(self, scalar: Scalar, lanes: int) -> str:
        """Inside a vectorised loop each lane has its own total. Elsewhere the reduction vectorises itself."""
        kind, order, width = scalar.detail[0], costs.by_locality(scalar.bound, scalar.args), lanes
        if not lanes:
            native = self.target.lanes()
            along = min(reversed(order), key=lambda var: costs.evaluation_cost(scalar.args, 1, var, native))
            order = [*(var for var in order if var is not along), along]
            is_short = sum(1 for _ in costs.shallow(scalar.args)) <= _SHORT_BODY
            is_long = type(along.extent) is int and along.extent >= 8 * native
            unrolling = 4 if is_long else 1 if type(along.extent) is int else 2
            width = self.lanes_for(along, native * (unrolling if is_short else 1))
        chain = volume(order) // (1 if lanes else width or 1)
        long_sum = kind == "add" and scalar.dtype == torch.float32 and not known_at_most(chain, _LONGEST_FLOAT32_SUM)
        dtype = torch.float64 if long_sum else scalar.dtype
        instructions = Instructions(self.builder, width)

        def fold(remaining: list[Var], total: str) -> str:
            if not remaining:
                terms = [self.value(arg.to(dtype), width) for arg in scalar.args]
                if len(terms) == 2 and dtype.is_floating_point:
                    return instructions.apply("fma", dtype, *terms, total)
                return instructions.apply(
                    kind, dtype, total, instructions.apply("mul", dtype, *terms) if terms[1:] else terms[0]
                )
            var, own_width = remaining[0], 0 if lanes or remaining[1:] else width
            for start, stop, is_whole in self.pieces(var, 0, self.stops.get(var, var.extent), own_width):
                with self.loop(var, start, stop, own_width, [(instructions.type(dtype), total)], is_whole) as loop:
                    updated, mask = fold(remaining[1:], loop.carried[0]), self._bindings[var].mask
                    loop.carried[0] = instructions.select(mask, dtype, updated, loop.carried[0]) if mask else updated
                total = loop.carried[0]
            return total

        total = fold(order, self.value(identity(kind, dtype), width))
        if width != lanes:
            total = instructions.fold_lanes(kind, dtype, total)
        return Instructions(self.builder, lanes).cast(total, dtype, scalar.dtype)


def cell(source: Hashable, address: Index, dtype: torch.dtype) -> Scalar:
    return load(source, (address,), dtype)


def _index_dtype(index: Index, lanes: int) -> torch.dtype:
    """Vectors of 32-bit indices take half the registers, and can be divided without leaving them."""
    fits = lanes and known_at_most(1 - 2**30, index.low) and known_at_most(index.high, 2**30 - 1)
    return torch.int32 if fits else torch.int64


def _masked_access(
    kind: str, element: str, lanes: int, place: str, mask: str | None
) -> tuple[str, tuple[str, str], tuple[str, str]]:
    """The intrinsic's name, and its address and mask arguments."""
    pointers = 0 if kind in ("load", "store") else lanes
    name = f"llvm.masked.{kind}.{mangle(element, lanes)}.{mangle('p0', pointers)}"
    return name, (vector("ptr", pointers), place), (vector("i1", lanes), mask or uniform("i1", 1, lanes))
