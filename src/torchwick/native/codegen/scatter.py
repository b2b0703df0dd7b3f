"""The scatter kernel. Only the loops that cannot collide are vectorised or shared, so results repeat exactly."""

from __future__ import annotations

import contextlib

from torchwick.ir.index import volume
from torchwick.ir.sizes import typical
from torchwick.native.codegen import costs, nests
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.codegen.instructions import Instructions
from torchwick.native.kernels import Scatter


def emit_scatter(emitter: Emitter, kernel: Scatter, parallel: bool) -> None:
    place, native = kernel.place, emitter.target.lanes()
    independent = costs.by_locality(kernel.variables[kernel.ordered :], [place])
    passes = typical(volume(kernel.variables))
    along = min(
        [*(var for var in reversed(independent) if var.extent > 1), None],
        key=lambda var: costs.evaluation_cost([place, kernel.value], passes, var, native),
    )
    lanes = emitter.lanes_for(along, native) if along else 0
    ranges = nests.shared_ranges(emitter, independent, {along: lanes}) if parallel else {}
    order = [*(var for var in independent if var is not along), *kernel.variables[: kernel.ordered]]
    with contextlib.ExitStack() as loops:
        for var in [*order, *([along] if along else [])]:
            loops.enter_context(emitter.loop(var, *ranges.get(var, (0, var.extent)), lanes if var is along else 0))
        value = emitter.value(kernel.value, lanes)
        if kernel.adds:
            value = Instructions(emitter.builder, lanes).apply("add", place.dtype, emitter.reload(place), value)
        emitter.store_register(place, value)
