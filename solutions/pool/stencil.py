"""Offers the stencil for both passes of average pooling, and the plain kernel that takes any."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from solutions.geometry import Layer
from solutions.runtime import Constants, Family, General, Plan
from solutions.stencil.views import views
from solutions.stencil.walk import March, Walk


class Counted(NamedTuple):
    varies: bool
    size: int
    stride: int
    before: int
    low: int
    high: int


class Divisors(NamedTuple):
    constant: int
    d: Counted
    h: Counted
    w: Counted


class Settings(NamedTuple):
    march: March
    divisors: Divisors


def _divisors(layer: Layer) -> Divisors:
    assert layer.pooling
    axes = []
    for w in layer.windows:
        margin = w.before * layer.pooling.count_include_pad
        clipped = w.before > margin or (w.out_extent - 1) * w.stride - w.before + w.size > w.extent + margin
        axes.append(
            Counted(clipped and not layer.pooling.divisor, w.size, w.stride, w.before, -margin, w.extent + margin)
        )
    return Divisors(layer.pooling.divisor or math.prod(axis.size for axis in axes if not axis.varies), *axes)


class Stencil(Walk):
    def plan(self) -> Plan:
        by = _divisors(self.layer)
        varying = {"kVariesD": by.d.varies, "kVariesH": by.h.varies, "kVariesW": by.w.varies}
        constants: Constants = {**self.tiling.constants(), **varying}
        return Plan.of(self.layer, "pool/stencil.cu", constants, Settings(self.march(), by))


def general(layer: Layer) -> Iterator[General]:
    if layer.pooling:
        yield General(layer, Plan.of(layer, "pool/general.cu", {}, _divisors(layer)))


POOL_STENCIL = Family("pool_stencil", lambda layer: Stencil.over(views(layer)) if layer.pooling else ())
POOL_GENERAL = Family("pool_general", general)
