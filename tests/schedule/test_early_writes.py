"""Small writes to a large tensor of the caller's."""

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_native

import torchwick
from torchwick.dispatch import early_writes
from torchwick.llvm import executable


def assign(table, rows, values):
    before = table[rows].sum() + table[5]
    table[rows] = values
    table[rows] += values
    return before, table[rows.flip(0)], table[3]


def through_views(table, rows, values):
    old = table[2:4].clone()
    table[2:4, ::2].mul_(2)
    table[7] = table[3]
    table.T[1, :8] = values[0, :8]
    return old, table[:9] + 1


def reusing_its_indices(table, rows, values):
    places = rows + 1
    table.index_add_(0, places, values, alpha=2)
    places.zero_()
    table.index_copy_(0, rows, values)
    return table[places]


WRITES = {
    "assignment": assign,
    "views": through_views,
    "slices by index": reusing_its_indices,
    "scatter": lambda table, rows, values: table.scatter_(0, rows.expand(2, 3), values).scatter_(1, rows[None], 2.0),
    "scatter_add": lambda table, rows, values: table.scatter_add_(-2, rows[:, None], values)[:20].sum(0),
    "an op without a kernel": lambda table, rows, values: table[3].cumprod_(0) * 2,
}


def operands():
    return torch.randn(8192, 64), torch.tensor([5, 3, 11]), torch.randn(3, 64)


@cases("program", WRITES)
def test_they_cost_what_they_touch(program, monkeypatch):
    arenas, run = [0], executable.run_with_workspace
    monkeypatch.setattr(executable, "run_with_workspace", lambda *args: arenas.append(args[1]) or run(*args))
    theirs, compiled = operands(), torchwick.compile(program, fullgraph=True)
    mine = [tensor.clone() for tensor in theirs]
    assert_same(compiled(*mine), program(*theirs))
    assert_same(mine, list(theirs))
    assert mine[0]._version == theirs[0]._version and max(arenas) < 10_000
    assert_compiled(compiled)


@cases("program", WRITES)
def test_a_later_failure_undoes_them(program):
    def failing(table, rows, values, place):
        program(table, rows, values)
        return table[place]

    compiled, theirs = torchwick.compile(failing, fullgraph=True), operands()
    mine = [tensor.clone() for tensor in theirs]
    for function, args in ((compiled, mine), (failing, theirs)):
        function(*args, torch.tensor([1]))
        with pytest.raises(IndexError):
            function(*args, torch.tensor([9000]))
    assert_same(mine, list(theirs))
    assert mine[0]._version == theirs[0]._version


def test_a_bad_index_writes_nothing_in_the_graph():
    compiled, (table, rows, values) = torchwick.compile(lambda t, r, v: t.index_add_(0, r, v)), operands()
    compiled(table, rows, values)
    before = table.clone()
    with pytest.raises((IndexError, RuntimeError)):
        compiled(table, torch.tensor([-1, 0, 1]), values)
    assert table.equal(before)


@cases("program", {name: WRITES[name] for name in ("assignment", "views", "slices by index")})
def test_with_sizes_that_vary(program, monkeypatch):
    monkeypatch.setattr(early_writes, "_BYTES_FOR_A_WRITE", 1)
    compiled = torchwick.compile(program, fullgraph=True, dynamic=True)
    for length in (400, 30):
        theirs = torch.randn(length, 64), *operands()[1:]
        mine = [tensor.clone() for tensor in theirs]
        assert_same((compiled(*mine), mine), (program(*theirs), list(theirs)))
    assert_compiled(compiled, compiles=1, native=True)


def test_chunks_die_one_by_one(monkeypatch):
    arenas, run = [], executable.run_with_workspace
    monkeypatch.setattr(executable, "run_with_workspace", lambda *args: arenas.append(args[1]) or run(*args))
    queries, keys = torch.randn(16 * 128, 8), torch.randn(512, 8)
    check_native(lambda q, k: torch.cat([(chunk @ k.T).amax(-1) for chunk in q.split(128)]), queries, keys)
    assert max(arenas) < 3 * 128 * 512 * 4
