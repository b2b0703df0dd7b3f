"""One capture of a whole call through the front end, turned into a graph that needs none of the model's objects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from torchwick.dispatch.dispatcher import Args, Kwargs
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.subgraphs import Staged
from torchwick.errors import GuardFailed, Unsupported
from torchwick.frontend.capture import Captured, GivenUp, capture
from torchwick.frontend.interpreter import Interpreter, Plan
from torchwick.frontend.peeking import Peeking
from torchwick.frontend.resuming import Call
from torchwick.frontend.values import is_atom
from torchwick.frontend.varying import History
from torchwick.ir import graph as ir
from torchwick.ir.symbolic import Scope, Symbolic, example_of
from torchwick.ir.types import TensorType, dense_strides
from torchwick.ops import own
from torchwick.ops.table import aten
from torchwick.runtime.exporting import composites  # noqa: F401 (its handlers)
from torchwick.runtime.exporting.effects import require_no_effects
from torchwick.runtime.graph import Graph, subgraph_runner
from torchwick.runtime.patterns import Blank, Fixed, Results, Signature, pattern_of, tips

Keys = Sequence[dict[int, Hashable]]  # for each input, its varying dimensions; those with one key share a symbol


@dataclass
class Whole:
    graph: Graph
    frozen: list[int]  # the constants and inputs that a custom backward was not captured for
    symbols: dict[Any, Any]
    modules: list[torch.nn.Module]  # those that the call used


class _Declared(History):
    """Only what was declared varies."""

    def __init__(self, inputs: Sequence[torch.Tensor], keys: Keys, gradients: bool | None) -> None:
        super().__init__(dynamic=False)
        self._keys, self._gradients = dict(zip(map(id, inputs), keys)), gradients
        self.symbols: dict[Any, Any] = {}

    def takes_gradients(self, tensor: torch.Tensor) -> bool:
        if not self._gradients:
            return tensor.requires_grad and self._gradients is None
        is_trainable = id(tensor) in self._keys or isinstance(tensor, torch.nn.Parameter)
        return tensor.requires_grad or (is_trainable and tensor.is_floating_point())

    def tensor_type(self, label: str, tensor: torch.Tensor, symbol: Any) -> TensorType | None:
        type, keys = TensorType.of(tensor), self._keys.get(id(tensor), {})
        symbols = {dim: symbol(key, type.shape[dim], f"size({dim})") for dim, key in keys.items()}
        self.symbols.update({keys[dim]: size for dim, size in symbols.items()})
        shape = tuple(symbols.get(dim, size) for dim, size in enumerate(type.shape))
        order = None if type.is_contiguous else type.order
        return type._replace(shape=shape, strides=dense_strides(shape, order)) if keys else None


class _AnyResultSize:
    """Lets a size that only a run can tell be 0 or 1 too.

    A replay runs the real ops and checks each result's size, so what a shape rule assumes about one needs no guard.
    What Python assumes about it still gets one.
    """

    def __init__(self, below: Peeking, scope: Scope) -> None:
        self.below, self._scope, self._sizes = below, scope, set[Symbolic]()

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        peeks, outer, self._scope.unchecked = self.below.count, self._scope.unchecked, self._sizes
        try:
            result = self.below.handle(op, args, kwargs)
            return result if self.below.count == peeks else ir.map_leaves(FakeTensor, self._of_any_size, result)
        finally:
            self._scope.unchecked = outer

    def _of_any_size(self, fake: FakeTensor) -> FakeTensor:
        example = fake.tensor_type.map_sizes(example_of)
        shape = tuple(self._scope.symbol(size, low=0) for size in example.shape)
        order = None if example.is_contiguous else example.order
        return FakeTensor.of_type(example._replace(shape=shape, strides=dense_strides(shape, order)))


class _ExportedCall(Call):
    def interpret(self, vm: Interpreter) -> Any:
        vm.tracing.below = _AnyResultSize(vm.peeking, vm.tracing.scope)
        return super().interpret(vm)


def _invoke(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *inputs: torch.Tensor) -> Any:
    """The front end adopts the `inputs` before the model's own tensors, and whether or not they are used."""
    return model(*args, **kwargs)


def capture_whole(model: Any, signature: Signature, by_position: int, inputs: list[torch.Tensor], keys: Keys) -> Whole:
    """Raises `Unsupported`. The `inputs` are dense, and belong to no one else."""
    given = signature.join(inputs)[1]
    args = tuple(given.pop(name) for name in signature.positional[:by_position])
    call = _ExportedCall((model, args, given, *inputs), {}, _invoke)

    def attempt(gradients: bool | None) -> Captured | GivenUp:
        return capture(call, Plan(_Declared(inputs, keys, gradients), is_exported=True), may_break=False)

    # A replay runs under autograd, so the capture needs gradients only where Python asks about them, and for the
    # backward of a custom function, which it gets for as many tensors as it can.
    outcome = first = attempt(None)
    if isinstance(first, GivenUp) and isinstance(outcome := attempt(False), GivenUp):
        raise first.reason
    assert isinstance(outcome, Captured)
    if outcome.vm.has_custom_functions and isinstance(fuller := attempt(True), Captured):
        outcome = fuller
    return _made_whole(outcome, call, signature)


def _made_whole(captured: Captured, call: Call, signature: Signature) -> Whole:
    vm, graph, count = captured.vm, captured.graph, signature.count
    require_no_effects(vm, call.args[1:3])
    olders = dict(zip(graph.inputs, vm.heap.inputs))
    for value, label in zip(graph.inputs, signature.labels()):
        value.name = label
    fetched = captured.make_check()(call.args, call.kwargs)
    if fetched is None:
        raise Unsupported("what it reads changed while it was being captured", "")
    graph.constants |= {value: older.value for value, older in list(olders.items())[count:]}
    graph.inputs, graph.outer_symbols = graph.inputs[:count], []
    outputs = _Outputs(graph, {id(older.value): value for value, older in olders.items()})
    results, replaced = outputs.found_by(lambda pending: captured.finish(pending, fetched[1]), signature, call.args)
    for path, tip in tips(results.pattern, "result"):
        if isinstance(tip, Fixed) and not (
            is_atom(tip.value) or vm.heap.older(tip.value) or isinstance(tip.value, Enum)
        ):
            cause = f"`{path}` is a {type(tip.value).__name__}, which is no tuple, list, dict or plain object"
            raise Unsupported(cause, "Return plain containers.")
    _tidy(graph)
    frozen = [
        position
        for position, value in enumerate([*graph.constants, *graph.inputs])
        if vm.has_custom_functions and value in olders and not olders[value].stand_in.requires_grad
    ]
    modules = [value for value in vm.heap.adopted() if isinstance(value, torch.nn.Module)]
    assert isinstance(vm.plan.history, _Declared)
    return Whole(Graph(graph, signature, results, [], (), replaced), frozen, vm.plan.history.symbols, modules)


# Results


class _Outputs:
    """Gives a graph the outputs that its result and the changes to its arguments need."""

    def __init__(self, graph: ir.Graph, older: dict[int, ir.Value]) -> None:
        self._graph, self._older = graph, older
        self._pending = tuple(map(Blank, range(len(graph.outputs))))

    def _slot_for(self, part: Any) -> int | None:
        if type(part) is Blank:
            return int(part)
        if not isinstance(part, torch.Tensor):
            return None
        if id(part) not in self._older:
            self._older[id(part)] = ir.Value(TensorType.of(part))
            self._graph.constants[self._older[id(part)]] = part
        self._graph.outputs.append(self._older[id(part)])
        return len(self._graph.outputs) - 1

    def found_by(self, finish: Callable[[Any], Any], signature: Signature, call: Any) -> tuple[Results, dict[int, int]]:
        before = signature.bind(*call[1:3])
        try:
            pattern = pattern_of(finish(self._pending), self._slot_for)
        except Exception as error:
            raise Unsupported("its result cannot be made from tensors alone", "Return plain containers.") from error
        replaced = {}
        try:
            for position, place in before.places.items():
                if (now := place.get()) is not before.tensors[position]:
                    replaced[position] = self._slot_for(now)
                    place.set(before.tensors[position])
            after = signature.bind(*call[1:3])
            is_same = all(old is new for old, new in zip(before.tensors, after.tensors))
        except (GuardFailed, LookupError):
            is_same = False
        if not is_same or None in replaced.values():
            cause = "it changes a container among its arguments by more than replacing tensors"
            raise Unsupported(cause, "Make the container inside the call, and return it.")
        return Results(pattern, len(self._graph.outputs)), replaced  # type: ignore[return-value]


def _tidy(graph: ir.Graph) -> None:
    """Drops what autograd saved, and makes a failed `assert` name its line."""
    used = set(ir.leaves(ir.Value, graph.outputs))
    kept = []
    for node in reversed(graph.nodes):
        if node.op is own.check:
            node.op, node.args = own.expect, (True, aten._local_scalar_dense.default, *node.args)
        if isinstance(node.op, Staged):
            for part in node.subgraphs.values():
                _tidy(part)
            node.op.runners = [subgraph_runner(part) for part in node.subgraphs.values()]
        if node.op is not aten.detach.default or node.result in used:
            kept.append(node)
            used.update(node.inputs)
    graph.nodes = kept[::-1]
    graph.constants = {value: tensor for value, tensor in graph.constants.items() if value in used}
