"""The public `Program`: a graph as a module, which runs natively."""

from __future__ import annotations

from typing import Any

import torch

from torchwick import torch_private
from torchwick.runtime.backends import native_backend
from torchwick.runtime.function import Compiler, Settings
from torchwick.runtime.graph import Graph

# Whatever cannot be compiled is replayed, which is all that a program promises.
_SETTINGS = Settings(native_backend, fullgraph=False, disabled=False, is_quiet=True)


def _module_of(model: Any) -> torch.nn.Module:
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()


def state_of(model: Any) -> dict[str, torch.Tensor]:
    """The parameters and buffers of a module, or of the module that a method is bound to."""
    module = _module_of(model)
    return dict(module.named_parameters()) | dict(module.named_buffers())


class Program(torch.nn.Module):
    """What `trace` returns. It has the model's parameters and buffers under their names, and its `graph`."""

    def __init__(self, model: Any, graph: Graph) -> None:
        super().__init__()
        _mirror(_module_of(model), self)
        names = {id(tensor): tuple(name.split(".")) for name, tensor in state_of(model).items()}
        # Through `vars`, since the model may have members of the same names.
        vars(self).update(
            _graph=graph,
            _sources=[names.get(id(tensor), tensor) for tensor in graph.constants],
            torchwick_compiler=Compiler(graph._replay, _SETTINGS),
        )

    _graph: Graph
    _sources: list[Any]
    torchwick_compiler: Compiler

    @property
    def graph(self) -> Graph:
        return self._graph

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        constants = [self._member(source) if type(source) is tuple else source for source in self._sources]
        return self._graph._run(self._compiled, constants, args, kwargs)

    def _member(self, path: tuple[str, ...]) -> Any:
        member: Any = self
        for name in path:
            member = torch.nn.Module.__getattr__(member, name)
        return member

    def _compiled(self, *tensors: torch.Tensor) -> Any:
        return self.torchwick_compiler.call(tensors, {})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"torchwick_compiler": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, torchwick_compiler=Compiler(state["_graph"]._replay, _SETTINGS))


def _mirror(source: torch.nn.Module, copy: torch.nn.Module) -> torch.nn.Module:
    """Gives `copy` the same tree of members, and none of the code."""
    copy.training = source.training
    parameters, buffers, children = torch_private.MODULE_MEMBER_TABLES
    for table in (parameters, buffers):
        vars(copy)[table].update(vars(source)[table])
    torch_private.transient_buffer_names(copy).update(torch_private.transient_buffer_names(source))
    present = {name: child for name, child in vars(source)[children].items() if child is not None}
    vars(copy)[children].update({name: _mirror(child, torch.nn.Module()) for name, child in present.items()})
    return copy
