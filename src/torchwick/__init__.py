"""A graph-capture stack and CPU compiler for PyTorch programs. Only `__all__` and `__version__` are public."""

import sys
from typing import TYPE_CHECKING

from torchwick.host import importing

with importing.without_collecting():
    from torchwick.control_flow.operators import cond, scan, while_loop
    from torchwick.dispatch.dispatcher import Layer
    from torchwick.dispatch.fake_mode import FakeMode
    from torchwick.dispatch.fake_tensor import FakeTensor
    from torchwick.dispatch.hooks import is_compiling
    from torchwick.dispatch.operator import Operator
    from torchwick.errors import BranchMismatch, DataDependent, Error, GraphBreak, GuardFailed, LoadError, TraceWarning
    from torchwick.frontend.steering import disable, graph_break
    from torchwick.host import openmp as _threads  # noqa: F401  (it must see every fork)
    from torchwick.quantization import weights as _weights  # noqa: F401  (`torch.load` must know its class)
    from torchwick.report.api import explain
    from torchwick.runtime.stance import set_stance

if TYPE_CHECKING:
    from torchwick.exporting.api import export
    from torchwick.exporting.saving.api import load, save
    from torchwick.quantization.api import quantize
    from torchwick.runtime.api import compile, reset, stats
    from torchwick.runtime.decompositions import decompositions, register_decomposition
    from torchwick.runtime.graph import Graph
    from torchwick.runtime.program import Program
    from torchwick.runtime.recording import make_graph, trace
    from torchwick.runtime.warming import warm_up
else:
    __getattr__ = importing.LazyNames(
        globals(),
        {
            **dict.fromkeys(["compile", "reset", "stats"], "torchwick.runtime.api"),
            **dict.fromkeys(["decompositions", "register_decomposition"], "torchwick.runtime.decompositions"),
            "export": "torchwick.exporting.api",
            "quantize": "torchwick.quantization.api",
            "warm_up": "torchwick.runtime.warming",
            "Graph": "torchwick.runtime.graph",
            "Program": "torchwick.runtime.program",
            **dict.fromkeys(["make_graph", "trace"], "torchwick.runtime.recording"),
            **dict.fromkeys(["load", "save"], "torchwick.exporting.saving.api"),
        },
    )

__version__ = "0.2.0"

# Where pickles from version 0.1.0 look for `cond`, `graph_break` and their like.
sys.modules.update(
    dict.fromkeys(["torchwick.dispatch.control_flow", "torchwick.frontend.markers"], sys.modules[__name__])
)

__all__ = [
    "BranchMismatch",
    "DataDependent",
    "Error",
    "FakeMode",
    "FakeTensor",
    "Graph",
    "GraphBreak",
    "GuardFailed",
    "Layer",
    "LoadError",
    "Operator",
    "Program",
    "TraceWarning",
    "compile",
    "cond",
    "decompositions",
    "disable",
    "explain",
    "export",
    "graph_break",
    "is_compiling",
    "load",
    "make_graph",
    "quantize",
    "register_decomposition",
    "reset",
    "save",
    "scan",
    "set_stance",
    "stats",
    "trace",
    "warm_up",
    "while_loop",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
