"""Plans walk.cu where it makes its values by interpolation or as a sum of phases, with resampling.cuh."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from solutions.geometry import INT32_LIMIT, Layer, widest_vector
from solutions.kernels.elementwise import walk
from solutions.runtime import Family, Plan

# Whether each takes two neighbours along an axis, and whether it measures cells from their centres.
MODES = {"nearest": (False, False), "nearest-exact": (False, True), "linear": (True, True), "corners": (True, False)}
PHASES = "phases"  # The mode that sums those of a convolution. Its windows have their count, factor and shift.
MOST_LOADS = 8  # That a thread has under way.
PHASE_LOADS = 16  # Adjacent cells share most of these.


@dataclass(frozen=True)
class Tiling(walk.Tiling):
    @property
    def axes(self) -> int:
        """An axis of one element on both sides needs no work."""
        kept = [max(w.extent, w.out_extent) > 1 for w in self.layer.windows]
        return 3 - kept.index(True) if any(kept) else 1

    @property
    def shifts(self) -> list[tuple[int, ...]]:
        """Lists what each phase adds to a cell along each axis, before that is divided by the factor."""
        return [*itertools.product(*(range(w.before, w.before + w.size) for w in self.layer.windows))]

    @property
    def batch(self) -> int:
        if self.layer.pools == PHASES:
            return min(max(PHASE_LOADS // len(self.shifts) // (1 if self.last else self.vector), 1), walk.BATCH)
        loads = MOST_LOADS if self.layer.scatters or not self.last else 2 ** (self.axes * MODES[self.layer.pools][0])
        return min(MOST_LOADS // loads, walk.BATCH)

    def plan(self) -> Plan:
        layer, plain = self.layer, super().plan()
        linear, centred = MODES["nearest" if layer.pools == PHASES else layer.pools]
        vectors = self.last and layer.source.vector(layer.itemsize, self.vector) == self.vector
        own: dict[str, Any] = {"kAxes": self.axes, "kLinear": linear, "kCentred": centred, "kSourceVectors": vectors}
        own |= {"kPhases": len(self.shifts) * (layer.pools == PHASES), "shift": sum(self.shifts, ())}
        own |= {"factor": tuple(w.stride for w in layer.windows)}
        return replace(plain, constants={**plain.constants, **own}, fused=f"#define KG_RESAMPLES\n{plain.fused}")


def offers(layer: Layer) -> Iterator[walk.Tiling]:
    """In channels first, a vector lies within one row."""
    size, last = layer.target.size, not layer.target.is_dense(False)
    vector = widest_vector(max(layer.fusion.widest_item, layer.itemsize), size[1 if last else -1])
    return walk.tilings(Tiling, layer, vector) if math.prod(layer.source.size[2:]) < INT32_LIMIT else iter(())


RESAMPLING = Family("resampling", offers)
