"""The trays of trays.cuh: which chains get them, their size, and how long a crew takes over one."""

from enum import IntEnum

from solutions.geometry import Layer, ceil_div
from solutions.runtime import Rates

CREW, BATCH = 128, 4  # Its threads, and the rows that each takes together.
CREW_REGISTERS = 104  # For each thread of a crew that works apart.
LEAST_VALUES = 1 << 14  # For each multiprocessor. With fewer, the time goes to latency, to which a tray would add.
LONGEST_TOTAL = 4096  # Values that one thread adds in float32.
TOTALS_VECTORS = 17 * (CREW + 4) // 4  # In which a crew's totals meet.


class Crew(IntEnum):
    """Who runs the chain."""

    NO_TRAY = 0
    CONSUMER = 1
    APART = 2


def crews_for(layer: Layer) -> tuple[Crew, ...]:
    """A tray pays where the chain has totals. One crew alone cannot hide the latency of a chain's loads."""
    fusion, target = layer.fusion, layer.target
    whole_vectors = target.is_dense(True) and layer.target_channels * layer.itemsize % 16 == 0
    able = whole_vectors and not (fusion.pool or fusion.across_channels or fusion.channel_totals or fusion.strays)
    large = target.elements >= LEAST_VALUES * layer.machine.multiprocessors
    if not (able and large and fusion.partial_words and layer.target_channels * layer.itemsize > 32):
        return (Crew.NO_TRAY,)
    crews = (Crew.CONSUMER,) if fusion.streams else (Crew.CONSUMER, Crew.APART)
    return (*crews, Crew.NO_TRAY) if fusion.summing.order else crews  # The layer's other run may not round its sums.


def vectors(layer: Layer, run: int, columns: int) -> int:
    rows = 64 * run
    return 3 + rows // 2 + max(rows * columns * layer.itemsize // 16, TOTALS_VECTORS)


def own_rows(layer: Layer, run: int, columns: int) -> int:
    """Counts the rows of a tray that one thread takes."""
    return ceil_div(64 * run, CREW // (columns * layer.itemsize // 16))


def clocks(layer: Layer, run: int, columns: int, r: Rates) -> float:
    """Estimates the walk over one tray."""
    fusion, rows = layer.fusion, own_rows(layer, run, columns)
    each = r.tray_value + fusion.instructions + r.tray_stream * fusion.streams + r.tray_word * fusion.partial_words
    return rows * 16 // layer.itemsize * each * r.tray_issue + ceil_div(rows, BATCH) * r.tray_wait * bool(
        fusion.streams
    )
