"""A kernel's code, which is made once, and each call of it."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

from torchwick.host.settings import CodeSettings
from torchwick.host.target import Target
from torchwick.ir.types import Size
from torchwick.kernels.generating import generate
from torchwick.kernels.ir.builder import Builder, both
from torchwick.kernels.ir.values import Condition, Integer, Value
from torchwick.llvm.renderer import Rendered, render
from torchwick.schedule.kernels import Kernel
from torchwick.schedule.pipeline import FLAG, Argument, Launch


class KernelCode(NamedTuple):
    function: Rendered
    scratch_bytes: Size
    work: Size
    is_parallel: bool


@functools.lru_cache(maxsize=4096)
def kernel_code(kernel: Kernel, slots: int, target: Target, settings: CodeSettings) -> KernelCode:
    function, *rest = generate(kernel, slots, target)
    return KernelCode(render(function), *rest)  # type: ignore[arg-type]


class Call(NamedTuple):
    code: KernelCode
    places: list[Argument]  # of its arguments, and then of the bools that decide whether it runs
    wanted: tuple[bool, ...]  # of each of those bools

    @staticmethod
    def of(launch: Launch, target: Target, settings: CodeSettings) -> Call:
        code = kernel_code(launch.kernel, len(launch.arguments), target, settings)
        # Those that write to an input come last, so every check has run by then.
        conditions = [*launch.conditions, *[(Argument(FLAG, 0), True)] * launch.writes_input]
        return Call(code, launch.arguments + [place for place, _ in conditions], tuple(test for _, test in conditions))

    @property
    def kind(self) -> Hashable:
        """Equal for calls that differ only in their addresses."""
        return id(self.code), self.wanted

    def emit(self, k: Builder, team: list[Integer], addresses: list[Value]) -> None:
        count = len(addresses) - len(self.wanted)
        cells = (address.load() for address in addresses[count:])
        tests = (cell.ne(0) if wanted else cell.eq(0) for cell, wanted in zip(cells, self.wanted))
        always: Condition = True
        with k.when(functools.reduce(both, tests, always)):
            k.call(self.code.function, *team, *addresses[:count])
