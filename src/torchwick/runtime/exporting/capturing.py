"""One capture of a whole call through the front end, turned into a graph that needs none of the model's objects."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchwick.dispatch.replay import replay_subgraph
from torchwick.dispatch.subgraphs import Staged
from torchwick.errors import GuardFailed, Unsupported
from torchwick.frontend.capture import Captured, GivenUp, capture
from torchwick.frontend.heap import Effect
from torchwick.frontend.interpreter import Plan
from torchwick.frontend.library import deferred
from torchwick.frontend.resuming import Call
from torchwick.frontend.values import name_of
from torchwick.frontend.varying import History
from torchwick.ir import graph as ir
from torchwick.ir.types import TensorType, dense_strides
from torchwick.ops import own
from torchwick.ops.table import aten
from torchwick.runtime.graph import Graph
from torchwick.runtime.patterns import Blank, Results, Signature, Slot, attributes_of, pattern_of, tips

Keys = Sequence[dict[int, Hashable]]  # for each input, its varying dimensions; those with one key share a symbol


@dataclass
class Whole:
    graph: Graph
    frozen: list[int]  # the constants and inputs that a custom backward was not captured for
    symbols: dict[Hashable, Any]
    modules: list[torch.nn.Module]  # those that the call used


class _Declared(History):
    """Only what was declared varies."""

    def __init__(self, inputs: Sequence[torch.Tensor], keys: Keys, gradients: bool | None) -> None:
        super().__init__(dynamic=False)
        self._keys, self._gradients = dict(zip(map(id, inputs), keys)), gradients
        self.symbols: dict[Hashable, Any] = {}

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


def _invoke(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *inputs: torch.Tensor) -> Any:
    """The front end adopts the `inputs` before the model's own tensors, and whether or not they are used."""
    return model(*args, **kwargs)


def capture_whole(model: Any, signature: Signature, by_position: int, inputs: list[torch.Tensor], keys: Keys) -> Whole:
    """Raises `Unsupported`. The `inputs` are dense, and belong to no one else."""
    given = signature.join(inputs)[1]
    args = tuple(given.pop(name) for name in signature.positional[:by_position])
    call = Call((model, args, given, *inputs), {}, _invoke)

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
    _require_no_effects(captured, call.args[1:3])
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
    _tidy(graph)
    frozen = [
        position
        for position, value in enumerate([*graph.constants, *graph.inputs])
        if vm.has_custom_functions and value in olders and not olders[value].stand_in.requires_grad
    ]
    modules = [value for value in vm.heap.adopted() if isinstance(value, torch.nn.Module)]
    assert isinstance(vm.plan.history, _Declared)
    return Whole(Graph(graph, signature, results, [], (), replaced), frozen, vm.plan.history.symbols, modules)


# Effects


def _require_no_effects(captured: Captured, arguments: Any) -> None:
    """Warnings and logging happen once, now. What is done to the arguments' containers is judged by its outcome."""
    ours = set(map(id, _containers_in(arguments)))
    for effect in captured.vm.heap.lasting_effects():
        target = effect.args[0] if effect.args else None
        if not (id(target) in ours or effect.function is deferred.emit_warning or isinstance(target, logging.Logger)):
            remedy = "Take that out of the model. State can be kept in a buffer, and updated in place with .copy_()."
            raise Unsupported(f"it {_described(effect, captured)}, which a program would not repeat", remedy)


def _containers_in(arguments: Any) -> Iterator[Any]:
    seen: list[Any] = []
    pattern_of(arguments, lambda part: seen.append(part))
    for part in seen:
        if not isinstance(part, torch.Tensor) and not callable(part):
            yield from (part, getattr(part, "__dict__", part)) if attributes_of(part) else [part]


def _described(effect: Effect, captured: Captured) -> str:
    older = captured.vm.heap.older(effect.args[0]) if effect.args else None
    name = getattr(effect.function, "__name__", "")
    if older is None or name in ("print", ""):
        return "hooks a gradient" if effect.function is id else f"calls `{name_of(effect.function)}`"
    key = effect.args[1] if name.startswith(("__set", "__del")) and len(effect.args) > 1 else None
    parts = [*older.source.label.split("."), *([key] if type(key) is str else [])]
    if isinstance(older.value, torch.Tensor):
        parts.append(getattr(getattr(effect.function, "__self__", None), "__name__", ""))
    path = ".".join(part for part in parts if part and part not in ("_buffers", "_parameters", "_modules", "__dict__"))
    return f"changes `{path or type(older.value).__name__}`"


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
        used = {tip.number for _, tip in tips(pattern) if isinstance(tip, Slot)}.union(replaced.values())
        if not used.issuperset(range(len(self._pending))):
            cause = "it returns or logs a tensor inside something that is no tuple, list, dict or plain object"
            raise Unsupported(cause, "Return plain containers, and log outside the model.")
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
            node.op.runners = [replay_subgraph(part) for part in node.subgraphs.values()]
        if node.op is not aten.detach.default or node.result in used:
            kept.append(node)
            used.update(node.inputs)
    graph.nodes = kept[::-1]
    graph.constants = {value: tensor for value, tensor in graph.constants.items() if value in used}
