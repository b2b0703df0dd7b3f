"""The end of a process, when modules are torn down in any order. Freed memory is filled, so that a read shows."""

import os
import subprocess
import sys

FILLS_FREED_MEMORY = {"PYTHONMALLOC": "malloc", "MALLOC_PERTURB_": "2"}

SCRIPT = """
import builtins, torch, torchwick

model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout()), torch.ones(64, 64)
compiled = torchwick.compile(model, fullgraph=True)
for _ in range(30):
    compiled(x).sum().backward()
assert torchwick.stats(compiled).kernels

class Late:
    def __init__(self):
        self.compiled, self.x, self.cycle = compiled, x, self

    def __del__(self):
        self.compiled(self.x)

builtins.outlives_modules = compiled
Late()
"""


def test_an_exit_reads_no_freed_memory():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, env=os.environ | FILLS_FREED_MEMORY)
