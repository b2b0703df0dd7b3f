"""Runs a graph on PyTorch's kernels, as one generated Python function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchwick.dispatch.aliasing import possible_inputs, written_values
from torchwick.dispatch.checks import Check
from torchwick.dispatch.early_writes import undone_on_failure, written
from torchwick.dispatch.inference import is_covered
from torchwick.dispatch.replay_writer import ReplayWriter
from torchwick.dispatch.schema import behaviour
from torchwick.host import torch_private
from torchwick.ir.graph import Graph, Node
from torchwick.ops import primitives

Runner = Callable[..., tuple[Any, ...]]
Undo = list[Callable[[], Any]]


def replay_captured(graph: Graph, is_rerun: bool = False) -> Runner:
    """Repeats exactly the ops that eager would run, each in its grad mode, so autograd sees what it would have.

    What the graph overwrites in its inputs is saved first, and put back if a later op fails. If the call then
    `is_rerun` in eager, the failure is a `CheckFailed`.
    """
    writer = ReplayWriter(graph, is_rerun=is_rerun)
    return _with_undo(graph, writer, lambda node: writer.write(node, exact=not is_covered(node)), len(graph.nodes))


def replay_traced(graph: Graph) -> Runner:
    """For a graph that no guard function has vetted. It takes its constants first, and checks every size."""
    writer = ReplayWriter(graph, takes_constants=True)
    writer.check_inputs()
    can_fail = [position for position, node in enumerate(graph.nodes) if _may_refuse(node)]
    return _with_undo(graph, writer, functools.partial(writer.write, sized=True), max(can_fail, default=0))


def _may_refuse(node: Node) -> bool:
    is_check = node.op in (primitives.expect, primitives.assume) or isinstance(node.op, Check)
    return is_check or behaviour(node.op).reads_values


def replay_subgraph(graph: Graph, is_rerun: bool = False) -> Runner:
    writer = ReplayWriter(graph, is_rerun=is_rerun)
    return _with_undo(graph, writer, functools.partial(writer.write, sized=True), 0)


def replay_compiled(graph: Graph) -> Runner:
    """For native calls and the ops between them, which write to an input once nothing can fail, or log that."""
    if len(graph.nodes) == 1 and getattr((only := graph.nodes[0]).op, "is_native", False):  # noqa: SIM102
        if _are_same(only.args, [*graph.inputs, *graph.outer_symbols]) and _are_same(only.result, graph.outputs):
            return only.op.run  # type: ignore[no-any-return]
    writer = ReplayWriter(graph, is_rerun=True)
    for node in graph.nodes:
        if node.op is written:
            writer.write(node, first="changes")
            continue
        exact = not getattr(node.op, "is_native", False) and not is_covered(node)
        writer.write(node, exact=exact, is_trusted=getattr(node.op, "namespace", "aten") == "aten")
    if any(node.op is written for node in graph.nodes):
        return undone_on_failure(writer.finish("changes"))
    return writer.finish()


def _are_same(parts: Any, others: list[Any]) -> bool:
    return type(parts) is tuple and list(map(id, parts)) == list(map(id, others))


def _with_undo(graph: Graph, writer: ReplayWriter, write: Callable[[Node], None], last_failure: int) -> Runner:
    reach = possible_inputs(graph)
    grad_enabled = None
    for position, node in enumerate(graph.nodes):
        if node.grad_enabled != grad_enabled:
            grad_enabled = node.grad_enabled
            mode = "callers_mode" if grad_enabled and graph.grad_enabled else repr(grad_enabled)
            writer.call(torch_private.set_grad_enabled, mode)
        for value in written_values(node) if position < last_failure else ():
            if reach[value]:
                writer.call(save_for_undo, "undo", writer.names[value], repr(behaviour(node.op).changes_metadata))
        write(node)
    run: Runner = writer.finish("undo", "callers_mode")

    def run_or_undo(*arguments: Any) -> tuple[Any, ...]:
        undo: Undo = []
        grad_mode = torch.is_grad_enabled()
        try:
            return run(undo, grad_mode, *arguments)
        except BaseException:
            for step in reversed(undo):
                step()
            raise
        finally:
            torch_private.set_grad_enabled(grad_mode)

    return run_or_undo


def save_for_undo(undo: Undo, target: torch.Tensor, metadata: bool) -> None:
    if any(isinstance(mode, primitives.Interceptor) for mode in torch_private.dispatch_modes()):
        return  # the graph is being captured again
    if metadata:
        undo.append(functools.partial(setattr, target, "data", target.data))
        return
    # Some ops may write to a broadcast tensor, but `copy_` may not, so each repeated element is kept once.
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(target.shape, target.stride())]
    distinct = target.data.as_strided(shape, target.stride())
    undo.append(functools.partial(distinct.copy_, distinct.clone()))
