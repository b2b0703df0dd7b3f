"""What the interpreter knows about functions that it cannot, or need not, interpret.

Each is pure (run now, on safe arguments), a query (run now, and again by the guards), deferred (logged as an effect),
or modelled. Any other native function is unknown, and ends the capture.
"""

from torchwick.frontend.library import (
    attention,
    autograd,
    class_statements,
    deferred,
    distributed,
    iteration,
    objects,
    operators,
    optimizers,
    python,
    pytorch,
    transforms,
)
from torchwick.frontend.library.methods import call_native
from torchwick.frontend.library.registry import HANDLERS

__all__ = [
    "HANDLERS",
    "attention",
    "autograd",
    "call_native",
    "class_statements",
    "deferred",
    "distributed",
    "iteration",
    "objects",
    "operators",
    "optimizers",
    "python",
    "pytorch",
    "transforms",
]
