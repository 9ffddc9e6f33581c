"""The trays of trays.cuh: which chains get them, their size, and how long a crew takes over one."""

from enum import IntEnum
from typing import NamedTuple

from solutions.geometry import Layer, ceil_div
from solutions.runtime import Rates

CREW, BATCH = 128, 4  # Its threads, and the rows that each takes together.
CREW_REGISTERS, LEAST_CREW_REGISTERS = 104, 88  # For each thread of a crew that works apart, and beside a prologue.
QUEUED_BATCH = 2  # With a queue, more rows would hide no latency, and a long chain would spill.
QUEUED_ROWS = 8  # That the queue holds for each thread.
LEAST_VALUES = 1 << 14  # For each multiprocessor. With fewer, the time goes to latency, to which a tray would add.
LONGEST_TOTAL = 4096  # Values that one thread adds in float32.
TOTALS_VECTORS = 17 * (CREW + 4) // 4  # In which a crew's totals meet.


class Crew(IntEnum):
    """Who runs the chain."""

    NO_TRAY = 0
    CONSUMER = 1
    APART = 2


def crews_for(layer: Layer) -> tuple[Crew, ...]:
    """A tray pays where the chain has totals. A crew apart also overlaps a chain's loads and work with the products."""
    fusion, target = layer.fusion, layer.target
    whole_vectors = target.is_dense(True) and layer.target_channels * layer.itemsize % 16 == 0
    able = whole_vectors and not (fusion.pool or fusion.across_channels or fusion.channel_totals or fusion.strays)
    large = target.elements >= LEAST_VALUES * layer.machine.multiprocessors
    if not (able and large and layer.target_channels * layer.itemsize > 32):
        return (Crew.NO_TRAY,)
    if not fusion.partial_words:
        return (Crew.NO_TRAY, Crew.APART) if fusion.streams or fusion.instructions else (Crew.NO_TRAY,)
    crews = Crew.CONSUMER, Crew.APART
    return (*crews, Crew.NO_TRAY) if fusion.summing.order else crews  # The layer's other run may not round its sums.


class Tray(NamedTuple):
    """One consumer's sums, and the queue of a crew that works apart."""

    layer: Layer
    run: int
    columns: int
    apart: bool

    @property
    def own_rows(self) -> int:
        """Counts the rows that one thread takes."""
        return ceil_div(64 * self.run, CREW // (self.columns * self.layer.itemsize // 16))

    @property
    def queued(self) -> int:
        """Counts the operands that pass through the queue."""
        return self.layer.fusion.like_target * self.apart

    @property
    def batch(self) -> int:
        return QUEUED_BATCH if self.queued else BATCH

    @property
    def queue_depth(self) -> int:
        """Counts its batches."""
        return ceil_div(min(QUEUED_ROWS, self.own_rows), self.batch) if self.queued else 0

    @property
    def queue_vectors(self) -> int:
        return CREW * self.batch * self.queued * self.queue_depth

    @property
    def vectors(self) -> int:
        rows = 64 * self.run
        head = 3 + rows // 2 + (rows if self.queued else 0)
        return head + max(rows * self.columns * self.layer.itemsize // 16, TOTALS_VECTORS)

    def clocks(self, r: Rates) -> float:
        """Estimates the walk over it. A queue hides the loads best where one tray just fills it."""
        fusion, rows = self.layer.fusion, self.own_rows
        each = r.tray_value + fusion.instructions + r.tray_stream * fusion.streams + r.tray_word * fusion.partial_words
        hidden = QUEUED_ROWS if rows > BATCH and self.queued == fusion.streams else 0
        waits = ceil_div(rows - hidden, BATCH) if fusion.streams else 0
        return rows * 16 // self.layer.itemsize * each * r.tray_issue + waits * r.tray_wait
