"""Derives other inputs from those that a problem draws.

Each change is a function of an element's magnitude alone. So zeros stay zero and equal elements stay equal, which
keeps triangular, symmetric and sparse inputs so.
"""

from dataclasses import dataclass

import torch

from harness.judge.chunks import chunks


@dataclass(frozen=True)
class Stress:
    scale: float
    signs: bool

    def __str__(self) -> str:
        parts = ["with mixed signs"] * self.signs + [f"scaled by {self.scale:g}"] * (self.scale != 1)
        return "on inputs " + ", ".join(parts)


def ladders(dtype: torch.dtype) -> list[list[Stress]]:
    """Returns lists of stresses. From each list, the first that the reference can bear is used."""
    small, large = ((1e-2, 1e-1), (1e3, 30.0)) if dtype == torch.float16 else ((1e-5, 1e-2), (1e5, 1e3, 30.0))
    scaled = [[Stress(scale, signs) for scale in scales for signs in (True, False)] for scales in (small, large)]
    return [[Stress(1.0, True)], *scaled]


def _hash(values: torch.Tensor, seed: int) -> torch.Tensor:
    """Maps each magnitude to an integer of 32 bits, whose upper bits look random."""
    bits = values.abs().float().view(torch.int32).add_(seed % 2**30).mul_(0x2545F491)
    return bits.bitwise_xor_(bits >> 15).mul_(0x5BD1E995)


def _is_mask(values: torch.Tensor) -> bool:
    """Says whether all values are 0 or ±1. Such masks and labels are integers in all but type."""
    return all(bool(((part == 0) | (part.abs() == 1)).all()) for part in (values[:1024], values))


def apply(values: torch.Tensor, stress: Stress, seed: int) -> None:
    """Changes a flat tensor in place."""
    if not values.is_floating_point() or values.itemsize < 2 or _is_mask(values):
        return
    for _, (part,) in chunks(values):
        if stress.signs:
            part.copy_(torch.where((_hash(part, seed) < 0) & part.isfinite(), -part, part))
        part.mul_(stress.scale)


def vary(values: torch.Tensor, seed: int) -> None:
    """Scales each element by 0.5 to 1, for a problem that draws the same values every time."""
    if values.is_floating_point() and values.itemsize >= 2:
        for _, (part,) in chunks(values):
            part.mul_(_hash(part, seed).float().mul_(2.0**-33).add_(0.75))
