"""Saving and restoring the random streams that some ops draw from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from torchwick.ir.graph import leaves
from torchwick.ir.types import TensorType


class RandomState:
    """The present state of some generators, and of the default ones of the CPU and some devices."""

    def __init__(self, generators: Iterable[torch.Generator], devices: Iterable[torch.device]) -> None:
        self._generators = [(generator, generator.get_state()) for generator in (torch.default_generator, *generators)]
        accelerators = [device for device in set(devices) if device.type not in ("cpu", "meta")]
        self._devices = [(device, torch.get_device_module(device).get_rng_state(device)) for device in accelerators]

    @staticmethod
    def used_by(arguments: Any) -> RandomState:
        """For the arguments of ops, with types in place of tensors."""
        devices = [*leaves(torch.device, arguments), *(type.device for type in leaves(TensorType, arguments))]
        return RandomState(leaves(torch.Generator, arguments), devices)

    def restore(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)
