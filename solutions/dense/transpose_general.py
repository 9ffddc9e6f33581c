"""Plans transpose_general.cu, which takes every layer."""

from solutions.kernel import Plan
from solutions.transpose_geometry import Transpose

FILE = "dense/transpose_general.cu"


def plan(layer: Transpose) -> Plan:
    settings = {
        f"{name}.{field}": getattr(axis, field)
        for name, axis in zip("dhw", layer.axes, strict=True)
        for field in ("size", "stride", "padding", "dilation")
    }
    return Plan(FILE, layer.dtype, {}, settings | {"groups": layer.groups})
