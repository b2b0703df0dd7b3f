import contextlib
import copy
import inspect

import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch import nn

import torchwick
from torchwick import trace

GRAD_MODES = {"enable_grad": torch.enable_grad, "no_grad": torch.no_grad, "inference_mode": torch.inference_mode}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.head, self.unused = nn.Linear(4, 4), nn.Linear(1, 1)
        self.tied = self.head
        self.register_buffer("scale", torch.rand(4), persistent=False)

    def forward(self, x):
        h = self.features(x)
        with torch.no_grad():
            peak = h.amax()
        h = h.view(h.shape[0], h.shape[1], -1).sum(-1) / (h.shape[2] * h.size(3))
        return self.tied(self.head(h / peak)) * self.scale


def gradients(module, x):
    names, weights = zip(*module.named_parameters())
    return dict(zip(names, torch.autograd.grad(module(x).square().sum(), weights, allow_unused=True)))


@cases("mode", GRAD_MODES)
def test_the_grad_mode_of_tracing_does_not_matter(mode):
    model, x = Net().eval(), torch.randn(2, 1, 6, 6)
    reference = trace(model, x)
    with mode():
        program = trace(model, x.clone())
    assert str(program.graph) == str(reference.graph)
    assert {"aten.linear.default", "aten.conv2d.default"} <= {*program.graph.ops()}
    assert_same(gradients(program, x), gradients(model, x))


@pytest.mark.parametrize("force_outplace", [False, True])
@torch.no_grad()
def test_a_program_runs_natively_at_any_size(force_outplace):
    model = Net().eval()
    program = trace(model, (torch.randn(2, 1, 6, 6),), force_outplace=force_outplace)
    for shape in [(2, 1, 6, 6), (3, 1, 9, 5)] + ([] if force_outplace else [(1, 1, 3, 4)]):
        x = torch.randn(shape)
        assert_same(program(x), model(x))
    assert_compiled(program, native=True)


@torch.no_grad()
def test_a_program_is_a_module_with_the_models_state():
    model, x = Net().eval(), torch.randn(2, 1, 6, 6)
    program = trace(model, {"x": x})
    assert isinstance(program, torchwick.Program) and program.head.weight is model.head.weight
    assert list(program.state_dict()) == list(model.state_dict())
    assert dict(program.named_parameters()).keys() == dict(model.named_parameters()).keys()
    twin, other = copy.deepcopy(program), Net().eval()
    other.scale = model.scale
    twin.load_state_dict(other.state_dict(), assign=True)
    assert_same((program(x=x), twin(x=x)), (model(x), other(x)))
    outer = torchwick.compile(lambda x: twin(x=x) + 1, fullgraph=True)
    assert_same(outer(x), other(x) + 1)
    assert_compiled(outer, native=True)


@pytest.mark.parametrize("force_outplace", [False, True])
def test_the_model_runs_once_and_keeps_only_real_tensors(force_outplace):
    model, kept, x = Net(), [], torch.randn(2, 1, 6, 6)
    twin = copy.deepcopy(model)
    model.head.register_forward_hook(lambda module, args, output: kept.append(output))
    program = trace(model, x, force_outplace=force_outplace)
    want = twin(x)
    assert len(kept) == 2 and type(kept[1]) is torch.Tensor
    torch.testing.assert_close(kept[1] * model.scale, want)
    assert_same(program(x), twin(x))
    assert_same(dict(model.state_dict()), dict(twin.state_dict()))


@pytest.mark.parametrize("force_outplace", [False, True])
@cases("cut", {"detach": torch.Tensor.detach, "detach_": torch.Tensor.detach_})
def test_detach_cuts_gradients(cut, force_outplace):
    def function(x):
        return cut(x * 2) * x

    program, x = trace(function, torch.ones(3), force_outplace=force_outplace), torch.randn(3, requires_grad=True)
    assert f"aten.{'detach' if force_outplace else cut.__name__}.default" in program.graph.ops()
    assert_same(torch.autograd.grad(program(x).sum(), x)[0], 2 * x.detach())


def copies(x):
    out = torch.zeros(2, x.shape[0], dtype=torch.float64)
    out.copy_(x)
    out[0].mul_(3)
    return out.t_().relu_() + torch.empty(2).fill_(7)


@pytest.mark.parametrize("force_outplace", [False, True])
def test_in_place_ops(force_outplace):
    program, x = trace(copies, torch.ones(3), force_outplace=force_outplace), torch.randn(5, requires_grad=True)
    ops = program.graph.ops()
    assert any("_." in op for op in ops) != force_outplace
    assert ("aten.expand.default" if force_outplace else "aten.copy_.default") in ops
    assert_same(program(x), copies(x))
    assert_same(program(x.detach()), copies(x.detach()))
    assert_same(torch.autograd.grad(program(x).sum(), x), torch.autograd.grad(copies(x).sum(), x))


def test_an_outplaced_program_still_updates_its_argument():
    program, x = trace(lambda x: x.add_(1) * 2, torch.ones(2), force_outplace=True), torch.zeros(2)
    assert program.graph.ops() == ["aten.add.Tensor", "aten.mul.Tensor"]
    assert (program(x).tolist(), program.graph.to_fx()(x).tolist(), x.tolist()) == ([2, 2], [4, 4], [2, 2])


RESIZES = {
    "resize_": lambda x: (x + 1).resize_(2, x.numel() // 2) * 2,
    "resize_as_": lambda x: torch.zeros(1).resize_as_(x).copy_(x),
    "an argument": lambda x: x.resize_(3) + 1,
}


@cases("function", RESIZES)
@pytest.mark.parametrize("force_outplace", [False, True])
def test_resizing_warns_and_replays(function, force_outplace):
    with pytest.warns(torchwick.TraceWarning, match="resize"):
        program = trace(function, torch.randn(4), force_outplace=force_outplace)
    for size in (4, 10):
        mine, theirs = torch.arange(float(size)), torch.arange(float(size))
        assert_same((program(mine), mine), (function(theirs), theirs))


BRANCHES = {
    "value": lambda x: x + 1 if x.sum() > 0 else x - 1,
    "truth": lambda x: x + 1 if x.relu().sum() else x - 1,
    "item": lambda x: x * x.max().item() if x.sum().item() > 0 else x,
    "size": lambda x: x + 1 if x.shape[0] > 2 else x - 1,
    "size from data": lambda x: x + 1 if x[x > 0].numel() > 2 else x - 1,
}


@cases("function", BRANCHES)
def test_a_branch_becomes_a_check(function):
    program, same_way = trace(function, torch.ones(3)), torch.arange(5.0)
    assert_same(program(same_way), function(same_way))
    with pytest.raises(torchwick.GuardFailed, match="test_trace"):
        program(-torch.ones(2))
    assert_same(program(same_way), function(same_way))


def test_a_check_on_a_value_runs_natively():
    program = trace(BRANCHES["value"], torch.ones(3))
    program(torch.ones(3))
    assert_compiled(program, native=True)


FIXED_BY_PYTHON = {
    "a loop": lambda x: sum(row for row in x),
    "a key": lambda x: x * {3: 5}[x.shape[0]],
    "a rank": lambda x: x.squeeze() * x.squeeze().ndim,
}


@cases("function", FIXED_BY_PYTHON)
def test_a_size_that_python_fixed_is_checked(function):
    program = trace(function, torch.ones(3, 2))
    assert_same(program(torch.ones(3, 4)), function(torch.ones(3, 4)))
    with pytest.raises(torchwick.GuardFailed):
        program(torch.ones(1, 2))


def test_a_trace_does_not_depend_on_its_examples_strides_or_slices():
    def function(x):
        return x.contiguous().view(-1)[:6] + x[:, :3].sum()

    x = torch.randn(5, 4).T
    assert_same(trace(function, torch.ones(2, 3))(x), function(x))


def test_a_custom_function_keeps_its_backward_and_its_draws():
    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = torch.rand_like(x) > 0.5
            return x * ctx.mask

        @staticmethod
        def backward(ctx, grad):
            return 7 * grad * ctx.mask

    program, x = trace(lambda x: Masked.apply(x * 1), torch.ones(3)), torch.ones(20, requires_grad=True)
    y = program(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], 7 * y.detach())


def test_a_reassigned_buffer_is_reported():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count = self.count + 1
            return x * self.count

    with pytest.warns(torchwick.TraceWarning, match="`count`"):
        trace(Counter(), torch.ones(2))


def test_a_failed_trace_leaves_no_mode_behind():
    with contextlib.suppress(RuntimeError):
        trace(lambda x: x @ x, torch.ones(2, 3))
    x = torch.ones(2, requires_grad=True)
    assert type(x * 2) is torch.Tensor and (x * 2).requires_grad and not torch.compiler.is_compiling()


def test_an_apply_that_was_taken_beforehand_keeps_its_gradient_or_warns():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: -grad)

    reverse, x = Reversed.apply, torch.ones(2, requires_grad=True)
    if inspect.isbuiltin(reverse):  # from PyTorch 2.14
        with pytest.warns(torchwick.TraceWarning, match="`Reversed.apply` was looked up before"):
            torchwick.trace(reverse, x)
    else:
        assert torch.autograd.grad(torchwick.trace(reverse, x)(x).sum(), x)[0].tolist() == [-1, -1]
    for program in (torchwick.trace(lambda x: Reversed.apply(x), x), torchwick.compile(reverse, fullgraph=True)):
        assert torch.autograd.grad(program(x).sum(), x)[0].tolist() == [-1, -1]
