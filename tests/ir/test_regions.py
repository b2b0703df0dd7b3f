"""Branches and loops as nodes with regions."""

import pytest
import torch
from oracle import assert_same

import torchwick
from torchwick.ir.checker import check_graph
from torchwick.ir.regions import Cond, Scan, WhileLoop


def branch(x, w):
    return torchwick.cond(x.sum() > 0, lambda: (x * w).t(), lambda: x.t().contiguous())


def loop(x, w):
    return torchwick.while_loop(lambda x: x.sum() < 100, lambda x: (x + w,), (x,))[0]


def recurrence(x, w):
    return torchwick.scan(lambda carry, row: (carry * w + row, carry.sum()), x[0], x)


KINDS = [(branch, Cond), (loop, WhileLoop), (recurrence, Scan)]


def recorded(function):
    """The graph, and its one node that has regions."""
    graph = torchwick.make_graph(function)(torch.ones(2, 3), torch.ones(3))._graph
    (node,) = (node for node in graph.nodes if node.regions)
    return graph, node


@pytest.mark.parametrize(("function", "kind"), KINDS)
def test_the_regions_alone_give_the_types_of_a_node(function, kind):
    _, node = recorded(function)
    assert type(node.regions) is kind
    assert (str(node.op), tuple(node.subgraphs), node.kwargs) == (kind.name, kind.roles, {})
    operands = [value.type for value in node.args[kind.first_input :]]
    eager = torch.utils._pytree.tree_leaves(function(torch.ones(2, 3), torch.ones(3)))
    found = [(type.dtype, type.shape) for type in node.regions.result_types(operands)]
    assert found == [(tensor.dtype, tensor.shape) for tensor in eager]


def test_the_op_of_a_node_runs_on_its_arguments():
    _, node = recorded(loop)
    x, w = torch.rand(2, 3), torch.rand(3) + 1
    assert_same(node.op(x, w)[0], loop(x, w))


def drop_an_operand(node):
    node.args = node.args[:-1]


def retype_an_input(node):
    first = next(iter(node.subgraphs.values())).inputs[0]
    first.type = first.type._replace(dtype=torch.float64)


def drop_an_output(node):
    list(node.subgraphs.values())[-1].outputs.pop()


def reshape_a_result(node):
    result = node.outputs[-1]
    result.type = result.type._replace(shape=(*result.type.shape, 2)).contiguous()


@pytest.mark.parametrize("function", [branch, loop, recurrence])
@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (drop_an_operand, "are not the inputs of its region"),
        (retype_an_input, "are not the inputs of its region"),
        (drop_an_output, "the outputs of the region"),
        (reshape_a_result, "the outputs of the region"),
    ],
)
def test_the_checker_rejects_a_region_that_does_not_fit_its_node(function, damage, problem):
    graph, node = recorded(function)
    check_graph(graph)
    damage(node)
    with pytest.raises(torchwick.Error, match=problem):
        check_graph(graph)
