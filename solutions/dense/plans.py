"""Plans the passes of a dense convolution, and the copy that brings a tensor into the GEMMs' form."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from solutions.dense import gemm, staged_gemm, staged_weights, transpose_gemm, weight_gemm
from solutions.dense.geometry import Dense, Side
from solutions.dense.staged_weights import Bias
from solutions.kernel import INT32_LIMIT, Layout, Plan
from solutions.tensors import dense, is_channels_last
from solutions.transpose_geometry import Axis, Transpose

# From the big side to the small one, from the small side to the big one, and from both to the weights.
Role = Literal["gather", "scatter", "weight"]
Tiling = gemm.Tiling | staged_gemm.Tiling | staged_weights.Tiling | transpose_gemm.Tiling | weight_gemm.Tiling
READ_BYTES_PER_CLOCK = 15  # For each multiprocessor.
LAUNCH_CLOCKS = 4000
HALVES_SLOWDOWN = 1.37  # The copy loads 16-bit elements one at a time.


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


def tilings(layer: Dense, role: Role, source: Side, target: Side, bias: Bias = "") -> list[Tiling]:
    """That take the tensors as they are. For the weights, the source is the big side and the target the small one."""
    if role == "weight":
        ready = not (packed(layer, source, True) or packed(layer, target, False))
        gathering = weight_gemm.tilings(layer, source, target) if ready else ()
        return [*gathering, *staged_weights.tilings(layer, source, target, bias)]
    found: list[Tiling] = list(staged_gemm.tilings(layer, role == "scatter", source, target))
    if not found and (tiled := as_transpose(layer, role, source, target)):
        found += transpose_gemm.tilings(tiled)
    if not packed(layer, source, role == "gather"):
        found += gemm.tilings(layer, role == "scatter", source, target)
    return found


class Choice(NamedTuple):
    """A way to run a pass. Where its sides are not those that were given, it reads packed copies."""

    clocks: float
    tiling: Tiling | None  # None for the general kernel.
    source: Side
    target: Side

    @property
    def sums_bias(self) -> bool:
        return isinstance(self.tiling, staged_weights.Tiling) and bool(self.tiling.bias)


def _reading_clocks(layer: Dense, side: Side) -> float:
    nbytes = math.prod(side.layout.size) * layer.dtype.itemsize
    return nbytes / READ_BYTES_PER_CLOCK / layer.machine.multiprocessors


def forms(layer: Dense, side: Side, big: bool) -> list[tuple[Side, float]]:
    """The tensor and its packed copy, if that differs, each with the clocks that it takes to make."""
    if not (layer.tensor_cores and (copy := packed(layer, side, big))):
        return [(side, 0)]
    moving = _reading_clocks(layer, side) + _reading_clocks(layer, Side(copy))
    return [(side, 0), (Side(copy), moving * (HALVES_SLOWDOWN if layer.dtype.itemsize == 2 else 1) + LAUNCH_CLOCKS)]


def _direct(layer: Dense, role: Role, source: Side, target: Side, bias: Bias) -> Iterator[Choice]:
    summing = _reading_clocks(layer, source if bias == "big" else target) + 2 * LAUNCH_CLOCKS
    for tiling in tilings(layer, role, source, target, bias):
        choice = Choice(tiling.clocks(), tiling, source, target)
        yield choice._replace(clocks=choice.clocks + summing) if bias and not choice.sums_bias else choice


@functools.lru_cache(maxsize=1024)
def _best_direct(layer: Dense, role: Role, source: Side, target: Side, bias: Bias) -> list[Choice]:
    return heapq.nsmallest(1, _direct(layer, role, source, target, bias), key=lambda choice: choice.clocks)


def choices(
    layer: Dense,
    role: Role,
    source: Side,
    target: Side,
    bias: Bias = "",
    direct: Callable[..., Iterable[Choice]] = _direct,
) -> Iterator[Choice]:
    targets = forms(layer, target, False) if role == "weight" else [(target, 0)]
    for (source_form, first), (target_form, second) in itertools.product(
        forms(layer, source, role != "scatter"), targets
    ):
        for choice in direct(layer, role, source_form, target_form, bias) if layer.tensor_cores else ():
            yield choice._replace(clocks=choice.clocks + first + second)


def choose(layer: Dense, role: Role, source: Side, target: Side, bias: Bias = "") -> Choice:
    found = choices(layer, role, source, target, bias, _best_direct)
    return min(found, key=lambda choice: choice.clocks, default=Choice(0, None, source, target))
