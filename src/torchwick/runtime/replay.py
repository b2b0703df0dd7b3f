"""Runs a graph on PyTorch's kernels, as one generated Python function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchwick import torch_private
from torchwick.dispatch.faking import is_covered
from torchwick.ir.graph import Graph, Node, Value
from torchwick.ir.types import TensorType
from torchwick.native.executable import NativeCall
from torchwick.ops.own import OwnOp
from torchwick.passes.aliasing import owners, written_values
from torchwick.pysource import FunctionWriter, tuple_of

Runner = Callable[..., tuple[torch.Tensor, ...]]


def replay_captured(graph: Graph) -> Runner:
    """Repeats exactly the ops that eager would run, each in its grad mode, so autograd sees what it would have.

    What the graph overwrites in its inputs is saved first, and put back if a later op fails.
    """
    replay, owner, inputs = _Replay(graph), owners(graph), set(graph.inputs)
    set_grad_enabled, grad_enabled = replay.writer.constant(torch_private.set_grad_enabled), None
    for node in graph.nodes:
        if node.grad_enabled != grad_enabled:
            grad_enabled = node.grad_enabled
            replay.writer.lines.append(f"{set_grad_enabled}({grad_enabled})")
        for value in written_values(node):
            if owner[value] in inputs:
                replay.writer.lines.append(f"save({replay.names[value]})")
        replay.write(node, checked=not is_covered(node))
    run = replay.finish("save")

    def run_or_undo(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        grad_mode = torch.is_grad_enabled()
        try:
            return run(lambda target: saved.append(_snapshot(target)), *tensors)
        except Exception:
            for target, contents in reversed(saved):
                target.copy_(contents)
            raise
        finally:
            torch_private.set_grad_enabled(grad_mode)

    return run_or_undo


def _snapshot(target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Some ops may write to a broadcast tensor, but `copy_` may not, so each repeated element is kept once."""
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(target.shape, target.stride())]
    distinct = target.data.as_strided(shape, target.stride())
    return distinct, distinct.clone()


def replay_compiled(graph: Graph) -> Runner:
    """For native calls and the ops between them, which write to their inputs only once nothing can fail."""
    replay = _Replay(graph)
    for node in graph.nodes:
        replay.write(node, checked=not isinstance(node.op, NativeCall) and not is_covered(node))
    return replay.finish()


class _Replay:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.writer = FunctionWriter("graph")
        self.names = {value: f"v{number}" for number, value in enumerate(graph.values())}
        self.names |= {value: self.writer.constant(tensor) for value, tensor in graph.constants.items()}
        kept = {*graph.inputs, *graph.constants, *graph.outputs}
        self._last_use = {v: node for node in graph.nodes for v in node.inputs + node.outputs if v not in kept}

    def write(self, node: Node, checked: bool) -> None:
        """`checked`: the node's types came from stand-ins, so real data might give others."""
        lines, constant = self.writer.lines, self.writer.constant
        function = node.op.run if isinstance(node.op, OwnOp) else torch_private.fast_callable(node.op)
        arguments = [*map(self._expression, node.args), *(f"{k}={self._expression(v)}" for k, v in node.kwargs.items())]
        lines.append(f"{self._pattern(node.result)} = {constant(function)}({', '.join(arguments)})")
        for value in node.outputs if checked else ():
            lines.append(f"{constant(_require_type)}({self.names[value]}, {constant(value.type)})")
        dead = dict.fromkeys(self.names[v] for v in node.inputs + node.outputs if self._last_use.get(v) is node)
        if dead:
            lines.append(f"del {', '.join(dead)}")

    def finish(self, *first_parameters: str) -> Runner:
        self.writer.lines.append(f"return {tuple_of(self.names[value] for value in self._graph.outputs)}")
        return self.writer.build([*first_parameters, *(self.names[value] for value in self._graph.inputs)])

    def _expression(self, argument: Any) -> str:
        if isinstance(argument, Value):
            return self.names[argument]
        if isinstance(argument, list | tuple) and any(isinstance(item, Value) for item in argument):
            return f"[{', '.join(map(self._expression, argument))}]"
        return self.writer.constant(argument)

    def _pattern(self, result: Any) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._pattern, result))}]"
        return self.names[result] if isinstance(result, Value) else "_"


def _require_type(tensor: torch.Tensor, type: TensorType) -> None:
    """Later steps were planned for this type, and native ones would read outside the tensor if it had another."""
    steps = zip(type.shape, tensor.stride(), type.strides)
    same_layout = type.numel == 0 or all(size == 1 or have == want for size, have, want in steps)
    same_bits = (tensor.is_conj(), tensor.is_neg()) == (type.conj, type.neg)
    if tensor.shape != type.shape or tensor.dtype != type.dtype or not same_layout or not same_bits:
        raise RuntimeError(f"an op returned {TensorType.of(tensor)} where {type} was expected")
