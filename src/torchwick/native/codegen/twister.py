"""The Mersenne Twister, a vector at a time, with its output turned into the bits of a Bernoulli mask."""

from __future__ import annotations

import functools

import torch

from torchwick.native.codegen.builder import Builder, Function, Integer, lane_list, vector
from torchwick.native.codegen.instructions import Instructions, literal
from torchwick.ops.bits import WORD

STATE_WORDS, _MIDDLE = 624, 397
DRAWS_PER_BIT = 2
BATCH = 4 * STATE_WORDS  # whole states, and whole words of the mask
_LANES = 16


class _Words:
    """Unsigned arithmetic on vectors of 32-bit words."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self.type = builder, vector("i32", _LANES)

    def load(self, position: Integer) -> str:
        return self._builder.emit(f"load {self.type}, ptr {self._builder.offset('i32', '%buffer', position)}, align 4")

    def store(self, value: str, position: Integer) -> None:
        self._builder.do(f"store {self.type} {value}, ptr {self._builder.offset('i32', '%buffer', position)}, align 4")

    def do(self, instruction: str, left: str, right: str | int) -> str:
        operand = literal(str(right), torch.int32, _LANES) if isinstance(right, int) else right
        return self._builder.emit(f"{instruction} {self.type} {left}, {operand}")

    def twisted(self, first: str, second: str, middle: str) -> str:
        joined = self.do("or", self.do("and", first, -(2**31)), self.do("and", second, 2**31 - 1))
        odd = self.do("and", self.do("ashr", self.do("shl", second, 31), 31), 0x9908B0DF - 2**32)
        return self.do("xor", self.do("xor", middle, self.do("lshr", joined, 1)), odd)

    def tempered(self, word: str) -> str:
        word = self.do("xor", word, self.do("lshr", word, 11))
        for shift, mask in ((7, 0x9D2C5680), (15, 0xEFC60000)):
            word = self.do("xor", word, self.do("and", self.do("shl", word, shift), mask - 2**32))
        return self.do("xor", word, self.do("lshr", word, 18))


@functools.cache
def mask_drawer() -> Function:
    """`buffer` starts with the state, of which `position` words are used up, and has room for a batch after it.

    It ends with the last batch and the state before that. `flat` takes the bits, padded to whole batches and 8 bytes.
    """
    integers = [f"i64 %{name}" for name in ("rows", "columns", "limit", "position", "batches")]
    builder = Builder([*integers, "ptr %buffer", "ptr %flat", "ptr %mask"])
    words = _Words(builder)
    with builder.loop(0, "%batches") as batch:
        with builder.when(builder.compare("ne", batch.counter, 0)), builder.loop(0, STATE_WORDS, _LANES) as step:
            words.store(words.load(builder.integer("add", step.counter, BATCH)), step.counter)
        with builder.loop(0, BATCH, _LANES) as step:
            sources = (words.load(builder.integer("add", step.counter, gap)) for gap in (0, 1, _MIDDLE))
            words.store(words.twisted(*sources), builder.integer("add", step.counter, STATE_WORDS))
        _compare_batch(builder, words, batch.counter)
    _regroup(builder)
    return builder.finish("draw")


def _compare_batch(builder: Builder, words: _Words, batch: str) -> None:
    """Two draws, the high one first, make a fraction of 53 bits."""
    pairs, wide = _LANES // DRAWS_PER_BIT, Instructions(builder, _LANES // DRAWS_PER_BIT)
    limit, swap = builder.splat("i64", "%limit", pairs), lane_list([lane ^ 1 for lane in range(_LANES)])
    with builder.loop(0, BATCH // _LANES) as step:
        start = builder.integer("add", builder.integer("mul", step.counter, _LANES), "%position")
        draws = words.tempered(words.load(start))
        draws = builder.emit(f"shufflevector {words.type} {draws}, {words.type} poison, {swap}")
        draws = builder.emit(f"bitcast {words.type} {draws} to {vector('i64', pairs)}")
        fractions = wide.apply("and", torch.int64, draws, literal(str(2**53 - 1), torch.int64, pairs))
        kept = builder.emit(f"bitcast {vector('i1', pairs)} {wide.apply('lt', torch.int64, fractions, limit)} to i8")
        place = builder.integer("add", builder.integer("mul", batch, BATCH // _LANES), step.counter)
        builder.do(f"store i8 {kept}, ptr {builder.offset('i8', '%flat', place)}")


def _regroup(builder: Builder) -> None:
    """From one run of bits to the layout of `ops.bits`."""
    with builder.loop(0, "%columns", WORD) as column, builder.loop(0, "%rows") as row:
        bit = builder.integer("add", builder.integer("mul", row.counter, "%columns"), column.counter)
        byte = builder.offset("i8", "%flat", builder.emit(f"lshr i64 {bit}, 3"))
        window = builder.emit(f"load i64, ptr {byte}, align 1")
        word = builder.emit(f"lshr i64 {window}, {builder.integer('and', bit, 7)}")
        start = builder.integer("mul", builder.integer("sdiv", column.counter, WORD), "%rows")
        place = builder.offset("i32", "%mask", builder.integer("add", start, row.counter))
        builder.do(f"store i32 {builder.emit(f'trunc i64 {word} to i32')}, ptr {place}")
