"""Computes the figures that sum up many records."""

import math
import statistics
from collections.abc import Iterable, Sequence

FAST_P = (1, 2, 4)


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """Returns the mean of a full set, or None if a value is missing, so that a failed row cannot raise it."""
    if len(listed := list(values)) == 1:
        return listed[0] or None  # A logarithm's rounding could move it across a threshold.
    return statistics.geometric_mean(filter(None, listed)) if listed and all(listed) else None


def fast_p(speedups: Sequence[float | None], p: float) -> float:
    """Returns the share that are more than `p` times as fast. None stands for a solution with no speed-up."""
    return sum(speedup is not None and speedup > p for speedup in speedups) / len(speedups)


def pass_at(k: int, samples: int, correct: int) -> float:
    """Returns the chance that `k` of the samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
