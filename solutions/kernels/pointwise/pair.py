"""Plans pair.cu. Its layer is the first of the two, and what that stores is the second one's target."""

from collections.abc import Iterator
from dataclasses import dataclass

from solutions.geometry import INT32_LIMIT, Layer, round_up
from solutions.runtime import RATES, Copy, Family, Offer, Plan, Rates, constants_of

SPAN, VECTOR = 32, 8  # Channels.
SLABS = 64, 32
REGISTERS = 512  # For one thread of each warpgroup.
RESERVED_REGISTERS = 32  # For addresses, and for what a chain holds.
WARPGROUPS = 6, 5, 4, 3, 2


@dataclass(frozen=True)
class Tiling(Offer):
    rates, plain_weights, counts_operands = RATES["copy"], True, True

    @property
    def sources(self) -> int:
        return self.layer.source.size[1]

    @property
    def hidden(self) -> int:
        return self.layer.target.size[1]

    @property
    def targets(self) -> int:
        return self.layer.stored.size[1]

    @property
    def slab(self) -> int:
        return min(SLABS, key=lambda slab: round_up(self.hidden, slab))

    @property
    def warpgroups(self) -> int:
        """Counts as many as have room for their rows and sums, or else none."""
        rows, sums = (round_up(self.sources, SPAN) + self.slab) // 4, (round_up(self.targets, SPAN) + self.slab) // 2
        return next((n for n in WARPGROUPS if rows + sums + RESERVED_REGISTERS <= REGISTERS // n // 8 * 8), 0)

    @property
    def fuses(self) -> bool:
        return not (self.layer.fusion.partial_words or self.layer.fusion.channel_totals)

    def fits(self) -> bool:
        layer, ends = self.layer, round_up(self.sources, SPAN) + round_up(self.targets, SPAN)
        whole = not any(count % VECTOR for count in (self.sources, self.hidden, self.targets))
        dense = layer.source.is_dense(True) and layer.source.alignment == 16 and layer.stored.is_dense(True)
        roomy = round_up(self.hidden, self.slab) * (ends * layer.itemsize + 4) <= layer.machine.shared_bytes
        return whole and dense and roomy and self.warpgroups > 0

    def clocks(self, r: Rates) -> float:
        """It counts the bytes alone, since only the clock chooses this kernel."""
        return self.layer.nbytes / r.bytes_per_clock / self.layer.machine.multiprocessors + r.launch

    def plan(self) -> Plan:
        constants = constants_of(self, "sources hidden targets slab warpgroups")
        return Plan.of(self.layer, "kernels/pointwise/pair.cu", constants, None)


def offers(layer: Layer) -> Iterator[Tiling]:
    cells = layer.source.elements // layer.source.size[1]
    if layer.itemsize == 2 and layer.tensor_cores and 2 * cells < INT32_LIMIT and (tiling := Tiling(layer)).fits():
        yield tiling


PAIR = Family("pair", offers, lambda layer, _: Copy.dense(layer, layer.source, True, 16))
