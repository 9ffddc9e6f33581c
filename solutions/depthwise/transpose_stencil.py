"""Plans transpose_stencil.cu."""

import math

from solutions.kernel import INT32_LIMIT, Constants, Plan, ceil_div
from solutions.transpose_geometry import Transpose

MOST_REGISTERS = 200  # For the weights, the window and one cell.
TILE_BYTES = 48 << 10  # Small enough for several blocks on a multiprocessor, so that some load while others store.


def plan(layer: Transpose, cells: int = 4, threads: int = 256, tile_bytes: int = TILE_BYTES) -> Plan | None:
    d, h, w = layer.axes
    if layer.in_channels != 1 or layer.channels_last or not layer.volumes_fit_int32:
        return None

    def registers(cells: int) -> int:
        window = (cells + d.span) * len(set(h.offsets)) * len(set(w.offsets))
        return (layer.taps + window + math.prod(axis.stride for axis in layer.axes)) * max(layer.dtype.itemsize // 4, 1)

    row_bytes = d.stride * h.stride * w.out_extent * layer.dtype.itemsize
    while cells > 1 and (registers(cells) > MOST_REGISTERS or cells >= 2 * d.cells or cells * row_bytes > tile_bytes):
        cells //= 2
    bands = ceil_div(h.cells, max(tile_bytes // (cells * row_bytes), 1))
    rows = ceil_div(h.cells, bands)
    vector = 16 // layer.dtype.itemsize
    pitch = (ceil_div(rows * h.stride * w.out_extent, vector) + 1) * vector
    too_big = cells * d.stride * pitch * layer.dtype.itemsize > layer.machine.shared_bytes
    too_wide = registers(cells) > MOST_REGISTERS or (cells + d.span) * (h.span + 1) * (w.span + 1) > 1000
    if too_big or too_wide or math.prod(layer.output.size[:3]) * bands > INT32_LIMIT:
        return None
    constants: Constants = {
        "D": d.constants(),
        "H": h.constants(),
        "W": w.constants(),
        "kCells": cells,
        "kThreads": threads,
    }
    return Plan("depthwise/transpose_stencil.cu", layer.dtype, constants, {"rows": rows, "pitch": pitch})
