import pytest
import torch
from oracle import check, check_native, scenario


@pytest.mark.parametrize("name", ["T", "mT", "H", "mH", "real", "data"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_view_attributes(name, dtype):
    check(lambda x: (getattr(x, name), getattr(x, name) * 2), torch.randn(2, 3, dtype=dtype))


def test_metadata():
    def describe(x):
        y = x.t() + 1
        return y.shape, y.stride(), y.dtype, y.device, y.ndim, y.is_contiguous(), y.numel(), len(y), y.is_cpu

    check(describe, torch.randn(2, 3))


@scenario(compiles=3)
def test_results_follow_the_layout_of_each_input(wrap):
    run = wrap(lambda x: (x * 2, x.clone(), x.double(), x.contiguous(), torch.zeros_like(x), x.softmax(1)))
    x = torch.randn(2, 3, 4, 5)
    return [run(layout) for layout in (x, x.to(memory_format=torch.channels_last), x.permute(3, 1, 0, 2))]


@scenario(compiles=1)
def test_to_copies_only_when_it_must(wrap):
    x = torch.ones(3)
    results = wrap(lambda x: (x.to(torch.float32), x.to("cpu"), x.to(copy=True), x.to(torch.int8), x.type_as(x)))(x)
    return results, [result is x for result in results]


@scenario(compiles=2)
def test_other_devices_run_on_pytorchs_kernels(wrap):
    run = wrap(lambda x: (x @ x.T + torch.ones(2, device=x.device)).relu())
    return run(torch.ones(2, 3, device="meta")), run(torch.ones(2, 3))


def test_inputs_with_offsets_gaps_and_broadcasts():
    check_native(lambda a, b: a * b + a.sum(0), torch.randn(9, 8)[1::2, 3:], torch.randn(5).expand(4, 5))
