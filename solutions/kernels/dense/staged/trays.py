"""The trays of trays.cuh: which chains get them, their size, and how long a crew takes over one."""

from enum import IntEnum

from solutions.geometry import Layer, ceil_div
from solutions.runtime import Rates

CREW = 128
CREW_REGISTERS = 104  # For each thread of a crew that works apart.
LEAST_STEPS = 8  # Instructions. A shorter chain with no tensors and no totals is as quick on the sums themselves.
LEAST_VALUES = 1 << 14  # For each multiprocessor. With fewer, the time goes to latency, to which a tray would add.
TOTALS_VECTORS = 17 * (CREW + 4) // 4  # In which a crew's totals meet.


class Crew(IntEnum):
    """Who runs the chain."""

    NO_TRAY = 0
    CONSUMER = 1
    APART = 2


def crews_for(layer: Layer) -> tuple[Crew, ...]:
    fusion, target = layer.fusion, layer.target
    whole_vectors = target.is_dense(True) and layer.target_channels * layer.itemsize % 16 == 0
    able = whole_vectors and not (fusion.pool or fusion.across_channels or fusion.channel_totals or fusion.strays)
    heavy = fusion.partial_words or fusion.streams or fusion.instructions >= LEAST_STEPS
    large = target.elements >= LEAST_VALUES * layer.machine.multiprocessors
    wide = layer.target_channels * layer.itemsize > 32
    return (Crew.CONSUMER, Crew.APART) if able and heavy and large and wide else (Crew.NO_TRAY,)


def vectors(layer: Layer, run: int, columns: int) -> int:
    rows = 64 * run
    return (
        3
        + rows // 2
        + max(rows * columns * layer.itemsize // 16, (TOTALS_VECTORS + 1) * bool(layer.fusion.partial_words))
    )


def batch(layer: Layer, crew: Crew) -> int:
    """Counts the rows that a thread takes together."""
    fusion = layer.fusion
    tight = crew == Crew.APART and (fusion.streams > 1 or fusion.instructions >= LEAST_STEPS) and layer.itemsize == 2
    return 2 if tight else 4


def clocks(layer: Layer, run: int, columns: int, crew: Crew, r: Rates) -> float:
    """Estimates the work on one tray."""
    fusion, chunk = layer.fusion, 16 // layer.itemsize
    rows = ceil_div(64 * run, CREW // (columns // chunk))
    instructions = (
        r.tray_value + fusion.instructions + r.tray_stream * fusion.streams + r.tray_word * fusion.partial_words
    )
    waits = ceil_div(rows, batch(layer, crew)) * r.tray_wait * bool(fusion.streams)
    return rows * chunk * instructions * r.tray_issue + waits + r.tray_totals * bool(fusion.partial_words)
