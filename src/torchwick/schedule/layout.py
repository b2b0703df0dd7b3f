"""Chooses each intermediate's memory layout, first to last, to suit the kernel that writes it.

A matmul leaves its result with the dimension that its vectors run along innermost. For a linear layer that is the
tokens, so a transformer's activations stay transposed from its first layer to its last, and nothing is moved between.
"""

from __future__ import annotations

import dataclasses
import math

import torch

from torchwick.host.target import CACHE_LINE, Target
from torchwick.ir.graph import Value
from torchwick.ir.index import ZERO, Index, Point, Var, combine, volume
from torchwick.ir.scalar import Scalar, load
from torchwick.ir.sizes import known_equal, typical
from torchwick.ir.symbolic import example_of
from torchwick.ir.types import Shape, Size, TensorType, dense_strides
from torchwick.ops.table import replaced
from torchwick.schedule.binding import rewrite
from torchwick.schedule.fusion import STATUS
from torchwick.schedule.gemm import COPYING_PANEL_COLUMNS, Gemv, Indirect, method_for, unwidened
from torchwick.schedule.kernels import Attention, Kernel, Matmul, Quantize
from torchwick.schedule.partition import Partition

# Rows that are a multiple of this many bytes apart crowd into a few cache sets.
_CROWDED_STRIDE = 512
_LEAST_PADDED_LINES = 3
# Rough costs per element, in the time of one vector multiply-add.
_COPY_COST = 0.4
_TRANSPOSE_COST = 1.0
_PACK_A_COST = 1.5
_FETCH_COST = 2.5
_TRANSPOSED_EPILOGUE_COST = 2.5
_STRIDED_BROADCAST_COST = 4.0
_LANE_SUM_COST = 4.0
_GATHER_COST = 6.0


class Layouts:
    def __init__(
        self, partition: Partition, homes: dict[Value, Value], pinned: set[Value], kernels: list[Kernel], target: Target
    ) -> None:
        self._inputs = set(partition.inputs)
        self._homes = homes
        self._target = target
        fixed = STATUS, *partition.outputs, *map(self._home, pinned - self._inputs)
        self.strides: dict[Value, Shape] = {value: value.type.strides for value in fixed}
        for dim, results, capacity, _ in partition.appends:
            self.strides |= {value: dense_strides(replaced(value.type.shape, dim, capacity)) for value in results}
        for kernel in kernels:
            if isinstance(kernel, Quantize):
                self._keep_groups_together(kernel)
        self._wishes = {
            read.detail[0]: _dims_with(kernel.variables[2], read.indices)
            for kernel in kernels
            if isinstance(kernel, Attention) and kernel.bias is not None
            for read in kernel.bias.walk()
            if read.op == "load"
        }

    def _keep_groups_together(self, kernel: Quantize) -> None:
        member = kernel.variables[-1]
        channels = {member, *kernel.place.indices[-2].vars}
        for read in kernel.value.walk():
            if read.op == "load" and member in read.vars and (value := self._home(read.detail[0])) not in self._inputs:
                inner = [dim for dim, index in enumerate(read.indices) if index.vars & channels]
                self.strides.setdefault(value, _with_innermost(value.type, inner))

    def address(self, kernel: Kernel) -> Kernel:
        """Settles the layout of the kernel's result, and turns every position in it into an address."""
        for further in (self._home(place.detail[0]) for place in kernel.further_places().values()):
            self.strides.setdefault(further, _with_innermost(further.type, [0, 2]))  # attention's: the tokens
        value, point = kernel.place.detail
        value = self._home(value)
        free = value not in self.strides and value not in self._inputs
        addressed = rewrite(kernel, self._to_address)
        model = addressed
        if isinstance(addressed, Matmul) and not (addressed.is_packed or addressed.winograd_width):
            # A convolution leaves its pixels innermost whichever way it runs, since that suits all that reads it.
            pixels = addressed.variables[-1] if len(addressed.product.bound) > 1 else None

            def cost(option: Matmul) -> float:
                column = option.variables[-1]
                return self._cost(option, pixels in (None, column) if free else _is_contiguous(option.place, column))

            addressed = min(addressed, addressed.transposed(), key=cost)
            model = model if pixels else addressed
        if free:
            self.strides[value] = self._choose(model, value, point)
            addressed = dataclasses.replace(addressed, place=self._to_address(kernel.place))
        return addressed

    def _home(self, value: Value) -> Value:
        while value in self._homes:
            value = self._homes[value]
        return value

    def _to_address(self, scalar: Scalar) -> Scalar:
        if scalar.op == "load" and (value := self._home(scalar.detail[0])) in self.strides:
            return load(value, (combine(scalar.indices, self.strides[value]),), scalar.dtype, scalar.args[0])
        return scalar

    def _cost(self, kernel: Matmul, is_straight: bool) -> float:
        method = method_for(kernel)
        K = typical(volume(kernel.product.bound)) / self._k_group(kernel)
        if isinstance(method, Indirect) and len(method.k) > 1:
            return self._convolution_cost(method, K, is_straight)
        m, n = kernel.variables[-2:]
        a, b = kernel.factors()
        k = max(reversed(kernel.product.bound), key=lambda var: typical(var.extent))
        M, N = map(typical, (m.extent, n.extent))
        lanes = self._target.lanes(b.dtype.itemsize)
        if isinstance(method, Gemv):
            return float(M * N * (math.ceil(K / lanes) + _LANE_SUM_COST))
        cost: float = M * math.ceil(N / lanes) * K
        cost += N * K * (_COPY_COST if _is_contiguous(b, n) else _TRANSPOSE_COST)
        if not _is_contiguous(a, k) and len(kernel.product.bound) == 1:
            copies = math.ceil(N / method.panel_columns) * _PACK_A_COST if isinstance(method, Indirect) else _COPY_COST
            cost += M * K * max(copies, _STRIDED_BROADCAST_COST if _reads(a) & self._inputs else 0)
        if unwidened(a).op != "load":  # it is then computed again for each panel
            cost += M * K * math.ceil(N / COPYING_PANEL_COLUMNS) * _TRANSPOSE_COST
        beside = [read for read in kernel.value.walk({kernel.product}) if read.op == "load" and {m, n} <= read.vars]
        cost += M * N * _GATHER_COST * sum(not _is_contiguous(read, n) for read in beside)
        return float(cost + (0 if is_straight else M * N * _TRANSPOSE_COST))

    def _k_group(self, kernel: Matmul) -> int:
        is_narrow = all(unwidened(factor).dtype == torch.bfloat16 for factor in kernel.factors())
        return 2 if is_narrow and self._target.multiplies_bfloat16 else 1

    def _convolution_cost(self, method: Indirect, K: float, is_straight: bool) -> float:
        M, N = (typical(volume(side)) for side in (method.m, method.n))
        cost: float = M * math.ceil(N / self._target.lanes(method.dtype.itemsize)) * K
        is_run = method.b.across.stride(method.n[-1]) == 1
        cost += N * K * (_COPY_COST if is_run else _TRANSPOSE_COST)
        if method.b.source in self._inputs:  # packing waits for memory, while a broadcast operand is fetched ahead
            cost += min(N * K, typical(method.b.source.type.numel)) * _FETCH_COST
        if method.is_a_strided:
            cost += M * K * math.ceil(N / method.panel_columns) * _PACK_A_COST
        return cost + (0 if is_straight else M * N * _TRANSPOSED_EPILOGUE_COST)

    def _choose(self, kernel: Kernel, value: Value, point: Point) -> Shape:
        type = value.type
        if isinstance(kernel, Matmul):
            return _with_innermost(type, _dims_with(kernel.variables[-1], point))
        if isinstance(kernel, Attention):
            return _with_innermost(type, [0, 2])
        if source := _dominant_read(kernel):
            return _following(type, [_step(source, index) for index in point])
        return _with_innermost(type, self._wishes[value]) if value in self._wishes else _following(type, type.strides)


def _reads(expression: Scalar) -> set[Value]:
    return {scalar.detail[0] for scalar in expression.walk() if scalar.op == "load"}


def _is_contiguous(expression: Scalar, var: Var) -> bool:
    return all(scalar.indices[0].stride(var) in (0, 1) for scalar in expression.walk() if scalar.op == "load")


def _dims_with(var: Var, point: Point) -> list[int]:
    return [dim for dim, index in enumerate(point) if var in index.vars]


def _dominant_read(kernel: Kernel) -> Index | None:
    """The address of the largest read that moves with every loop."""
    reads = [scalar for scalar in kernel.value.walk() if scalar.op == "load" and not scalar.indices[0].data()]
    full = [read for read in reads if read.vars.issuperset(var for var in kernel.variables if var.extent > 1)]
    return max(full, key=lambda read: typical(volume(read.vars))).indices[0] if full else None


def _step(address: Index, index: Index) -> int:
    """How far `address` moves in the first step along one dimension."""
    origin = dict.fromkeys(address.vars, ZERO)
    moved = origin | dict.fromkeys(index.vars, ZERO + 1)
    step = address.substitute(moved).constant - address.substitute(origin).constant
    return -step if example_of(step) < 0 else step


def _padding(type: TensorType) -> int:
    return CACHE_LINE // type.dtype.itemsize


def _padded(type: TensorType, step: Size) -> Size:
    """A long row takes whole cache lines, so that no vector straddles two and no two threads write to one."""
    line = _padding(type)
    period = _CROWDED_STRIDE // type.dtype.itemsize
    if isinstance(step, int) and step >= _LEAST_PADDED_LINES * line:
        step += -step % line
    # This is one formula, so that a symbolic size decides when it is known.
    return step + line * ((step - 1) % period // (period - 1))


def _with_innermost(type: TensorType, inner: list[int]) -> Shape:
    strides = [0] * type.ndim
    step = 1
    for dims in (inner, [dim for dim in range(type.ndim) if dim not in inner]):
        step = _padded(type, step)
        for dim in reversed(dims):
            strides[dim] = step
            step *= type.shape[dim]
    return tuple(strides)


def _following(type: TensorType, model: list[int] | Shape) -> Shape:
    """Strides in the order of the model's, and with its padding. A dimension that it says nothing of goes outermost."""
    strides = [0] * type.ndim
    step = 1
    for dim in sorted(range(type.ndim), key=lambda dim: (typical(model[dim]) or math.inf, -dim)):
        if known_equal(model[dim], _padded(type, step)) and type.shape[dim] > 1:
            step = model[dim]
        strides[dim] = step
        step *= type.shape[dim]
    return tuple(strides)
