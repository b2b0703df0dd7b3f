"""Each check takes an OpInfo entry and gives one verdict for all its samples. A wrong result is an exception."""

import torch
from samples import samples

import torchwick

OTHER_DTYPES = (torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)


def with_eager_results(found):
    """Leaves out the samples that eager itself rejects."""
    for sample in found:
        try:
            yield sample, sample.run(sample.function)
        except Exception:
            continue


def compile_all(found):
    stats = []
    for sample, want in with_eager_results(found):
        compiled = torchwick.compile(sample.function)
        got = sample.run(compiled)
        try:
            sample.assert_matches(got, want)
        except AssertionError:
            if not sample.is_as_accurate(got, want):
                raise
        stats.append(torchwick.stats(compiled))
    if any(each.eager_calls for each in stats):
        return "ran eagerly"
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


CHECKS = {"compile": compiled}
