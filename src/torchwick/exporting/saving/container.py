"""The file itself: one safetensors file, whose last two entries are the program's JSON and a checksum."""

from __future__ import annotations

import json
import math
import mmap
import os
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import torch

from torchwick.exporting.saving import files
from torchwick.exporting.saving.reading import Malformed, field, need, parsed, shown, sizes

VERSION = 2  # each has only added to the one before
LARGEST_HEADER, LARGEST_PROGRAM = 2**24, 2**26  # bytes of JSON

PROGRAM, CHECKSUM = "torchwick.program", "torchwick.crc32"
_ALIGNMENT = 64
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

# In the file's order: the dtype, the shape, the first byte and the number of bytes.
Entries = dict[str, tuple[torch.dtype, tuple[int, ...], int, int]]


def write(target: str | BinaryIO, program: bytes, weights: dict[str, torch.Tensor]) -> None:
    """The weights are contiguous."""
    need(sys.byteorder == "little", "this machine is big-endian")
    need(len(program) <= LARGEST_PROGRAM, f"its graphs take more than {LARGEST_PROGRAM >> 20} MiB")
    # The format allows no gaps, so the order alone must align the entries.
    ordered = sorted(weights.items(), key=lambda item: -math.gcd(item[1].nbytes, _ALIGNMENT))
    entries = [(name, _code_of(name, tensor), list(tensor.shape), tensor.nbytes) for name, tensor in ordered]
    header: dict[str, Any] = {"__metadata__": {"format": "torchwick", "version": str(VERSION)}}
    end = 0
    for name, code, shape, count in [*entries, (PROGRAM, "U8", [len(program)], len(program)), (CHECKSUM, "U8", [4], 4)]:
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end := end + count]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    need(len(text) <= LARGEST_HEADER, "it has too many tensors")
    contents = (tensor.reshape(-1).view(torch.uint8).numpy().data for _, tensor in ordered if tensor.numel())
    parts = _with_checksum([len(text).to_bytes(8, "little"), text, *contents, program])
    if isinstance(target, str):
        files.replace(target, parts)
    else:
        files.write_all(target, parts)


def _code_of(name: str, tensor: torch.Tensor) -> str:
    need(tensor.dtype in _CODES, f"`{name}` is of {tensor.dtype}, which safetensors lacks")
    return _CODES[tensor.dtype]


def _with_checksum(parts: Iterable[Any]) -> Iterator[Any]:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
        yield part
    yield checksum.to_bytes(4, "little")


def read(source: str | BinaryIO) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The program's JSON, and the weights. A write to one never reaches the file."""
    need(sys.byteorder == "little", "this machine is big-endian")
    memory, entries = _from_path(source) if isinstance(source, str) else _from_stream(source)
    del entries[CHECKSUM]
    *_, offset, count = entries.pop(PROGRAM)
    need(count <= LARGEST_PROGRAM, f"its graphs take more than {LARGEST_PROGRAM >> 20} MiB")
    is_whole = zlib.crc32(memoryview(memory)[:-4]) == int.from_bytes(memory[-4:], "little")
    need(is_whole, "it is damaged: its checksum does not match")
    return parsed(memory[offset : offset + count]), {name: _mapped(memory, *entry) for name, entry in entries.items()}


def _from_path(path: str) -> tuple[mmap.mmap, Entries]:
    need(stat.S_ISREG(os.stat(path).st_mode), "it is not a regular file")
    with open(path, "rb") as file:
        if sys.platform == "win32":  # there a file that is mapped cannot be replaced or removed
            read = _from_stream(file)
            need(not file.read(1), "it has bytes after its end")
            return read
        _, entries, length = _read_header(file)
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    need(length <= len(memory), "it has been cut short")
    need(length == len(memory), "it has bytes after its end")
    return memory, entries


def _from_stream(file: BinaryIO) -> tuple[mmap.mmap, Entries]:
    """Reads no further than the program's end. Fresh pages align the weights, and are free until they are filled."""
    header, entries, length = _read_header(file)
    memory = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)
    memory.write(header)
    for chunk in files.chunks(file, length - len(header)):
        memory.write(chunk)
    need(memory.tell() == length, "it has been cut short")
    return memory, entries


def _read_header(file: BinaryIO) -> tuple[bytes, Entries, int]:
    """The bytes read, what they list, and the length of the whole."""
    start = b"".join(files.chunks(file, 9))
    need(start, "it is empty, or its position is at its end")
    need(start[8:] == b"{", "it is not a torchwick program")
    base = 8 + int.from_bytes(start[:8], "little")
    need(base <= 8 + LARGEST_HEADER, f"it is not a torchwick program, or its header is over {LARGEST_HEADER >> 20} MiB")
    start += b"".join(files.chunks(file, base - len(start)))
    need(base <= len(start), "it has been cut short")
    header = parsed(start[8:base])
    _require_version(header.pop("__metadata__", None))
    entries = _entries(header, base)
    need(list(entries)[-2:] == [PROGRAM, CHECKSUM] and entries[CHECKSUM][3] == 4, "it lacks a part")
    return start, entries, entries[CHECKSUM][2] + 4


def _require_version(metadata: Any) -> None:
    need(type(metadata) is dict and metadata.get("format") == "torchwick", "it is not a torchwick program")
    if (version := field(metadata, "version", str)) not in map(str, range(1, VERSION + 1)):
        raise Malformed(f"it has format version {shown(version)}, and a newer torchwick is needed to read that")


def _entries(header: dict[str, Any], base: int) -> Entries:
    entries = {}
    end = 0
    for name, entry in sorted(header.items(), key=lambda item: sizes(item[1], "data_offsets")):
        dtype = _DTYPES.get(field(entry, "dtype", str))
        shape = sizes(entry, "shape")
        if dtype is None:
            raise Malformed(f"{shown(name)} has an unknown dtype")
        count = math.prod(shape) * dtype.itemsize
        is_in_place = sizes(entry, "data_offsets") == (end, end + count) and (base + end) % dtype.itemsize == 0
        need(is_in_place, f"it is damaged: {shown(name)} is out of place")
        entries[name] = dtype, shape, base + end, count
        end += count
    return entries


def _mapped(memory: mmap.mmap, dtype: torch.dtype, shape: tuple[int, ...], offset: int, count: int) -> torch.Tensor:
    """Each has a storage of its own, which no view of it can reach past."""
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    tensor = torch.frombuffer(memory, dtype=dtype, count=count // dtype.itemsize, offset=offset)
    need(dtype is not torch.bool or tensor.view(torch.uint8).max() <= 1, "a bool is neither 0 nor 1")
    return tensor.view(shape)
