"""Saving and restoring the random streams that some ops draw from."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import torch

from torchwick.dispatch.schema import behaviour
from torchwick.ir.graph import Graph, Value, leaves, map_leaves
from torchwick.ir.types import TensorType
from torchwick.ops.table import aten

# It is marked as random, but rejects dropout.
_NEVER_DRAW = (aten._scaled_dot_product_flash_attention_for_cpu.default,)


class RandomState:
    """The present state of some generators, and of the default ones of the CPU and some devices."""

    def __init__(
        self,
        generators: Iterable[torch.Generator],
        devices: Iterable[torch.device],
        streams: Iterable[random.Random] = (),
    ) -> None:
        self._streams = [(stream, stream.getstate()) for stream in set(streams)]
        self._generators = [(generator, generator.get_state()) for generator in (torch.default_generator, *generators)]
        accelerators = [device for device in set(devices) if device.type not in ("cpu", "meta")]
        self._devices = [(device, torch.get_device_module(device).get_rng_state(device)) for device in accelerators]

    @staticmethod
    def used_by(arguments: Any) -> RandomState:
        """For the arguments of ops, with types in place of tensors."""
        devices = [*leaves(torch.device, arguments), *(type.device for type in leaves(TensorType, arguments))]
        return RandomState(leaves(torch.Generator, arguments), devices, leaves(random.Random, arguments))

    def restore(self) -> None:
        for stream, words in self._streams:
            stream.setstate(words)
        for generator, state in self._generators:
            generator.set_state(state)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)


def draws_in(graph: Graph) -> list[Any] | None:
    """The arguments of a graph's random ops, for `RandomState.used_by`; None if it has none."""
    nodes = [node for node in graph.all_nodes() if behaviour(node.op).is_random and node.op not in _NEVER_DRAW]
    return [map_leaves(Value, lambda value: value.type, (node.args, node.kwargs)) for node in nodes] or None
