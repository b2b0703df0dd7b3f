import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch import nn

import torchwick
from torchwick import cond, make_graph, scan, while_loop

YES, NO = torch.tensor(True), torch.tensor(False)


def compiled(function, args, **options):
    result = torchwick.compile(function, fullgraph=True, **options)
    result(*args)
    return result


CAPTURES = {
    "real": lambda function, args: make_graph(function)(*args),
    "fake": lambda function, args: make_graph(function, mode="fake")(*args),
    "symbolic": lambda function, args: make_graph(function, mode="symbolic")(*args),
    "fx": lambda function, args: make_graph(function, mode="symbolic")(*args).to_fx(),
    "recaptured": lambda function, args: make_graph(make_graph(function, mode="symbolic")(*args), mode="fake")(*args),
    "compiled fx": lambda function, args: compiled(make_graph(function, mode="fake")(*args).to_fx(), args),
    "trace": torchwick.trace,
    "compile": compiled,
    "compile-eager": lambda function, args: compiled(function, args, backend="eager"),
}
LAYER, SHIFT = nn.Linear(3, 3), torch.randn(3, requires_grad=True)
WEIGHTS = [LAYER.weight, SHIFT]


def nested(p, x):
    def outer(pair):
        return cond(x.sum() > 0, lambda: {"y": LAYER(pair[0]), "n": 1}, lambda: {"y": pair[1] * SHIFT, "n": 1})

    return cond(p, outer, lambda pair: {"y": pair[0], "n": 1}, [(x, x.cos())])["y"] * 2


def strides_differ(p, x):
    return cond(p, lambda: x.T.contiguous().T * SHIFT, lambda: LAYER(x)).reshape(-1) + 1


def loop(p, x):
    def body(count, state):
        return count + 1, {"h": cond(count % 2 == 0, lambda h: LAYER(h).tanh(), lambda h: h + SHIFT, (state["h"],))}

    count, state = while_loop(lambda count, _: count < 3 * p, body, (torch.tensor(0), {"h": x}))
    return state["h"] * (count + 1)


def running(p, x):
    def step(carry, row):
        carry = cond(p, LAYER, torch.sin, (carry + row["x"],))
        return carry, (carry * SHIFT, row["x"].sum())

    last, (rows, sums) = scan(step, x[0], {"x": x})
    return rows * last + sums[:, None]


def on_a_size(p, x):
    return cond(x.shape[0] > 4, lambda: LAYER(x) * x.shape[0], lambda: x.flatten().view(x.shape) + SHIFT) * p


def unrolled(p, x):
    return while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, LAYER(y) + SHIFT * p), (0, x))[1]


PROGRAMS = {program.__name__: program for program in (nested, strides_differ, loop, running, on_a_size, unrolled)}


def inputs(rows=4):
    x = torch.rand(rows, 3)
    return [(p, (sign * x).requires_grad_()) for p in (NO, YES) for sign in (1, -1)]


def gradients(function, p, x):
    return torch.autograd.grad(function(p, x).square().sum(), [x, *WEIGHTS], materialize_grads=True)


@cases("capture", CAPTURES)
@cases("program", PROGRAMS)
def test_every_path_and_its_gradients(program, capture):
    captured = capture(program, inputs()[0])
    for args in inputs():
        torch.testing.assert_close(captured(*args), program(*args))
        torch.testing.assert_close(gradients(captured, *args), gradients(program, *args))


@pytest.mark.parametrize("name", ["symbolic", "fx", "trace"])
@cases("program", PROGRAMS)
def test_other_sizes(program, name):
    captured = CAPTURES[name](program, inputs()[0])
    for args in inputs(rows=7):
        torch.testing.assert_close(captured(*args), program(*args))


@pytest.mark.parametrize("name", ["real", "fake", "symbolic", "fx"])
@cases("program", PROGRAMS)
def test_gradients_taken_inside_the_graph(program, name):
    captured = CAPTURES[name](lambda p, x: gradients(program, p, x), inputs()[0])
    for args in inputs() + (inputs(rows=7) if name in ("symbolic", "fx") else []):
        torch.testing.assert_close(captured(*args), gradients(program, *args))


def test_backward_inside_the_graph_sees_the_draws_of_its_forward():
    def function(p, x):
        y = cond(p, lambda: x * torch.rand(5), lambda: x + 1)
        return y, torch.autograd.grad(y.sum(), x)[0]

    x = torch.ones(5, requires_grad=True)
    torch.testing.assert_close(*make_graph(function, mode="fake")(NO, x)(YES, x))


@pytest.mark.parametrize("name", ["compile", "trace"])
@cases("program", PROGRAMS)
@torch.no_grad()
def test_native_code(program, name):
    captured = CAPTURES[name](program, (NO, torch.rand(4, 3)))
    for p, x in inputs():
        torch.testing.assert_close(captured(p, x.detach()), program(p, x))
    assert_compiled(captured, compiles=1, native=True)


@cases("program", PROGRAMS)
def test_under_fake_mode(program):
    with torchwick.FakeMode() as mode:
        p, x = map(mode.from_tensor, inputs()[0])
        shapes = [tensor.shape for tensor in (program(p, x), *gradients(program, p, x))]
    assert shapes == [tensor.shape for tensor in (program(*inputs()[0]), *gradients(program, *inputs()[0]))]


def test_real_mode_goes_on_with_the_value_of_the_branch_taken():
    seen = []
    graph = make_graph(lambda p, x: seen.append(cond(p, torch.neg, torch.exp, (x,)) + 1))(NO, torch.zeros(2))
    assert_same(seen, [torch.full([2], 2.0)])
    assert graph.ops() == ["torchwick.cond", "aten.neg.default", "aten.exp.default", "aten.add.Tensor"]


@cases("capture", CAPTURES)
def test_only_the_branch_taken_runs(capture):
    def function(p, x, index):
        return cond(p, lambda: x[index] + torch.rand(1), lambda: x[:1] * 2)

    captured, state = capture(function, (NO, torch.ones(3), torch.tensor([99]))), torch.get_rng_state()
    assert_same(captured(NO, torch.ones(3), torch.tensor([99])), torch.tensor([2.0]))
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(IndexError):
        captured(YES, torch.ones(3), torch.tensor([99]))


WRITES = {
    "in a branch": lambda p, x: cond(p, lambda: x.add_(1) * 2, lambda: x * 3),
    "through a returned operand": lambda p, x: cond(p, lambda: x, lambda: x + 1).mul_(2) + x,
    "before it is returned": lambda p, x: cond(p, lambda y: y, torch.neg, (x.add_(1),)),
    "to what a loop carries": lambda p, x: while_loop(lambda y: y.sum() < 9 * p, lambda y: y.add_(1), (x,)),
}


@cases("capture", CAPTURES)
@cases("function", WRITES)
def test_writes_and_aliasing(function, capture):
    captured = capture(function, (NO, torch.ones(2)))
    for p in (YES, NO):
        mine, theirs = torch.ones(2), torch.ones(2)
        assert_same((captured(p, mine), mine), (function(p, theirs), theirs))


MISMATCHES = {
    "structure": (lambda x: (x, x), r"returns \(f32"),
    "shape": (lambda x: x[:1], r"f32\[1\]"),
    "dtype": (lambda x: x.long(), r"i64\["),
    "device": (lambda x: x.to("meta"), "@meta"),
    "layout": (lambda x: x.to_sparse(), "sparse_coo"),
    "no tensor": (lambda x: None, "returns None"),
}


@cases("capture", CAPTURES)
@cases(("other", "shown"), MISMATCHES)
def test_branches_that_disagree(other, shown, capture):
    def doubled(x):
        return x * 2

    with pytest.raises(
        torchwick.BranchMismatch, match=rf"(?s)test_operators.*doubled \(line \d+\) returns f32.*{shown}"
    ):
        capture(lambda p, x: cond(p, doubled, other, (x,)), (YES, torch.ones(3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: while_loop(lambda y: y.sum() < 9, lambda y: (torch.cat([y, y]),), (x,)),
        lambda x: while_loop(lambda n, y: y.sum() < 9, lambda n, y: (n + 1, y + 1), (0, x)),
        lambda x: scan(lambda carry, row: (carry.double(), row), x, x),
    ],
)
def test_loops_that_change_what_they_carry(function):
    with pytest.raises(torchwick.BranchMismatch, match="the loop starts with"):
        make_graph(function)(torch.ones(2))


def test_pytorchs_spellings_under_compile():
    def function(x):
        x = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
        return torch.while_loop(lambda x: x.abs().sum() < 50, lambda x: (x * 2,), (x,))[0]

    fast = torchwick.compile(function, fullgraph=True)
    assert (fast(torch.ones(2)).tolist(), fast(-torch.ones(2)).tolist()) == ([32, 32], [-32, -32])
    assert_compiled(fast, compiles=1, native=True)


OUTSIDE = []


def appends_outside(p, x):
    return cond(p, lambda: OUTSIDE.append(1) or x + 1, lambda: x - 1), len(OUTSIDE)


def appends_inside(p, x):
    log = []
    return cond(p, lambda: log.append(1) or x + 1, lambda: x - 1), log


def advances(p, x):
    numbers = iter([1, 2, 3])
    return cond(p, lambda: x + next(numbers), lambda: x - 1), next(numbers)


@pytest.mark.parametrize("function", [appends_outside, appends_inside, advances])
def test_compile_never_repeats_or_drops_a_branchs_python_effects(function):
    fast = torchwick.compile(function)
    got = [fast(p, torch.ones(2)) for p in (NO, YES)]
    assert torchwick.stats(fast).breaks == 1
    with pytest.raises(torchwick.GraphBreak, match="side effect"):
        torchwick.compile(function, fullgraph=True)(NO, torch.ones(2))
    OUTSIDE.clear()
    assert_same(got, [function(p, torch.ones(2)) for p in (NO, YES)])
    OUTSIDE.clear()


def test_a_tensor_smuggled_out_of_a_branch_is_refused():
    def function(p, x):
        kept = []
        cond(p, lambda: kept.append(x + 1), lambda: None)
        return kept[0] * 2

    with pytest.raises(torchwick.Error, match="return it from"):
        make_graph(function)(YES, torch.ones(2))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: cond(x > 0, torch.neg, torch.neg, (x,)), ValueError),
        (lambda x: cond("yes", torch.neg, torch.neg, (x,)), TypeError),
        (lambda x: cond(YES, torch.neg, torch.neg, x), TypeError),
        (lambda x: cond(YES, x, torch.neg, (x,)), TypeError),
        (lambda x: while_loop(lambda y: y > 0, torch.neg, (x,)), ValueError),
        (lambda x: scan(lambda carry, row: carry, x, x), TypeError),
        (lambda x: scan(lambda carry, row: (carry, row), x, (x, x[1:])), ValueError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error, match=r"(cond|while_loop|scan)\(\)"):
        call(torch.ones(2))
