"""A whole program as one JSON document and its weights, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchwick.exporting.saving import weights
from torchwick.exporting.saving.constants import decoded_atom, decoded_pattern, encoded_atom, encoded_pattern
from torchwick.exporting.saving.decoding import decoded_graph
from torchwick.exporting.saving.encoding import encoded_graph
from torchwick.exporting.saving.operators import Allowed, with_preconditions
from torchwick.exporting.saving.reading import field, names, need, of_type, pick, shown, size
from torchwick.ir import graph as ir
from torchwick.runtime.fitting import Limit
from torchwick.runtime.graph import Graph, Replay
from torchwick.runtime.nesting import Nesting
from torchwick.runtime.patterns import (
    Addition,
    Blank,
    Pattern,
    Results,
    Signature,
    Slot,
    containers_in,
    mappings_in,
    pattern_of,
    tips,
)
from torchwick.runtime.program import Method, Program, Variant, is_method_name, state_of

MOST_VARIANTS = 64


def encoded_program(program: Program) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    table = weights.TensorTable()
    modules = weights.encoded_modules(program, table)
    methods = {name: _encoded_method(program, method, table) for name, method in program._methods.items()}
    tensors, stored = table.encoded()
    return {"tensors": tensors, "modules": modules, "methods": methods}, stored


def _encoded_method(program: Program, method: Method, table: weights.TensorTable) -> dict[str, Any]:
    signature = signature_of(method.variants[0].graph)
    optional = {
        "ordered": list(signature.ordered),
        "in_place": method.in_place and _encoded_variant(program, method.in_place, table),
    }
    return {
        "positional": list(signature.positional),
        "arguments": {name: encoded_pattern(pattern, name) for name, pattern in signature.patterns.items()},
        "limits": [limit._asdict() for limit in method.limits],
        "variants": [_encoded_variant(program, variant, table) for variant in method.variants],
    } | {key: part for key, part in optional.items() if part}


def _encoded_variant(program: Program, variant: Variant, table: weights.TensorTable) -> dict[str, Any]:
    graph = variant.graph
    return encoded_graph(graph._graph) | {
        "constants": list(map(table.number, variant.constants_in(program))),
        "result": encoded_pattern(results_of(graph).pattern, "result"),
        "written": list(graph._written),
        "replaced": [list(pair) for pair in graph._replaced.items()],
        "frozen": list(variant.frozen),
        "added": [[place, encoded_atom(key), encoded_pattern(part, repr(key))] for place, key, part in graph._added],
    }


def results_of(graph: Graph) -> Results:
    if isinstance(results := graph._results, Results):
        return results
    are_tensors = [isinstance(output, ir.Value) for output in graph._graph.outputs]
    return Results(_patterns_of(results, are_tensors, lambda whole: {"": whole})[""], len(results.places))


def signature_of(graph: Graph) -> Signature:
    if isinstance(arguments := graph._arguments, Signature):
        return arguments
    patterns = _patterns_of(
        arguments, [True] * len(arguments.places), lambda call: dict(zip(graph._names, call[0])) | call[1]
    )
    for mapping in (mapping for pattern in patterns.values() for mapping in mappings_in(pattern)):
        mapping.is_ordered = True  # a trace cannot tell whether the program went through it
    return Signature(tuple(graph._names), patterns, len(arguments.places), arguments.ordered)


def _patterns_of(nesting: Nesting, are_tensors: list[bool], parts_of: Any) -> dict[str, Pattern]:
    """For a traced graph. A `torch.Size` holds only numbers, and other containers may look for tensors."""
    blanks = [torch.empty(0) if is_tensor else Blank(n) for n, is_tensor in enumerate(are_tensors)]
    slots = {id(blank): number for number, blank in enumerate(blanks)}
    parts = parts_of(nesting.join(blanks))
    return {name: pattern_of(part, lambda leaf: slots.get(id(leaf))) for name, part in parts.items()}


def decoded_program(document: dict[str, Any], stored: dict[str, torch.Tensor], allowed: Allowed) -> Program:
    tensors = weights.decoded_tensors(field(document, "tensors", list), stored)
    root = weights.decoded_modules(field(document, "modules", list), tensors)
    records = field(document, "methods", dict)
    state = state_of(root)
    need(records, "it has no methods")
    for name in records:
        need(is_method_name(name), f"a method cannot be named {shown(name)}")
    return Program(root, {name: _decoded_method(record, tensors, state, allowed) for name, record in records.items()})


def _decoded_method(
    record: Any, tensors: list[torch.Tensor], state: dict[str, torch.Tensor], allowed: Allowed
) -> Method:
    listed = field(record, "variants", list)
    need(0 < len(listed) <= MOST_VARIANTS, f"a method must have from 1 to {MOST_VARIANTS} graphs")
    in_place = field(record, "in_place", dict, {})
    listed = [*listed, in_place] if in_place else listed
    graphs = [
        decoded_graph(each, [pick(tensors, n) for n in field(each, "constants", list)], allowed) for each in listed
    ]
    kinds = [[(value.type.dtype, value.type.ndim) for value in graph.inputs] for graph in graphs]
    need(all(each == kinds[0] for each in kinds), "the graphs of a method take different inputs")
    count = len(kinds[0])
    patterns = {name: decoded_pattern(data, count) for name, data in field(record, "arguments", dict).items()}
    slots = [tip.number for pattern in patterns.values() for _, tip in tips(pattern) if isinstance(tip, Slot)]
    need(sorted(slots) == list(range(count)), "the arguments do not give each input once")
    signature = Signature(names(record, "positional"), patterns, count, names(record, "ordered"))
    need(patterns.keys() >= set(signature.ordered), "it orders a keyword that is no argument")
    variants = [_decoded_variant(each, graph, signature, state) for each, graph in zip(listed, graphs)]
    limits = [_decoded_limit(limit, graphs[0].inputs) for limit in field(record, "limits", list)]
    return Method(variants[:-1], limits, variants[-1]) if in_place else Method(variants, limits)


def _decoded_limit(record: Any, inputs: Sequence[ir.Value]) -> Limit:
    position = field(record, "input", int)
    dim = field(record, "dim", int)
    most = record.get("most")
    pick(pick(inputs, position).type.shape, dim)
    return Limit(position, dim, size(record.get("least")), None if most is None else of_type(int, most))


def _decoded_variant(record: Any, graph: ir.Graph, signature: Signature, state: dict[str, torch.Tensor]) -> Variant:
    known = {id(tensor): name for name, tensor in state.items()}
    for value, tensor in graph.constants.items():
        value.name = known.get(id(tensor), "")
    for value, label in zip(graph.inputs, signature.labels()):
        value.name = label
    sources = range(len(graph.constants) + len(graph.inputs))
    written, frozen = ([pick(sources, n) for n in field(record, key, list)] for key in ("written", "frozen"))
    count = len(graph.outputs) - len(written)
    need(count >= 0, "a graph lacks the outputs that it writes back")
    pairs = field(record, "replaced", list)
    replaced = {pick(range(signature.count), position): pick(range(count), output) for position, output in pairs}
    containers = range(sum(map(containers_in, signature.patterns.values())))
    added = [
        Addition(pick(containers, container), decoded_atom(key), decoded_pattern(part, count))
        for container, key, part in field(record, "added", list, [])
    ]
    need(not any(type(each.key) is str and each.key.startswith("__") for each in added), "it adds a special attribute")
    results = Results(decoded_pattern(record.get("result"), count), count, added)
    public = Graph(graph, signature, results, [], written, replaced)
    public._replay = Replay(with_preconditions(graph))
    return Variant.of(public, state, frozen)
