"""Plans the passes of a dense convolution, and the copy that brings a tensor into the GEMMs' form."""

import math
from dataclasses import replace
from typing import Literal

from solutions.dense import gemm, transpose_gemm, weight_gemm
from solutions.dense.geometry import Dense, Side
from solutions.kernel import INT32_LIMIT, Layout, Plan
from solutions.tensors import dense, is_channels_last
from solutions.transpose_geometry import Axis, Transpose

# From the big side to the small one, from the small side to the big one, and from both to the weights.
Role = Literal["gather", "scatter", "weight"]
Tiling = gemm.Tiling | transpose_gemm.Tiling | weight_gemm.Tiling
COPIED_BYTES_PER_CLOCK = 7  # For each multiprocessor.


def _has_strides(layout: Layout, wanted: Layout, first_axis: int = 0) -> bool:
    return all(layout.size[i] == 1 or layout.stride[i] == wanted.stride[i] for i in range(first_axis, 5))


def _is_near(layer: Dense, side: Side) -> bool:
    """A slice of a larger tensor may reach further than `Dense.tensor_cores` has allowed for."""
    axes = zip(side.layout.size[2:], side.layout.stride[2:], layer.windows, strict=True)
    margins = ((n + 2 * (w.before + w.size * w.dilation + w.stride)) * step for n, step, w in axes if n * w.size > 1)
    return sum(margins) < INT32_LIMIT


def packed(layer: Dense, side: Side, big: bool) -> Layout | None:
    """The layout of the copy that the gathering GEMMs must read in place of `side`, or None if they need none."""
    size, stride = side.layout.size, side.layout.stride
    wanted = Side(dense((size[0], layer.merged_groups * layer.pitch(big), *size[2:]), channels_last=True))
    widths = (each.vector(layer.dtype.itemsize, layer.pitch(big)) for each in (side, wanted))
    fits = size == wanted.layout.size and (stride[1] == 1 or size[1] == 1) and len(set(widths)) == 1
    return None if side == wanted or (fits and _is_near(layer, side)) else wanted.layout


def repack(layer: Dense, source: Layout, big: bool) -> Plan:
    per_word = 4 // layer.dtype.itemsize
    words = layer.merged_groups * layer.pitch(big) // per_word
    constants = {
        "kChannels": layer.channels(big),
        "kPitch": layer.pitch(big),
        "kTileChannels": min(1 << (words - 1).bit_length(), 32) * per_word,
        "kFlat": _has_strides(source, dense(source.size, False), first_axis=2),
    }
    return Plan("dense/repack.cu", layer.dtype, constants, {})


def general(layer: Dense, role: Role) -> Plan:
    if role == "weight":
        return Plan("dense/weight_general.cu", layer.dtype, {}, layer.settings(layer.groups))
    return Plan("dense/general.cu", layer.dtype, {"kTransposed": role == "scatter"}, layer.settings(layer.groups))


def as_transpose(layer: Dense, role: Role, source: Side, target: Side) -> Transpose | None:
    """The same work for transpose_gemm.cu, whose taps share a tile of the source. It takes no strided gather."""
    flipped, itemsize = role == "gather", layer.dtype.itemsize
    pitch = source.layout.size[1] // layer.merged_groups
    vector = source.vector(itemsize, pitch) if source.layout.stride[1] == 1 and _is_near(layer, source) else 0
    vector *= vector * itemsize >= 4
    contiguous = _has_strides(source.layout, dense(source.layout.size, False)) and pitch == layer.channels(flipped)
    if not (vector or contiguous) or (flipped and any(w.stride > 1 for w in layer.windows)):
        return None
    axes = []
    for w in layer.windows:
        padding = (w.size - 1) * w.dilation - w.before if flipped else w.before
        extent, out_extent = (w.extent, w.out_extent) if flipped else (w.out_extent, w.extent)
        axis = Axis(w.size, w.stride, padding, w.dilation, 0, extent)
        axes.append(replace(axis, output_padding=out_extent - axis.out_extent))
    sizes = layer.batch, layer.channels(flipped), layer.channels(not flipped), layer.merged_groups
    return Transpose(
        *sizes,
        axes=tuple(axes),
        dtype=layer.dtype,
        machine=layer.machine,
        channels_last=is_channels_last(target.layout),
        alignment=source.alignment,
        channel_vector=0 if contiguous else vector,
        in_padding=pitch - layer.channels(flipped),
        merge=layer.merge,
        flipped=flipped,
        weight_stride=layer.weight.stride,
    )


def tilings(layer: Dense, role: Role, source: Side, target: Side) -> list[Tiling]:
    """For the weights, the source is the big side and the target the small one, and both must be packed."""
    if role == "weight":
        return list(weight_gemm.tilings(layer, source, target))
    copy, tiled = packed(layer, source, role == "gather"), as_transpose(layer, role, source, target)
    gathering = gemm.tilings(layer, role == "scatter", Side(copy) if copy else source, target)
    return [*gathering, *(transpose_gemm.tilings(tiled) if tiled else ())]


def reads_copy(tiling: Tiling, source: Side) -> bool:
    return isinstance(tiling, gemm.Tiling) and tiling.source != source


def clocks(tiling: Tiling, source: Side) -> float:
    copied = math.prod(source.layout.size) * tiling.layer.dtype.itemsize * reads_copy(tiling, source)
    return tiling.clocks() + copied / COPIED_BYTES_PER_CLOCK / tiling.layer.machine.multiprocessors


def choose(layer: Dense, role: Role, source: Side, target: Side) -> tuple[Plan, bool]:
    """The plan, and whether it reads a packed copy of the source."""
    if not layer.tensor_cores:
        return general(layer, role), False
    best = min(tilings(layer, role, source, target), key=lambda tiling: clocks(tiling, source))
    return best.plan(), reads_copy(best, source)
