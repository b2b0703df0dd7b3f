import pathlib
import subprocess
import sys

import pytest


@pytest.mark.sweep
def test_a_seeded_slice_of_opinfo():
    """In a process of its own, since importing OpInfo freezes some of PyTorch's flags."""
    command = [
        sys.executable,
        pathlib.Path(__file__).parent.parent / "conformance",
        "--entries",
        "60",
        "--samples",
        "3",
    ]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    native = next(line for line in finished.stdout.splitlines() if line.endswith("captured, native"))
    assert int(native.split()[0]) >= 27
    trained = next(line for line in finished.stdout.splitlines() if line.endswith("%  native"))
    assert int(trained.split()[0]) >= 25
