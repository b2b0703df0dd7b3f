"""Ops that talk to other processes. Those count on each one's running once, so it commits its graph's transaction."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchwick.dispatch.schema import Behaviour, TypedOp
from torchwick.errors import CheckFailed, Error
from torchwick.host import interrupts
from torchwick.ir.graph import Graph
from torchwick.ir.types import TensorType
from torchwick.ops import primitives

Results = tuple[torch.Tensor, ...]


class _Thread(threading.local):
    started = 0
    log: list[Results] | None = None
    answers: Iterator[Results] | None = None


_thread = _Thread()


class Collective(TypedOp):
    """It takes tensors, changes none of them, and has finished when it returns its own."""

    namespace = "c10d"

    def __init__(
        self, name: str, exchange: Callable[..., Results], type_rule: Callable[[Any], Sequence[TensorType]]
    ) -> None:
        super().__init__(self._run, f"c10d.{name}", type_rule, Behaviour())
        self._exchange = exchange
        self.opaque = True

    def _run(self, *tensors: torch.Tensor) -> Results:
        if _thread.answers is not None:
            return tuple(result.clone() for result in next(_thread.answers))
        _thread.started += 1
        with torch.no_grad():
            results = self._exchange(*tensors)
        if _thread.log is not None:
            _thread.log.append(results)
        return results


def are_in(graph: Graph) -> bool:
    return any(type(node.op) is Collective for node in graph.all_nodes())


def committing(graph: Graph, run: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Once a collective has started, a failure reaches the caller, and nothing runs again."""

    def run_once(*args: Any) -> tuple[Any, ...]:
        before = _thread.started
        try:
            return run(*args)
        except Exception as error:
            if _thread.started == before:
                raise
            raise interrupts.Interrupted(_for_the_caller(error)) from None

    return run_once if are_in(graph) else run


def _for_the_caller(error: BaseException) -> BaseException:
    while isinstance(error, CheckFailed) and error.__cause__:
        error = error.__cause__
    if not isinstance(error, CheckFailed):
        return error
    remedy = "Without fullgraph=True, a step that can fail runs outside the graph, and raises eager's own exception."
    return Error(f"a graph failed after one of its collectives, and so cannot be run again: {error}\n  {remedy}")


@contextlib.contextmanager
def logged_in(log: list[Results]) -> Iterator[None]:
    outer, _thread.log = _thread.log, log
    try:
        yield
    finally:
        _thread.log = outer


@contextlib.contextmanager
def answered_from(log: list[Results]) -> Iterator[None]:
    """For repeating a forward pass."""
    outer, _thread.answers = _thread.answers, iter(log)
    try:
        yield
    finally:
        _thread.answers = outer


@primitives.opaque_op
def require_first_order() -> None:
    """For a backward graph that reads values which autograd has not followed."""
    if torch.is_grad_enabled():
        raise Error("a compiled collective or DTensor op has no second derivative\n  Take that one eagerly.")
