"""Two gloo processes on loopback, each of which compares its compiled run with its eager one."""

import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from autograd import sharded_processes, two_processes


@functools.cache
def outcomes_of(script, count):
    with tempfile.TemporaryDirectory() as folder:
        return run_in(Path(folder), script, count)


def run_in(folder, script, count):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(paths)}
    logs, processes = [folder / f"{rank}.log" for rank in range(count)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, script.__file__, str(rank), str(count), str(folder / "store")]
                processes.append(subprocess.Popen(command, env=environment, stdout=output))
        assert [process.wait(180) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
    return [dict(json.loads(line) for line in log.read_text().splitlines() if line.startswith('["')) for log in logs]


@pytest.mark.parametrize("name", two_processes.SCENARIOS)
@pytest.mark.sweep
def test_follows_eager(name):
    for outcome in outcomes_of(two_processes, 2):
        assert outcome[name] is None, outcome[name]


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", sharded_processes.SCENARIOS)
def test_sharded_models_and_collectives_in_graphs(name, count):
    for outcome in outcomes_of(sharded_processes, count):
        assert outcome[name] is None, outcome[name]
