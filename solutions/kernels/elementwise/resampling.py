"""Plans walk.cu where it makes its values by interpolation, with resampling.cuh."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from solutions.geometry import INT32_LIMIT, Layer, widest_vector
from solutions.kernels.elementwise import walk
from solutions.runtime import Family, Plan

# Whether each takes two neighbours along an axis, and whether it measures cells from their centres.
MODES = {"nearest": (False, False), "nearest-exact": (False, True), "linear": (True, True), "corners": (True, False)}
MOST_LOADS = 8  # That a thread has under way.


@dataclass(frozen=True)
class Tiling(walk.Tiling):
    @property
    def axes(self) -> int:
        """An axis of one element on both sides needs no work."""
        kept = [max(w.extent, w.out_extent) > 1 for w in self.layer.windows]
        return 3 - kept.index(True) if any(kept) else 1

    @property
    def batch(self) -> int:
        loads = MOST_LOADS if self.layer.scatters or not self.last else 2 ** (self.axes * MODES[self.layer.pools][0])
        return min(MOST_LOADS // loads, walk.BATCH)

    def plan(self) -> Plan:
        (linear, centred), layer, plain = MODES[self.layer.pools], self.layer, super().plan()
        vectors = self.last and layer.source.vector(layer.itemsize, self.vector) == self.vector
        constants = {"kAxes": self.axes, "kLinear": linear, "kCentred": centred, "kSourceVectors": vectors}
        return replace(plain, constants={**plain.constants, **constants}, fused=f"#define KG_RESAMPLES\n{plain.fused}")


def offers(layer: Layer) -> Iterator[walk.Tiling]:
    """In channels first, a vector lies within one row."""
    size, last = layer.target.size, not layer.target.is_dense(False)
    vector = widest_vector(max(layer.fusion.widest_item, layer.itemsize), size[1 if last else -1])
    return walk.tilings(Tiling, layer, vector) if math.prod(layer.source.size[2:]) < INT32_LIMIT else iter(())


RESAMPLING = Family("resampling", offers)
