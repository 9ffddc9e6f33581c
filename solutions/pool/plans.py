"""Plans both passes of average pooling."""

import math
from dataclasses import dataclass

from solutions.kernel import INT32_LIMIT, Constants, Plan, ceil_div, widest_vector
from solutions.stencil import search
from solutions.stencil.geometry import C, Stencil
from solutions.stencil.tiling import Walk
from solutions.tensors import dense

LEAST_RUN = 25  # Under this a stencil's thread holds the whole window, and needs no help from others.


@dataclass(frozen=True)
class Counting:
    count_include_pad: bool = True
    divisor_override: int | None = None

    def settings(self, stencil: Stencil) -> dict[str, int]:
        """The fields of Divisors in divisor.cuh."""
        fields = {"constant": self.divisor_override or 1}
        for axis, w in zip("dhw", stencil.windows, strict=True):
            margin = w.before * self.count_include_pad
            clipped = w.before > margin or (w.out_extent - 1) * w.stride - w.before + w.size > w.extent + margin
            varies = clipped and not self.divisor_override
            fields["constant"] *= 1 if varies or self.divisor_override else w.size
            counted = (varies, w.size, w.stride, w.before, -margin, w.extent + margin)
            names = ("varies", "size", "stride", "before", "low", "high")
            fields |= {f"{axis}.{name}": value for name, value in zip(names, counted, strict=True)}
        return fields


def runs(stencil: Stencil, counting: Counting) -> Plan | None:
    """Applies where the window covers the inner axes of dense tensors, and leaves the outer ones alone."""
    windows = list(stencil.windows)
    while windows and (windows[-1].size, windows[-1].before, windows[-1].out_extent) == (windows[-1].extent, 0, 1):
        windows.pop()
    if stencil.taps < LEAST_RUN or stencil.taps > INT32_LIMIT or not all(window.is_identity for window in windows):
        return None
    for side in (stencil.source, stencil.target):
        strides = zip(side.size, side.stride, dense(side.size, stencil.channels_last).stride, strict=True)
        if any(size > 1 and stride != wanted for size, stride, wanted in strides):
            return None
    inner = stencil.source.size[C] if stencil.channels_last else 1
    itemsize = stencil.dtype.itemsize
    vector = widest_vector(
        itemsize, stencil.alignments[stencil.transposed] // itemsize, inner if inner > 1 else stencil.taps
    )
    count = min(math.prod(stencil.source.size), math.prod(stencil.target.size)) // inner
    steps = stencil.taps // (vector if inner == 1 else 1)
    lanes = min(1 << (inner // vector - 1).bit_length(), 16) if inner > 1 else 1
    # About 8 loads a thread, but no fewer threads side by side than fill a line.
    slices = min(max(1 << (ceil_div(steps, 8) - 1).bit_length(), 8 // lanes, 1), 256 // lanes)
    constants = {"kLength": stencil.taps, "kAlongRun": inner == 1, "kVector": vector, "kLanes": lanes}
    constants |= {"kSlices": slices, "kTransposed": stencil.transposed}
    settings = {"count": count, "inner": inner, "divisor": counting.divisor_override or stencil.taps}
    return Plan("pool/runs.cu", stencil.dtype, constants, settings) if count * inner < INT32_LIMIT else None


def tuned(walk: Walk, counting: Counting) -> Plan:
    view = walk.tiling.stencil
    divisors = counting.settings(view)
    varying = {f"kVaries{axis.upper()}": divisors[f"{axis}.varies"] for axis in "dhw"}
    constants: Constants = {**walk.tiling.constants(), **varying, "kTransposed": view.transposed}
    return Plan(
        "pool/stencil.cu", view.dtype, constants, walk.settings() | divisors, layouts=(view.source, view.target)
    )


def general(stencil: Stencil, counting: Counting) -> Plan:
    return Plan("pool/general.cu", stencil.dtype, {"kTransposed": stencil.transposed}, counting.settings(stencil))


def choose(stencil: Stencil, counting: Counting) -> Plan:
    if plan := runs(stencil, counting):
        return plan
    walk = search.best(stencil)
    return tuned(walk, counting) if walk else general(stencil, counting)
