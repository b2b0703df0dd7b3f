import contextlib
import itertools

import pytest
import torch
from oracle import assert_same, check, significant_strides

import torchwick
from torchwick.runtime import decompositions as table_module

aten = torch.ops.aten
LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.permute(2, 0, 3, 1),
    lambda x: x.transpose(1, 3)[:, ::2],
    lambda x: x[:1].expand(3, -1, -1, -1),
]
FORMATS = [None, torch.preserve_format, torch.contiguous_format, torch.channels_last]


def metadata(tensor):
    return tensor.shape, tensor.dtype, tensor.device, significant_strides(tensor)


@pytest.mark.parametrize(("source", "fake"), [("cpu", False), ("meta", False), ("cpu", True), ("meta", True)])
def test_to_copy_in_every_combination(source, fake):
    decompose = torchwick.decompositions(aten._to_copy)[aten._to_copy.default]
    devices = [None, torch.device("meta"), torch.device(source)]
    for layout, dtype, device, format in itertools.product(
        LAYOUTS, [None, torch.float32, torch.int16], devices, FORMATS
    ):
        x, options = (
            layout(torch.randn(2, 3, 4, 5, device=source)),
            {"dtype": dtype, "device": device, "memory_format": format},
        )
        want = aten._to_copy.default(x, **options)
        with torchwick.FakeMode() if fake else contextlib.nullcontext() as mode:
            given = mode.from_tensor(x) if fake else x
            got = decompose(given, **options)
        assert got is not given and metadata(got) == metadata(want)
        assert fake or want.is_meta or torch.equal(got, want)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_to_copy_in_a_graph(mode):
    def function(x):
        return x.to("meta", torch.float64, memory_format=torch.channels_last), x.double()

    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    graph = torchwick.make_graph(function, mode=mode, decompositions=torchwick.decompositions(aten._to_copy))(x)
    assert graph.ops() == ["torchwick.convert", "torchwick.move", "aten.clone.default", "torchwick.convert"]
    assert_same(graph(x), function(x))
    assert_same(graph.to_fx()(x), function(x))


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_moving_to_meta_under_compile(backend):
    check(lambda: torch.ones(2).to("meta"), backend=backend)
    check(lambda x: ((x + 1).to("meta") * 2, x * 2), torch.ones(2), backend=backend)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_the_whole_table(mode):
    def function(x):
        return torch.nn.functional.layer_norm(torch.nn.functional.silu(x), [4]).softmax(0), x.cfloat().mean()

    x = torch.randn(3, 4)
    graph = torchwick.make_graph(function, mode=mode, decompositions=torchwick.decompositions())(x)
    assert not {"aten.silu.default", "aten.native_layer_norm.default", "aten._softmax.default"} & {*graph.ops()}
    assert "aten.mean.default" in graph.ops()  # a call that its decomposition does not cover
    assert_same(graph(x), function(x))


def test_registering(monkeypatch):
    monkeypatch.setattr(table_module, "_TABLE", dict(table_module._TABLE))
    with pytest.raises(torchwick.Error, match=r"aten\.tan"):
        torchwick.decompositions(aten.tan)

    @torchwick.register_decomposition(aten.tan.default)
    def tan(x):
        return x.sin() / x.cos() if x.ndim else NotImplemented

    capture = torchwick.make_graph(torch.tan, decompositions=torchwick.decompositions(aten.tan))
    assert capture(torch.ones(2)).ops() == ["aten.sin.default", "aten.cos.default", "aten.div.Tensor"]
    assert capture(torch.ones(())).ops() == ["aten.tan.default"]
