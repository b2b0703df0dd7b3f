"""Devices that this machine lacks.

PyTorch's C++ aborts on a tensor of such a device, so it is shown a CPU with a number of its own instead. The number
survives composite ops and autograd, and is turned back into the device when an op reaches our layers.
"""

from __future__ import annotations

import functools

import torch

from torchwick.ir.types import CPU

_disguised: list[torch.device] = []  # number n + 1 stands for the nth


@functools.cache
def is_absent(kind: str) -> bool:
    present = torch.accelerator.current_accelerator(check_available=True) if kind not in ("cpu", "meta") else None
    return kind not in ("cpu", "meta") and (present is None or present.type != kind)


def for_cpp(device: torch.device) -> torch.device:
    if device == CPU or not is_absent(device.type):
        return device
    device = torch.device(device.type, device.index or 0)
    if device not in _disguised:
        _disguised.append(device)
    return torch.device("cpu", _disguised.index(device) + 1)


def from_cpp(device: torch.device) -> torch.device:
    if device.type != "cpu":
        return torch.device("meta") if device.type == "meta" else device
    return _disguised[device.index - 1] if device.index and device.index <= len(_disguised) else CPU
