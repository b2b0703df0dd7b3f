"""Runs a program in CPython on stand-ins for its arguments, and gives the graph with the checks that it needs."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchwick.dispatch import checks
from torchwick.dispatch.aliasing import possible_inputs, written_values
from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.schema import behaviour
from torchwick.dispatch.seeding import Seeding, manual_seed
from torchwick.dispatch.tracing import Tracing
from torchwick.dispatch.watching import watched
from torchwick.errors import Location, Unsupported
from torchwick.host.pysource import positional_names
from torchwick.ir import graph as ir
from torchwick.ir.structure import flatten
from torchwick.ir.types import TensorType
from torchwick.runtime.graph import Graph
from torchwick.runtime.nesting import Nesting
from torchwick.runtime.program import state_of
from torchwick.runtime.unseen.bytecode import may_tell_tensors_apart, seeds_from_entropy
from torchwick.runtime.unseen.frames import Onlooker
from torchwick.runtime.unseen.mode import Recording
from torchwick.runtime.unseen.reachable import reachable_from, users_code
from torchwick.runtime.unseen.text import numbers_formatted, require_no_frozen_text


@dataclasses.dataclass
class Identity:
    """That an input is, or is not, another input or a tensor that the program holds."""

    input: int
    other: int | torch.Tensor
    is_same: bool
    location: Location | None = None


@dataclasses.dataclass
class Recorded:
    graph: ir.Graph
    arguments: Nesting
    results: Nesting
    names: list[str]
    identities: list[Identity]

    def public(self, graph: ir.Graph, written: Sequence[int] = ()) -> Graph:
        """For the recorded graph, or a rewrite of it."""
        constants = dict(graph.constants)
        tests = []
        for identity in self.identities:
            if isinstance(identity.other, int):
                other = graph.inputs[identity.other]
            else:
                other = ir.Value(TensorType.of(identity.other))
                constants[other] = identity.other
            operands = graph.inputs[identity.input], other, identity.is_same
            tests.append(ir.Node(checks.expect_identity, operands, {}, None, graph.grad_enabled, identity.location))
        added = len(constants) - len(graph.constants)
        written = [position + added * (position >= len(graph.constants)) for position in written]
        graph = dataclasses.replace(graph, constants=constants, nodes=[*tests, *graph.nodes])
        return Graph(graph, self.arguments, self.results, self.names, written)


class _StartAgain(BaseException):
    """The program is about to tell apart two stand-ins for one tensor."""


class Run:
    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._fn = fn
        self._args = args
        self._kwargs = kwargs
        self._arguments, self._examples = Nesting.split((args, kwargs))
        self._arguments.keywords = tuple(kwargs)
        self._held = reachable_from(fn)
        self._known = self._held | reachable_from(args, kwargs)
        self._firsts = list(range(len(self._examples)))  # for each input, the one whose stand-in it shares

    def closes_over(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._held

    def repeated(self, attempt: Callable[[Run], Recorded]) -> Recorded:
        """A tensor that is given twice has two stand-ins, unless the program turns out to compare them."""
        while True:
            try:
                with contextlib.suppress(_StartAgain):
                    return attempt(self)
            except Unsupported as reason:
                raise reason.for_user() from None

    def through(self, route: Route, stand_in: Callable[[Any], torch.Tensor]) -> Recorded:
        assert route.tracing is not None
        tracing = route.tracing
        names = positional_names(self._fn, len(self._args))
        self._route = route
        self._inputs = list[torch.Tensor]()
        self._identities = dict[Any, Identity]()
        labels = _labels(dict(zip(names, self._args)) | self._kwargs)
        for position, (example, first, label) in enumerate(zip(self._examples, self._firsts, labels, strict=True)):
            self._inputs.append(stand_in(example) if first == position else self._inputs[first])
            tracing.declare_input(self._inputs[-1], label)
            if first != position:
                self._identities[position, first] = Identity(position, first, True)
            elif self._inputs[-1] is example and self.closes_over(example):  # its two roles cannot be told apart
                self._identities[position, id(example)] = Identity(position, example, True)
        results, outputs = self._call(tracing)
        graph = tracing.finish(outputs)
        self._require_no_hidden_alias(graph)
        known = {id(tensor): name for name, tensor in state_of(self._fn).items()}
        for value, tensor in graph.constants.items():
            value.name = known.get(id(tensor), "")
        return Recorded(graph, self._arguments, results, names, list(self._identities.values()))

    def _call(self, tracing: Tracing) -> tuple[Nesting, list[Any]]:
        args, kwargs = self._args, self._kwargs
        if any(given is not example for given, example in zip(self._inputs, self._examples)):
            args, kwargs = self._arguments.join(self._inputs)
        seeding = Seeding(self._route.top, tracing)
        onlooker = Onlooker(kwargs.keys(), self._note_test)
        dispatcher = Dispatcher(dataclasses.replace(self._route, top=seeding), public=True)
        mode = Recording(dispatcher, onlooker)
        closely = onlooker.at_every_call() if self._needs_every_call() else contextlib.nullcontext()
        seeding.start(found for found in self._known.values() if issubclass(type(found), torch.Generator))
        try:
            with numbers_formatted(), watched(dispatcher, mode), closely:
                returned = self._fn(*args, **kwargs)
            seeding.finish()
        finally:
            seeding.remove_marks()
        results, outputs = Nesting.split(returned)
        require_no_frozen_text(results.leaves, mode.shown | tracing.scope.shown)
        self._require_repeatable(seeding)
        self._arguments.ordered = tuple(name for name in kwargs if name in onlooker.ordered)
        return results, outputs

    def _require_repeatable(self, seeding: Seeding) -> None:
        made = set(map(id, seeding.new_generators))
        if made and not made.isdisjoint(reachable_from(self._fn, self._args, self._kwargs)):
            raise Unsupported("the program makes a generator and keeps it", "Make it before the capture.")
        is_seeded = any(node.op is manual_seed for node in seeding.tracing.graph.nodes)
        if is_seeded and any(map(seeds_from_entropy, users_code(self._held.values()))):
            raise Unsupported("the program calls `seed()`, whose seed a replay would use again", "Use fork_rng().")

    def _needs_every_call(self) -> bool:
        if len(set(map(id, self._examples))) < len(self._examples) or self._has_loose_keywords():
            return True
        return len(self._examples) > 1 and any(map(may_tell_tensors_apart, users_code(self._held.values())))

    def _has_loose_keywords(self) -> bool:
        """Whether two or more may end up in a `**kwargs`."""
        try:
            named = inspect.signature(getattr(self._fn, "forward", self._fn)).parameters.keys()
        except (TypeError, ValueError):
            return len(self._kwargs) > 1
        return len(self._kwargs.keys() - named) > 1

    def _note_test(self, one: Any, other: Any, location: Location) -> None:
        places = {id(tensor): position for position, tensor in reversed(list(enumerate(self._inputs)))}
        if id(one) not in places:
            one, other = other, one
        if one is other or id(one) not in places:
            return
        position = places[id(one)]
        if id(other) in places:
            first, second = sorted((position, places[id(other)]))
            if self._examples[first] is self._examples[second]:
                self._start_again(first, second)
            self._identities[first, second] = Identity(first, second, False, location)
        elif isinstance(other, torch.Tensor) and id(other) in self._held:
            self._identities[position, id(other)] = Identity(position, other, False, location)

    def _start_again(self, first: int, second: int) -> None:
        assert self._route.tracing is not None
        if not self._route.is_fake and _has_effects(self._route.tracing.graph):
            cause = "the program compares two arguments that are one tensor, after it has written or drawn"
            raise Unsupported(cause, "Compare them first, or give it two tensors.")
        self._firsts = [first if each == second else each for each in self._firsts]
        raise _StartAgain

    def _require_no_hidden_alias(self, graph: ir.Graph) -> None:
        """`nn.Parameter(x)` makes one, with the dispatcher turned off."""
        given = {id(_storage_of(example)) for example in self._examples} - {id(None)}
        for tensor in graph.constants.values():
            if id(tensor) not in self._known and id(_storage_of(tensor)) in given:
                cause = "a tensor was made from an argument in a way that cannot be recorded"
                raise Unsupported(cause, "Make it with an ordinary op, such as .detach().")


def _storage_of(tensor: torch.Tensor) -> Any:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage() if is_plain else None


def _has_effects(graph: ir.Graph) -> bool:
    reach = possible_inputs(graph)
    return any(behaviour(node.op).is_random or any(map(reach.get, written_values(node))) for node in graph.nodes)


def _labels(arguments: dict[str, Any]) -> Iterator[str]:
    for name, argument in arguments.items():
        count = sum(isinstance(leaf, torch.Tensor) for leaf in flatten(argument)[0])
        yield from [name] if isinstance(argument, torch.Tensor) else (f"{name}_{number}" for number in range(count))
