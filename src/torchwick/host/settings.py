"""The settings of the process that change the machine code for a graph. Every cache of that code is keyed by them."""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch

from torchwick.host import openmp

(_DENORMAL,) = struct.unpack("<d", (1).to_bytes(8, "little"))  # a literal could be flushed as it is parsed


def flushes_denormals() -> bool:
    """On this thread, by `torch.set_flush_denormal` or by a library that was built with fast math."""
    return not _DENORMAL + _DENORMAL


class CodeSettings(NamedTuple):
    default_dtype: torch.dtype  # in which an integer tensor is compared with a Python float
    flushes_denormals: bool  # a tiny constant then becomes zero
    has_openmp: bool

    @staticmethod
    def current() -> CodeSettings:
        return CodeSettings(torch.get_default_dtype(), flushes_denormals(), bool(openmp.openmp_symbols()))
