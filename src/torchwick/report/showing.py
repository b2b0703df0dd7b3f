"""`torchwick show`."""

from __future__ import annotations

import argparse
import collections
import os
import reprlib
from collections.abc import Iterator

from rich.filesize import decimal

from torchwick.exporting.saving.programs import results_of, signature_of
from torchwick.ir.graph import Value
from torchwick.ir.types import TensorType
from torchwick.report.findings import counted, op_name
from torchwick.report.listing import passages, places, printable
from torchwick.report.terminal import opened, print_table
from torchwick.runtime.patterns import Pattern, Slot, tips
from torchwick.runtime.program import Method, state_of


def show(options: argparse.Namespace) -> int:
    program = opened(options.file)
    state = state_of(program)
    weights = f"{counted(sum(each.numel() for each in state.values()), 'weight')} in {counted(len(state), 'tensor')}"
    size = decimal(os.path.getsize(options.file))
    print(printable(f"{options.file}: {size}, {counted(len(program.methods), 'method')}, {weights}"))
    for name, method in program._methods.items():
        print()
        print(*map(printable, _method_lines(name, method, options.graph)), sep="\n")
    if options.weights:
        print_table(("Weight", "Type"), ((name, str(TensorType.of(tensor))) for name, tensor in state.items()))
    return 0


def _method_lines(name: str, method: Method, with_graph: bool) -> Iterator[str]:
    public = method.variants[0].graph
    graph = public._graph
    signature = signature_of(public)
    yield f"{name}({', '.join(signature.patterns)})"
    for argument, pattern in signature.patterns.items():
        yield from _parts(argument, pattern, graph.inputs)
    yield from _parts("result", results_of(public).pattern, graph.outputs)
    for position, dim, least, most in method.limits:
        span = f"at least {least}" if most is None else f"from {least} to {most}"
        yield f"  dimension {dim} of {graph.inputs[position].name} is {span}"
    yield from (f"  assumes {guard}" for guard in graph.guards)
    ops = collections.Counter(map(op_name, graph.all_nodes()))
    commonest = ", ".join([*(f"{count} {op}" for op, count in ops.most_common(6)), *["..."] * (len(ops) > 6)])
    yield f"  {counted(ops.total(), 'op')}{': ' * bool(ops)}{commonest}"
    if others := len(method.variants) - 1:
        yield f"  {counted(others, 'more graph')} for special sizes"
    for location, lines in passages(graph) if with_graph else ():  # the files that it names are not opened
        yield from (f"    {line}  {'# ' * bool(location)}{places([location])}".rstrip() for line in lines)


def _parts(name: str, pattern: Pattern, values: list[Value]) -> Iterator[str]:
    for path, tip in tips(pattern, name):
        if isinstance(tip, Slot):
            yield f"  {path}: {getattr(values[tip.number], 'type', values[tip.number])}"
        else:
            yield f"  {path} = {reprlib.repr(tip.value)}"
