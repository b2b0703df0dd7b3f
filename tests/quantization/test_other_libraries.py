"""Models that torchao or `torch.ao` quantized are one graph, and can be saved."""

import gc
import io

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_native
from torch import nn

import torchwick
from torchwick.dispatch import dynamic_linear
from torchwick.host import target
from torchwick.ops import matmul

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated:UserWarning")


def by_torchao(config):
    def quantize(model):
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model, getattr(quantization, config)())
        return model

    return quantize


def by_torch_ao(config):
    quantization = torch.ao.quantization
    return lambda model: quantization.quantize_dynamic(model, {nn.Linear: getattr(quantization, config)})


WAYS = {
    "weights only": (by_torchao("Int8WeightOnlyConfig"), ()),
    "dynamic": (by_torchao("Int8DynamicActivationInt8WeightConfig"), ("aten._int_mm.default",)),
    "torch.ao": (by_torch_ao("default_dynamic_qconfig"), ("torchwick.dynamic_linear",)),
    "torch.ao by channel": (by_torch_ao("per_channel_dynamic_qconfig"), ("torchwick.dynamic_linear",)),
}


def network():
    return nn.Sequential(nn.ReLU(), nn.Linear(64, 32), nn.Tanh()).eval()


@cases("way", WAYS)
def test_one_graph_that_can_be_saved(way):
    model = way[0](network())
    compiled, file = torchwick.compile(model, fullgraph=True), io.BytesIO()
    torchwick.save(torchwick.export(model, (torch.randn(3, 5, 64),), dynamic={"input": [1]}), file)
    loaded = torchwick.load(io.BytesIO(file.getvalue()))
    with torch.no_grad():
        for run in (compiled, loaded):
            for length in (5, 7, 20):
                x = torch.randn(3, length, 64)
                assert_same(run(x), model(x))
            assert_compiled(run)
            assert torchwick.stats(run).kernels and set(torchwick.stats(run).fallbacks) <= set(way[1])


def test_new_packed_weights_are_seen_and_old_ones_let_go():
    model, x, held = WAYS["torch.ao"][0](network()), torch.randn(3, 64), len(dynamic_linear._packed)
    compiled = torchwick.compile(model, fullgraph=True)
    for _ in range(2):
        assert_same(compiled(x), model(x))
        model.load_state_dict(WAYS["torch.ao"][0](network()).state_dict())
    torchwick.reset()
    gc.collect()
    assert len(dynamic_linear._packed) <= held


@pytest.mark.parametrize("K", [24, 1024, 2056])
def test_integer_products_are_exact(K, monkeypatch):
    monkeypatch.setattr(matmul, "host_has", lambda features: features != target.AVX512_VNNI)
    left, right = (torch.randint(-128, 128, (rows, K), dtype=torch.int8) for rows in (19, 40))
    left[0], right[0], right[1] = -128, -128, 127
    left[0, 0] = 1
    check_native(lambda a, b: torch._int_mm(a, b.t()), left, right)
