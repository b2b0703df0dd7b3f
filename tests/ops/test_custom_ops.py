"""The body of an op from outside ATen runs once for each call, and only on the call's own tensors."""

import itertools

import pytest
import torch
from oracle import assert_compiled

import torchwick

NAMESPACES = (f"counted{number}" for number in itertools.count())


@pytest.fixture
def library():
    with torch.library._scoped_library(next(NAMESPACES), "DEF") as library:
        yield library


def define(library, schema, body, fake=None, **options):
    name = library.define(schema, **options)
    library.impl(name, body, "CompositeExplicitAutograd")
    if fake:
        library.impl(name, fake, "Meta")
    return getattr(getattr(torch.ops, library.ns), name)


@pytest.mark.parametrize("has_fake", [True, False])
def test_an_op_that_writes(library, has_fake):
    seen = []

    def bump(x):
        seen.append(x.tolist())
        x.add_(1)

    op = define(library, "bump(Tensor(a!) x) -> ()", bump, (lambda x: None) if has_fake else None)

    @torchwick.compile(fullgraph=has_fake)
    def run(x):
        doubled = x * 2
        op(doubled[1:])
        op(x)
        return doubled + x

    for size in (2, 3):
        assert run(torch.full([size], 7.0)).tolist() == [22] + [23] * (size - 1)
    assert seen == [[14], [7, 7], [14, 14], [7, 7, 7]]
    assert_compiled(run)
    assert bool(torchwick.stats(run).breaks) != has_fake


def test_an_op_that_writes_and_returns(library):
    seen = []

    def drain(parts):
        seen.append(parts[0].tolist())
        return sum(part.sub_(1) for part in parts)

    op = define(library, "drain(Tensor(a!)[] parts) -> Tensor", drain, lambda parts: torch.empty_like(parts[0]))
    run = torchwick.compile(lambda x: op([x, x * 2]) + x, fullgraph=True)
    assert run(torch.full([2], 7.0)).tolist() == [25, 25]
    assert seen == [[7, 7]]
    assert_compiled(run)


def test_an_op_without_tensors(library):
    tickets = itertools.count()
    op = define(library, "ticket(int n) -> Tensor", lambda n: torch.full([n], next(tickets)), torch.LongTensor)
    run = torchwick.compile(lambda x: x + op(2), fullgraph=True)
    assert [run(torch.zeros(2)).tolist() for _ in range(2)] == [[0, 0], [1, 1]]
    assert_compiled(run)


def test_an_op_whose_size_depends_on_data(library):
    seen = []

    def positives(x):
        seen.append(x.tolist())
        return x[x > 0]

    op = define(library, "positives(Tensor x) -> Tensor", positives, tags=[torch.Tag.dynamic_output_shape])
    run = torchwick.compile(lambda x: op(x + 1) * 2)
    assert run(torch.tensor([1.0, -2.0])).tolist() == [4]
    assert seen == [[2, -1]]
    assert_compiled(run)
