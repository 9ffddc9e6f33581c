"""Nearest and linear interpolation as one operator, which a tracer does not break up, and as a block."""

from collections.abc import Sequence
from typing import Any

import torch

from solutions.geometry import Layer, Pooling, Window, dense, is_channels_last, machine_of
from solutions.kernels.elementwise.resampling import MODES, RESAMPLING
from solutions.ops import library
from solutions.ops.elementwise import Elementwise
from solutions.ops.phases import SUM_OF_PHASES
from solutions.runtime import Family

GRADIENT = " gradient"  # Ends the name of a mode that goes from an interpolated tensor back to its input's size.
LINEAR = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"


def pytorchs_call(x: Sequence[Any], size: Sequence[Any], mode: str) -> tuple[Any, tuple[Any, ...]]:
    """Takes the size of the input and that of the result's space. Returns ATen's operator and its further arguments."""
    linear, centred = MODES[mode.removesuffix(GRADIENT)]
    nearest = f"_upsample_nearest_exact{len(size)}d" if centred else f"upsample_nearest{len(size)}d"
    name, corners = (LINEAR[len(size) - 1], (not centred,)) if linear else (nearest, ())
    if mode.endswith(GRADIENT):
        return getattr(torch.ops.aten, f"{name}_backward").default, (list(x[2:]), [*x[:2], *size], *corners)
    return getattr(torch.ops.aten, name).default, (list(size), *corners)


def _empty(x: torch.Tensor, size: Sequence[int], mode: str) -> torch.Tensor:
    return dense((*x.shape[:2], *size), is_channels_last(x)).empty(x)


def by_pytorch(x: torch.Tensor, size: Sequence[int], mode: str) -> torch.Tensor:
    operator, arguments = pytorchs_call(x.shape, size, mode)
    return _empty(x, size, mode).copy_(operator(x, *arguments))


def _save(ctx: Any, values: Sequence[Any], result: Any) -> None:
    x, _, mode = values
    ctx.values = x.shape[2:], mode.removesuffix(GRADIENT) if mode.endswith(GRADIENT) else mode + GRADIENT


RESAMPLE: Any = library.define(
    "resample",
    "(Tensor input, SymInt[] size, str mode) -> Tensor",
    by_pytorch,
    _empty,
    library.Derivative(_save, lambda ctx, dy: [RESAMPLE(dy, *ctx.values)]),
)
RESAMPLINGS = RESAMPLE, SUM_OF_PHASES


class Resampling(Elementwise):
    """Its chain starts from the source as it is interpolated, by the mode that `arguments.kind` names.

    For a sum of phases, the next three arguments hold the phases, the factor and the shift of each axis.
    """

    @property
    def families(self) -> tuple[Family, ...]:
        return (RESAMPLING,)

    def layer(self, device: torch.device) -> Layer:
        source, target, kind = self.source.as_volume(), self.target.as_volume(), self.arguments.kind
        sides = (target, source) if kind.endswith(GRADIENT) else (source, target)
        axes = [Window(n, factor, before=shift) for n, factor, shift in zip(*self.arguments[1:4], strict=True)]
        extents = zip([Window()] * (3 - len(axes)) + axes, *(side.size[2:] for side in sides), strict=True)
        windows = tuple(axis._replace(extent=a, out_extent=b) for axis, a, b in extents)
        weight, pooling = dense((source.size[1], 1, 1, 1, 1), False), Pooling(kind.removesuffix(GRADIENT))
        own = source, target, weight, source.size[1], self.dtype, machine_of(device), False
        return Layer(
            "scatter" if kind.endswith(GRADIENT) else "gather", windows, *own, False, pooling, fusion=self.fusion()
        )
