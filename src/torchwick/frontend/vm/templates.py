"""The nodes of a call's ops, to be copied for a later call without running any op on fakes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchwick.dispatch.fake_tensor import FakeTensor, Memory
from torchwick.dispatch.schema import behaviour
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Location
from torchwick.ir.graph import Node, Value
from torchwick.ops.table import aten

_MAY_GIVE_THE_OPERAND = aten.contiguous.default, aten.to.dtype  # in another call of an exported graph


@dataclass
class Template:
    nodes: Sequence[Node]
    operands: Sequence[FakeTensor]
    results: Sequence[FakeTensor]
    inputs: list[Value]  # what those were in the graph
    outputs: list[Value]
    location: Location | None  # of the call

    def copy(self, tracing: Tracing, location: Location | None, *operands: FakeTensor) -> tuple[FakeTensor, ...]:
        renamed = dict(zip(self.inputs, map(tracing.value_of, operands)))
        for node in self.nodes:
            place = location if node.location == self.location else node.location
            tracing.graph.nodes.append(node.repeated(renamed, place, tracing.section))
        fakes = tuple(tracing.fake_of(renamed[value]) for value in self.outputs)
        for fake in fakes:
            fake.is_traced = True
        return fakes


def template_of(
    tracing: Tracing,
    nodes: Sequence[Node],
    operands: Sequence[FakeTensor],
    results: Sequence[FakeTensor],
    location: Location | None,
) -> Template | None:
    """None if the fakes would have to know more than their types: for autograd, a write, or a view of another."""
    memories: list[Memory] = [fake.memory for fake in results]
    are_new = len({*memories} - {fake.memory for fake in operands}) == len(results)
    is_marked = any(fake.requires_grad or fake.may_be_another or fake.memory.is_literal for fake in results)
    if is_marked or not are_new or any(memory.is_absent_gradient for memory in memories):
        return None
    given = list(map(tracing.value_of, operands))
    known = set(given)
    for node in nodes:
        if node.grad_enabled or node.regions or behaviour(node.op).writes or not known.issuperset(node.inputs):
            return None
        known.update(node.outputs)
    made = list(map(tracing.value_of, results))
    if not known.issuperset(made) or any(value.node and value.node.op in _MAY_GIVE_THE_OPERAND for value in made):
        return None
    return Template(nodes, operands, results, given, made, location)
