"""Derives other inputs from those that a problem draws.

Each change is a function of an element's magnitude alone. So zeros stay zero and equal elements stay equal, which
keeps triangular, symmetric and sparse inputs so.
"""

from dataclasses import dataclass
from typing import Literal

import torch

from harness.judge.oracle.chunks import chunks


@dataclass(frozen=True)
class Stress:
    scale: float
    signs: Literal["mixed", "only negative", "only positive"] | None

    def __str__(self) -> str:
        parts = [f"with {self.signs} signs"] * bool(self.signs) + [f"scaled by {self.scale:g}"] * (self.scale != 1)
        return "on inputs " + ", ".join(parts)


def ladders(dtype: torch.dtype, has_negatives: bool) -> list[list[Stress]]:
    """Returns lists of stresses. From each list, the first that the reference can bear is used."""
    small, large = ((1e-2, 1e-1), (1e3, 30.0)) if dtype == torch.float16 else ((1e-5, 1e-2), (1e5, 1e3, 30.0))
    scaled = [[Stress(scale, signs) for scale in scales for signs in ("mixed", None)] for scales in (small, large)]
    # Inputs of one sign find a maximum or a minimum that starts at zero.
    one_sign = [[Stress(1.0, "only negative")], *[[Stress(1.0, "only positive")]] * has_negatives]
    return [[Stress(1.0, "mixed")], *scaled, *one_sign]


def _hash(values: torch.Tensor, seed: int) -> torch.Tensor:
    """Maps each magnitude to an integer of 32 bits, whose upper bits look random."""
    bits = values.abs().float().view(torch.int32).add_(seed % 2**30).mul_(0x2545F491)
    return bits.bitwise_xor_(bits >> 15).mul_(0x5BD1E995)


def is_mask(values: torch.Tensor) -> bool:
    """Says whether all values are 0 or ±1. Such masks and labels are integers in all but type."""
    return all(bool(((part == 0) | (part.abs() == 1)).all()) for part in (values.flatten()[:1024], values))


def apply(values: torch.Tensor, stress: Stress, seed: int) -> None:
    """Changes a flat tensor in place."""
    if not values.is_floating_point() or values.itemsize < 2 or is_mask(values):
        return
    for _, (part,) in chunks(values):
        if stress.signs == "mixed":
            part.copy_(torch.where((_hash(part, seed) < 0) & part.isfinite(), -part, part))
        elif stress.signs:
            wrong_sign = part > 0 if stress.signs == "only negative" else part < 0
            part.copy_(torch.where(wrong_sign & part.isfinite(), -part, part))
        part.mul_(stress.scale)


def vary(values: torch.Tensor, seed: int, spread: float = 0.5) -> None:
    """Shrinks each element in place, by a share of up to `spread`."""
    if values.is_floating_point() and values.itemsize >= 2:
        for _, (part,) in chunks(values):
            part.mul_(_hash(part, seed).double().mul_(spread * 2.0**-32).add_(1 - spread / 2))
