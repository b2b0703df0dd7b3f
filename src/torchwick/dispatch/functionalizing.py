"""The layer that removes writes: below it, every tensor keeps the value that it was made with.

Tensors that share memory share a `_Cell`, which holds the present contents as one tensor. A write replaces that tensor,
and any view that is read afterwards is taken again from it. A view's type says exactly which elements it covers, so
one op (`window`) takes every kind of view, one op (`overwrite`) writes through it, and no view needs an inverse.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy

from torchwick.dispatch import schema
from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.early_writes import written
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.inference import covers, decomposition_of
from torchwick.errors import Unsupported
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.sizes import known_at_most, known_equal
from torchwick.ir.symbolic import Symbolic, specialised
from torchwick.ir.symint import for_torch
from torchwick.ir.types import Shape, Size, TensorType
from torchwick.ops import primitives
from torchwick.ops.movement import copied_as
from torchwick.ops.scattering import AS_PUTS
from torchwick.ops.table import PRIMITIVES, Kind, aten, none_negative


@dataclass(eq=False)
class _Cell:
    original: FakeTensor
    contents: FakeTensor
    reinterpreted: bool = False  # some view of it is no plain window: another dtype, say
    is_shared: bool = False  # on some runs it is the same memory as another cell
    counts_writes: bool = False  # some write must show in autograd's version counter
    is_written_early: bool = False  # see `early_writes`


@dataclass
class _Alias:
    tensor: FakeTensor
    cell: _Cell
    value: FakeTensor  # the tensor's elements, as of when the cell held `taken_from`
    taken_from: FakeTensor
    through_data: bool = False


class Functionalizing:
    def __init__(self, below: Handler) -> None:
        self.below = below
        self._aliases: dict[int, _Alias] = {}

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if schema.behaviour(op).changes_metadata:
            op = schema.functional_twin(op)
            if op is None or not schema.behaviour(op).is_view or args[0].memory.belongs_to_caller:
                raise Unsupported("a change of metadata has no functional form")
        if op is aten.as_strided.default and (window := self._as_window(*args)):
            op = primitives.window
            args = window
        targets = schema.written_arguments(op, args, kwargs)
        if targets and (decomposition := decomposition_of(op)) and covers(op, args, kwargs):
            args, kwargs = map_leaves(Symbolic, for_torch, (args, kwargs))
            with Dispatcher(Route(self), takes_every_op=True):  # its writes come back here, one by one
                return decomposition(*args, **kwargs)
        present = map_leaves(FakeTensor, self._present, (args, kwargs))
        if targets:
            return self._handle_write(op, args, kwargs, present, targets)
        result = self.below.handle(op, *present)
        if positions := schema.behaviour(op).may_return:
            self._share([*(args[position] for position in positions), *leaves(FakeTensor, result)])
        if schema.behaviour(op).is_view:
            parent = self._alias(args[0])
            parent.cell.reinterpreted |= not covers(op, *present)
            hidden = parent.through_data or op is primitives.data
            for view in leaves(FakeTensor, result):
                self._aliases[id(view)] = _Alias(view, parent.cell, view, parent.cell.contents, hidden)
        return result

    def write_early(self, tensor: FakeTensor) -> None:
        self._alias(tensor).cell.is_written_early = True

    def result(self, tensor: FakeTensor) -> FakeTensor:
        """What to return for `tensor`. A view of the caller's memory must stay one, whatever was written to it."""
        cell = self._alias(tensor).cell
        if cell.original.memory.belongs_to_caller and cell.contents is not cell.original:
            return self._window(cell.original, tensor.tensor_type)
        return self._present(tensor)

    def changed(self) -> Iterator[tuple[FakeTensor, FakeTensor]]:
        """Each tensor of the caller's that was written to, and what it must end up holding."""
        for cell in dict.fromkeys(alias.cell for alias in self._aliases.values()):
            if cell.contents is cell.original:
                continue
            if cell.reinterpreted:
                raise Unsupported("memory is written while it is also seen as another dtype or layout")
            if cell.original.memory.belongs_to_caller and not cell.is_written_early:
                yield cell.original, cell.contents

    def write_back(self) -> None:
        """Ends the graph with the only writes that it keeps: one `copy_` into each input that changed."""
        for original, contents in list(self.changed()):
            target = (
                original
                if self._alias(original).cell.counts_writes
                else self.below.handle(primitives.data, (original,), {})
            )
            self.below.handle(aten.copy_.default, (target, contents), {})

    def _as_window(self, tensor: FakeTensor, shape: Shape, strides: Shape, offset: Size | None = None) -> Args | None:
        """`as_strided` counts from the start of the storage, which is known only for memory that the graph made."""
        cell = self._alias(tensor).cell
        whole = cell.original.tensor_type
        is_foreign = cell.original.memory.belongs_to_caller or cell.original.may_be_another or cell.is_shared
        if is_foreign or cell.reinterpreted or whole.offset or not whole.is_dense or len(shape) != len(strides):
            return None
        offset = tensor.tensor_type.offset if offset is None else offset
        if not none_negative(*shape, *strides, offset) or offset + whole.viewed(shape, strides).span > whole.span:
            return None
        return cell.original, shape, strides, offset

    def _share(self, tensors: list[FakeTensor]) -> None:
        for cell in (self._alias(tensor).cell for tensor in tensors):
            cell.is_shared = True
            if cell.original.memory.belongs_to_caller and cell.contents is not cell.original:
                raise Unsupported("a branch may return an argument that was written to")

    def _alias(self, tensor: FakeTensor) -> _Alias:
        if id(tensor) not in self._aliases:
            self._aliases[id(tensor)] = _Alias(tensor, _Cell(tensor, tensor), tensor, tensor)
        return self._aliases[id(tensor)]

    def _present(self, tensor: FakeTensor) -> FakeTensor:
        alias = self._alias(tensor)
        if alias.taken_from is not alias.cell.contents:
            if alias.cell.reinterpreted:
                raise Unsupported("memory is written while it is also seen as another dtype or layout")
            alias.value = self._window(alias.cell.contents, tensor.tensor_type)
            alias.taken_from = alias.cell.contents
        return alias.value

    def _window(self, whole: FakeTensor, type: TensorType) -> FakeTensor:
        if known_equal(whole.tensor_type, type):
            return whole
        window: FakeTensor = self.below.handle(primitives.window, (whole, type.shape, type.strides, type.offset), {})
        return window

    def _handle_write(self, op: Any, args: Args, kwargs: Kwargs, present: Any, targets: list[FakeTensor]) -> Any:
        if isinstance(op, schema.TypedOp):
            raise Unsupported("a branch or the body of a loop writes to a tensor from outside it")
        twin = schema.functional_twin(op) or schema.without_out(op)
        self._require_no_hazard(twin, targets, list(leaves(FakeTensor, (args, kwargs))))
        if op in AS_PUTS and self._alias(targets[0]).cell.is_written_early and covers(op, *present):
            self._put_early(targets[0], op, *present)
            return targets[0]
        if twin is not None and covers(op, *present):
            present[1].pop("out", None)
            source = present[0][1] if twin is aten.copy.default else self.below.handle(twin, *present)
            self._write(targets[0], source, is_fresh=twin is not aten.copy.default)
            return targets[0]
        if any(target.tensor_type.may_overlap for target in targets):
            raise Unsupported("a write goes to a tensor whose elements share memory")
        result, copies = self.below.handle(schema.on_copies(op), *present)
        for target, copy in zip(targets, copies):
            self._write(target, copy, is_fresh=True)
        return schema.with_written_results(op, args, kwargs, result)

    def _require_no_hazard(self, twin: Any, targets: list[FakeTensor], operands: list[FakeTensor]) -> None:
        """Eager's result, or its error, depends on its loop order when an op reads what it is writing."""
        in_step = twin in PRIMITIVES and PRIMITIVES[twin].kind is Kind.POINTWISE
        for target in targets:
            others = [operand for operand in operands if self._alias(operand).cell is self._alias(target).cell]
            types = [operand.tensor_type for operand in others]
            types.remove(target.tensor_type)
            if any(not (in_step and t == target.tensor_type) and _intersect(target.tensor_type, t) for t in types):
                raise Unsupported("an op writes to memory that it also reads")

    def _require_writable(self, target: FakeTensor) -> None:
        cell = self._alias(target).cell
        type = target.tensor_type
        whole = cell.original.tensor_type
        if whole.may_overlap or type.may_overlap or whole.offset or whole.conj or whole.neg:
            raise Unsupported("a write goes to a tensor whose elements share memory")
        if cell.reinterpreted:
            raise Unsupported("memory is written while it is also seen as another dtype or layout")
        if cell.is_shared:
            raise Unsupported("a write goes to a tensor that a branch or a loop may have passed on")

    def _write(self, target: FakeTensor, source: FakeTensor, is_fresh: bool) -> None:
        self._require_writable(target)
        alias = self._alias(target)
        cell = alias.cell
        type = target.tensor_type
        whole = cell.original.tensor_type
        cell.counts_writes |= not alias.through_data
        if cell.is_written_early:
            before = self.below.handle(aten.clone.default, (self._present(target),), {})
            source = self.below.handle(aten.expand.default, (source, type.shape), {})
            self._write_early(target, aten.copy_.default, (source,), None, before)
        elif whole.is_dense and known_equal(type.numel, whole.numel) and not type.offset:
            if not is_fresh or not known_equal(source.tensor_type, type):
                with Dispatcher(Route(self.below)):
                    source = copied_as(source, type)
            cell.contents = self._window(source, whole)
        else:
            source = self.below.handle(aten.expand.default, (source, type.shape), {})
            cell.contents = self.below.handle(
                primitives.overwrite, (cell.contents, source, type.strides, type.offset), {}
            )

    def _put_early(self, target: FakeTensor, op: Any, args: Args, kwargs: Kwargs) -> None:
        self._require_writable(target)
        args, kwargs = map_leaves(Symbolic, for_torch, (args, kwargs))
        with Dispatcher(Route(self.below), takes_every_op=True):
            put = AS_PUTS[op](*args, **kwargs)
            # The program may write to them later.
            indices = [index if index is None else index.clone() for index in put.indices]
            before = aten.index.Tensor(args[0], indices)  # which also checks them
        self._write_early(target, aten.index_put_.default, (indices, *put[1:]), indices, before)

    def _write_early(self, target: FakeTensor, op: Any, operands: Args, indices: Any, before: FakeTensor) -> None:
        alias = self._alias(target)
        type = target.tensor_type
        window = type.shape, type.strides, type.offset
        self.below.handle(op, (self.below.handle(primitives.window, (alias.cell.contents, *window), {}), *operands), {})
        change = alias.cell.contents, window, indices, before, not alias.through_data
        alias.cell.contents = self.below.handle(written, change, {})


def _intersect(first: TensorType, second: TensorType) -> bool:
    if any(known_at_most(a.offset + a.span, b.offset) for a, b in ((first, second), (second, first))):
        return False
    first, second = first.map_sizes(specialised), second.map_sizes(specialised)
    memory = numpy.empty(max(first.offset + first.span, second.offset + second.span), numpy.uint8)
    one, other = (numpy.lib.stride_tricks.as_strided(memory[t.offset :], t.shape, t.strides) for t in (first, second))
    return bool(numpy.shares_memory(one, other))
