"""A compiled partition, as an op that takes and returns tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchwick.host import openmp, torch_private
from torchwick.host.pysource import FunctionWriter, tuple_of
from torchwick.host.target import Target
from torchwick.ir.symbolic import FUNCTIONS, Symbolic
from torchwick.ir.types import TensorType
from torchwick.llvm import allocating, appending, workspace
from torchwick.llvm.building import Built, build
from torchwick.llvm.jit import jit_for
from torchwick.llvm.status import before_another_try, failure_of_call, poll_interval
from torchwick.llvm.timing import Stopwatch
from torchwick.ops.primitives import PrimitiveOp
from torchwick.schedule.partition import WRITES, Appends, Partition
from torchwick.schedule.views import Roots

# The wrapper sees only plain numbers, for which the builtins are much faster.
PLAIN_FUNCTIONS = FUNCTIONS | {"max": max, "min": min, "float": float}


class NativeCall(PrimitiveOp):
    """Its arguments are the partition's inputs, and then the values of `symbols`."""

    is_native = True

    def __init__(self, partition: Partition, roots: Roots, target: Target) -> None:
        stopwatch = Stopwatch.if_wanted()
        built = build(partition, roots, target, stopwatch)
        wrapper = _Wrapper(partition, roots)
        self.kernel_count = built.kernels if built else 0
        if built:
            builtin = jit_for(target).builtin(built.name)
            count = len(built.numbers) + len(built.tensors)
            wrapper.call(stopwatch.around(builtin, count) if stopwatch else builtin, built)
        self.symbols = sorted(wrapper.symbols - wrapper.own_symbols, key=repr)
        super().__init__(wrapper.finish(self.symbols), "torchwick.native")


def run_with_workspace(builtin: Callable[..., int], arena_bytes: int, scratch_bytes: int, *arguments: Any) -> int:
    team = openmp.team_size()
    memory = workspace.borrow(arena_bytes + team * scratch_bytes)
    status = builtin(*arguments, memory.address, team, poll_interval())
    workspace.give_back(memory)
    return status


class _Wrapper:
    """Writes the Python function that allocates the outputs and calls the machine code."""

    def __init__(self, partition: Partition, roots: Roots) -> None:
        self._partition = partition
        self._roots = roots
        self._writer = writer = FunctionWriter("native", PLAIN_FUNCTIONS)
        self._names = {value: f"t{number}" for number, value in enumerate(partition.inputs + partition.outputs)}
        self._targets = [node.args[0] for node in partition.nodes if node.op in WRITES]
        self.symbols: set[Symbolic] = set()
        self.own_symbols = {symbol for group in partition.appends for symbol in (group.capacity, group.copied)}
        for group in partition.appends:
            self._allocate_together(group)
        for value in partition.outputs:
            if not any(value in group.starts for group in partition.appends):
                writer.lines.append(f"{self._names[value]} = {self._allocation(value.type)}")

    def _allocate_together(self, group: Appends) -> None:
        constant = self._writer.constant
        type = next(iter(group.starts)).type
        results, starts = ([self._names[value] for value in side] for side in zip(*group.starts.items()))
        arguments = str(group.dim), tuple_of(map(self._number, type.shape)), constant(type.dtype), *starts
        call = f"{constant(appending.allocate)}({', '.join(arguments)})"
        self._writer.lines.append(f"{tuple_of(results)}, {group.capacity}, {group.copied} = {call}")

    def _allocation(self, type: TensorType) -> str:
        constant = self._writer.constant
        if maker := allocating.maker_of(type):
            return f"{constant(maker)}()"
        shape, strides = (tuple_of(map(self._number, part)) for part in (type.shape, type.strides))
        return f"{constant(torch.empty_strided)}({shape}, {strides}, dtype={constant(type.dtype)})"

    def _number(self, number: Any) -> str:
        self.symbols.update(number.symbols if type(number) is Symbolic else ())
        return repr(number)

    def call(self, builtin: Callable[..., int], entry: Built) -> None:
        tensors = list(map([*self._partition.inputs, *self._partition.outputs].__getitem__, entry.tensors))
        writer = self._writer
        written = {*self._partition.outputs, *(self._roots[target] for target in self._targets)}
        # Asking for a writable address would make a copy-on-write tensor copy itself.
        addresses = [f"{self._names[value]}.{'' if value in written else 'const_'}data_ptr()" for value in tensors]
        function = writer.constant(builtin)
        arguments = [*map(self._number, entry.numbers), *addresses]
        if entry.takes_workspace:
            arguments = [function, self._number(entry.arena_bytes), self._number(entry.scratch_bytes), *arguments]
            function = writer.constant(run_with_workspace)
            writer.constant(workspace.Lease())
        writer.lines.append(f"while status := {function}({', '.join(arguments)}):")
        writer.lines.append(f" {writer.constant(before_another_try)}(status, locals().values())")

    def finish(self, symbols: list[Symbolic]) -> Callable[..., Any]:
        writer, names = self._writer, self._names
        if counted := [names[target] for target in self._targets if target is self._roots[target]]:
            writer.lines.append(f"{writer.constant(torch_private.increment_versions)}({tuple_of(counted)})")
        writer.lines.append(f"return {tuple_of(names[value] for value in self._partition.outputs)}")
        writer.catch(failure_of_call)
        return writer.build([*(names[value] for value in self._partition.inputs), *map(repr, symbols)])
