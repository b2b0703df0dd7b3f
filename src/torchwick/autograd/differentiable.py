"""Runs a graph whose results take gradients: one native forward pass, and an autograd node for each segment."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from typing import Any

import torch

from torchwick.autograd.backward import Joint, View
from torchwick.autograd.nodes import Backward, BackwardCompiler
from torchwick.autograd.replay import ForwardReplay, SavedCall
from torchwick.autograd.splitting import SplitGraphs, split
from torchwick.dispatch import collectives
from torchwick.dispatch.aliasing import owners
from torchwick.ir.graph import Graph
from torchwick.passes.lowering import lower


class Differentiable:
    def __init__(self, joint: Joint, visible: int, compiler: BackwardCompiler) -> None:
        """The first `visible` outputs are the program's."""
        self._inputs = len(joint.graph.inputs)
        self._visible = slice(self._inputs, self._inputs + visible)
        self._count = self._inputs + len(joint.graph.outputs)
        self._replay = ForwardReplay(joint)
        self._passed_on = joint.passed_on
        links = [(number, link) for number, link in enumerate(joint.links) if link.results]
        gradients = [[place for place in (*link.gradients, link.flags) if place is not None] for _, link in links]
        self._results = sorted(set(range(self._inputs, self._count)).difference(*gradients))
        positions = [[place - self._inputs for place in places] for places in (self._results, *gradients)]
        parts = split(lower(joint.graph), positions[0], positions[1:])
        self._symbols = len(parts.symbols)
        for (_, link), saved in zip(links, parts.saved):
            link.unwatched |= self._sharing_with(link.unwatched, parts.forward, saved)
        self._backward = backward = [
            Backward(*link, graph, saved, compiler)
            for link, graph, saved in zip(links, parts.backward, self._saved_places(parts))
        ]
        if parts.symbols:  # compiling may assume more about them, which the forward pass must check
            self.compile_backward()
        kept = {place for segment in backward for place in (*segment.saved, *segment.held)}
        self._kept_results = [place for place in self._results if place in kept]
        self._steps = _in_order([*backward, *map(_Viewing, joint.views)])
        self._forward = compiler.compile(parts.forward)

    def compile_backward(self) -> None:
        for segment in self._backward:
            segment.compile()

    def _saved_places(self, parts: SplitGraphs) -> list[list[int]]:
        """What the caller cannot reach has a place after all the others."""
        outputs = parts.forward.outputs
        known = {id(value): place for value, place in zip(outputs, self._results)}
        known |= {id(value): place for place, value in enumerate(parts.forward.inputs)}
        return [[known.get(id(outputs[at]), self._count + at) for at in saved] for saved in parts.saved]

    def _sharing_with(self, places: set[int], forward: Graph, saved: list[int]) -> set[int]:
        """The saved values of which the results at these places are views."""
        results = [value for place, value in zip(self._results, forward.outputs) if place in places]
        owner = owners(forward) if results else {}
        shared = {owner[value] for value in results}
        return {self._count + at for at in saved if forward.outputs[at] in shared}

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        call = SavedCall(self._replay, args)
        if self._replay.has_collectives:
            with collectives.logged_in(call.exchanged):
                outputs = self._forward(*args)
        else:
            outputs = self._forward(*args)
        tensors: list[Any] = [*args[: self._inputs], *[None] * (self._count - self._inputs), *outputs]
        for place, result in zip(self._results, outputs):
            tensors[place] = result
        for place in self._passed_on:  # eager would let the caller write to it
            tensors[place] = _apart(tensors[place])
        call.begin(outputs[len(outputs) - self._symbols :])
        values = [*call.snapshots, *tensors[self._inputs :]]
        for place in self._kept_results:
            values[place] = values[place].detach()
        with torch.enable_grad():
            for step in self._steps:
                step.attach(call, tensors, values)
        return tuple(tensors[self._visible])


def _apart(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, at the same place in a storage of its own, so that its views can be taken again."""
    layout: Any = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *layout)


def _in_order(steps: list[Backward | _Viewing]) -> list[Backward | _Viewing]:
    maker = {place: step for step in steps for place in step.results}
    needs = {step: [maker[place] for place in step.sources if place in maker] for step in steps}
    return list(graphlib.TopologicalSorter(needs).static_order())


class _Viewing:
    def __init__(self, view: View) -> None:
        self.results = [view.place]
        self.sources = [view.parent]
        self._is_tracked = view.is_tracked

    def attach(self, call: SavedCall, tensors: list[Any], values: Sequence[Any]) -> None:
        view, parent = tensors[self.results[0]], tensors[self.sources[0]]
        with torch.set_grad_enabled(self._is_tracked):
            is_reshaped = view.numel() == parent.numel() and view.is_contiguous() and parent.is_contiguous()
            layout = view.shape, view.stride(), view.storage_offset()
            tensors[self.results[0]] = parent.view(view.shape) if is_reshaped else parent.as_strided(*layout)
