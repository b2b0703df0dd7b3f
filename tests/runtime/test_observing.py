"""The profiler and logging."""

import logging

import torch
from oracle import assert_compiled

import torchwick


def scaled(x):
    return x.sin() * 2


def test_the_profiler_shows_compiles_calls_and_backward_passes():
    compiled, x = torchwick.compile(scaled), torch.randn(3, requires_grad=True)
    with torch.profiler.profile() as profile:
        for _ in range(3):
            compiled(x).sum().backward()
    names = [event.name for event in profile.events()]
    assert (names.count("torchwick: scaled"), names.count("torchwick compile: scaled")) == (3, 1)
    assert names.count("CompiledFunctionBackward") == 3
    assert_compiled(compiled, compiles=1, native=True)


def test_messages_go_through_logging(caplog, capfd):
    def broken(x):
        torchwick.graph_break()
        return x + 1

    with caplog.at_level(logging.DEBUG, "torchwick"):
        torchwick.compile(broken)(torch.ones(2))
    assert {record.name for record in caplog.records} == {"torchwick"}
    assert "has a break" in caplog.text
    assert "has compiled a graph" in caplog.text
    assert capfd.readouterr() == ("", "")
