"""A graph-capture stack and CPU compiler for PyTorch programs. Only the names in `__all__` are public."""

from torchwick.errors import BranchMismatch, DataDependent, Error, GraphBreak, GuardFailed, LoadError, TraceWarning
from torchwick.runtime.api import compile, reset, stats

__all__ = [
    "BranchMismatch",
    "DataDependent",
    "Error",
    "GraphBreak",
    "GuardFailed",
    "LoadError",
    "TraceWarning",
    "compile",
    "reset",
    "stats",
]
