"""Keeps numbers and sizes that come from data inside the graph.

Each becomes a symbol, which needs an example. So the graph so far is run once, on the call's own tensors. Whatever the
capture then assumes about the symbol is checked in the middle of the graph, which fails without effect if it is wrong.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from torchwick.dispatch import collectives
from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.inference import call_of
from torchwick.dispatch.randomness import RandomState
from torchwick.dispatch.replay import replay_subgraph
from torchwick.dispatch.schema import TypedOp, behaviour, is_custom
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import NeedsData
from torchwick.frontend.objects.heap import Heap
from torchwick.host import torch_private
from torchwick.ir.graph import Value, leaves, map_leaves
from torchwick.ir.symbolic import Scope, Symbolic, example_of
from torchwick.ir.types import TensorType
from torchwick.ops.masking import shape_around_count
from torchwick.ops.table import aten

_MOST_RUNS = 16  # of the graph


class DataDependentHints:
    def __init__(self, below: Handler, tracing: Tracing, heap: Heap, allowed: bool) -> None:
        self.below = below
        self._tracing = tracing
        self._heap = heap
        self._allowed = allowed
        self.count = 0
        self._runs = 0
        self._sizing_ops: set[Any] = set()  # the custom ops that have to run, as nothing else tells their sizes

    @property
    def can_spare_a_run(self) -> bool:
        """For a size from data that the program has not asked for, and which must not cost it a break."""
        is_possible = self._allowed and not (self._has_effects or collectives.are_in(self._tracing.graph))
        return is_possible and self._runs < _MOST_RUNS // 4

    @property
    def _has_effects(self) -> bool:
        ops = (node.op for node in self._tracing.graph.all_nodes())
        return any(is_custom(op) and op not in self._sizing_ops for op in ops)

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            return self.below.handle(op, args, kwargs)
        except NeedsData:
            self._sizing_ops.add(op)
            if not self._allowed or self._has_effects or behaviour(op).writes:
                raise
            given = self._as_given(args[0]) if op is aten._local_scalar_dense.default else None
            if given is None and self._runs == _MOST_RUNS:
                raise
        self.count += 1
        if given is None:
            self._runs += 1
            example = self.example(op, args, kwargs)
        else:
            with torch_private.modes_set_aside():
                example = given.item()
        scope = self._tracing.scope
        gives_number = op is aten._local_scalar_dense.default or isinstance(op, TypedOp)
        if gives_number and type(example) in (bool, int, float) and math.isfinite(example):
            return scope.symbol(example)
        if not any(True for _ in leaves(torch.Tensor, example)):
            raise NeedsData(op)
        if (shape := shape_around_count(call_of(op, args, kwargs))) is not None:
            return FakeTensor.of_type(_with_count(TensorType.of(example), shape, scope))
        return map_leaves(
            torch.Tensor, lambda real: FakeTensor.of_type(TensorType.of(real).with_symbols(scope)), example
        )

    def _as_given(self, tensor: FakeTensor) -> torch.Tensor | None:
        """The real tensor, for an input that the graph has not written to. Dynamo passes each dynamic float so."""
        graph = self._tracing.graph
        reals = {value: tracked.value for value, tracked in zip(graph.inputs, self._heap.inputs)}
        real = reals.get(self._tracing.value_of(tensor))
        written = (reals[value].untyped_storage() for value in written_inputs(graph))
        if real is None or real.untyped_storage() in written:
            return None
        return real  # type: ignore[no-any-return]

    def example(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if collectives.are_in(self._tracing.graph):
            raise NeedsData(op)
        operands = map_leaves(torch.Tensor, self._tracing.value_of, (args, kwargs))
        graph = dataclasses.replace(self._tracing.graph, outputs=list(leaves(Value, operands)))
        written = [graph.inputs.index(value) for value in written_inputs(graph)]
        arguments = [
            map_leaves(Value, lambda value: value.type, (node.args, node.kwargs)) for node in graph.all_nodes()
        ]
        state = RandomState.used_by([arguments, args])
        try:
            with (
                torch_private.modes_set_aside(),
                torch_private.above_autograd(),
                torch_private.autocast_disabled(),
                torch.no_grad(),
            ):
                reals = _safe_to_write([tracked.value for tracked in self._heap.inputs], written)
                found = dict(zip(graph.outputs, replay_subgraph(graph)(*reals, *map(example_of, graph.outer_symbols))))
                args, kwargs = map_leaves(Symbolic, example_of, map_leaves(Value, found.__getitem__, operands))
                return op(*args, **kwargs)
        finally:
            state.restore()


def _with_count(example: TensorType, shape: tuple[Any, ...], scope: Scope) -> TensorType:
    """Only the size that is None gets a symbol."""
    count = example.shape[next(dim for dim, size in enumerate(shape) if size is None)]
    count = count if count < 2 else scope.symbol(count, low=2)
    shape = tuple(count if size is None else size for size in shape)
    return example._replace(shape=shape, strides=example.dense_strides_for(shape))


def _safe_to_write(tensors: list[torch.Tensor], written: list[int]) -> list[torch.Tensor]:
    """Copies whole storages, so that tensors which share one still do."""
    copies = {tensors[position].untyped_storage(): tensors[position].untyped_storage().clone() for position in written}

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        copy = copies.get(tensor.untyped_storage())
        layout: Any = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.detach() if copy is None else tensor.new_empty(0).set_(copy, *layout)

    return list(map(moved, tensors))
