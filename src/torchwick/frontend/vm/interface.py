"""What making a call needs from the interpreter."""

from __future__ import annotations

from typing import Protocol

from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.vm.hints import DataDependentHints
from torchwick.frontend.vm.repeats import Repeats


class CallRunner(CallContext, Protocol):
    desugars: bool
    hints: DataDependentHints
    constant_calls: int
    repeats: Repeats
