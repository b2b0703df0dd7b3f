"""Each check takes an OpInfo entry and gives one verdict for all its samples. A wrong result is an exception."""

import dataclasses
import functools
import itertools

import torch
from samples import samples
from torch.utils import _pytree as pytree

import torchwick

OTHER_DTYPES = (torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)
NO_GRADIENT = "not differentiable"


def with_eager_results(found):
    """Leaves out the samples that eager itself rejects."""
    for sample in found:
        try:
            yield sample, sample.run(sample.function)
        except Exception:
            continue


def assert_matches(sample, got, want):
    try:
        sample.assert_matches(got, want)
    except AssertionError:
        if not sample.is_as_accurate(got, want):
            raise


def compile_all(found):
    stats = []
    for sample, want in with_eager_results(found):
        compiled = torchwick.compile(sample.function)
        assert_matches(sample, sample.run(compiled), want)
        stats.append(torchwick.stats(compiled))
    if any(each.eager_calls or each.breaks for each in stats):
        return "not captured whole"
    if any(each.fallbacks for each in stats):
        return "captured, on PyTorch's kernels"
    return "captured, native" if any(each.kernels for each in stats) else "captured, nothing to compute"


def compiled(op, limit):
    verdict = compile_all(samples(op, torch.float32, limit))
    if verdict == "captured, native":
        compile_all(samples(op, torch.float32, limit, contiguous=False))
        for dtype in OTHER_DTYPES:
            if op.supports_dtype(dtype, "cpu"):
                compile_all(samples(op, dtype, limit))
    return verdict


def compiled_once(op, limit):
    """All the samples go to one compiled callable, so their sizes and numbers come to vary."""
    shared = torchwick.compile(op.op)

    def call(sample, *tensors):
        args, kwargs = sample.arguments(tensors)
        return shared(*args, **kwargs)

    for sample, want in with_eager_results(samples(op, torch.float32, limit)):
        assert_matches(sample, sample.run(functools.partial(call, sample)), want)
    stats = torchwick.stats(shared)
    return "not captured whole" if stats.eager_calls or stats.breaks else "captured"


def with_gradients(function):
    """Also gives which results track gradients, and each input's `.grad` for seeded cotangents."""

    def differentiated(*tensors):
        results = function(*tensors)
        leaves = pytree.tree_leaves(results)
        tracked = [isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves]
        outputs, inputs = list(itertools.compress(leaves, tracked)), [x for x in tensors if x.requires_grad]
        if not outputs or not inputs:
            return results, tracked
        seeded = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(output.shape, generator=seeded).to(output.dtype) for output in outputs]
        torch.autograd.backward(outputs, cotangents, inputs=inputs)
        return results, tracked, [x.grad for x in inputs]

    return differentiated


def differentiate_all(found):
    stats = []
    for forward in found:
        whole = dataclasses.replace(forward, function=with_gradients(forward.function))
        for sample, want in with_eager_results([whole]):
            compiled = torchwick.compile(forward.function)
            assert_matches(sample, sample.run(with_gradients(compiled)), want)
            stats.append(torchwick.stats(compiled))
    if any(each.eager_calls or each.breaks for each in stats):
        return "not captured whole"
    return "on PyTorch's kernels" if any(each.fallbacks for each in stats) else "native" if stats else NO_GRADIENT


def gradients(op, limit):
    if not op.supports_autograd or torch.float32 not in op.supported_backward_dtypes("cpu"):
        return NO_GRADIENT
    verdict = differentiate_all(samples(op, torch.float32, limit, requires_grad=True))
    if verdict == "native":
        differentiate_all(samples(op, torch.float32, limit, contiguous=False, requires_grad=True))
    return verdict


def clear_errors_allowed(check):
    def checked(op, limit):
        try:
            for sample, want in with_eager_results(samples(op, torch.float32, limit)):
                check(sample, want)
        except torchwick.Error:
            return "raises a torchwick.Error"
        return "matches eager"

    return checked


def faked(sample, want):
    mode = torchwick.FakeMode()
    fakes = [mode.from_tensor(tensor) for tensor in sample.fresh_tensors()]
    with mode:
        got = sample.function(*fakes), fakes
    sample.assert_matches(got, want, values=False)


def replayed(capture, sample, want):
    graph = sample.run(lambda *tensors: capture(sample.function, tensors))[0]
    assert_matches(sample, sample.run(graph), want)


def graph_in(mode):
    return functools.partial(replayed, lambda function, tensors: torchwick.make_graph(function, mode=mode)(*tensors))


CHECKS = {
    "compile": compiled,
    "compile-varying": compiled_once,
    "gradients": gradients,
    "FakeMode": clear_errors_allowed(faked),
    "make_graph": clear_errors_allowed(graph_in("real")),
    "make_graph-fake": clear_errors_allowed(graph_in("fake")),
    "make_graph-symbolic": clear_errors_allowed(graph_in("symbolic")),
    "trace": clear_errors_allowed(functools.partial(replayed, lambda *example: torchwick.trace(*example).graph)),
}
