import pathlib
import subprocess
import sys

import pytest


@pytest.mark.sweep
def test_random_programs():
    command = [sys.executable, pathlib.Path(__file__).parent.parent / "fuzz", "--count", "300"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "eager" not in finished.stdout and "whole" in finished.stdout and "with breaks" in finished.stdout
