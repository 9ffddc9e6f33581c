"""Plans the three passes of a depthwise convolution."""

from solutions.kernel import Plan
from solutions.stencil import search
from solutions.stencil.geometry import Stencil
from solutions.stencil.run import Family
from solutions.stencil.tiling import Walk
from solutions.windows import window_settings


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


def choose(stencil: Stencil, weights: bool = True, bias: bool = True) -> Plan:
    walk = search.best(stencil)
    return tuned(walk, weights, bias) if walk else general(stencil)


STENCILS = Family(choose, pooling=False)
