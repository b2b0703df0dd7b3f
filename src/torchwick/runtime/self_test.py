"""What the child process of `host.self_test` runs: each kind of thing that native code asks of the system."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from torchwick.host import self_test
from torchwick.runtime.api import compile, stats

_CALLS = 24  # enough for the guards' fast path


class _Program(torch.nn.Module):
    """It needs threads, a large frame, the allocator, and the C library for its huge angles."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(128, 128)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        heads = self.linear(x).view(1, 4, -1, 32)
        return functional.scaled_dot_product_attention(heads, heads, heads), (x * 2.0**40).sin(), x.hypot(x * 2.0**80)


def main() -> None:
    self_test.is_the_child = True
    torch.set_num_threads(2)
    torch.manual_seed(0)
    program, x = _Program(), torch.randn(96, 128)
    compiled: Any = compile(program, fullgraph=True)
    with torch.no_grad():
        for _ in range(_CALLS):
            torch.testing.assert_close(compiled(x), program(x), rtol=1e-3, atol=1e-3, msg="a result is wrong")
    if not stats(compiled).kernels or stats(compiled).fallbacks:
        raise SystemExit("no native code was made")


if __name__ == "__main__":
    main()
