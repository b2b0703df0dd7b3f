"""Lets an exported graph take its arguments as they are, where a copy with the example's strides would not do.

A copy serves a graph that only computes. It does not serve one that writes to an argument, returns a view of one, or
otherwise shows where tensors lie. The inputs of such a graph get a symbol for each stride, as those of a trace have.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Container
from typing import Any

from torchwick.dispatch import checks
from torchwick.dispatch.aliasing import owners, possible_inputs, written_values
from torchwick.dispatch.schema import behaviour
from torchwick.ir.graph import Graph, Node, Value, leaves, map_leaves
from torchwick.ir.regions import ControlFlow
from torchwick.ir.symbolic import Scope, example_of
from torchwick.ops.table import aten
from torchwick.runtime.fitting import with_strides
from torchwick.runtime.graph import subgraph_runner

_VIEWS_OR_COPIES = (aten.contiguous.default, aten.reshape.default, aten.ravel.default, aten.to.dtype)
_VIEWS = (aten.view.default, aten._unsafe_view.default)
# Their results are contiguous, whatever their operands are.
_SETTLING = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.embedding, aten.native_layer_norm, aten._softmax)
# Other private kernels count on the composite op that calls them to have laid their operands out.
_TOLERANT = (aten._to_copy, aten._local_scalar_dense, aten._unsafe_index, aten._index_put_impl_, aten._softmax)
_DEMANDING = (aten.native_group_norm, aten.native_group_norm_backward, aten.mkldnn_rnn_layer, aten.as_strided)


def free_strides(graph: Graph, scope: Scope, windows: Container[Node]) -> None:
    """Changes the graph if it needs it. `windows` are the calls of `as_strided` that the program itself made."""
    if _shows_layout(graph, windows):
        _loosen(graph, windows)
        for value in graph.inputs:
            strides = tuple(scope.symbol(example_of(stride), low=0) for stride in value.type.strides)
            value.type = value.type._replace(strides=strides)


def _following_inputs(graph: Graph) -> set[Value]:
    """The values whose strides may depend on those of the inputs."""
    following = set(graph.inputs)
    for node in graph.nodes:
        if getattr(node.op, "overloadpacket", None) not in _SETTLING and not following.isdisjoint(node.inputs):
            following.update(node.outputs)
    return following


def _shows_layout(graph: Graph, windows: Container[Node]) -> bool:
    owner = owners(graph)
    reach = possible_inputs(graph)
    following = _following_inputs(graph)
    written = [value for node in graph.nodes for value in written_values(node)]
    results = list(leaves(Value, graph.outputs))
    if any(reach[value] for value in written) or any(not reach[value].isdisjoint(graph.inputs) for value in results):
        return True
    counts = collections.Counter(owner[value] for value in set(results))
    shared = {owner[value] for value in written} | {value for value, count in counts.items() if count > 1}
    for node in (node for node in graph.nodes if not following.isdisjoint(node.inputs)):
        asks = isinstance(node.op, checks.Check) or node.op is checks.stride or node in windows
        draws = behaviour(node.op).is_random and not _is_demanding(node)  # which fills a tensor in memory order
        if asks or draws or (node.op in _VIEWS_OR_COPIES and owner[node.args[0]] in shared):
            return True
        if any(_shows_layout(part, windows) for part in node.subgraphs.values()):
            return True
    return False


def _is_demanding(node: Node) -> bool:
    packet = getattr(node.op, "overloadpacket", None)
    about = behaviour(node.op)
    if packet is None or packet in _TOLERANT or about.writes or about.is_composite:
        return False
    is_private = packet.__name__.startswith("_") and not packet.__name__.startswith(("__", "_foreach"))
    return packet in _DEMANDING or (is_private and not about.is_view)


def _loosen(graph: Graph, windows: Container[Node]) -> None:
    """Takes out what the opened composite ops assumed about strides."""
    following = _following_inputs(graph)
    live_views = _views_that_see_a_write(graph)
    nodes = list[Node]()

    def laid_out(value: Value, user: Node) -> Any:
        if value not in following or value.type.map_sizes(example_of).may_overlap:
            return value
        arguments = value, list(value.type.strides)
        nodes.append(Node(with_strides, arguments, {}, Value(value.type), user.grad_enabled, user.location))
        return nodes[-1].result

    for node in graph.nodes:
        if node.op in _VIEWS and node.args[0] in following and node not in live_views:
            node.op = aten.reshape.default
        elif _is_demanding(node) and node not in windows:
            operands = node.args, node.kwargs
            node.args, node.kwargs = map_leaves(Value, lambda value, user=node: laid_out(value, user), operands)  # type: ignore[misc]
        elif isinstance(node.regions, ControlFlow):
            for part in node.subgraphs.values():
                _loosen(part, windows)
            node.op.runners = [subgraph_runner(part) for part in node.subgraphs.values()]
        nodes.append(node)
    graph.nodes = nodes


def _views_that_see_a_write(graph: Graph) -> set[Node]:
    """A copy could not stand for these, so they raise where eager does. Any two arguments may share memory."""
    owner = owners(graph)
    reach = possible_inputs(graph)

    def memory_of(value: Value) -> Value | None:
        return None if reach[value] else owner[value]

    last_use: dict[Value, float] = dict.fromkeys(leaves(Value, graph.outputs), math.inf)
    next_write: dict[Value | None, int] = {}
    found = set()
    for position, node in reversed(list(enumerate(graph.nodes))):
        about = behaviour(node.op)
        lasts_until = max((last_use.get(value, position) for value in node.outputs), default=position)
        if node.op in _VIEWS and position < next_write.get(memory_of(node.result), -1) <= lasts_until:
            found.add(node)
        for value in node.inputs:
            is_passed_on = about.is_view or about.may_return or value in written_values(node)
            last_use[value] = max(last_use.get(value, position), lasts_until if is_passed_on else position)
        next_write.update({memory_of(value): position for value in written_values(node)})
    return found
