"""Plans pools.cuh: says which of its two ways takes a fused pool, and what the second needs and costs."""

import math

from solutions.geometry import Layer, ceil_div, round_up
from solutions.kernels.dense.staged.cuts import Cuts, Windows
from solutions.runtime import Constants, Rates, constants_of

ONE_CELL = 1, 1


def in_thread(layer: Layer) -> tuple[int, int]:
    """Returns the rows and the columns of a window that lies in a thread's two runs, and is no part of another."""
    if not layer.fusion.pool:
        return ONE_CELL
    d, h, w = layer.fusion.pool
    apart = all(not window.overhangs and window.size == window.stride == window.span + 1 for window in (h, w))
    return (h.size, w.size) if apart and d.is_identity and h.size <= 2 and w.size in (1, 2, 4) else ONE_CELL


def in_block(layer: Layer) -> Windows | None:
    """Returns the windows of any other pool."""
    return layer.fusion.pool if layer.fusion.pool and in_thread(layer) == ONE_CELL else None


def buffer_vectors(cuts: Cuts) -> int:
    """Each of the buffer's four parts has room for its skew."""
    return 4 * round_up(math.prod(cut.cells for cut in cuts) + 7, 8)


def turns(cuts: Cuts, consumers: int) -> int:
    return ceil_div(math.prod(cut.outputs for cut in cuts), 32 * consumers)


def shares(cuts: Cuts, consumers: int) -> int:
    """Counts the parts that a window is cut into, where the threads outnumber the windows. Each has eight cells."""
    cells, windows = math.prod(cut.pool.size for cut in cuts), math.prod(cut.outputs for cut in cuts)
    return next((n for n in (8, 4, 2) if n * windows <= 32 * consumers and 8 * n <= cells), 1)


def block_clocks(cuts: Cuts, consumers: int, run: int, columns: int, r: Rates) -> float:
    """Estimates an item's trip through the buffer. A warp's access takes four turns of the banks, or eight to write."""
    parts, warps = shares(cuts, consumers), 4 * consumers * turns(cuts, consumers)
    if parts > 1:  # Idle warps skip the reads, but fewer than four cannot keep the banks busy.
        warps = max(ceil_div(parts * math.prod(cut.outputs for cut in cuts), 8), 4)
    accesses = 16 * consumers * run + warps * ceil_div(math.prod(cut.pool.size for cut in cuts), parts)
    return ceil_div(columns, 16) * 4 * accesses * r.wavefront


def constants(cuts: Cuts, consumers: int) -> Constants:
    axes = {
        f"Pool{axis}": constants_of(cut.pool, "size stride dilation before") | constants_of(cut, "outputs")
        for axis, cut in zip("DHW", cuts, strict=True)
    }
    return {**axes, "kPoolShares": shares(cuts, consumers), "kPoolOverhangs": any(cut.pool.overhangs for cut in cuts)}
