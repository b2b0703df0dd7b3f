"""How many kernels a program takes."""

import torch
import torch.nn.functional as F
from oracle import cases, check, check_native

PROGRAMS = {
    "element-wise chain": (1, lambda x, w: (x * 2 + 1).tanh().exp() - x),
    "views between ops": (1, lambda x, w: (x.t()[1:, ::2] + 1).flip(0).unsqueeze(0).sigmoid()),
    "softmax": (1, lambda x, w: (x * 3).softmax(-1)),
    "layer norm": (1, lambda x, w: F.layer_norm(x, [48], w[0], w[1])),
    "rms norm": (1, lambda x, w: x * x.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt() * w[0]),
    "matmul with a tail": (1, lambda x, w: F.gelu(F.linear(x, w, w[0])) + x),
    "two layers": (2, lambda x, w: F.linear(F.linear(x, w).relu(), w).tanh()),
    "repeated work": (1, lambda x, w: F.linear(x, w) * F.linear(x, w)),
    "unused work": (1, lambda x, w: (F.linear(x, w), x + 1)[1]),
    "attention": (1, lambda x, w: F.scaled_dot_product_attention(*[x.view(1, 2, 20, 48)] * 3, is_causal=True)),
}


@cases(("kernels", "program"), PROGRAMS)
def test_kernel_count(kernels, program):
    assert check_native(program, torch.randn(40, 48), torch.randn(48, 48) / 7).kernels == kernels


def test_an_op_without_a_kernel_runs_between_native_stretches():
    stats = check(lambda x: (x + 1).i0() * 2, torch.rand(9))
    assert (stats.kernels, stats.fallbacks) == (2, ("aten.i0.default",))
