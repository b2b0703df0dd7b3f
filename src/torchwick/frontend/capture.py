"""The front end's entry point: interprets one call, and returns the pieces that stand for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torchwick.dispatch.aliasing import owners, written_inputs
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.guards import ARGS, KWARGS, Check, Source
from torchwick.frontend.heap import Heap
from torchwick.frontend.interpreter import Interpreter
from torchwick.frontend.rebuilding import Finish, Rebuilder
from torchwick.frontend.values import Raised
from torchwick.ir.checker import check_graph
from torchwick.ir.graph import Graph
from torchwick.pysource import positional_names


@dataclass
class Captured:
    """A call in three parts: check and fetch, compute, and write back."""

    check: Check  # gives the graph's inputs, and the older objects for `finish`
    graph: Graph
    finish: Finish
    needs_autograd: bool
    autocast: bool


@dataclass
class GivenUp:
    check: Check  # passes for the calls that would get as far
    reason: Unsupported


@dataclass
class Raises:
    """The program ends in an exception. Eager will raise it, in its own words and after the right effects."""

    check: Check
    reason: Unsupported  # for the case that eager does not


def capture(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured | GivenUp | Raises:
    """Changes nothing that existed before."""
    vm = Interpreter()
    try:
        with vm.modes.borrowed():
            args, kwargs = _adopt_arguments(vm.heap, args, kwargs, positional_names(function, len(args)))
            result = vm.call(
                vm.heap.adopt(function, Source(vm.heap.guards.constant(function), "self")), *args, **kwargs
            )
        return _finish(vm, result)
    except Unsupported as unsupported:
        return GivenUp(vm.heap.guards.build(), unsupported)
    except Raised as raised:
        reason = Unsupported(f"while it was captured it raised {type(raised.error).__name__}{_text_of(raised.error)}")
        reason.location = raised.frame.location if raised.frame else None
        return Raises(vm.heap.guards.build(), vm.tensor_error or reason)


def _text_of(error: BaseException) -> str:
    """Without `str`, which could run the program's code."""
    return "".join(f": {part}" for part in error.args if type(part) is str)


def _adopt_arguments(heap: Heap, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]) -> Any:
    heap.guards.require(f"len({ARGS}) == {len(args)}")
    heap.guards.require(f"tuple({KWARGS}) == {heap.guards.constant(tuple(kwargs))}" if kwargs else f"not {KWARGS}")
    placed = [heap.adopt(value, Source(f"{ARGS}[{place}]", names[place])) for place, value in enumerate(args)]
    return placed, {name: heap.adopt(value, Source(f"{KWARGS}[{name!r}]", name)) for name, value in kwargs.items()}


def _finish(vm: Interpreter, result: Any) -> Captured:
    if vm.tensor_error:
        raise vm.tensor_error
    if vm.context:
        raise Unsupported("the program leaves a context variable set")
    rebuilder = Rebuilder(vm.heap)
    finish = rebuilder.build(result)
    for generator in vm.generators:
        generator.drop()
    graph = vm.tracing.finish(rebuilder.tensors)
    if any(isinstance(tensor, FakeTensor) for tensor in graph.constants.values()):
        raise Unsupported("a tensor was made in a way that cannot be recorded")
    check_graph(graph)
    vm.heap.guard_aliasing()
    needs_autograd = _needs_autograd(vm, graph, rebuilder)
    check = vm.heap.guards.build([older.source for older in vm.heap.inputs], rebuilder.sources)
    return Captured(check, graph, finish, needs_autograd, vm.modes.autocast)


def _needs_autograd(vm: Interpreter, graph: Graph, rebuilder: Rebuilder) -> bool:
    """Whether anything that outlives the call has a history, or is a view of something that may have one."""
    fakes = dict(zip(graph.inputs, (older.stand_in for older in vm.heap.inputs)))
    if any(fakes[value].grad_fn is not None for value in written_inputs(graph)):
        raise Unsupported("an argument is changed in place by an op that needs gradients", "Change a clone of it.")
    owner = owners(graph)
    views = [fakes[owner[value]] for value in graph.outputs if owner[value] in fakes]
    return any(tensor.requires_grad for tensor in (*rebuilder.tensors, *views))
