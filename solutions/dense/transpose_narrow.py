"""Plans transpose_narrow.cu."""

from solutions.kernel import INT32_LIMIT, Constants, Plan, ceil_div, widest_vector
from solutions.transpose_geometry import Transpose

MOST_OUT_CHANNELS = 3  # Each one reads the input again; from 4 up the implicit GEMM's columns fill well enough.
MOST_TILES = 6  # A tile of taps takes 16 registers a thread.
MOST_STEPS_IN_FLIGHT = 8  # A step takes 8.
MOST_THREADS = 320  # Leaves each thread 200 registers.


def plan(layer: Transpose, most_threads: int = MOST_THREADS, blocks_per_sm: int = 1) -> Plan | None:
    d, h, w = layer.axes
    itemsize = layer.dtype.itemsize
    tap_tiles = ceil_div(h.size * w.size, 16)
    if not (layer.tensor_cores and layer.volumes_fit_int32 and layer.groups == 1 and d.dilation == 1):
        return None
    if layer.out_channels > MOST_OUT_CHANNELS or max(d.size, d.stride) * tap_tiles > MOST_TILES:
        return None

    halo = (h.size - 1) * h.dilation // h.stride
    most_rows = most_threads // w.extent
    if max(h.stride, w.stride) > 8 or most_rows < min(h.extent, 2 * halo + 1):
        return None
    bands = 1 if most_rows >= h.extent else ceil_div(h.extent - halo, most_rows - halo)
    rows = ceil_div(h.extent - halo, bands) + halo
    threads = ceil_div(rows * w.extent, 32) * 32

    steps = ceil_div(layer.in_channels * itemsize, 32)
    laps = ceil_div(steps, MOST_STEPS_IN_FLIGHT)
    slot_steps = 2 if layer.channel_vector else 1
    ring = ceil_div(steps, laps * slot_steps) * slot_steps
    shared_bytes = laps * ring * d.size * tap_tiles * 512 + 2 * d.stride * tap_tiles * 16 * (threads + 4) * 4
    blocks = layer.batch * bands * layer.out_channels
    if shared_bytes > layer.machine.shared_bytes or blocks * d.out_extent > INT32_LIMIT:
        return None

    # Depth is cut into pieces only as far as that shortens the busiest multiprocessor's march.
    planes = (d.out_extent - 1 + d.padding) // d.stride + 1
    slots = layer.machine.multiprocessors * blocks_per_sm * (most_threads // threads)
    warm_up = (d.size - 1) // d.stride + 1
    piece = min(range(planes, 0, -1), key=lambda n: ceil_div(blocks * ceil_div(planes, n), slots) * (n + warm_up))

    starts = [h.extent * w.extent, rows * w.extent, halo * w.extent] if bands > 1 else [h.extent * w.extent]
    constants: Constants = {
        "D": d.constants(),
        "H": h.constants(),
        "W": w.constants(),
        "kInChannels": layer.in_channels,
        "kSourceLast": layer.channel_vector > 0,
        "kRing": ring,
        "kMostThreads": most_threads,
        "kAligned": widest_vector(itemsize, layer.alignment // itemsize, *starts) >= 4,
        "kStore": widest_vector(itemsize, w.stride, w.out_extent) if layer.output.stride[-1] == 1 else 1,
    }
    settings = {"rows": rows, "count": bands, "planes": piece, "threads": threads}
    return Plan("dense/transpose_narrow.cu", layer.dtype, constants, settings)
