"""`save` and `load` with file objects in place of paths."""

import concurrent.futures
import gzip
import io
import os
import pathlib
import tempfile
import zipfile

import pytest
from exporting import specimens
from oracle import assert_same, cases

import torchwick

CONTENTS = (pathlib.Path(__file__).parent / "version_1_layouts.torchwick").read_bytes()


@pytest.fixture(scope="module")
def program():
    return torchwick.load(io.BytesIO(CONTENTS))


def assert_whole(program):
    assert_same(dict(program.state_dict()), dict(specimens.Permuted().state_dict()))


def test_a_buffer_gets_the_bytes_that_a_path_does(program, tmp_path):
    torchwick.save(program, buffer := io.BytesIO())
    torchwick.save(program, tmp_path / "program")
    assert buffer.getvalue() == (tmp_path / "program").read_bytes()
    with pytest.raises(torchwick.LoadError, match="position is at its end"):
        torchwick.load(buffer)
    buffer.seek(0)
    loaded, images = torchwick.load(buffer), specimens.wave(2, 2, 4, 4)
    buffer.close()
    assert_same(loaded(images), specimens.Permuted()(images))


@pytest.mark.parametrize("buffering", [0, -1])
def test_programs_may_lie_among_other_data(program, buffering, tmp_path):
    with open(tmp_path / "bundle", "w+b", buffering) as file:
        file.write(b"odd")
        torchwick.save(program, file)
        torchwick.save(program, file)
        file.write(b"rest")
        file.seek(3)
        first, second = torchwick.load(file), torchwick.load(file)
        assert file.read() == b"rest"
        file.truncate(0)
    assert_whole(first)
    first.filters.data.zero_()
    assert_whole(second)
    assert second.filters.data_ptr() % 16 == 0


def test_a_pipe(program):
    def send(descriptor):
        with open(descriptor, "wb", 0) as file:
            torchwick.save(program, file)

    reading, writing = os.pipe()
    with concurrent.futures.ThreadPoolExecutor() as pool, open(reading, "rb", 0) as file:
        sent = pool.submit(send, writing)
        assert_whole(torchwick.load(file))
        sent.result()


class Trickle:
    """It has no other methods, and moves a few bytes at a time."""

    def __init__(self):
        self.held = bytearray()

    def write(self, data):
        self.held += data[:7]
        return len(data[:7])

    def read(self, count):
        taken = bytes(self.held[: min(count, 5)])
        del self.held[: len(taken)]
        return taken


def test_short_reads_and_writes(program):
    torchwick.save(program, stream := Trickle())
    assert_whole(torchwick.load(stream))


def test_archives(program, tmp_path):
    with gzip.open(tmp_path / "program.gz", "wb") as file:
        torchwick.save(program, file)
    with gzip.open(tmp_path / "program.gz") as file:
        assert_whole(torchwick.load(file))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive, archive.open("program", "w") as file:
        torchwick.save(program, file)
    with zipfile.ZipFile(tmp_path / "all.zip") as archive, archive.open("program") as file:
        assert_whole(torchwick.load(file))


TEXT_FILES = {
    "string": io.StringIO,
    "open": lambda: tempfile.TemporaryFile("w+"),  # noqa: SIM115
    "wrapped": lambda: tempfile.NamedTemporaryFile("w+"),  # noqa: SIM115
    "spooled": lambda: tempfile.SpooledTemporaryFile(mode="w+"),  # noqa: SIM115
}


@cases("make", TEXT_FILES)
def test_text_mode_is_named(program, make):
    with make() as file:
        with pytest.raises(TypeError, match=r'(?s)text mode.*"wb"'):
            torchwick.save(program, file)
        with pytest.raises(TypeError, match=r'(?s)text mode.*"rb"'):
            torchwick.load(file)


def test_other_wrong_files(program, tmp_path):
    with pytest.raises(TypeError, match="path or a binary file"):
        torchwick.save(program, 3)
    with open(tmp_path / "out", "wb") as file, pytest.raises(torchwick.LoadError, match="out cannot"):
        torchwick.load(file)
    with pytest.raises(ValueError, match="closed"):
        torchwick.load(file)
    for place in range(1, len(CONTENTS), 211):
        for damaged in (CONTENTS[:place], CONTENTS[:place] + bytes([CONTENTS[place] ^ 4]) + CONTENTS[place + 1 :]):
            with pytest.raises(torchwick.LoadError, match="BytesIO cannot"):
                torchwick.load(io.BytesIO(damaged))
