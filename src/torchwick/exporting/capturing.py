"""One capture of a whole call through the front end, turned into a graph that needs none of the model's objects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from torchwick.dispatch import checks
from torchwick.dispatch.fake_tensor import FakeTensor, is_tensor_subclass
from torchwick.dispatch.handler import Args, Kwargs
from torchwick.errors import BranchMismatch, GuardFailed, Unsupported
from torchwick.exporting.any_strides import free_strides
from torchwick.exporting.effects import changed_argument, require_no_effects
from torchwick.exporting.equivalence import are_equivalent
from torchwick.exporting.identities import watch_identities
from torchwick.exporting.layouts import StrideUses, of_capture
from torchwick.frontend.breaks.interface import CaptureState
from torchwick.frontend.breaks.starts import Invocation
from torchwick.frontend.capture import capture
from torchwick.frontend.execution.plan import CapturePlan
from torchwick.frontend.guards.dynamic import DynamicValues
from torchwick.frontend.outcomes import Captured, GivenUp
from torchwick.frontend.values import UsesSubclass, is_atom
from torchwick.frontend.vm.hints import DataDependentHints
from torchwick.frontend.vm.interpreter import Interpreter
from torchwick.ir import graph as ir
from torchwick.ir.regions import ControlFlow
from torchwick.ir.symbolic import Scope, Symbolic, example_of
from torchwick.ir.types import TensorType, dense_strides
from torchwick.ops import primitives
from torchwick.ops.table import aten
from torchwick.runtime.graph import Graph, subgraph_runner
from torchwick.runtime.patterns import Addition, Blank, Fixed, Results, Signature, Slot, entries_of, pattern_of, tips

Keys = Sequence[dict[int, Hashable]]  # for each input, its dynamic dimensions; those with one key share a symbol


@dataclass
class Whole:
    graph: Graph
    frozen: list[int]  # the constants and inputs that a custom backward was not captured for
    symbols: dict[Any, Any]
    modules: list[torch.nn.Module]  # those that the call used
    layouts: StrideUses
    compared: list[tuple[int, int]]  # the inputs of which it asked whether they are one tensor


class _Declared(DynamicValues):
    """Only what was declared varies."""

    def __init__(self, inputs: Sequence[torch.Tensor], keys: Keys, gradients: bool | None) -> None:
        super().__init__(dynamic=False)
        self._keys = dict(zip(map(id, inputs), keys))
        self._gradients = gradients
        self.symbols: dict[Any, Any] = {}

    def takes_gradients(self, tensor: torch.Tensor) -> bool:
        if not self._gradients:
            return tensor.requires_grad and self._gradients is None
        is_trainable = id(tensor) in self._keys or isinstance(tensor, torch.nn.Parameter)
        return tensor.requires_grad or (is_trainable and tensor.is_floating_point())

    def tensor_type(self, label: str, tensor: torch.Tensor, symbol: Any) -> TensorType | None:
        type = TensorType.of(tensor)
        keys = self._keys.get(id(tensor), {})
        symbols = {dim: symbol(key, type.shape[dim], "size", dim) for dim, key in keys.items()}
        self.symbols.update({keys[dim]: size for dim, size in symbols.items()})
        shape = tuple(symbols.get(dim, size) for dim, size in enumerate(type.shape))
        order = None if type.is_contiguous else type.order
        return type._replace(shape=shape, strides=dense_strides(shape, order)) if keys else None


class _AnyResultSize:
    """Lets a size that only a run can tell be 0 or 1 too.

    A replay runs the real ops and checks each result's size, so what a shape rule assumes about one needs no guard.
    What Python assumes about it still gets one.
    """

    def __init__(self, below: DataDependentHints, scope: Scope) -> None:
        self.below = below
        self._scope = scope
        self._sizes = set[Symbolic]()

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        hints = self.below.count
        outer = self._scope.unchecked
        self._scope.unchecked = self._sizes
        try:
            result = self.below.handle(op, args, kwargs)
            return result if self.below.count == hints else ir.map_leaves(FakeTensor, self._of_any_size, result)
        finally:
            self._scope.unchecked = outer

    def _of_any_size(self, fake: FakeTensor) -> FakeTensor:
        example = fake.tensor_type.map_sizes(example_of)
        shape = tuple(self._scope.symbol(size, low=0) for size in example.shape)
        order = None if example.is_contiguous else example.order
        return FakeTensor.of_type(example._replace(shape=shape, strides=dense_strides(shape, order)))


class _ExportedCall(Invocation):
    """Export asks more of a capture than its result tells, and so keeps the interpreter of the last attempt."""

    denies_contiguity = False
    vm: Interpreter

    def interpret(self, vm: CaptureState) -> Any:
        assert isinstance(vm, Interpreter)
        self.vm = vm
        vm.tracing.below = _AnyResultSize(vm.hints, vm.tracing.scope)
        of_capture[vm] = layouts = StrideUses(list(self.args[4:]), self.denies_contiguity)
        watch_identities(vm, layouts)
        return super().interpret(vm)


def _invoke(model: Any, args: Any, kwargs: dict[str, Any], numbers: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
    """The front end adopts the `inputs` whether or not they are used. The arguments at `numbers` stand for numbers."""
    if numbers:
        args = [arg.item() if place in numbers else arg for place, arg in enumerate(args)]
        kwargs = {name: arg.item() if name in numbers else arg for name, arg in kwargs.items()}
    return model(*args, **kwargs)


def capture_whole(model: Any, signature: Signature, by_position: int, inputs: list[torch.Tensor], keys: Keys) -> Whole:
    """Raises `Unsupported`. The `inputs` belong to no one else."""
    whole = _capture(model, signature, by_position, inputs, keys, denies_contiguity=False)
    if whole.layouts.was_contiguous:  # as in `if not x.is_contiguous(): x = x.contiguous()`, which needs no check
        with contextlib.suppress(Unsupported, BranchMismatch):
            other = _capture(model, signature, by_position, inputs, keys, denies_contiguity=True)
            return other if are_equivalent(whole.graph, other.graph) else whole
    return whole


def _capture(
    model: Any, signature: Signature, by_position: int, inputs: list[torch.Tensor], keys: Keys, denies_contiguity: bool
) -> Whole:
    given = signature.join(inputs)[1]
    args = tuple(given.pop(name) for name in signature.positional[:by_position])
    places = {name: place for place, name in enumerate(signature.positional[:by_position])}
    scalars = (name for name, pattern in signature.patterns.items() if isinstance(pattern, Slot) and pattern.scalar)
    numbers = tuple(places.get(name, name) for name in scalars)

    def attempt(gradients: bool | None) -> tuple[Captured | GivenUp, _ExportedCall]:
        call = _ExportedCall((model, args, given, numbers, *inputs), {}, _invoke)
        call.denies_contiguity = denies_contiguity
        return capture(call, CapturePlan(_Declared(inputs, keys, gradients), is_exported=True), may_break=False), call

    # A replay runs under autograd, so the capture needs gradients only where Python asks about them, and for the
    # backward of a custom function, which it gets for as many tensors as it can.
    outcome, call = attempt(None)
    if isinstance(outcome, GivenUp):
        reason = outcome.reason
        outcome, call = attempt(False)
        if isinstance(outcome, GivenUp):
            raise reason
    if call.vm.has_custom_functions:
        fuller, fuller_call = attempt(True)
        if isinstance(fuller, Captured):
            return _made_whole(fuller, fuller_call, signature)
    return _made_whole(outcome, call, signature)


def _made_whole(captured: Captured, call: _ExportedCall, signature: Signature) -> Whole:
    vm = call.vm
    graph = captured.graph
    layouts = of_capture.pop(vm)
    given = list(map(id, layouts.arguments))
    require_no_effects(vm, call.args[1:3])
    adopted = dict(zip(graph.inputs, vm.heap.inputs))
    fetched = captured.make_check()(call.args, call.kwargs)
    if fetched is None:
        raise Unsupported("what it reads changed while it was being captured", "")
    graph.constants |= {value: tracked.value for value, tracked in adopted.items() if id(tracked.value) not in given}
    values = {id(tracked.value): value for value, tracked in adopted.items()}
    graph.inputs = _one_for_each_place(graph, [values[key] for key in given])
    graph.outer_symbols = []
    for value, label in zip(graph.inputs, signature.labels()):
        value.name = label
    outputs = _Outputs(graph, values)
    found = outputs.found_by(lambda pending: captured.finish(pending, fetched[1]), signature, call.args)
    if found is None:
        raise changed_argument(vm, call.args[1:3])
    results, replaced = found
    added = (tip for each in results.added for tip in tips(each.pattern, repr(each.key)))
    for path, tip in (*tips(results.pattern, "result"), *added):
        if isinstance(tip, Fixed) and not (
            is_atom(tip.value) or vm.heap.tracked(tip.value) or isinstance(tip.value, Enum)
        ):
            cause = f"`{path}` is a {type(tip.value).__name__}, which is no tuple, list, dict or plain object"
            raise Unsupported(cause, "Return plain containers.")
    _tidy(graph)
    free_strides(graph, vm.tracing.scope, layouts.windows)
    frozen = [
        position
        for position, value in enumerate([*graph.constants, *graph.inputs])
        if vm.has_custom_functions and value in adopted and not adopted[value].stand_in.requires_grad
    ]
    modules = [value for value in vm.heap.adopted() if isinstance(value, torch.nn.Module)]
    assert isinstance(vm.plan.history, _Declared)
    pairs = [(id(first), id(second)) for first, second in layouts.compared]
    compared = [(given.index(first), given.index(second)) for first, second in pairs if {first, second} <= {*given}]
    public = Graph(graph, signature, results, [], (), replaced)
    return Whole(public, frozen, vm.plan.history.symbols, modules, layouts, compared)


def _one_for_each_place(graph: ir.Graph, given: list[ir.Value]) -> list[ir.Value]:
    """The capture had one input for a tensor that was given twice. A call must then give it twice too."""
    inputs: list[ir.Value] = []
    for first in given:
        inputs.append(ir.Value(first.type) if first in inputs else first)
        if inputs[-1] is not first:
            graph.nodes.insert(0, ir.Node(checks.expect_identity, (first, inputs[-1], True), {}, None))
    return inputs


# Results


class _Outputs:
    """Gives a graph the outputs that its result and the changes to its arguments need."""

    def __init__(self, graph: ir.Graph, tracked: dict[int, ir.Value]) -> None:
        self._graph = graph
        self._tracked = tracked
        self._pending = tuple(map(Blank, range(len(graph.outputs))))

    def _slot_for(self, part: Any) -> int | None:
        if type(part) is Blank:
            return int(part)
        if not isinstance(part, torch.Tensor):
            return None
        if is_tensor_subclass(type(part)):
            raise UsesSubclass(type(part), "it is a result")
        if id(part) not in self._tracked:
            self._tracked[id(part)] = ir.Value(TensorType.of(part))
            self._graph.constants[self._tracked[id(part)]] = part
        self._graph.outputs.append(self._tracked[id(part)])
        return len(self._graph.outputs) - 1

    def found_by(
        self, finish: Callable[[Any], Any], signature: Signature, call: Any
    ) -> tuple[Results, dict[int, int]] | None:
        """None if it does more to its arguments than to replace tensors and to add entries."""
        before = signature.bind(*call[1:3])
        keys = [set(entries_of(container)) for container in before.containers]
        try:
            pattern = pattern_of(finish(self._pending), self._slot_for)
        except Exception as error:
            raise Unsupported("its result cannot be made from tensors alone", "Return plain containers.") from error
        added = []
        for number, container in enumerate(before.containers):
            for key in [key for key in entries_of(container) if key not in keys[number]]:
                place = before.place(number, key)
                added.append(Addition(number, key, pattern_of(place.get(), self._slot_for)))
                place.delete()
        replaced = {}
        try:
            for position, place in before.places.items():
                if (now := place.get()) is not before.tensors[position]:
                    replaced[position] = self._slot_for(now)
                    place.set(before.tensors[position])
            after = signature.bind(*call[1:3])
        except (GuardFailed, LookupError, Unsupported):  # the last, when the message would show an output
            return None
        if None in replaced.values() or any(old is not new for old, new in zip(before.tensors, after.tensors)):
            return None
        return Results(pattern, len(self._graph.outputs), added), replaced  # type: ignore[return-value]


def _tidy(graph: ir.Graph) -> None:
    """Drops what autograd saved, and makes a failed `assert` name its line."""
    used = set(ir.leaves(ir.Value, graph.outputs))
    kept = []
    for node in reversed(graph.nodes):
        if node.op is primitives.check:
            node.op = primitives.expect
            node.args = (True, aten._local_scalar_dense.default, *node.args)
        if isinstance(node.regions, ControlFlow):
            for part in node.subgraphs.values():
                _tidy(part)
            node.op.runners = [subgraph_runner(part) for part in node.subgraphs.values()]
        if node.op not in (aten.detach.default, primitives.random_state) or node.result in used:
            kept.append(node)
            used.update(node.inputs)
    graph.nodes = kept[::-1]
    graph.constants = {value: tensor for value, tensor in graph.constants.items() if value in used}
