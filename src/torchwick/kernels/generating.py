"""From a scheduled kernel to its function in the loop IR."""

from __future__ import annotations

from typing import NamedTuple

from torchwick.host.target import Target
from torchwick.ir.sizes import known_at_most
from torchwick.ir.types import Size
from torchwick.kernels.compaction import emit_compaction
from torchwick.kernels.elementwise import emit_loops, emit_scan
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.scatter import emit_scatter
from torchwick.schedule.kernels import (
    AttentionBackward,
    AttentionForward,
    Compaction,
    Kernel,
    Loops,
    Matmul,
    Quantize,
    ScanKernel,
    Scatter,
)

WORTH_SHARING = 150_000  # scalar operations that outweigh a barrier


class Generated(NamedTuple):
    function: Function
    scratch_bytes: Size  # for each thread
    work: Size
    is_parallel: bool


def generate(kernel: Kernel, slots: int, target: Target) -> Generated:
    work = kernel.work
    is_parallel = not known_at_most(work, WORTH_SHARING - 1) and len(kernel.variables) > kernel.serial_loops
    emitter = Emitter(type(kernel).__name__.lower(), slots, target, is_parallel)
    _emit(emitter, kernel)
    return Generated(emitter.builder.finish(), emitter.scratch_bytes, work, is_parallel)


def _emit(emitter: Emitter, kernel: Kernel) -> None:
    """The larger families are imported when first needed, which a small program's start notices."""
    match kernel:
        case Loops():
            emit_loops(emitter, kernel)
        case ScanKernel():
            emit_scan(emitter, kernel)
        case Compaction():
            emit_compaction(emitter, kernel)
        case Scatter():
            emit_scatter(emitter, kernel)
        case Quantize():
            from torchwick.kernels.quantizing import emit_quantize

            emit_quantize(emitter, kernel)
        case Matmul():
            from torchwick.kernels.gemm.driver import emit_gemm

            emit_gemm(emitter, kernel)
        case AttentionForward():
            from torchwick.kernels.attention.forward import emit_attention

            emit_attention(emitter, kernel)
        case AttentionBackward():
            from torchwick.kernels.attention.backward import emit_attention_backward

            emit_attention_backward(emitter, kernel)
        case _:
            raise AssertionError(f"a {type(kernel).__name__} has no code")
