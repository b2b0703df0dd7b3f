"""A `scan` or a `while_loop` whose pass is one partition, as machine code that runs the passes too.

From pass to pass, each tensor's address moves by a step of its own. A sequence moves on by one item, a carried tensor
goes back and forth between two buffers, and any other stays.
"""

from __future__ import annotations

import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchwick.errors import CheckFailed
from torchwick.host.pysource import FunctionWriter, tuple_of
from torchwick.host.target import Target
from torchwick.ir.graph import Graph, Value
from torchwick.ir.regions import Scan, WhileLoop
from torchwick.ir.sizes import known_at_most
from torchwick.llvm import timing, workspace
from torchwick.llvm.building import Built, build
from torchwick.llvm.executable import PLAIN_FUNCTIONS, run_with_workspace
from torchwick.llvm.jit import jit_for
from torchwick.llvm.status import WORK_PER_POLL, Control, failure_of_call, let_ctrl_c_through
from torchwick.ops.primitives import PrimitiveOp
from torchwick.schedule.loops import Pass, plan_pass

_LAUNCH_WORK = 1000  # what a kernel costs before it does anything
_NO_END = 2**62


class _Walk(NamedTuple):
    """In pass n a tensor lies at `address + (n & mask) * step`."""

    address: int
    step: int = 0
    mask: int = -1


def native_loop(
    loop: Scan | WhileLoop, lowered: Graph, target: Target, replay: Callable[..., Any]
) -> NativeLoop | None:
    """`lowered` is one pass, which for a `while_loop` ends with the next test. `replay` runs the loop in Python."""
    if timing.wanted.get() is not None or (one := plan_pass(lowered, loop.carried, isinstance(loop, Scan))) is None:
        return None
    built = build(one.partition, one.roots, target, is_loop=True)
    if built is None or known_at_most(WORK_PER_POLL, built.work):  # then Ctrl-C should not wait for the pass to end
        return None
    return NativeLoop(loop, one, built, target, replay)


class NativeLoop(PrimitiveOp):
    """It takes and gives what the loop's node does. A `while_loop` must be known to make its first pass."""

    is_native = True

    def __init__(
        self, loop: Scan | WhileLoop, one: Pass, built: Built, target: Target, replay: Callable[..., Any]
    ) -> None:
        super().__init__(self._run, loop.name)
        self.kernel_count = built.kernels
        self._carried = loop.carried
        self._sequences = range(loop.carried, loop.parameters if isinstance(loop, Scan) else loop.carried)
        self._pass = one
        self._replay = replay
        self._builtin = jit_for(target).builtin(built.name)
        places = [*one.partition.inputs, *one.partition.outputs]
        self._tensors = [places[place] for place in built.tensors]
        layouts = (f"({tuple_of(map(repr, v.type.shape))}, {tuple_of(map(repr, v.type.strides))})" for v in one.outputs)
        amounts = map(repr, (built.arena_bytes, built.scratch_bytes, built.work + _LAUNCH_WORK * built.kernels))
        writer = FunctionWriter("sizes", PLAIN_FUNCTIONS)
        writer.lines.append(f"return {tuple_of(layouts)}, {tuple_of(map(repr, built.numbers))}, {', '.join(amounts)}")
        self._sizes = writer.build(map(repr, one.graph.outer_symbols))
        self._lease = workspace.Lease()

    def _run(self, *args: Any) -> tuple[Any, ...]:
        try:
            results, passes = self._run_passes(args)
        except CheckFailed:
            raise
        except Exception as error:
            raise failure_of_call(error) from error
        # So few passes may hand on a tensor that the loop was given, where ours is a copy.
        return self._replay(*args) if self._pass.hands_on and passes < self._carried else results

    def _run_passes(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], int]:
        inputs = self._pass.graph.inputs
        outputs = self._pass.outputs
        layouts, numbers, arena_bytes, scratch_bytes, work = self._sizes(*args[len(inputs) :])
        length = args[self._sequences[0]].shape[0] if self._sequences else _NO_END
        given: list[tuple[Value, Any]] = [*zip(inputs, args), *self._pass.graph.constants.items()]
        walks = {value: _Walk(tensor.const_data_ptr()) for value, tensor in given}
        for place in self._sequences:
            walks[inputs[place]] = _along_items(args[place])

        pairs = []
        for place, (shape, strides) in enumerate(layouts[: self._carried]):
            if outputs[place] is inputs[place]:
                pairs.append([args[place]] * 2)
                continue
            pairs.append([torch.empty_strided(shape, strides, dtype=args[place].dtype, device="cpu") for _ in range(2)])
            even, odd = pairs[-1][0].copy_(args[place]).data_ptr(), pairs[-1][1].data_ptr()
            walks[inputs[place]] = _Walk(even, odd - even, 1)
            walks[outputs[place]] = _Walk(odd, even - odd, 1)
        others = []
        for value, (shape, _) in zip(outputs[self._carried :], layouts[self._carried :]):
            others.append(torch.empty((length if self._sequences else 1, *shape), dtype=value.type.dtype, device="cpu"))
            walks[value] = _along_items(others[-1]) if self._sequences else _Walk(others[-1].data_ptr())

        used = [walks[value] for value in self._tensors]
        control = array.array("q", [0] * Control.WALKS + [word for walk in used for word in walk[1:]])
        control[Control.PREDICATE] = 0 if self._sequences else others[0].data_ptr()
        arguments = *numbers, *(walk.address for walk in used), control.buffer_info()[0]
        while True:
            control[Control.STOP] = min(length, control[Control.FIRST] + max(1, WORK_PER_POLL // work))
            if run_with_workspace(self._builtin, arena_bytes, scratch_bytes, *arguments):
                raise CheckFailed("a check on the data failed")
            passes = control[Control.FIRST] = control[Control.STOP]
            if passes == length if self._sequences else not others[0]:
                return (*(pair[passes % 2] for pair in pairs), *(others if self._sequences else ())), passes
            let_ctrl_c_through(args)


def _along_items(sequence: Any) -> _Walk:
    return _Walk(sequence.const_data_ptr(), sequence.stride(0) * sequence.itemsize)
