"""Hands a captured graph to someone else's back end, as an FX module."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.randomness import RandomState, draws_in
from torchwick.dispatch.replay import Runner, replay_captured, save_for_undo
from torchwick.errors import failed_check
from torchwick.host import interrupts, torch_private
from torchwick.ir.graph import Graph
from torchwick.ir.symbolic import example_of
from torchwick.ops.primitives import exact_copy

ForeignBackend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]


def hand_over(backend: ForeignBackend, graph: Graph, tensors: Sequence[torch.Tensor]) -> Runner:
    """The module takes the tensors and then the numbers that vary, and returns a tuple."""
    from torchwick.runtime.fx import flat_module

    if not graph.nodes:
        return replay_captured(graph, is_rerun=True)
    # FX has one grad mode for a whole graph.
    grad_enabled = graph.grad_enabled or any(node.grad_enabled for node in graph.nodes)
    module = flat_module(dataclasses.replace(graph, grad_enabled=grad_enabled), checks_sizes=True)
    written = [graph.inputs.index(value) for value in written_inputs(graph)]
    # A back end may well run the module on its examples, which must leave no trace.
    examples = [_copy_of(tensor) if place in written else tensor for place, tensor in enumerate(tensors)]
    state = RandomState.used_by(draws_in(graph) or ())
    try:
        with torch.set_grad_enabled(grad_enabled), interrupts.anywhere():
            compiled = backend(module, [*examples, *map(example_of, graph.outer_symbols)])
    finally:
        if draws_in(graph):
            state.restore()
    if not callable(compiled):
        raise TypeError(f"the back end must return a callable, and returned a {type(compiled).__name__}")

    def run(*args: Any) -> tuple[Any, ...]:
        undo: list[Callable[[], Any]] = []
        for place in written:
            save_for_undo(undo, args[place], metadata=False)
            save_for_undo(undo, args[place], metadata=True)
        try:
            with torch.set_grad_enabled(grad_enabled):
                return tuple(compiled(*args))
        except BaseException as error:
            for step in reversed(undo):
                step()
            if isinstance(error, Exception) and not isinstance(error, torch_private.RecomputedEnough):
                raise failed_check(error) from error
            raise

    return run


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return exact_copy(tensor.detach()).requires_grad_(tensor.requires_grad)
