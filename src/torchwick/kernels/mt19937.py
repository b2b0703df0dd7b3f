"""The Mersenne Twister, a vector at a time, with its output turned into the bits of a Bernoulli mask."""

from __future__ import annotations

import functools

import torch

from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import BYTES, Type, Value, pointer
from torchwick.ops.bits import WORD

STATE_WORDS = 624
DRAWS_PER_BIT = 2
BATCH = 4 * STATE_WORDS  # whole states, and whole words of the mask
_MIDDLE = 397
_LANES = 16


def _twisted(first: Value, second: Value, middle: Value) -> Value:
    joined = (first & 0x80000000) | (second & 0x7FFFFFFF)
    return middle ^ (joined >> 1) ^ ((0 - (second & 1)) & 0x9908B0DF)


def _tempered(word: Value) -> Value:
    word ^= word >> 11
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ (word >> 18)


@functools.cache
def mask_drawer() -> Function:
    """`words` starts with the state, of which `position` words are used up, and has room for a batch after it.

    It ends with the last batch and the state before that. `bits` takes the draws, padded to whole batches and 8 bytes.
    """
    k = Builder("draw")
    rows, columns, limit, position, batches = k.parameters("rows", "columns", "limit", "position", "batches")
    words = k.parameter("words", pointer(torch.uint32))
    bits = k.parameter("bits", BYTES)
    mask = k.parameter("mask", pointer(torch.int32))
    with k.loop(0, batches, name="batch") as batch:
        with k.when(batch.ne(0)), k.loop(0, STATE_WORDS, _LANES) as i:
            words[i] = (words + i + BATCH).load(_LANES)
        with k.loop(0, BATCH, _LANES) as i:
            words[i + STATE_WORDS] = _twisted(*((words + i + gap).load(_LANES) for gap in (0, 1, _MIDDLE)))
        _compare_batch(k, words + position, limit, bits + batch * (BATCH // _LANES))
    _regroup(k, rows, columns, bits, mask)
    return k.finish()


def _compare_batch(k: Builder, words: Value, limit: Value, bits: Value) -> None:
    """Two draws, the high one first, make a fraction of 53 bits."""
    pairs = Type(torch.int64, _LANES // DRAWS_PER_BIT)
    limits = limit.splat(pairs.lanes)
    with k.loop(0, BATCH // _LANES) as i:
        draws = _tempered((words + i * _LANES).load(_LANES))
        fractions = draws.shuffle([lane ^ 1 for lane in range(_LANES)]).bits_as(pairs) & (2**53 - 1)
        bits[i] = (fractions < limits).bits_as(Type(torch.uint8))


def _regroup(k: Builder, rows: Value, columns: Value, bits: Value, mask: Value) -> None:
    """From one run of bits to the layout of `ops.bits`."""
    with k.loop(0, columns, WORD, name="column") as column, k.loop(0, rows, name="row") as row:
        bit = row * columns + column
        window = (bits + bit // 8).pointing_to(torch.uint64).load()
        mask[column // WORD * rows + row] = (window >> (bit % 8).to(torch.uint64)).to(torch.int32)
