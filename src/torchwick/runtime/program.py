"""The public `Program`: graphs as a module, which runs natively."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchwick.dispatch.aliasing import written_inputs
from torchwick.dispatch.fake_tensor import is_wrapper_subclass
from torchwick.dispatch.hooks import is_compiling
from torchwick.errors import Error, describe
from torchwick.frontend.breaks.starts import Invocation
from torchwick.host import torch_private
from torchwick.ir.regions import GrowingLoop
from torchwick.ir.symbolic import Symbolic
from torchwick.ops import primitives
from torchwick.runtime import fitting, stance
from torchwick.runtime.backends import native_backend
from torchwick.runtime.function import Compiler
from torchwick.runtime.graph import Graph
from torchwick.runtime.overlap import overlapping
from torchwick.runtime.patterns import Arguments, Signature
from torchwick.runtime.settings import Settings

# Whatever cannot be compiled is replayed, which is all that a program promises.
_SETTINGS = Settings(native_backend, fullgraph=False, disabled=False, is_quiet=True)

Path = tuple[str, ...]


def module_of(model: Any) -> torch.nn.Module:
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()


def state_of(model: Any) -> dict[str, torch.Tensor]:
    """The parameters and buffers of a module, or of the module that a method is bound to."""
    module = module_of(model)
    state: dict[str, Any] = dict(module.named_parameters()) | dict(module.named_buffers())
    has_wrappers = any(is_wrapper_subclass(type(tensor)) for tensor in state.values())
    return state_of(mirror(module, torch.nn.Module())) if has_wrappers else state


def tables_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Its parameters, buffers and children, to be changed without the checks on their names."""
    return [vars(module)[table] for table in torch_private.MODULE_MEMBER_TABLES]


class Variant:
    """One graph of a method, which serves the sizes that pass its guards."""

    def __init__(self, graph: Graph, sources: Sequence[Path | torch.Tensor], frozen: Sequence[int] = ()) -> None:
        """`sources` give the graph's constants. The `frozen` constants and inputs would get a wrong gradient."""
        self.graph = graph
        self.sources = list(sources)
        self.frozen = tuple(frozen)
        self.torchwick_compiler = Compiler(graph._replay, _SETTINGS)
        self._expects_other_sizes = any(isinstance(node.regions, GrowingLoop) for node in graph._graph.all_nodes())
        self.layouts = fitting.layouts_for(graph._graph)

    @functools.cached_property
    def _written(self) -> set[int]:
        """Positions among the constants and inputs."""
        graph = self.graph._graph
        sources = [*graph.constants, *graph.inputs]
        changed = written_inputs(dataclasses.replace(graph, inputs=sources))
        return {*map(sources.index, changed), *self.graph._written}

    @staticmethod
    def of(graph: Graph, state: Mapping[str, torch.Tensor], frozen: Sequence[int] = ()) -> Variant:
        paths = {id(tensor): tuple(name.split(".")) for name, tensor in state.items()}
        return Variant(graph, [paths.get(id(tensor), tensor) for tensor in graph.constants], frozen)

    def __reduce__(self) -> Any:
        return Variant, (self.graph, self.sources, self.frozen)

    def constants_in(self, program: Program) -> list[torch.Tensor]:
        return [_member(program, source) if isinstance(source, tuple) else source for source in self.sources]

    def compiled(self, *tensors: torch.Tensor) -> Any:
        for position in self.frozen:
            if tensors[position].requires_grad and torch.is_grad_enabled():
                name = [*self.graph._graph.constants, *self.graph._graph.inputs][position].name
                cause = f"`{name}` needs a gradient, which the program's custom autograd functions were not asked for"
                raise Error(describe(cause, None, "Call it under torch.no_grad(), or export it with that gradient on."))
        if self._expects_other_sizes and not is_compiling() and not torch_private.is_intercepted():
            self._expects_other_sizes = False
            self._compile_for_any_length(tensors)
        return self.torchwick_compiler.call(tensors, {})

    def _compile_for_any_length(self, tensors: tuple[torch.Tensor, ...]) -> None:
        """A generator's next prompt will have another length, so code for this one alone would be wasted. Its batch
        stays fixed until it changes, as decoding a few rows is then much faster."""
        inputs = self.graph._graph.inputs
        varying = {
            id(tensor): {
                dim: size.text for dim, size in enumerate[Any](value.type.shape) if dim and type(size) is Symbolic
            }
            for value, tensor in zip(inputs, tensors[len(tensors) - len(inputs) :])
        }
        if stance.current().stance == "default":
            self.torchwick_compiler.variant_ahead(Invocation(tensors, {}, self.graph._replay), varying)

    def run(self, program: Program, arguments: Arguments, layouts: Sequence[Any]) -> Any:
        inputs = [fitting.laid_out(tensor, strides) for tensor, strides in zip(arguments.tensors, layouts)]
        constants = self.constants_in(program)
        pairs = enumerate(zip(arguments.tensors, inputs), len(constants))
        copied = {position: pair for position, pair in pairs if pair[0] is not pair[1]}
        self.graph._require_apart((*constants, *arguments.tensors), self._written if copied else self.graph._written)
        result = self.graph._apply(self.compiled, constants, inputs, arguments)
        for position, (given, used) in copied.items():
            if position in self._written:
                primitives.write_back(given, used)
        return result

    def takes_as_they_are(self, program: Program, inputs: Sequence[torch.Tensor]) -> bool:
        """For a graph without writes. A capture cannot tell which tensors will share memory, so it is told no."""
        if is_compiling() or (layouts := self.layouts(*(tensor.shape for tensor in inputs))) is None:
            return False
        if None in layouts or not all(map(fitting.has_strides, inputs, layouts)):
            return False
        return not (self.graph._written and overlapping((*self.constants_in(program), *inputs), self.graph._written))


def _member(module: Any, path: Path) -> Any:
    for name in path:
        module = torch.nn.Module.__getattr__(module, name)
    return module


@dataclass
class Method:
    """The first variant is the most general. All have the same signature."""

    variants: list[Variant]
    limits: Sequence[fitting.Limit] = ()
    in_place: Variant | None = None  # a trace as it was before `force_outplace`, for the calls that need that

    def call(self, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = self.variants[0]
        arguments = first.graph._bind(args, kwargs)
        as_they_are = [None] * len(arguments.tensors)
        if self.in_place and not first.takes_as_they_are(program, arguments.tensors):
            return self.in_place.run(program, arguments, as_they_are)
        if not isinstance(first.graph._arguments, Signature):
            return first.run(program, arguments, as_they_are)
        fitting.require_in_range(first.graph._graph, self.limits, arguments.tensors)
        shapes = [tensor.shape for tensor in arguments.tensors]
        for variant in self.variants:
            if (layouts := variant.layouts(*shapes)) is not None:
                return variant.run(program, arguments, layouts)
        raise fitting.why_not(first.graph._graph, arguments.tensors)


class BoundMethod:
    """A method of a program. It has a `graph` too."""

    def __init__(self, program: Program, method: Method) -> None:
        self._program = program
        self._method = method

    @property
    def graph(self) -> Graph:
        return self._method.variants[0].graph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method.call(self._program, args, kwargs)


class Program(torch.nn.Module):
    """What `trace`, `export` and `load` return: the model's parameters and buffers under their names, and graphs."""

    _methods: dict[str, Method]

    def __init__(self, model: Any, methods: dict[str, Method]) -> None:
        super().__init__()
        mirror(module_of(model), self)
        vars(self)["_methods"] = methods  # the model may have a member of the same name

    @property
    def methods(self) -> dict[str, Callable[..., Any]]:
        """By name. Each is also an attribute, and has a `graph`."""
        return {name: BoundMethod(self, method) for name, method in self._methods.items()}

    @property
    def graph(self) -> Graph:
        """That of `forward`, or else of the first method."""
        return (self._methods.get("forward") or next(iter(self._methods.values()))).variants[0].graph

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" not in self._methods:
            raise Error(f"the program has no `forward`\n  Call one of its methods: {', '.join(self._methods)}.")
        return self._methods["forward"].call(self, args, kwargs)

    @property
    def torchwick_compiler(self) -> Compiler:
        """For `stats`, which adds up its parts."""
        whole = Compiler(self, _SETTINGS)
        variants = (variant for method in self._methods.values() for variant in (*method.variants, method.in_place))
        whole.parts = dict(enumerate(filter(None, variants)))
        return whole

    def __getattr__(self, name: str) -> Any:
        methods = vars(self).get("_methods", {})
        return BoundMethod(self, methods[name]) if name in methods else super().__getattr__(name)


@functools.cache
def _taken_names() -> frozenset[str]:
    return frozenset([*dir(Program), *dir(torch.nn.Module())]) - {"forward"}


def is_method_name(name: Any) -> bool:
    return type(name) is str and name.isidentifier() and not name.startswith("_") and name not in _taken_names()


def mirror(source: torch.nn.Module, copy: torch.nn.Module) -> torch.nn.Module:
    """Gives `copy` the same tree of members, and none of the code, not even a tensor subclass's."""
    copy.training = source.training
    (*tensors, children) = tables_of(source)
    (*tensor_copies, child_copies) = tables_of(copy)
    for table, table_copy in zip(tensors, tensor_copies):
        for name, tensor in table.items():
            if is_wrapper_subclass(type(tensor)):
                child_copies[name] = mirror(_as_module(tensor), torch.nn.Module())
            else:
                table_copy[name] = tensor
    torch_private.transient_buffer_names(copy).update(torch_private.transient_buffer_names(source))
    for name, child in children.items():
        if child is not None:
            mirror(child, child_copies.setdefault(name, torch.nn.Module()))
    return copy


def _as_module(wrapper: Any) -> torch.nn.Module:
    """Its buffers are the tensors that the wrapper holds."""
    module = torch.nn.Module()
    tables_of(module)[1].update({name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]})
    return module
