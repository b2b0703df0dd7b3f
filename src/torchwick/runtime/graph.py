"""The public `Graph`: a traced graph, together with the way its arguments and results nest."""

from __future__ import annotations

import contextvars
import copy
import functools
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from torchwick.autograd.attention import with_attention_fused
from torchwick.dispatch import checks, seeding
from torchwick.dispatch.replay import Runner, replay_subgraph, replay_traced
from torchwick.dispatch.replay_writer import REMEDY
from torchwick.errors import Error, GuardFailed, Unsupported, describe
from torchwick.frontend.control_flow import paths
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import tensors
from torchwick.ir import graph as ir
from torchwick.ir.checker import check_graph
from torchwick.ir.printer import format_graph
from torchwick.ir.structure import flatten, is_same_constant
from torchwick.ops import primitives
from torchwick.ops.table import aten
from torchwick.runtime.nesting import Nesting
from torchwick.runtime.overlap import overlapping
from torchwick.runtime.patterns import Addition, Arguments, Results, Signature, built, require_order
from torchwick.runtime.saving import pickling

_capturing: contextvars.ContextVar[Any] = contextvars.ContextVar("capturing", default=None)


class Replay:
    """Takes a graph's constants and inputs, and runs it on PyTorch's kernels."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self.edits_history = any(
            node.op in (aten.detach_.default, primitives.custom_function) for node in graph.all_nodes()
        )
        self.needs_real_tensors = any(node.op in (*seeding.OPS, checks.expect_offset) for node in graph.all_nodes())

    @functools.cached_property
    def run(self) -> Runner:
        return replay_traced(self._graph)

    @functools.cached_property
    def run_in_capture(self) -> Runner:
        fused = with_attention_fused(self._graph)
        return self.run if fused is None else replay_traced(fused)

    def __call__(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return self.run(*tensors)


@handles(Replay.__call__)
def _replay_into_capture(vm: Any, replay: Replay, *fakes: torch.Tensor) -> Any:
    replay = vm.heap.pin(replay)
    if replay.edits_history and primitives.needs_autograd(fakes):
        raise Unsupported("a graph holds `detach_` or a custom autograd function, and gradients are needed")
    if replay.needs_real_tensors:
        raise Unsupported("a graph seeds a generator or reads a storage offset")
    token, test = _capturing.set(vm), checks.identity_test.set(vm.heap.identical)
    try:
        return tensors.recorded(vm, replay.run_in_capture, *fakes)
    finally:
        _capturing.reset(token)
        checks.identity_test.reset(test)


@primitives.PrimitiveOp
def _carried_number(tensor: Any) -> Any:
    """A Python number that a branch or a loop holds as a tensor. A capture cannot look at it, and needs no example."""
    vm = _capturing.get()
    return tensor.item() if vm is None else paths.as_number(vm, tensor, float if tensor.is_floating_point() else int)


def subgraph_runner(graph: ir.Graph) -> Runner:
    """For a part of a graph that came from the front end, and will be captured again."""
    nodes = list(map(copy.copy, graph.nodes))
    for node in nodes:
        node.op = _carried_number if node.op is aten._local_scalar_dense.default else node.op
    return replay_subgraph(graph.with_nodes(nodes))


class Graph:
    """What `make_graph` returns. Call it like the function that it was made from."""

    def __init__(
        self,
        graph: ir.Graph,
        arguments: Nesting | Signature,
        results: Nesting | Results,
        names: list[str],
        written: Sequence[int] = (),
        replaced: Mapping[int, int] | None = None,
    ) -> None:
        """`names` are the positional parameters. The last outputs go into the `written` constants and inputs.

        `replaced` gives the output that takes the place of an input, in the list or object that held it.
        """
        check_graph(graph)
        self._graph = graph
        self._arguments = arguments
        self._results = results
        self._names = names
        self._written = tuple(written)
        self._replay = Replay(graph)
        self._constants = tuple(graph.constants.values())
        self._replaced = dict(replaced or {})

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        """Each has an `op`, `args`, `kwargs`, `inputs`, `outputs`, `subgraphs` and a `location`."""
        return tuple(self._graph.nodes)

    @property
    def constants(self) -> tuple[torch.Tensor, ...]:
        """The tensors that the function closed over, which are read afresh on every call, and its literals."""
        return self._constants

    @property
    def _added(self) -> Sequence[Addition]:
        return self._results.added if isinstance(self._results, Results) else ()

    def ops(self) -> list[str]:
        """The names of the ops in order, with those of each subgraph after the node that holds it."""
        return [str(node.op) for node in self._graph.all_nodes()]

    def to_fx(self) -> torch.fx.GraphModule:
        """The same ops as an FX module. It shares the constants, and does not check its arguments."""
        from torchwick.runtime.fx import to_fx

        if self._replaced or self._added:
            raise Error("FX cannot assign to an argument, as this graph does\n  Have the model return the new tensors.")
        return to_fx(self._graph, self._arguments, self._results, self._names, self._written)

    def __str__(self) -> str:
        return format_graph(self._graph)

    def __deepcopy__(self, memo: Any) -> Graph:
        return self

    def __reduce__(self) -> Any:
        return pickling.reduced(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self._bind(args, kwargs)
        self._require_apart((*self._constants, *arguments.tensors), self._written)
        return self._apply(self._replay, self._constants, arguments.tensors, arguments)

    def _bind(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        if isinstance(self._arguments, Signature):
            return self._arguments.bind(args, kwargs)
        return Arguments(self._inputs_in(self._arguments, args, kwargs), {}, [])

    def _require_apart(self, sources: Sequence[torch.Tensor], written: Collection[int]) -> None:
        """For constants and inputs that only get their new contents at the end."""
        if written and (pair := overlapping(sources, written)):
            values = [*self._graph.constants, *self._graph.inputs]
            target, other = (f"`{values[position].name or 'a constant'}`" for position in pair)
            raise GuardFailed(f"the graph writes to {target} last, so it may not share memory with {other}")

    def _apply(self, replay: Any, constants: Sequence[Any], inputs: Sequence[Any], arguments: Arguments) -> Any:
        places = arguments.places
        for position in self._replaced:
            if position not in places or isinstance(places[position].owner, tuple):
                name = self._graph.inputs[position].name
                raise GuardFailed(f"the program assigns to `{name}`, which must be in a list, a dict or an object")
        sources = (*constants, *inputs)
        outputs = replay(*sources)
        for position, output in self._replaced.items():
            places[position].set(outputs[output])
        for container, key, pattern in self._added:
            arguments.place(container, key).set(built(pattern, outputs))
        for position, contents in zip(self._written, outputs[len(self._results.places) :]):
            primitives.write_back(sources[position], contents)
        return self._results.join(outputs)

    def _inputs_in(self, expected: Nesting, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        for name in self._names[len(args) :]:
            args += (kwargs.pop(name),) if name in kwargs else ()
        by_name = {name: kwargs[name] for name in expected.keywords if name in kwargs} | kwargs
        leaves, structure = flatten((args, by_name))
        if structure != expected.structure:
            wanted = expected.join(["tensor"] * len(expected.places))
            given = structure.rebuilt(["..."] * len(leaves))
            raise GuardFailed(describe(f"the graph takes (args, kwargs) like {wanted}, and got {given}", None, REMEDY))
        for place, (leaf, fixed) in enumerate(zip(leaves, expected.leaves)):
            if not (isinstance(leaf, torch.Tensor) if place in expected.places else is_same_constant(leaf, fixed)):
                wanted = "a tensor" if place in expected.places else reprlib.repr(fixed)
                raise GuardFailed(
                    describe(f"the graph was given {reprlib.repr(leaf)} in place of {wanted}", None, REMEDY)
                )
        require_order(expected.ordered, kwargs)
        return [leaves[place] for place in expected.places]
