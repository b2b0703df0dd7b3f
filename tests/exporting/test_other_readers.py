"""Weights that are not contiguous: what other safetensors readers get, and what older files hold."""

import pathlib

import safetensors.torch
from exporting import specimens
from oracle import assert_same

import torchwick

STORED_FLAT = pathlib.Path(__file__).parent / "version_1_layouts.torchwick"


def assert_whole(program):
    model, images = specimens.Permuted(), specimens.wave(2, 2, 4, 4)
    assert_same(dict(program.state_dict()), dict(model.state_dict()))
    assert_same(program(images), model(images))
    assert program.again is program.encode and program.decode.data_ptr() == program.encode.data_ptr()


def test_weights_that_were_stored_flat_still_open():
    assert safetensors.torch.load_file(STORED_FLAT)["filters"].ndim == 1
    assert_whole(torchwick.load(STORED_FLAT))


def test_other_readers_get_sizes_in_memory_order(tmp_path):
    model, path = specimens.Permuted(), tmp_path / "program"
    torchwick.save(torchwick.export(model, (specimens.wave(2, 2, 4, 4),)), path)
    entries = safetensors.torch.load_file(path)
    assert entries.keys() == {"filters", "encode", "shift", "torchwick.program", "torchwick.crc32"}
    assert_same(entries["filters"].permute(0, 3, 1, 2), model.filters.detach())
    assert_same(entries["encode"].T, model.encode.detach())
    assert_whole(torchwick.load(path))
