"""A compiled stretch, as an op that takes and returns tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchwick import torch_private
from torchwick.ir.symbolic import FUNCTIONS, Symbolic
from torchwick.ir.types import TensorType
from torchwick.native import allocating, threads, workspace
from torchwick.native.building import Built, build
from torchwick.native.jit import jit_for
from torchwick.native.partition import Stretch
from torchwick.native.target import Target
from torchwick.native.timing import Stopwatch
from torchwick.native.views import Roots
from torchwick.ops.own import OwnOp
from torchwick.ops.table import aten
from torchwick.pysource import FunctionWriter, tuple_of

# The wrapper sees only plain numbers, for which the builtins are much faster.
_FUNCTIONS = FUNCTIONS | {"max": max, "min": min, "float": float}


class NativeCall(OwnOp):
    """Its arguments are the stretch's inputs, and then the values of `symbols`."""

    is_native = True

    def __init__(self, stretch: Stretch, roots: Roots, target: Target) -> None:
        stopwatch = Stopwatch.if_wanted()
        built, wrapper = build(stretch, roots, target, stopwatch), _Wrapper(stretch, roots)
        self.kernel_count = built.kernels if built else 0
        if built:
            builtin, count = jit_for(target).builtin(built.name), len(built.numbers) + len(built.tensors)
            wrapper.call(stopwatch.around(builtin, count) if stopwatch else builtin, built)
        self.symbols = sorted(wrapper.symbols, key=repr)
        super().__init__(wrapper.finish(self.symbols), "torchwick.native")


def _run_with_workspace(builtin: Callable[..., bool], arena_bytes: int, scratch_bytes: int, *arguments: Any) -> bool:
    team = threads.team_size()
    memory = workspace.borrow(arena_bytes + team * scratch_bytes)
    held = builtin(*arguments, memory.address, team)
    workspace.give_back(memory)
    return held


class _Wrapper:
    """Writes the Python function that allocates the outputs and calls the machine code."""

    def __init__(self, stretch: Stretch, roots: Roots) -> None:
        self._stretch, self._roots = stretch, roots
        self._writer = writer = FunctionWriter("native", _FUNCTIONS)
        self._names = {value: f"t{number}" for number, value in enumerate(stretch.inputs + stretch.outputs)}
        self._targets = [node.args[0] for node in stretch.nodes if node.op is aten.copy_.default]
        self.symbols: set[Symbolic] = set()
        for value in stretch.outputs:
            writer.lines.append(f"{self._names[value]} = {self._allocation(value.type)}")

    def _allocation(self, type: TensorType) -> str:
        constant = self._writer.constant
        if maker := allocating.maker_of(type):
            return f"{constant(maker)}()"
        shape, strides = (tuple_of(map(self._number, part)) for part in (type.shape, type.strides))
        return f"{constant(torch.empty_strided)}({shape}, {strides}, dtype={constant(type.dtype)})"

    def _number(self, number: Any) -> str:
        self.symbols.update(number.symbols if type(number) is Symbolic else ())
        return repr(number)

    def call(self, builtin: Callable[..., bool], entry: Built) -> None:
        tensors = list(map([*self._stretch.inputs, *self._stretch.outputs].__getitem__, entry.tensors))
        writer, written = self._writer, {*self._stretch.outputs, *(self._roots[target] for target in self._targets)}
        # Asking for a writable address would make a copy-on-write tensor copy itself.
        addresses = [f"{self._names[value]}.{'' if value in written else 'const_'}data_ptr()" for value in tensors]
        function, arguments = writer.constant(builtin), [*map(self._number, entry.numbers), *addresses]
        if entry.takes_workspace:
            arguments = [function, self._number(entry.arena_bytes), self._number(entry.scratch_bytes), *arguments]
            function = writer.constant(_run_with_workspace)
        writer.lines.append(f"if not {function}({', '.join(arguments)}):")
        writer.lines.append(" raise RuntimeError('a check on the data failed')")

    def finish(self, symbols: list[Symbolic]) -> Callable[..., Any]:
        writer, names = self._writer, self._names
        if counted := [names[target] for target in self._targets if target is self._roots[target]]:
            writer.lines.append(f"{writer.constant(torch_private.increment_versions)}({tuple_of(counted)})")
        writer.lines.append(f"return {tuple_of(names[value] for value in self._stretch.outputs)}")
        return writer.build([*(names[value] for value in self._stretch.inputs), *map(repr, symbols)])
