import pathlib
import subprocess
import sys

import pytest


@pytest.mark.sweep
def test_random_chains_of_ops():
    command = [sys.executable, pathlib.Path(__file__).parent.parent / "fuzz_numerics", "--count", "60"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert int(finished.stdout.split(" native")[0]) > 45
