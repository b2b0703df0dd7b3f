"""`make_graph` and `trace`: each picks its layers, and runs the program through them once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchwick.dispatch.computing import Computing, Measuring
from torchwick.dispatch.decomposing import Decomposing
from torchwick.dispatch.dispatcher import Layer, Route
from torchwick.dispatch.fake_mode import fake_like
from torchwick.dispatch.fake_tensor import Memory, require_strided, require_typed
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.handler import Handler
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported, calling_location, warn
from torchwick.host import torch_private
from torchwick.ir.symbolic import Scope
from torchwick.ir.symint import type_of
from torchwick.ir.types import TensorType
from torchwick.ops.table import aten
from torchwick.passes.outplacing import without_writes
from torchwick.runtime.decompositions import by_overload
from torchwick.runtime.graph import Graph
from torchwick.runtime.program import Method, Program, Variant, state_of
from torchwick.runtime.unseen.running import Recorded, Run

_MODES = ("real", "fake", "symbolic")


def make_graph(
    fn: Callable[..., Any], *, mode: str = "real", decompositions: Mapping[Any, Callable[..., Any]] | None = None
) -> Callable[..., Graph]:
    """Returns a function that runs `fn` on the arguments that it is given, and returns the `Graph` of its ATen ops.

    Args:
        fn: a function or a module. It may call `torch.autograd.grad`.
        mode: "real" computes as it goes. "fake" runs on `FakeTensor`s. "symbolic" also lets the inputs' sizes vary.
        decompositions: a table from ops to the functions that replace them, as `decompositions()` returns.
    """
    if not callable(fn):
        raise TypeError(f"make_graph() takes a function or a module, not a {type(fn).__name__}")
    if mode not in _MODES:
        raise ValueError(f"unknown mode {mode!r}: choose one of {', '.join(map(repr, _MODES))}")
    return functools.partial(_make_graph, fn, mode, by_overload(decompositions or {}))


def _make_graph(fn: Any, mode: str, table: dict[Any, Any], /, *args: Any, **kwargs: Any) -> Graph:
    def attempt(run: Run) -> Recorded:
        tracing = Tracing(Computing())
        if mode != "real":
            tracing.below = Faking(frugal=True, folds_literals=True, scope=tracing.scope)
        layers = (Layer.TRACE,) if mode == "real" else (Layer.TRACE, Layer.FAKE)
        top: Handler = Decomposing(tracing, table, layers[-1]) if table else tracing

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            if mode == "real":
                require_typed(tensor)
                has_two_roles = tracing.has_seen(tensor) or (run.closes_over(tensor) and not tensor.requires_grad)
                return aten.alias(tensor) if has_two_roles else tensor
            require_strided(tensor)
            type = type_of(tensor)._replace(offset=0)
            if mode == "symbolic" and not isinstance(tensor, torch.nn.Parameter):
                type = _with_symbols(type, tracing.scope)
            return fake_like(tensor, type, Memory(belongs_to_caller=True))

        return run.through(Route(top, layers, tracing, decompositions=table), stand_in)

    recorded = Run(fn, args, kwargs).repeated(attempt)
    return recorded.public(recorded.graph)


def _with_symbols(example: TensorType, scope: Scope) -> TensorType:
    """A stride that leaves a gap may be 1 in another call, so nothing is taken for granted about it."""
    if example.is_dense:
        return example.with_symbols(scope)
    shape = example.contiguous().with_symbols(scope).shape
    return example._replace(shape=shape, strides=tuple(n if n < 2 else scope.symbol(n, low=0) for n in example.strides))


def trace(model: Callable[..., Any], example_inputs: Any, *, force_outplace: bool = False) -> Program:
    """Runs a module or function once, and returns a `Program` that repeats its ops on inputs of any size.

    Args:
        model: what to trace. The program shares its parameters and buffers.
        example_inputs: a tuple of positional arguments, a dict of keyword arguments, or one tensor.
        force_outplace: record each in-place op in its functional form.
    """
    if not callable(model):
        raise TypeError(f"trace() takes a function or a module, not a {type(model).__name__}")
    if not isinstance(example_inputs, torch.Tensor | tuple | list | Mapping):
        raise TypeError(f"trace() takes a tuple of example inputs, not a {type(example_inputs).__name__}")
    if isinstance(example_inputs, Mapping):
        args = tuple[Any, ...]()
        kwargs = dict(example_inputs)
    else:
        args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
        kwargs = {}
    # The caller's modes are left out, so that only the model's own `no_grad` shows in the graph.
    with torch.inference_mode(False), torch.enable_grad(), _state_kept(model):
        recorded = Run(model, args, kwargs).repeated(functools.partial(_trace, force_outplace))
        graphs = [recorded.public(recorded.graph)]
        try:
            graphs[:0] = [recorded.public(*without_writes(recorded.graph))] if force_outplace else []
        except Unsupported as reason:
            warn(f"the trace keeps its in-place ops, because {reason.cause}", calling_location(), "")
    first, *in_place = (Variant.of(graph, state_of(model)) for graph in graphs)
    return Program(model, {"forward": Method([first], (), *in_place)})


def _trace(force_outplace: bool, run: Run) -> Recorded:
    measuring = Measuring(Computing())
    tracing = Tracing(measuring)
    measuring.scope = tracing.scope
    layers = (Layer.FUNCTIONALIZE, Layer.TRACE) if force_outplace else (Layer.TRACE,)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return measuring.wrap(tensor.clone() if tensor.is_inference() else tensor)

    try:
        with torch_private.below_autograd():
            return run.through(Route(tracing, layers, tracing, keeps_composites=True), stand_in)
    finally:
        measuring.unwrap_survivors()


@contextlib.contextmanager
def _state_kept(model: Any) -> Iterator[None]:
    before = state_of(model)
    yield
    after = state_of(model)
    if replaced := [name for name in before if after.get(name) is not before[name]]:
        cause = f"the model assigns a new tensor to `{replaced[0]}`, which its trace will not repeat"
        warn(cause, calling_location(), "Update it in place, for example with .copy_().")
