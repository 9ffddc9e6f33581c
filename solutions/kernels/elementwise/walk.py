"""Plans walk.cu. Its layer has no weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from solutions.geometry import INT32_LIMIT, Layer, ceil_div, even_share, round_up, widest_vector
from solutions.runtime import RATES, Family, Offer, Plan, Rates

THREADS, WARP = 256, 32
MOST_ACROSS = 64  # Threads with other channels, so that several are left to share the end of a total.
TURNING_ACROSS = 2  # A warp then takes whole sectors of a tensor in either layout.
BATCH = 4  # Vectors of each tensor that a thread loads together.
LONG = 2.4  # A chain is, with more instructions than this for each large tensor.


class Share(NamedTuple):
    """Short walks keep the blocks' accesses close together. Long ones spread the cost of closing a total."""

    blocks: int  # For each multiprocessor, where the tensor is large enough.
    fewest: int  # Vectors of one tensor that a thread walks over.
    most: int


PLAIN, TOTALLING, READING = Share(16, 4, 16), Share(8, 8, 16), Share(4, 8, 64)


class Walk(NamedTuple):
    across: int
    along: int
    piece: int


@dataclass(frozen=True)
class Tiling(Offer):
    rates, counts_operands = RATES["copy"], True
    last: bool
    vector: int
    walk: Walk

    @property
    def batch(self) -> int:
        return BATCH

    @property
    def prefetches(self) -> bool:
        """While a warp works through a long chain, it has no load under way. A pass that only reads gains nothing."""
        fusion = self.layer.fusion
        return self.last and fusion.streams > fusion.like_target > 0 and fusion.instructions > LONG * fusion.streams

    @property
    def positions(self) -> int:
        return math.prod(self.layer.target.size[2:])

    @property
    def fuses(self) -> bool:
        fusion = self.layer.fusion
        strays = fusion.strays and not self.last
        return not (fusion.across_channels or fusion.channel_totals or fusion.prologue or fusion.pool or strays)

    @property
    def partials(self) -> int:
        return ceil_div(self.positions, self.walk.piece)

    @property
    def partials_last(self) -> bool:
        return self.last

    @property
    def useful_share(self) -> float:
        """Short rows leave lanes idle, and a lane should load eight bytes or more."""
        step, positions = self.walk.along * (1 if self.last else self.vector), self.positions
        return min(self.vector * self.layer.itemsize / 8, 1) * positions / round_up(positions, step)

    def clocks(self, r: Rates) -> float:
        moved = (self.layer.fusion.other_bytes / self.useful_share) / self.layer.machine.multiprocessors
        return moved / r.bytes_per_clock + r.launch

    def plan(self) -> Plan:
        constants = {"kChannelsLast": self.last, "kVector": self.vector, "kBatch": self.batch}
        constants |= {"kMostThreads": THREADS, "kPrefetches": self.prefetches}
        return Plan.of(self.layer, "kernels/elementwise/walk.cu", constants, self.walk)


def tilings(kind: type[Tiling], layer: Layer, vector: int) -> Iterator[Tiling]:
    target, fusion = layer.target, layer.fusion
    (samples, channels), positions, last = target.size[:2], math.prod(target.size[2:]), not target.is_dense(False)
    if 2 * max(channels, positions) >= INT32_LIMIT:
        return
    columns, in_row = (channels // vector, 1) if last else (channels, vector)
    across = even_share(columns, THREADS // WARP if not last else TURNING_ACROSS if fusion.turns else MOST_ACROSS)
    along = THREADS // across if last else min(THREADS // across // WARP * WARP, 2 * WARP)
    share = PLAIN if not fusion.partial_words else TOTALLING if fusion.streams > 2 else READING
    wanted = target.elements // (vector * THREADS * share.blocks * layer.machine.multiprocessors)
    most = along * in_row * min(round_up(max(wanted, share.fewest), BATCH), share.most)
    walk = Walk(across, along, round_up(even_share(positions, most), along * in_row * BATCH))
    if samples * ceil_div(columns, across) * ceil_div(positions, walk.piece) < INT32_LIMIT:
        yield kind(layer, last, vector, walk)


def offers(layer: Layer) -> Iterator[Tiling]:
    size, last = layer.target.size, not layer.target.is_dense(False)
    return tilings(Tiling, layer, widest_vector(layer.fusion.widest_item, size[1 if last else -1]))


ELEMENTWISE = Family("elementwise", offers)
