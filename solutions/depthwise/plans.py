"""Plans the three passes of a depthwise convolution."""

import math

from solutions.depthwise import box
from solutions.kernel import Plan
from solutions.stencil import cost, search
from solutions.stencil.geometry import Stencil
from solutions.stencil.run import Family
from solutions.stencil.tiling import Walk
from solutions.windows import window_settings

MARCH_OPTIMISM = 1.03  # Measured over estimated time, for the walks that win the search.


def tuned(walk: Walk, weights: bool = True, bias: bool = True) -> Plan:
    """`weights` and `bias` say which gradients the third pass makes."""
    view = walk.tiling.stencil
    constants, layouts = walk.tiling.constants(), (view.source, view.target)
    if view.role != "weight":
        return Plan("depthwise/stencil.cu", view.dtype, constants, walk.settings(), layouts=layouts)
    constants = {**constants, "kWeights": weights, "kBias": bias, "kHopper": view.machine.capability >= (9, 0)}
    settings = walk.settings() | window_settings(view.windows)
    scratch_bytes = walk.parts * search.part_bytes(view)
    return Plan("depthwise/weight_stencil.cu", view.dtype, constants, settings, scratch_bytes, layouts)


def general(stencil: Stencil) -> Plan:
    if stencil.role == "weight":
        return Plan("depthwise/weight_general.cu", stencil.dtype, {}, window_settings(stencil.windows))
    constants = {"kTransposed": stencil.transposed}
    return Plan("depthwise/general.cu", stencil.dtype, constants, window_settings(stencil.windows))


def _clocks(walk: Walk | None) -> float:
    return MARCH_OPTIMISM * cost.clocks(walk, cost.step_of(walk.tiling)) if walk else math.inf


def choose(stencil: Stencil, weights: bool = True, bias: bool = True, dx_too: bool = False) -> Plan:
    """With `dx_too`, the third pass may be one that also makes the input's gradient, with the input's strides."""
    walk = search.best(stencil)
    boxes = box.best(stencil) if stencil.role != "weight" or (weights and dx_too) else None
    # The input's gradient takes about as long as the weights'.
    if boxes and boxes.clocks() < _clocks(walk) * (2 if stencil.role == "weight" else 1):
        return boxes.plan(bias)
    return tuned(walk, weights, bias) if walk else general(stencil)


STENCILS = Family(choose, pooling=False)
