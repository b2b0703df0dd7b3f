"""`TORCHWICK_DUMP` writes every stage of every compile."""

import pytest
import torch
from oracle import assert_compiled, assert_same

import torchwick
from torchwick.passes.lowering import PASSES


def layer(x, weight):
    return (x @ weight).relu().softmax(-1)


ARGUMENTS = torch.ones(20, 30), torch.ones(30, 40)


def test_each_stage_is_a_file(tmp_path, monkeypatch):
    torchwick.compile(layer)(*ARGUMENTS)  # so that its code is known already
    monkeypatch.setenv("TORCHWICK_DUMP", str(tmp_path / "new"))
    compiled = torchwick.compile(layer, name="../a layer")
    assert_same(compiled(*ARGUMENTS), layer(*ARGUMENTS))
    assert_compiled(compiled, native=True)
    (folder,) = (tmp_path / "new").iterdir()
    texts = {file.stem.partition("-")[2]: file.read_text() for file in sorted(folder.iterdir())}
    assert list(texts) == ["captured", "rewrites", *PASSES, "schedule", "loops", "llvm", "assembly", "guards"]
    assert "_softmax(" in texts["captured"] and "exp(" in texts["dce"] and "_softmax(" not in texts["dce"]
    assert "matmul [" in texts["schedule"] and "function matmul(" in texts["loops"]
    assert "define void @matmul_" in texts["llvm"] and "matmul_" in texts["assembly"]
    assert "`weight`" in texts["guards"]


def test_a_folder_that_cannot_be_made_costs_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHWICK_DUMP", str(tmp_path / "file"))
    compiled = torchwick.compile(layer)
    with pytest.warns(torchwick.TraceWarning, match="TORCHWICK_DUMP") as caught:
        assert_same(compiled(*ARGUMENTS), layer(*ARGUMENTS))
    assert len(caught) == 1
    assert_compiled(compiled, native=True)


def test_explains_page_has_a_kernels_loops():
    page = torchwick.explain(layer)(*ARGUMENTS).to_html()
    assert "function matmul(" in page and "function loops(" in page
