"""The back ends, each of which turns a captured graph into a function from tensors to tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchwick.dispatch.replay import Runner
from torchwick.ir.graph import Graph
from torchwick.runtime.runners import Backend, Tally, eager_backend

if TYPE_CHECKING:
    from torchwick.autograd.backward import Tape


def native_backend(graph: Graph, tape: Tape | None, tally: Tally, may_append: bool = False) -> Runner:
    """A caller that says `may_append` must settle each run. See `llvm.appending`."""
    from torchwick.runtime.native import native_runner  # a stored capture needs none of it

    return native_runner(graph, tape, tally, may_append)


BACKENDS: dict[str, Backend] = {
    "native": native_backend,
    "torchwick": native_backend,
    "inductor": native_backend,
    "eager": eager_backend,
    "aot_eager": eager_backend,
}


def named_backend(backend: Any) -> Backend:
    """For `compile`'s argument. Where a function is not to be used, its graphs run on PyTorch's kernels."""
    name = "native" if backend is None else "eager" if callable(backend) else backend
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: give a function, or one of {', '.join(map(repr, BACKENDS))}")
    return BACKENDS[name]
