"""A finished capture is data: nothing in it leads back to the interpreter."""

import gc
import types

import torch
from oracle import cases
from torch import nn

import torchwick
from torchwick.frontend import capture as capturing
from torchwick.frontend.vm.interpreter import Interpreter


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def with_a_generator_across_a_break(x):
    rows = (row * 2 for row in x)
    first = next(rows)
    torchwick.graph_break()
    return first + next(rows)


def with_effects(x):
    LOG.append(x.sum())
    with torch.inference_mode():
        return x + 1


LOG = []
PROGRAMS = {
    "a module": nn.Linear(3, 2),
    "a custom function": lambda x: Doubling.apply(x.sin()),
    "a branch": lambda x: x * 2 if x.sum() > 0 else -x,
    "a number from data": lambda x: x * x.sum().item(),
    "a break": with_a_generator_across_a_break,
    "effects": with_effects,
}


def reaches_an_interpreter(root):
    seen, pending = set(), [root]
    while pending:
        value = pending.pop()
        is_shared = isinstance(value, type | types.ModuleType) or (type(value) is dict and "__spec__" in value)
        if type(value) is Interpreter:
            return True
        if id(value) not in seen and not is_shared:
            seen.add(id(value))
            pending += gc.get_referents(value)
    return False


@cases("program", PROGRAMS)
def test_a_capture_does_not_keep_its_interpreter(program, monkeypatch):
    def capture(*args, **kwargs):
        outcome = usual(*args, **kwargs)
        findings.append(reaches_an_interpreter(outcome))
        return outcome

    usual, findings = capturing.capture, []
    monkeypatch.setattr(capturing, "capture", capture)
    compiled = torchwick.compile(program, dynamic=True)
    compiled(torch.ones(4, 3, requires_grad=True))
    assert findings and not any(findings)
    assert not reaches_an_interpreter(compiled.torchwick_compiler)
