import pytest
import torch

import torchwick
from torchwick.frontend.breaks.starts import Invocation
from torchwick.frontend.capture import capture
from torchwick.frontend.execution.plan import CapturePlan
from torchwick.ir.checker import check_graph
from torchwick.ir.printer import format_graph
from torchwick.passes.lowering import lower


def shifted(x, y):
    x[0] += y
    return x.t().relu()


def captured():
    return capture(Invocation((torch.ones(2, 3), torch.ones(3)), {}, shifted), CapturePlan(), may_break=False).graph


def without_comments(graph):
    return [line.partition("  #")[0] for line in format_graph(graph).splitlines()]


def test_a_graph_prints_types_names_and_lines():
    graph = captured()
    assert without_comments(graph)[0] == "graph(x: f32[2,3], y: f32[3]):"
    assert format_graph(graph).splitlines()[-2].endswith(f"# test_graph.py:{shifted.__code__.co_firstlineno + 2}")
    assert "f32[3,2]{1,3} = relu(" in format_graph(graph)
    assert format_graph(graph) == format_graph(captured())


def test_a_lowered_graph_writes_only_at_its_end():
    ops = [str(node.op) for node in lower(captured()).nodes]
    assert [op for op in ops if "_." in op] == ops[-1:] == ["aten.copy_.default"]


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda graph: graph.nodes.reverse(), "read before it is defined"),
        (lambda graph: graph.nodes.pop(), "output is never defined"),
        (lambda graph: graph.nodes.append(graph.nodes[0]), "defined twice"),
    ],
)
def test_the_checker_rejects_a_damaged_graph(damage, problem):
    graph = captured()
    damage(graph)
    with pytest.raises(torchwick.Error, match=problem):
        check_graph(graph)
