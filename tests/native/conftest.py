import dataclasses

import pytest

from torchwick.native import target
from torchwick.runtime import backends


@pytest.fixture(params=[(64, 32), (32, 16), (16, 32)], ids=["avx512", "avx2", "neon"])
def each_vector_shape(request, monkeypatch):
    """The widths and tiles of every target. LLVM splits vectors that are too wide for this processor."""
    vector_bytes, registers = request.param
    shaped = dataclasses.replace(target.host(), vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(backends, "host", lambda: shaped)
