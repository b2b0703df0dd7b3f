"""Compiles and runs two small models, and fails if that starts a process or loads what torchwick replaces."""

import sys

import torch
from torch import nn

PROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn")


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 96)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return ((x + self.mlp(x)) @ self.embed.weight.T).softmax(-1)


def cnn():
    features = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Conv2d(8, 8, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


@torch.no_grad()
def main():
    started = []
    sys.addaudithook(lambda event, args: started.append((event, args)) if event in PROCESS_EVENTS else None)
    import torchwick

    models = {"transformer": (Transformer(), torch.randint(50, (2, 12))), "cnn": (cnn(), torch.randn(2, 3, 16, 16))}
    for name, (model, x) in models.items():
        compiled = torchwick.compile(model.eval(), fullgraph=True)
        assert torch.allclose(compiled(x), model(x), atol=1e-5)
        stats = torchwick.stats(compiled)
        assert stats.kernels and not stats.fallbacks and not stats.eager_calls, stats
        print(name)
    assert not started, started
    assert not {"torch._dynamo", "torch._inductor", "sympy"} & sys.modules.keys()


if __name__ == "__main__":
    main()
