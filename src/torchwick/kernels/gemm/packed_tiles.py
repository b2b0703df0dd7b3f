"""Register tiles over packed weights. Addresses count in 32-bit words.

Integer sums are scaled, and added to the float32 ones, after each group of K. Those stay in registers if there is room.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from torchwick.host.target import CACHE_LINE
from torchwick.kernels.arithmetic import reinterpreted
from torchwick.kernels.gemm.tiles import OFFSETS, Tile
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.dots import Instruction, halves, widened_pairs
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import BYTES, Integer, Type, Value, pointer
from torchwick.ops.packed import RECORD_EXTRAS
from torchwick.ops.quantized import BLOCK, SPAN, SUM_OFFSET, Format

_TEMPORARIES = 6  # registers
_MOST_UNROLLED_ROWS = 2  # for 16-bit sums. With more, LLVM reorders the additions and runs out of registers.


@functools.cache
def packed_tile(tile: Tile, format: Format, is_streaming: bool, registers: int) -> Function:
    """c[m, :] = the row of `a` at row_offsets[m], through each tap, times the weights' columns from `column` on.

    Blocks past the last one repeat it. Meanwhile it fetches `step` bytes from `upcoming` on for each word of K: every
    line if it `is_streaming`, and otherwise one for each span, which is enough where many tiles share the work.
    """
    return _PackedTile(tile, format, is_streaming, registers).function()


class _PackedTile:
    def __init__(self, tile: Tile, format: Format, is_streaming: bool, registers: int) -> None:
        self._is_streaming = is_streaming
        self._tile = tile
        self._format = format
        self._k = k = Builder("packed_tile")
        self._a = k.parameter("a", BYTES)
        values, scales = k.parameters("values", "scales", type=pointer(torch.int32))
        c = k.parameter("c", pointer(torch.float32))
        self._row_offsets, self._tap_offsets = k.parameters("row_offsets", "tap_offsets", type=OFFSETS)
        self._taps, self._groups = k.parameters("taps", "groups")
        column, last_block, self._step = k.parameters("column", "last_block", "step")
        self._upcoming = k.parameter("upcoming", BYTES)

        def starts(matrix: Value, words: Value) -> list[Value]:
            """Of each vector of columns."""
            firsts = [column + j * tile.lanes for j in range(0, tile.vectors, BLOCK // tile.lanes)]
            blocks = [matrix + (k.min(n // BLOCK, last_block) * words * BLOCK + n % BLOCK) for n in firsts]
            return [block + lane for block in blocks for lane in range(0, BLOCK, tile.lanes)][: tile.vectors]

        self._group_words = format.group // format.per_word
        self._values = starts(values, self._taps * self._groups * self._group_words)
        self._scales = starts(scales, self._taps * self._groups) if format.bits != 16 else []
        self._cells = [c + slot * tile.lanes for slot in range(tile.rows * tile.vectors)]
        self._square = tile.micro.square if tile.rows % 2 == 0 else None
        per_cell = 3 if tile.dtype == torch.int16 else 2
        self._has_room = format.bits == 16 or per_cell * len(self._cells) + tile.vectors + _TEMPORARIES <= registers

    def function(self) -> Function:
        k = self._k
        sums = self._zeros(torch.float32)
        if not self._has_room:
            self._store(sums)
        carried = sums if self._has_room else []
        with k.loop(0, self._taps, carry=carried, is_entered=True, name="tap") as tap:
            offsets = (self._row_offsets[row] + self._tap_offsets[tap] for row in range(self._tile.rows))
            rows = [(self._a + offset).pointing_to(torch.int32) for offset in offsets]
            with k.loop(0, self._groups, carry=carried, is_entered=True, name="group") as group:
                add = self._add_pair if self._format.bits == 16 else self._add_group
                add(sums, rows, group, tap * self._groups + group)
        if self._has_room:
            self._store(sums)
        return k.finish()

    def _zeros(self, dtype: torch.dtype) -> list[Value]:
        return [self._k.constant(0, Type(dtype, self._tile.lanes * 4 // dtype.itemsize))] * len(self._cells)

    def _store(self, sums: Sequence[Value]) -> None:
        for cell, total in zip(self._cells, sums):
            cell.store(total)

    def _b_words(self, word: Integer) -> list[Value]:
        return [(start + word * BLOCK).load(self._tile.lanes) for start in self._values]

    def _add_step(self, totals: list[Value], a_words: Sequence[Value], b_words: Sequence[Value]) -> None:
        micro = self._tile.micro
        for row, word in enumerate(a_words):
            a = word.load().splat(micro.lanes)
            for slot, b in enumerate(b_words, row * len(b_words)):
                totals[slot] = micro.step(totals[slot], a, b)

    def _add_pair(self, sums: list[Value], rows: Sequence[Value], pair: Value, word: Value) -> None:
        """Without an instruction for bfloat16, the activations are float32, and each half of a word takes a step."""
        self._prefetch(word)
        b_words = self._b_words(word)
        if self._tile.micro.k_group == 2:
            self._add_step(sums, [row + pair for row in rows], b_words)
            return
        for half in (0, 1):
            self._add_step(sums, [row + (pair * 2 + half) for row in rows], [halves(each)[half] for each in b_words])

    def _add_group(self, sums: list[Value], rows: Sequence[Value], group: Value, number: Value) -> None:
        """`group` counts within the tap, and `number` within all of K."""
        codes = self._format.group // 4
        records = [row + group * (codes + RECORD_EXTRAS) for row in rows]
        extras = [record + codes for record in records]
        scale_words = [start + number * BLOCK for start in self._scales]
        if self._is_streaming:
            for words in scale_words[:: BLOCK // self._tile.lanes]:
                (words + self._taps * self._groups * self._tile.columns).prefetch()
        totals = self._first_totals(extras, scale_words)
        if self._group_words == SPAN:
            self._add_span(totals, records, number * SPAN)
        else:
            with self._k.loop(0, self._group_words, SPAN, carry=totals, name="span") as span:
                self._add_span(totals, [record + span for record in records], number * self._group_words + span)
        self._add_scaled(sums, self._as_rows(totals) if self._square else totals, extras, scale_words)

    def _add_span(self, totals: list[Value], a_words: Sequence[Value], first: Value) -> None:
        for word in range(SPAN if self._is_streaming else 1):
            self._prefetch(first + word)
        if self._square:
            self._add_squares(self._square, totals, a_words, first)
            return
        is_short = self._tile.dtype == torch.int16
        parts = self._zeros(torch.int16) if is_short else totals
        self._add_codes(parts, a_words, first, 0, 0)
        for half in range(self._format.per_word // 4):
            words = range(0 if half else 1, SPAN)
            if is_short and self._tile.rows > _MOST_UNROLLED_ROWS:
                with self._k.loop(words.start, words.stop, carry=parts, name="word") as step:
                    self._add_codes(parts, a_words, first, step, half)
            else:
                for word in words:
                    self._add_codes(parts, a_words, first, word, half)
        if is_short:
            totals[:] = [total + widened_pairs(part) for total, part in zip(totals, parts)]

    def _prefetch(self, word: Value) -> None:
        start = self._upcoming + word * self._step
        for line in range(0, 4 * self._tile.columns if self._is_streaming else 1, CACHE_LINE):
            (start + line).prefetch()

    def _first_totals(self, extras: Sequence[Value], scale_words: Sequence[Value]) -> list[Value]:
        """For int8 they take back what the activations' code of zero will add."""
        lanes = self._tile.lanes
        if (fixed := self._tile.micro.code_of_zero) == 0:
            return self._zeros(torch.int32)
        negated_sums = [(words.load(lanes) >> 16) - SUM_OFFSET for words in scale_words]
        if fixed is not None:
            return [total * fixed for total in negated_sums] * len(extras)
        return [zero * total for zero in (extra[1].splat(lanes) for extra in extras) for total in negated_sums]

    def _add_codes(self, totals: list[Value], a_words: Sequence[Value], first: Value, word: Integer, half: int) -> None:
        step = word * 2 + half if self._format.bits == 4 else word
        self._add_step(totals, [start + step for start in a_words], self._b_codes(first + word, half))

    def _b_codes(self, word: Integer, half: int) -> list[Value]:
        """Four steps of K: a word of int8 codes, or the lower or the upper four bits of each byte."""
        b_words = self._b_words(word)
        return (
            [(words >> 4 if half else words) & 0x0F0F0F0F for words in b_words] if self._format.bits == 4 else b_words
        )

    def _add_squares(self, square: Instruction, totals: list[Value], a_words: Sequence[Value], first: Value) -> None:
        """Of two rows, the first accumulators then have the left columns of both, and the second the right."""
        halves_in_word = self._format.per_word // 4
        for step in range(0, SPAN * halves_in_word, 2):
            low, high = (self._b_codes(first + n // halves_in_word, n % halves_in_word) for n in (step, step + 1))
            columns = [b.shuffle(picks, more) for picks in ([0, 4, 1, 5], [2, 6, 3, 7]) for b, more in zip(low, high)]
            for row in range(0, len(a_words), 2):
                a = (a_words[row] + step).load(2).shuffle(range(4), (a_words[row + 1] + step).load(2))
                for slot, b in enumerate(columns, row * self._tile.vectors):
                    totals[slot] = square(totals[slot], a, b)

    def _as_rows(self, squares: Sequence[Value]) -> list[Value]:
        vectors = self._tile.vectors
        return [
            squares[top + j].shuffle(picks, squares[top + vectors + j])
            for top in range(0, len(squares), 2 * vectors)
            for picks in ([0, 1, 4, 5], [2, 3, 6, 7])
            for j in range(vectors)
        ]

    def _add_scaled(
        self, sums: list[Value], totals: Sequence[Value], extras: Sequence[Value], scale_words: Sequence[Value]
    ) -> None:
        lanes = self._tile.lanes
        weight_scales = [halves(words.load(lanes)) for words in scale_words]
        for row, extra in enumerate(extras):
            scale, a_sum = (reinterpreted(extra[n], torch.float32).splat(lanes) for n in range(RECORD_EXTRAS))
            for slot, (weight_scale, minimum) in enumerate(weight_scales, row * len(weight_scales)):
                total = sums[slot] if self._has_room else self._cells[slot].load(lanes)
                if self._format.bits == 4:
                    total = minimum.apply("fma", a_sum, total)
                sums[slot] = (totals[slot].to(torch.float32) * weight_scale).apply("fma", scale, total)
                if not self._has_room:
                    self._cells[slot].store(sums[slot])
