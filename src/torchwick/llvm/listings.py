"""The text of what a schedule becomes, for `TORCHWICK_DUMP` and `explain`. It is made again, as none of it is kept."""

from __future__ import annotations

from torchwick.host import dump, pyruntime
from torchwick.host.target import Target
from torchwick.kernels.generating import generate
from torchwick.kernels.ir.printer import text_with_callees
from torchwick.llvm import emitting, jit
from torchwick.llvm.renderer import Rendered, module_text
from torchwick.schedule.partition import Partition
from torchwick.schedule.pipeline import Launch, Schedule
from torchwick.schedule.printer import format_schedule


def loops_of(launch: Launch, target: Target) -> str:
    with pyruntime.compiling, pyruntime.suited_to_compiling():
        return text_with_callees(generate(launch.kernel, len(launch.arguments), target).function)


def dump_stages(partition: Partition, schedule: Schedule, entry: Rendered, target: Target) -> None:
    distinct = {launch.kernel: launch for launch in schedule.launches}.values()
    functions = jit.with_callees(entry, ())
    dump.write("schedule.txt", lambda: format_schedule(partition, schedule))
    dump.write("loops.txt", lambda: "\n\n".join(loops_of(launch, target) for launch in distinct))
    dump.write("llvm.ll", lambda: module_text(functions))
    dump.write("assembly.s", lambda: emitting.assembly(functions, emitting.target_machine(target)))
