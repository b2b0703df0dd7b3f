"""The scatter kernel. Only the loops that cannot collide are vectorised or shared, so results repeat exactly."""

from __future__ import annotations

from torchwick.ir.index import volume
from torchwick.ir.sizes import typical
from torchwick.kernels import arithmetic, costs, nests
from torchwick.kernels.emitter import Emitter, lanes_for
from torchwick.schedule.kernels import Scatter


def emit_scatter(emitter: Emitter, kernel: Scatter) -> None:
    place = kernel.place
    native = emitter.target.lanes()
    independent = costs.by_locality(kernel.variables[kernel.ordered :], [place])
    passes = typical(volume(kernel.variables))
    along = min(
        [*(var for var in reversed(independent) if var.extent > 1), None],
        key=lambda var: costs.evaluation_cost([place, kernel.value], passes, var, native),
    )
    lanes = lanes_for(along, native) if along else 0
    ranges = nests.shared_ranges(emitter, independent, {along: lanes})
    order = [*(var for var in independent if var is not along), *kernel.variables[: kernel.ordered]]
    with nests.loops(emitter, nests.Nest([*order, along] if along else order, along, lanes), ranges):
        value = emitter.value(kernel.value, lanes)
        if kernel.combines:
            value = arithmetic.apply(emitter.builder, kernel.combines, emitter.reload(place), value)
        emitter.store(place, value)
