import os
import random
import signal

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
os.environ["TORCHWICK_CACHE_MB"] = "0"  # so that every run tests the compiler, and leaves nothing behind
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
pytest.register_assert_rewrite("oracle")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)
