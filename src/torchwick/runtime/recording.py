"""`make_graph` and `trace`: each picks its layers, and runs the program through them once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchwick import torch_private
from torchwick.dispatch.computing import Computing, Measuring
from torchwick.dispatch.decomposing import Decomposing
from torchwick.dispatch.dispatcher import Dispatcher, Handler, Layer, Route
from torchwick.dispatch.fake_mode import fake_like
from torchwick.dispatch.fake_tensor import Memory, require_strided, require_typed
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.tracing import Tracing
from torchwick.dispatch.watching import watched
from torchwick.errors import Unsupported, calling_location, warn
from torchwick.ir import graph as ir
from torchwick.ir.structure import flatten
from torchwick.ir.symint import type_of
from torchwick.ops.table import aten
from torchwick.passes.outplacing import without_writes
from torchwick.pysource import positional_names
from torchwick.runtime.decompositions import by_overload
from torchwick.runtime.graph import Graph, Nesting
from torchwick.runtime.program import Method, Program, Variant, state_of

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
    tracing = Tracing(Computing())
    if mode != "real":
        tracing.below = Faking(frugal=True, folds_literals=True, scope=tracing.scope)
    layers = (Layer.TRACE,) if mode == "real" else (Layer.TRACE, Layer.FAKE)
    top: Handler = Decomposing(tracing, table, layers[-1]) if table else tracing

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if mode == "real":
            require_typed(tensor)
            return aten.alias(tensor) if tracing.has_seen(tensor) else tensor
        require_strided(tensor)
        type = type_of(tensor)._replace(offset=0)
        if mode == "symbolic" and not isinstance(tensor, torch.nn.Parameter):
            type = type.with_symbols(tracing.scope)
        return fake_like(tensor, type, Memory(belongs_to_caller=True))

    return Graph(*_record(fn, args, kwargs, Route(top, layers, tracing, decompositions=table), stand_in))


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
        args, kwargs = tuple[Any, ...](), dict(example_inputs)
    else:
        args, kwargs = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs), {}
    # The caller's modes are left out, so that only the model's own `no_grad` shows in the graph.
    with torch.inference_mode(False), torch.enable_grad(), _state_kept(model):
        graph, arguments, results, names = _trace(model, args, kwargs, force_outplace)
        written: list[int] = []
        try:
            graph, written = without_writes(graph) if force_outplace else (graph, [])
        except Unsupported as reason:
            warn(f"the trace keeps its in-place ops, because {reason.cause}", calling_location(), "")
    variant = Variant.of(Graph(graph, arguments, results, names, written), state_of(model))
    return Program(model, {"forward": Method([variant])})


def _trace(model: Any, args: Any, kwargs: Any, force_outplace: bool) -> tuple[ir.Graph, Nesting, Nesting, list[str]]:
    measuring = Measuring(Computing())
    tracing = Tracing(measuring)
    measuring.scope = tracing.scope
    layers = (Layer.FUNCTIONALIZE, Layer.TRACE) if force_outplace else (Layer.TRACE,)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return measuring.wrap(tensor.clone() if tensor.is_inference() else tensor)

    try:
        with torch_private.below_autograd():
            return _record(model, args, kwargs, Route(tracing, layers, tracing, keeps_composites=True), stand_in)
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


def _record(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], route: Route, stand_in: Callable[[Any], torch.Tensor]
) -> tuple[ir.Graph, Nesting, Nesting, list[str]]:
    tracing, names, kwargs = route.tracing, positional_names(fn, len(args)), dict(sorted(kwargs.items()))
    assert tracing is not None
    arguments, examples = Nesting.split((args, kwargs))
    try:
        inputs = []
        for example, label in zip(examples, _labels(dict(zip(names, args)) | kwargs), strict=True):
            inputs.append(stand_in(example))
            tracing.declare_input(inputs[-1], label)
        if any(given is not example for given, example in zip(inputs, examples)):
            args, kwargs = arguments.join(inputs)
        with watched(Dispatcher(route, public=True)):
            results, outputs = Nesting.split(fn(*args, **kwargs))
        graph = tracing.finish(outputs)
    except Unsupported as reason:
        raise reason.for_user() from None
    known = {id(tensor): name for name, tensor in state_of(fn).items()}
    for value, tensor in graph.constants.items():
        value.name = known.get(id(tensor), "")
    return graph, arguments, results, names


def _labels(arguments: dict[str, Any]) -> Iterator[str]:
    for name, argument in arguments.items():
        count = sum(isinstance(leaf, torch.Tensor) for leaf in flatten(argument)[0])
        yield from [name] if isinstance(argument, torch.Tensor) else (f"{name}_{number}" for number in range(count))
