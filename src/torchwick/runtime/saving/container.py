"""The file itself: one safetensors file, whose last two entries are the program's JSON and a checksum."""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import os
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchwick.runtime.saving.reading import Malformed, field, need, parsed, shown, sizes

VERSION = 1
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


def write(path: str, program: bytes, weights: dict[str, torch.Tensor]) -> None:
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
    _replace(path, _with_checksum([len(text).to_bytes(8, "little"), text, *contents, program]))


def _code_of(name: str, tensor: torch.Tensor) -> str:
    need(tensor.dtype in _CODES, f"`{name}` is of {tensor.dtype}, which safetensors lacks")
    return _CODES[tensor.dtype]


def _with_checksum(parts: Iterable[Any]) -> Iterator[Any]:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
        yield part
    yield checksum.to_bytes(4, "little")


def _replace(path: str, parts: Iterable[Any]) -> None:
    """Whatever happens, `path` holds the old file or the new one, whole."""
    folder, name = os.path.split(path := os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"{path} is not a regular file")
    partial = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(OSError):
                os.chmod(partial, stat.S_IMODE(os.stat(path).st_mode))
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    with contextlib.suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The program's JSON, and the weights. They are mapped privately, so a write to one never reaches the file."""
    need(sys.byteorder == "little", "this machine is big-endian")
    need(stat.S_ISREG(os.stat(path).st_mode), "it is not a regular file")
    with open(path, "rb") as file:
        start = file.read(9)
        need(start[8:] == b"{", "it is not a torchwick program")
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    base = 8 + int.from_bytes(start[:8], "little")
    need(base <= 8 + LARGEST_HEADER, f"it is not a torchwick program, or its header is over {LARGEST_HEADER >> 20} MiB")
    need(base <= len(memory), "it has been cut short")
    header = parsed(memory[8:base])
    _require_version(header.pop("__metadata__", None))
    entries = _entries(header, base, len(memory))
    need(list(entries)[-2:] == [PROGRAM, CHECKSUM] and entries[CHECKSUM][2:] == (len(memory) - 4, 4), "it lacks a part")
    del entries[CHECKSUM]
    *_, offset, count = entries.pop(PROGRAM)
    need(count <= LARGEST_PROGRAM, f"its graphs take more than {LARGEST_PROGRAM >> 20} MiB")
    is_whole = zlib.crc32(memoryview(memory)[:-4]) == int.from_bytes(memory[-4:], "little")
    need(is_whole, "it is damaged: its checksum does not match")
    return parsed(memory[offset : offset + count]), {name: _mapped(memory, *entry) for name, entry in entries.items()}


def _require_version(metadata: Any) -> None:
    need(type(metadata) is dict and metadata.get("format") == "torchwick", "it is not a torchwick program")
    if (version := field(metadata, "version", str)) != str(VERSION):
        raise Malformed(f"it has format version {shown(version)}, and a newer torchwick is needed to read that")


def _entries(header: dict[str, Any], base: int, length: int) -> dict[str, tuple[Any, tuple[int, ...], int, int]]:
    """In the file's order: the dtype, the shape, the first byte and the number of bytes."""
    entries, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: sizes(item[1], "data_offsets")):
        dtype, shape = _DTYPES.get(field(entry, "dtype", str)), sizes(entry, "shape")
        if dtype is None:
            raise Malformed(f"{shown(name)} has an unknown dtype")
        count = math.prod(shape) * dtype.itemsize
        is_in_place = sizes(entry, "data_offsets") == (end, end + count) and (base + end) % dtype.itemsize == 0
        need(is_in_place, f"it is damaged: {shown(name)} is out of place")
        entries[name] = dtype, shape, base + end, count
        end += count
    need(base + end <= length, "it has been cut short")
    need(base + end == length, "it has bytes after its end")
    return entries


def _mapped(memory: mmap.mmap, dtype: torch.dtype, shape: tuple[int, ...], offset: int, count: int) -> torch.Tensor:
    """Each has a storage of its own, which no view of it can reach past."""
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    tensor = torch.frombuffer(memory, dtype=dtype, count=count // dtype.itemsize, offset=offset)
    need(dtype is not torch.bool or tensor.view(torch.uint8).max() <= 1, "a bool is neither 0 nor 1")
    return tensor.view(shape)
