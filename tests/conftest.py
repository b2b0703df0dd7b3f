import dataclasses
import os
import random
import signal
import sys
import tempfile

import hypothesis
import pytest
import torch

from torchwick.host import target
from torchwick.runtime import runners

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
pytest.register_assert_rewrite("oracle")


def pytest_configure(config):
    """A run's processes share one new disk cache. So a key that leaves something out gives some test a wrong result."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["TORCHWICK_CACHE_DIR"] = folder.name
        os.environ.pop("TORCHWICK_CACHE_MB", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("it needs Linux")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")


@pytest.fixture
def uncached(monkeypatch):
    """For a test that changes or watches the back end, whose work must then really be done."""
    from torchwick.llvm import calls

    monkeypatch.setenv("TORCHWICK_CACHE_MB", "0")
    monkeypatch.setattr(calls, "kernel_code", calls.kernel_code.__wrapped__)


@pytest.fixture(params=target.BASELINES)
def each_vector_shape(request, monkeypatch):
    """The widths and tiles of every target. LLVM splits vectors that are too wide for this processor."""
    shaped = dataclasses.replace(target.host(), features=target.BASELINES[request.param].features)
    monkeypatch.setattr(runners, "host", lambda: shaped)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(autouse=True, scope="session")
def _checked_kernels():
    """Every function of the loop IR that a test makes goes through the checker."""
    from torchwick.kernels.ir.builder import Builder
    from torchwick.kernels.ir.checker import check_function

    def finish(builder, *result):
        function = unchecked(builder, *result)
        check_function(function)
        return function

    unchecked = Builder.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Builder, "finish", finish)
        yield
