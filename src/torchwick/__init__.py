"""A graph-capture stack and CPU compiler for PyTorch programs. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from torchwick import importing

with importing.without_collecting():
    from torchwick.dispatch.control_flow import cond, scan, while_loop
    from torchwick.dispatch.dispatcher import Layer
    from torchwick.dispatch.fake_mode import FakeMode
    from torchwick.dispatch.fake_tensor import FakeTensor
    from torchwick.dispatch.hooks import is_compiling
    from torchwick.dispatch.operator import Operator
    from torchwick.errors import BranchMismatch, DataDependent, Error, GraphBreak, GuardFailed, LoadError, TraceWarning
    from torchwick.frontend.markers import disable, graph_break
    from torchwick.native import threads as _threads  # noqa: F401  (it must see every fork)
    from torchwick.report.api import explain
    from torchwick.runtime.stance import set_stance

if TYPE_CHECKING:
    from torchwick.runtime.api import compile, reset, stats
    from torchwick.runtime.decompositions import decompositions, register_decomposition
    from torchwick.runtime.exporting.api import export
    from torchwick.runtime.graph import Graph
    from torchwick.runtime.program import Program
    from torchwick.runtime.recording import make_graph, trace
    from torchwick.runtime.saving.api import load, save
else:
    __getattr__ = importing.LazyNames(
        globals(),
        {
            **dict.fromkeys(["compile", "reset", "stats"], "torchwick.runtime.api"),
            **dict.fromkeys(["decompositions", "register_decomposition"], "torchwick.runtime.decompositions"),
            "export": "torchwick.runtime.exporting.api",
            "Graph": "torchwick.runtime.graph",
            "Program": "torchwick.runtime.program",
            **dict.fromkeys(["make_graph", "trace"], "torchwick.runtime.recording"),
            **dict.fromkeys(["load", "save"], "torchwick.runtime.saving.api"),
        },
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
    "register_decomposition",
    "reset",
    "save",
    "scan",
    "set_stance",
    "stats",
    "trace",
    "while_loop",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
