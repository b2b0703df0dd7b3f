"""The plan of a product: its microkernel and tile, the blocks that stay in cache, and how threads split M and N."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from torchwick.host.target import AVX512, Target
from torchwick.ir.index import Var, volume
from torchwick.ir.sizes import is_multiple, known_at_most, typical
from torchwick.ir.types import Size
from torchwick.kernels import costs
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.microkernels import Form, Microkernel, microkernel_for, packed_microkernel
from torchwick.kernels.gemm.strips import flattened, strides_in_place
from torchwick.kernels.gemm.tiles import Tile, choose_tile, largest_tile
from torchwick.kernels.gemm.words import exact_forms, factor_for, is_even, words_in_place
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.outlining import outlined
from torchwick.kernels.ir.values import Integer, Range
from torchwick.schedule.gemm import (
    COPYING_PANEL_COLUMNS,
    Direct,
    Gemv,
    Indirect,
    Matrix,
    Method,
    Packed,
    Winograd,
    method_for,
)
from torchwick.schedule.kernels import Matmul

GEMV_COLUMNS = 48  # of a task. It is a multiple of every tile's, and of every vector's lanes.
LEAST_PACKED_WIDTH = 8  # of the strips that A is packed into

_WIDE_PANEL = 64  # columns that do enough with each element of A to hide the time that it takes to arrive

# For GEMV, whose tiles are listed by their rows.
_GEMV_LEAST_ROWS = 4
_GEMV_A_BYTES = 32_768  # a taller tile pays while its rows of A stay in the first-level cache

# For the direct method.
_TASK_SIZE = 200_000  # multiply-adds, enough to hide the cost of taking a task
_PACKING_COST = 48  # as that of multiplying the panel by so many rows
_PANEL = 128, 1_600_000  # at most so many columns, and bytes
_SMALL_PANEL = 64, 800_000
_PANEL_FOR_A_COPY = COPYING_PANEL_COLUMNS, 500_000
_SHORT_PANEL_BYTES = 16_384

# For the indirect method.
_BLOCK_BYTES = 262_144  # of a packed block of B: half of a small second-level cache
_LARGE_BLOCK_BYTES = 600_000  # where there is AVX-512, that cache has a megabyte or more
_INDIRECT_TASK_SIZE = 1_000_000  # multiply-adds
_BAND_ROWS = 48
MOST_TASK_ROWS = 1056  # where the sums wait for further blocks of K
_LEAST_SHARED_ROWS = 192  # fewer would not repay packing the same panel again
_TASKS_PER_THREAD = 4
_FEW_COLUMNS = 512  # which whole strips would share out unevenly

# For packed weights.
_PACKED_TASK_SIZE = 500_000  # rows times bytes of weights. Small tasks let the threads finish together.
_LEAST_OWN_ROWS = 48  # for a thread to read all the weights, and so keep its activations from one layer to the next
_PACKED_PANEL_BYTES = 32_768  # of the weights of a task that has several strips: they stay in the first-level cache
_PACKED_ROWS_BYTES = 393_216  # of the activations of a task: they stay in the second, for the next strip

# For Winograd's, in patches of four pixels.
_PATCHES_PER_TRANSFORM = 96  # of the weights, if each task must do that again
_PATCHES_PER_TASK = 24


class Split(NamedTuple):
    """M or N, cut into parts for the threads. Each part is a whole number of units, as even as can be."""

    extent: Integer
    parts: Integer
    unit: Integer
    units: Integer | None = None  # None if each part is one

    def runs(self, length: Integer) -> Integer:
        """How many runs of so many parts there are."""
        return 1 if length is self.parts else self.parts // length

    def part(self, k: Builder, number: Integer) -> Range:
        start, stop = (end if self.units is None else end * self.units // self.parts for end in (number, number + 1))
        return start * self.unit, k.min(stop * self.unit, self.extent)


@dataclass(frozen=True)
class Plan:
    """A task is one rectangle of one batch's result. The sizes of the blocks in it are None where it is all one."""

    method: Method
    tile: Tile
    batch: tuple[Var, ...]
    m: tuple[Var, ...]
    n: tuple[Var, ...]
    k: list[Var]  # outermost first
    m_split: Split
    n_split: Split
    panel_columns: int  # the most that a task has
    packed_k: Size  # the rows of a packed panel, which may hold words
    stores_along_n: bool  # the epilogue's vectors run along N, and nothing is transposed
    packs_a: bool = False
    k_block: int | None = None  # B is packed for each of these
    m_block: int | None = None  # and A for each of these
    m_step: int | None = None  # the epilogue follows each rectangle of so many rows
    n_step: int | None = None  # and columns
    m_run: Integer = 1  # so many parts of M follow one another, so that a thread packs or fetches their panel once
    worth_stealing: Integer = 1

    @property
    def m_runs(self) -> Integer:
        return self.m_split.runs(self.m_run)


def plan_gemm(emitter: Emitter, kernel: Matmul) -> Plan:
    method = method_for(kernel)
    if isinstance(method, Gemv):
        return _plan_gemv(emitter, kernel, method)
    if isinstance(method, Indirect):
        return _plan_indirect(emitter, kernel, method)
    if isinstance(method, Packed):
        return _plan_packed(emitter, kernel, method)
    if isinstance(method, Winograd):
        return _plan_winograd(emitter, kernel, method)
    return _plan_direct(emitter, kernel)


def _in_units(k: Builder, extent: Size, unit: Integer) -> Split:
    return Split(k.size(extent), k.ceil_div(extent, unit), unit)


def _plan_gemv(emitter: Emitter, kernel: Matmul, method: Gemv) -> Plan:
    k = emitter.builder
    *batch, m, n = kernel.variables
    K = volume(kernel.product.bound)
    has_words = words_in_place(method.b, *kernel.product.bound) is not None
    a_forms = exact_forms(kernel.factors()[0]) if has_words else ()
    micro = microkernel_for(emitter.target, Form.DOT, kernel.product.dtype, a_forms, [method.b.dtype])
    most_rows = min(len(micro.tiles), max(_GEMV_LEAST_ROWS, _GEMV_A_BYTES // (K * micro.a.itemsize)))
    return Plan(
        method,
        Tile(micro, *micro.tiles[math.ceil(m.extent / math.ceil(m.extent / most_rows)) - 1]),
        tuple(batch),
        (m,),
        (n,),
        list(kernel.product.bound),
        m_split=_in_units(k, m.extent, m.extent),
        n_split=_in_units(k, n.extent, GEMV_COLUMNS),
        panel_columns=GEMV_COLUMNS,
        packed_k=K,
        stores_along_n=False,
    )


def _plan_direct(emitter: Emitter, kernel: Matmul) -> Plan:
    k = emitter.builder
    *batch, m, n = kernel.variables
    a, b = kernel.factors()
    K = volume(kernel.product.bound)
    forms = map(exact_forms, (a, b)) if len(kernel.product.bound) == 1 else ()
    micro = microkernel_for(emitter.target, Form.OUTER, a.dtype, *forms)
    tile = choose_tile(micro, n.extent, K)

    k_vars = costs.by_locality(kernel.product.bound, [a])
    packs_a = strides_in_place(factor_for(micro, a, k_vars), m) is None
    most_strips = _strips_per_panel(tile, m.extent, n.extent, K, packs_a)
    strips = k.ceil_div(n.extent, tile.columns)
    per_panel = 1 if most_strips == 1 else k.ceil_div(strips, k.ceil_div(strips, most_strips))  # all about one width
    n_split = _in_units(k, n.extent, per_panel * tile.columns)

    stores_along_n = kernel.place.indices[0].stride(n) == 1
    m_step = tile.rows if stores_along_n else math.lcm(tile.rows, tile.lanes)
    task_rows = m_step * k.ceil_div(_TASK_SIZE, m_step * n_split.unit * k.size(K))
    m_split = _in_units(k, m.extent, task_rows)
    is_one_panel = k.equal(k.size(volume(batch)) * n_split.parts, 1)
    return Plan(
        Direct(),
        tile,
        tuple(batch),
        (m,),
        (n,),
        k_vars,
        m_split=m_split,
        n_split=n_split,
        panel_columns=(per_panel if type(per_panel) is int else most_strips) * tile.columns,
        packed_k=(K + micro.k_group - 1) // micro.k_group,
        stores_along_n=stores_along_n,
        packs_a=packs_a,
        m_block=m_step if packs_a else None,
        m_step=m_step,
        n_step=None if per_panel == 1 else tile.columns,
        m_run=m_split.parts,
        worth_stealing=k.select(is_one_panel, 1, k.ceil_div(_PACKING_COST, task_rows)),
    )


def _strips_per_panel(tile: Tile, M: Size, N: Size, K: Size, packs_a: bool) -> int:
    """Narrow tiles go in panels, which hide the fetch of A. With few rows it pays more to stay in cache.

    Panels also repay a copy of A, and with a short K they let the result be written in long runs.
    """
    column_bytes = typical(K) * tile.micro.b.itemsize
    columns, size = _SMALL_PANEL if typical(M) < typical(N) else _PANEL
    if packs_a:
        columns, size = _PANEL_FOR_A_COPY
    elif tile.columns >= _WIDE_PANEL:
        columns = tile.columns
    return max(
        1, min(columns, size // column_bytes) // tile.columns, _SHORT_PANEL_BYTES // column_bytes // tile.columns
    )


def _plan_indirect(emitter: Emitter, kernel: Matmul, method: Indirect) -> Plan:
    k = emitter.builder
    micro = microkernel_for(emitter.target, Form.OUTER, method.dtype, *map(exact_forms, kernel.factors()))
    tile = largest_tile(micro)
    k_vars = costs.by_locality(method.k, kernel.factors()[:1])
    packs_a = method.is_a_strided or not _is_in_cells(method.a, k_vars, micro)
    M, N, K = map(volume, (method.m, method.n, method.k))
    stores_along_n = kernel.place.indices[0].stride(method.n[-1]) == 1
    band = tile.rows if stores_along_n and not packs_a else math.lcm(_BAND_ROWS, tile.rows, tile.lanes)
    columns, block = _indirect_panel(emitter.target, method, tile, packs_a)
    is_one_block = known_at_most(K, block)

    bands = k.ceil_div(M, band)
    strips = k.ceil_div(N, tile.columns)
    m_parts = 1 if is_one_block else k.ceil_div(bands, MOST_TASK_ROWS // band)
    n_parts = k.ceil_div(strips, columns // tile.columns)
    if emitter.is_parallel:
        least_rows = _LEAST_SHARED_ROWS * (
            1 if stores_along_n else 2
        )  # then it is weights, from memory, that are packed
        cheap = bands // (least_rows // band), k.ceil_div(strips, _WIDE_PANEL // tile.columns)
        given = emitter.team.size, k.size(volume(method.batch)), m_parts, n_parts, *cheap, bands, strips
        m_parts, n_parts = outlined(k, _for_threads, *given)
    m_run: Integer = 1
    task_bands = math.ceil(_INDIRECT_TASK_SIZE / (band * columns * block))
    if emitter.is_parallel and is_one_block:
        m_run = k.max(bands // (m_parts * task_bands), 1)
    n_unit = tile.lanes if type(N) is int and N < _FEW_COLUMNS else tile.columns
    return Plan(
        method,
        tile,
        method.batch,
        method.m,
        method.n,
        k_vars,
        m_split=Split(k.size(M), m_parts * m_run, band, bands),
        n_split=Split(k.size(N), n_parts, n_unit, k.ceil_div(N, n_unit)),
        panel_columns=columns,
        packed_k=block // micro.k_group,
        stores_along_n=stores_along_n,
        packs_a=packs_a,
        k_block=None if is_one_block else block,
        m_block=band,
        # A tile at a time lets the processor store one's results while it multiplies the next.
        m_step=tile.rows if stores_along_n and band != tile.rows else None,
        m_run=m_run,
        worth_stealing=math.ceil(_PACKING_COST / (task_bands * band)) if is_one_block else 1,
    )


def _indirect_panel(target: Target, method: Indirect, tile: Tile, packs_a: bool) -> tuple[int, int]:
    """Its columns and its steps of K. A narrower one is better if it holds all of K, as tasks can then share it."""
    N, K = map(volume, (method.n, method.k))
    cells = _block_bytes(target) // tile.micro.b.itemsize
    columns = min(method.panel_columns, N) if type(N) is int else method.panel_columns
    if type(K) is int and not packs_a and K * _WIDE_PANEL <= cells < K * columns:
        columns = _WIDE_PANEL
    columns = math.ceil(columns / tile.columns) * tile.columns
    square = max(tile.lanes, LEAST_PACKED_WIDTH) * tile.micro.k_group
    longest = cells // max(columns, _WIDE_PANEL) // square * square
    if type(K) is not int:
        return columns, longest
    return columns, math.ceil(K / math.ceil(K / longest) / square) * square  # all about one size


def _is_in_cells(a: Matrix, k_vars: list[Var], micro: Microkernel) -> bool:
    """Whether a tile can read it where it lies."""
    if micro.k_group == 1:
        return a.dtype == micro.a
    moving = [var for var in k_vars if var.extent > 1]
    runs = (moving[start:] for start in range(len(moving)) if is_multiple(volume(moving[start:]), 2))
    rests = ((run, a.along_k - flattened(run)) for run in runs)
    return is_even(a.base + a.across) and any(is_even(rest) and rest.vars.isdisjoint(run) for run, rest in rests)


def _plan_packed(emitter: Emitter, kernel: Matmul, method: Packed) -> Plan:
    """A thread goes through whichever operand is larger once, and keeps a part of the other in cache."""
    k = emitter.builder
    n = kernel.variables[-1]
    M = volume(method.m)
    tile = choose_tile(packed_microkernel(emitter.target, method.format.bits, method.a.dtype), n.extent, 1)
    stores_along_n = kernel.place.indices[0].stride(n) == 1
    m_step = tile.rows if stores_along_n else math.lcm(tile.rows, tile.lanes)
    strip_bytes = 4 * method.words * tile.columns
    strips = math.ceil(n.extent / tile.columns)
    splits_n = n.extent * volume(method.taps) >= typical(M) and strips >= 2
    per_panel = 1 if splits_n else min(strips, max(1, _PACKED_PANEL_BYTES // strip_bytes))
    row_bytes = method.groups * method.format.group * (method.a.dtype.itemsize if method.format.bits == 16 else 1)
    most_rows = _PACKED_ROWS_BYTES // row_bytes if splits_n else _BAND_ROWS
    most_steps = max(1, most_rows // m_step)
    steps = k.ceil_div(M, m_step)
    m_runs = k.ceil_div(steps, most_steps)
    if emitter.is_parallel and splits_n:
        threads = emitter.team.size
        m_runs = k.select(k.size(M) >= threads * _LEAST_OWN_ROWS, k.ceil_div(m_runs, threads) * threads, m_runs)
    task_steps = math.ceil(_PACKED_TASK_SIZE / (m_step * strip_bytes))
    m_run = k.max(steps // (m_runs * task_steps), 1) if emitter.is_parallel and splits_n else 1
    return Plan(
        method,
        tile,
        (),
        method.m,
        (n,),
        list(kernel.product.bound),
        m_split=Split(k.size(M), m_runs * m_run, m_step, steps),
        n_split=_in_units(k, n.extent, per_panel * tile.columns),
        panel_columns=per_panel * tile.columns,
        packed_k=0,
        stores_along_n=stores_along_n,
        m_block=m_step,
        m_step=m_step,
        n_step=None if per_panel == 1 else tile.columns,
        m_run=m_run,
    )


def _plan_winograd(emitter: Emitter, kernel: Matmul, method: Winograd) -> Plan:
    """A task has whole rows of patches."""
    k = emitter.builder
    n = kernel.variables[-1]
    channels = method.k[0]
    micro = microkernel_for(emitter.target, Form.OUTER, kernel.product.dtype)
    tiles = [Tile(micro, *shape) for shape in reversed(micro.tiles) if shape[1] > 1]
    panels = {tile: max(1, _WIDE_PANEL // tile.columns) * tile.columns for tile in tiles}
    tile = min(tiles, key=lambda tile: -n.extent % panels[tile])
    longest = _block_bytes(emitter.target) // (16 * _WIDE_PANEL * micro.b.itemsize) // 16 * 16
    block = math.ceil(channels.extent / math.ceil(channels.extent / longest) / 16) * 16
    is_one_block = block == channels.extent

    stores_along_n = kernel.place.indices[0].stride(n) == 1
    per_row = method.width // 2
    unit = 1 if stores_along_n else tile.lanes // math.gcd(tile.lanes, 4 * per_row)  # whole vectors of pixels
    least = math.ceil((_PATCHES_PER_TASK if is_one_block else _PATCHES_PER_TRANSFORM) / (per_row * unit)) * unit
    task_rows = min(range(least, 2 * least, unit), key=lambda count: -count * per_row % tile.rows / count)
    m_split = _in_units(k, volume(method.m), task_rows * 2 * method.width)
    return Plan(
        method,
        tile,
        (),
        method.m,
        (n,),
        [channels],
        m_split=m_split,
        n_split=_in_units(k, n.extent, panels[tile]),
        panel_columns=panels[tile],
        packed_k=block,
        stores_along_n=stores_along_n,
        k_block=None if is_one_block else block,
        m_block=task_rows * 2 * method.width,
        m_run=m_split.parts,
    )


def _block_bytes(target: Target) -> int:
    return _LARGE_BLOCK_BYTES if target.features >= AVX512 else _BLOCK_BYTES


def _for_threads(
    k: Builder, threads: Integer, batch: Integer, m_parts: Integer, n_parts: Integer, *limits: Integer
) -> tuple[Integer, Integer]:
    """Aims at a few tasks for each thread where that is cheap, and at one for each at any price.

    The limits are the parts of M and N that are cheap, and then those that are possible. N is split first, since
    splitting M packs the same panel twice.
    """
    wanted = k.ceil_div(threads * k.min(threads - 1, 1) * _TASKS_PER_THREAD, batch)
    for goal, (most_m, most_n) in ((wanted, limits[:2]), (k.ceil_div(threads, batch), limits[2:])):
        n_parts = k.max(n_parts, k.min(k.ceil_div(goal, m_parts), most_n))
        m_parts = k.max(m_parts, k.min(k.ceil_div(goal, n_parts), most_m))
    return m_parts, n_parts
