"""Two gloo processes on loopback, each of which compares its compiled run with its eager one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from autograd import two_processes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(paths)}
    logs, processes = [folder / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, two_processes.__file__, str(rank), str(folder / "store")]
                processes.append(subprocess.Popen(command, env=environment, stdout=output))
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [dict(json.loads(line) for line in log.read_text().splitlines() if line.startswith('["')) for log in logs]


@pytest.mark.parametrize("name", two_processes.SCENARIOS)
def test_follows_eager(outcomes, name):
    for outcome in outcomes:
        assert outcome[name] is None, outcome[name]
