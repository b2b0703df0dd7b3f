"""Fusion: the choice of which values get a buffer.

Nodes are visited last to first, so that all reads of a value are known when its turn comes. Then either its formula is
inlined at each read, or it gets a buffer and a kernel of its own. Both ways, the formula's loads are the next reads.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from torchwick.ir.graph import Node, Value, map_leaves
from torchwick.ir.index import ZERO, Point, Var, combine, locate, volume
from torchwick.ir.scalar import Scalar, load, working_dtype
from torchwick.ir.sizes import known_at_most, known_equal, typical
from torchwick.ir.types import Shape, Size, TensorType, dense_strides
from torchwick.ops import bits, primitives
from torchwick.ops.attention import AttentionVJP
from torchwick.ops.correlation import correlate, is_depthwise_with_channels_last
from torchwick.ops.flex_attention import attention_scores
from torchwick.ops.scattering import IndexPut
from torchwick.ops.table import PRIMITIVES, At, Kind, Operand, aten, replaced
from torchwick.ops.winograd import winograd
from torchwick.schedule.epilogues import CHANNELS_LAST, Epilogue, find_epilogues
from torchwick.schedule.kernels import (
    Attention,
    AttentionBackward,
    AttentionForward,
    Compaction,
    Kernel,
    Loops,
    Matmul,
    Quantize,
    ScanKernel,
    Scatter,
)
from torchwick.schedule.partition import Partition
from torchwick.schedule.views import Roots, point_in_root

_NEVER_INLINED = Kind.SCAN, Kind.COMPACTION, Kind.SCATTER, Kind.EFFECT
_MOST_READS = 3  # a norm's passes over its row
_MOST_INLINED = 48
_MOST_FOR_ONE_THREAD = 50_000  # elements
_INTERLEAVED_PARTS = 2, 3, 4
_LARGEST_PADDED_COPY = 2_000_000  # bytes
_SMALL_WINDOW = 9  # taps
_MOST_INLINED_PARTS = 3  # of a concatenation, each of which is evaluated, masked, at every point

# Stands for the flag that is true while every check has held.
STATUS = Value(TensorType.dense(torch.bool, ()))


@dataclass(eq=False)
class KernelPlan:
    """A kernel in the making. Its loads still name values, and `inlined` has the formulas of those without a buffer."""

    kernel: Kernel = field(init=False)
    inlined: dict[Scalar, Scalar] = field(default_factory=dict)
    writes_input: bool = False  # it writes to the caller's memory
    epilogue: Epilogue | None = None
    product: Scalar | None = None  # the element of the epilogue's matmul
    rows: frozenset[Var] | None = None  # the outer loops, once a reduction that only they determine is inlined
    enclosing: dict[Var, frozenset[Var]] = field(default_factory=dict)  # the loops around a reduction's body
    variable_count: int = 0

    def new_var(self, extent: Size) -> Var:
        self.variable_count += 1
        return Var(f"i{self.variable_count}", extent)

    def span(self, shape: Shape) -> tuple[tuple[Var, ...], Point]:
        """Variables over a shape, and the point that they pick."""
        variables = {dim: self.new_var(size) for dim, size in enumerate(shape) if size != 1}
        point = tuple(variables[dim].index if dim in variables else ZERO for dim in range(len(shape)))
        return tuple(variables.values()), point


class Fusion:
    def __init__(self, partition: Partition, roots: Roots) -> None:
        self._roots = roots
        self._inputs = set(partition.inputs)
        self._buffered = set(partition.outputs)
        self._appends = {result: group for group in partition.appends for result in group.starts}
        self._epilogues = find_epilogues(partition, roots)
        self._reduced = _find_reduced(partition, roots)
        self._reads: dict[Value, dict[tuple[KernelPlan, Scalar], None]] = defaultdict(dict)
        self._copies: dict[Value, tuple[KernelPlan, KernelPlan]] = {}  # a copy, and the overwrite that follows it
        self._backwards: dict[KernelPlan, int] = {}
        self.homes: dict[Value, Value] = {}  # values that live in the buffer of a later one
        self.pinned: set[Value] = set()  # values that must lie in memory as their types say
        for node in reversed(partition.nodes):
            self._visit(node)
        self.plans = [plan for plan in reversed(self._backwards) if not self._is_needless_copy(plan)]

    def _visit(self, node: Node) -> None:
        if node.op is correlate:
            _, weight, *_, groups, _, last = node.args
            if is_depthwise_with_channels_last(weight.type.shape, groups, last):
                self.pinned.add(self._roots[weight])
                self._buffered |= self.pinned
        if node.op is primitives.choose:  # so that each side has kernels of its own
            self._buffered.update(self._roots[value] for value in node.inputs)
        if node.op is primitives.check:
            place = load(STATUS, (), torch.bool)
            self._add(KernelPlan(), Loops((), place, place & self._read(node.args[0], ())))
        elif node.op is aten.copy_.default:
            # Every new value is complete before the first one is written, so two inputs can swap their contents.
            self._buffered.add(self._roots[node.args[1]])
            self._copy(KernelPlan(writes_input=True), node.args[1], node.args[0])
        elif node.op is aten.index_put_.default:
            self._buffered.update(self._roots[value] for value in node.inputs[1:])
            self._scatter(KernelPlan(writes_input=True), node, node.args[0], IndexPut.element)
        elif PRIMITIVES[node.op].kind is Kind.ATTENTION:
            if any(map(self._is_needed, node.outputs)):
                self._add_attention(node)
        else:
            for value in filter(self._is_needed, node.outputs):
                self._place(node, value)

    def _is_needed(self, value: Value) -> bool:
        return bool(value.type.numel and (self._reads[value] or value in self._buffered))

    def _place(self, node: Node, value: Value) -> None:
        reads = list(self._reads[value])
        if value not in self._buffered and self._inlines(node, value, reads):
            for plan, read in reads:
                product = plan.product if plan.epilogue is not None and plan.epilogue.matmul is node else None
                plan.inlined[read] = self._element(plan, value, read.indices) if product is None else product
                self._note_reads(plan, plan.inlined[read])
            return
        self._share_buffer(value, reads)
        if value in self._epilogues:
            self._add_matmul(value, self._epilogues[value])
        elif node.op is primitives.overwrite:
            self._add_overwrite(node)
        elif PRIMITIVES[node.op].kind is Kind.SCATTER:
            self._add_scatter(node)
        elif PRIMITIVES[node.op].kind is Kind.QUANTIZE:
            self._add_quantize(node)
        elif PRIMITIVES[node.op].kind is Kind.COMPACTION:
            self._add_compaction(node)
        elif node.op is aten.cat.default:
            self._add_concatenation(node)
        else:
            self._add_plain(node, value)

    # The policy

    def _inlines(self, node: Node, value: Value, reads: list[tuple[KernelPlan, Scalar]]) -> bool:
        plan = reads[0][0]
        kind = PRIMITIVES[node.op].kind
        if plan.epilogue is not None and value in plan.epilogue.inner:
            return True
        if value in self._epilogues or value in self._copies or kind in _NEVER_INLINED:
            return False
        if any(_is_in_masked_scores(*read) for read in reads):
            return _is_elementwise(node) or (node.op is attention_scores and len(reads) == 1 and _is_own(*reads[0]))
        if not node.inputs or node.op in (aten.full_like.default, bits.unpack_bits):
            return True
        if len(reads) > _MOST_READS or any(len(reader.inlined) > _MOST_INLINED for reader, _ in reads):
            return False
        if _only_moves(node):
            return not any(_is_convolved(*read) for read in reads) or not _converts(node)
        if any(reader is not plan for reader, _ in reads) or isinstance(plan.kernel, Attention):
            return False
        if node.op is aten.constant_pad_nd.default and _is_cheaper_masked(value, *reads[0]):
            return True
        if node.op is aten.cat.default and len(node.inputs) > _MOST_INLINED_PARTS:
            return False
        if kind is Kind.POINTWISE and known_equal(value.type.numel, 1):
            return True
        if kind in (Kind.REDUCTION, Kind.MATMUL):
            point = reads[0][1].indices
            inside = all(index.is_within(size) for index, size in zip(point, value.type.shape))
            if len(reads) > 1 or not isinstance(plan.kernel, Loops) or not inside:
                return False
            if typical(volume(reads[0][1].vars)) > typical(value.type.numel):
                return False
            if not plan.kernel.variables and typical(node.inputs[0].type.numel) > _MOST_FOR_ONE_THREAD:
                return False
        return all(self._is_not_repeated(plan, value, read) for _, read in reads)

    def _is_not_repeated(self, plan: KernelPlan, value: Value, read: Scalar) -> bool:
        """Whether the plan's loops can be ordered so that they come to each element about once."""
        if typical(volume(read.vars)) > 2 * typical(value.type.numel):
            return False
        if any(not plan.enclosing[var] <= read.vars for var in read.vars if var in plan.enclosing):
            return False
        loops = frozenset(var for var in plan.kernel.variables if var.extent > 1)
        outer = read.vars & loops
        if plan.rows is None and outer and outer != loops and value in self._reduced and isinstance(plan.kernel, Loops):
            plan.rows = outer
        return outer in (loops, plan.rows)

    def _share_buffer(self, value: Value, reads: list[tuple[KernelPlan, Scalar]]) -> None:
        """Lets an overwrite work in place when nothing needs the old contents afterwards."""
        if value not in self._copies or value in self._buffered:
            return
        copy, write = self._copies[value]
        for reader, read in reads:
            is_safe = reader is write and isinstance(write.kernel, Loops) and _is_unwritten(read, write.kernel.place)
            if reader is not copy and not is_safe and self._backwards[reader] <= self._backwards[write]:
                return
        self.homes[value] = copy.kernel.place.detail[0]

    def _is_needless_copy(self, plan: KernelPlan) -> bool:
        source = plan.kernel.value.detail[0] if plan.kernel.value.op == "load" else None
        return source in self.homes and self._copies[source][0] is plan

    # Making kernels

    def _add(self, plan: KernelPlan, kernel: Kernel) -> KernelPlan:
        plan.kernel = kernel
        self._backwards[plan] = len(self._backwards)
        for name, expression in kernel.expressions().items():
            if name != "place" and name not in kernel.further_places():
                self._note_reads(plan, expression)
        for position in (data for index in kernel.place.indices for data in index.data()):
            self._note_reads(plan, position)
        return plan

    def _add_plain(self, node: Node, value: Value) -> None:
        plan = KernelPlan()
        kind = PRIMITIVES[node.op].kind
        if kind is Kind.SCAN:
            variables = tuple(map(plan.new_var, value.type.shape))
            point = tuple(var.index for var in variables)
        else:
            variables, point = plan.span(value.type.shape)
        place = self._read(value, point)
        element = self._element(plan, value, point)
        if kind is Kind.SCAN:
            dim = node.args[1] % len(variables)
            self._add(plan, ScanKernel((*replaced(variables, dim), variables[dim]), place, element))
        else:
            self._add(plan, Loops(variables, place, element))

    def _add_attention(self, node: Node) -> None:
        """One kernel makes all the results: the first always, and the others where they are needed."""
        plan = KernelPlan()
        (first, *others) = node.outputs
        for value in node.outputs:
            self._share_buffer(value, list(self._reads[value]))
        variables = tuple(map(plan.new_var, first.type.shape))
        point = tuple(var.index for var in variables)
        element = self._element(plan, first, point)
        fields = element._asdict()
        fields |= fields.pop("scoring")._asdict()
        for value, (name, at) in zip(others, fields.pop("results").items(), strict=True):
            fields[f"{name}_place"] = self._read(value, at) if self._is_needed(value) else None
        make = AttentionBackward if isinstance(element, AttentionVJP) else AttentionForward
        self._add(plan, make(variables, self._read(first, point), fields.pop("values"), **fields))

    def _add_matmul(self, value: Value, epilogue: Epilogue) -> None:
        plan = KernelPlan(epilogue=epilogue)
        result = epilogue.matmul.result
        if epilogue.matmul.op in CHANNELS_LAST:
            self.pinned.update(self._roots[operand] for operand in epilogue.matmul.inputs)
            self._buffered |= self.pinned
        batch, row, column, point = self._apply(PRIMITIVES[epilogue.matmul.op].tiling, plan, result, ())
        plan.product = self._element(plan, result, point)
        if not known_equal(value.type.shape, result.type.shape):
            position = combine(point, dense_strides(result.type.shape))
            point = locate(position, value.type.shape, dense_strides(value.type.shape))
        element = plan.product if value is result else self._element(plan, value, point)
        width = result.type.shape[-1] if epilogue.matmul.op is winograd else 0
        self._add(plan, Matmul((*batch, row, column), self._read(value, point), element, width))

    def _add_quantize(self, node: Node) -> None:
        plan = KernelPlan()
        variables, groups = plan.span(node.result.type.shape[:-1])
        point = (*groups, ZERO)
        member, value = self._element(plan, node.result, point)
        self._add(plan, Quantize((*variables, member), self._read(node.result, point), value, node.args[1]))

    def _add_compaction(self, node: Node) -> None:
        plan = KernelPlan()
        along = plan.new_var(node.args[0].type.shape[0])
        point = (along.index,)
        self._add(plan, Compaction((along,), self._read(node.result, point), self._element(plan, node.result, point)))

    def _add_overwrite(self, node: Node) -> None:
        base, source, strides, offset = node.args
        region = node.result.type.viewed(source.type.shape, strides, offset)
        self._start_from(base, node.result, self._copy(KernelPlan(), source, node.result, region))

    def _add_scatter(self, node: Node) -> None:
        write = self._scatter(KernelPlan(), node, node.result, PRIMITIVES[node.op].element)
        self._start_from(node.args[0], node.result, write)

    def _scatter(self, plan: KernelPlan, node: Node, target: Value, element: Any) -> KernelPlan:
        ordered, independent, point, value, combines = self._apply(element, plan, node.result, ())
        variables = *ordered, *independent
        return self._add(plan, Scatter(variables, self._read(target, point), value, len(ordered), combines))

    def _start_from(self, base: Value, result: Value, write: KernelPlan | None) -> None:
        copy = self._copy(KernelPlan(), base, result)
        root = self._roots[base]
        if write and copy and known_equal(base.type, root.type) and root not in self._inputs:
            self._copies.setdefault(root, (copy, write))

    def _add_concatenation(self, node: Node) -> None:
        whole = node.result.type
        dim = (node.args[1] if len(node.args) > 1 else 0) % whole.ndim
        start = 0
        parts = node.args[0]
        if len(parts) in _INTERLEAVED_PARTS and node.result in self._buffered and _interleaves(parts, whole, dim):
            self._add_interleaving(parts, node.result, dim)
            return
        if node.result in self._appends:
            first, *parts = parts
            self._copy_last_rows(first, node.result, dim, self._appends[node.result].copied)
            start = first.type.shape[dim]
        for part in parts:
            if part.type.numel:
                region = whole.viewed(part.type.shape, whole.strides, start * whole.strides[dim])
                self._copy(KernelPlan(), part, node.result, region)
                start += part.type.shape[dim]

    def _add_interleaving(self, parts: list[Value], result: Value, dim: int) -> None:
        plan = KernelPlan()
        self.pinned.add(result)
        variables, point = plan.span(replaced(result.type.shape, dim, 1))
        cells = tuple(self._read(part, point).to(result.type.dtype) for part in parts)
        self._add(plan, Loops(variables, self._read(result, point), Scalar("tuple", result.type.dtype, cells, None)))

    def _copy_last_rows(self, source: Value, target: Value, dim: int, count: Size) -> None:
        plan = KernelPlan()
        variables, point = plan.span(replaced(source.type.shape, dim, count))
        point = replaced(point, dim, point[dim] + (source.type.shape[dim] - count))
        self._add(plan, Loops(variables, self._read(target, point), self._read(source, point)))

    def _copy(
        self, plan: KernelPlan, source: Value, target: Value, region: TensorType | None = None
    ) -> KernelPlan | None:
        if not source.type.numel:
            return None
        variables, point = plan.span(source.type.shape)
        place = self._read(target, point, region)
        return self._add(plan, Loops(variables, place, self._read(source, point).to(place.dtype)))

    # Formulas and reads

    def _element(self, plan: KernelPlan, value: Value, point: Point) -> Any:
        assert value.node is not None
        return self._apply(PRIMITIVES[value.node.op].element, plan, value, point)

    def _apply(self, function: Any, plan: KernelPlan, value: Value, point: Point) -> Any:
        def operand(argument: Value) -> Operand:
            return Operand(argument.type, functools.partial(self._read, argument))

        assert value.node is not None
        args, kwargs = map_leaves(Value, operand, (value.node.args, value.node.kwargs))
        return function(At(value.type, point, plan.new_var, value.node.outputs.index(value)), *args, **kwargs)

    def _read(self, value: Value, point: Point, seen_as: TensorType | None = None) -> Scalar:
        """An input's layout is given, so it is read by address. Anything else is read by position, for now."""
        root = self._roots[value]
        view = seen_as or value.type
        if root in self._inputs:
            return load(root, (combine(point, view.strides, view.offset - root.type.offset),), view.dtype)
        return load(root, point_in_root(point, view, root.type), view.dtype)

    def _note_reads(self, plan: KernelPlan, expression: Scalar) -> None:
        for scalar in expression.walk():
            if scalar.op == "load":
                self._reads[scalar.detail[0]][plan, scalar] = None
            elif scalar.bound:
                around = frozenset(var for var in (*scalar.vars, *scalar.bound) if var.extent > 1)
                plan.enclosing.update(dict.fromkeys(scalar.bound, around))


def _is_unwritten(read: Scalar, place: Scalar) -> bool:
    """Whether a kernel that stores at `place` finds the old contents at `read`: it is that very element, or outside."""
    pairs = (*zip(read.indices, place.indices), *zip(place.indices, read.indices))
    return read.indices == place.indices or any(known_at_most(one.high + 1, other.low) for one, other in pairs)


def _is_cheaper_masked(padded: Value, reader: KernelPlan, read: Scalar) -> bool:
    """A padded copy that outgrows the cache takes as long as a small window does."""
    count = typical(padded.type.numel)
    is_large = count * padded.type.dtype.itemsize > _LARGEST_PADDED_COPY
    return is_large and isinstance(reader.kernel, Loops) and typical(volume(read.vars)) <= _SMALL_WINDOW * count


def _is_in_masked_scores(plan: KernelPlan, read: Scalar) -> bool:
    """Such a value is as large as the scores, which are never held whole."""
    kernel = plan.kernel
    return (
        isinstance(kernel, Attention) and kernel.is_seen is not None and {kernel.variables[2], kernel.key} <= read.vars
    )


def _is_own(plan: KernelPlan, read: Scalar) -> bool:
    """Whether it is the very score that the kernel has just made."""
    assert isinstance(plan.kernel, Attention)
    variables = (*plan.kernel.variables[:3], plan.kernel.key)
    return all(index is var.index or known_equal(var.extent, 1) for index, var in zip(read.indices, variables))


def _is_elementwise(node: Node) -> bool:
    return PRIMITIVES[node.op].kind in (Kind.POINTWISE, Kind.GATHER) and node.op is not aten.cat.default


def _interleaves(parts: list[Value], whole: TensorType, dim: int) -> bool:
    """Whether the parts of a concatenation take turns in memory, as coordinates do."""
    shape = replaced(whole.shape, dim, 1)
    return known_equal(whole.strides[dim], 1) and all(known_equal(part.type.shape, shape) for part in parts)


def _only_moves(node: Node) -> bool:
    return node.op in (aten.clone.default, aten.copy.default, aten._to_copy.default, aten.lift_fresh_copy.default)


def _converts(node: Node) -> bool:
    """Other than by widening, which packing does by itself."""
    source = node.inputs[-1].type.dtype
    return node.result.type.dtype not in (source, working_dtype(source))


def _is_convolved(plan: KernelPlan, read: Scalar) -> bool:
    """A convolution is fast only on operands that are in memory."""
    taps = () if plan.product is None else next(part for part in plan.product.walk() if part.op == "dot").bound
    return len(taps) > 1 and not read.vars.isdisjoint(taps)


def _find_reduced(partition: Partition, roots: Roots) -> set[Value]:
    """Reductions, and what is computed from them element by element."""
    reduced: set[Value] = set()
    for node in partition.nodes:
        kind = PRIMITIVES[node.op].kind if node.op in PRIMITIVES else Kind.EFFECT
        sources = [value for value in node.inputs if roots[value] in reduced]
        if kind is Kind.REDUCTION or (
            kind is Kind.POINTWISE and any(known_equal(value.type.numel, node.result.type.numel) for value in sources)
        ):
            reduced.update(node.outputs)
    return reduced
