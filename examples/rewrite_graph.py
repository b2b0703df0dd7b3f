"""Rewrites a model's graph through FX: each exact GELU becomes its cheaper tanh form."""

import torch
from torch import nn

import torchwick


def approximate_gelus(module):
    found = module.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default)
    for node in found:
        node.update_kwarg("approximate", "tanh")
    module.recompile()
    return len(found)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4))
    module = torchwick.make_graph(model, mode="symbolic")(torch.randn(8, 16)).to_fx()
    print(f"rewrote {approximate_gelus(module)} nodes")
    fast, x = torchwick.compile(module, fullgraph=True), torch.randn(100, 16)
    print(f"largest difference {(fast(x) - model(x)).abs().max():.0e}, in {torchwick.stats(fast).kernels} kernels")


if __name__ == "__main__":
    main()
