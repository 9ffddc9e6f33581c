"""Estimates a percentile of timed samples, and its 95% interval."""

from collections.abc import Sequence
from typing import Any

import numpy

RESAMPLES = 2000


def estimate(samples: Sequence[float], percentile: float) -> float:
    return float(numpy.percentile(samples, percentile))


def interval(
    samples: Sequence[float], percentile: float, over: Sequence[float] | None = None, paired: bool = True
) -> list[float]:
    """Returns a bootstrap interval for the estimate, or for its ratio to that of `over`."""

    def resampled(values: Sequence[float], seed: int) -> Any:
        picks = numpy.random.default_rng(seed).integers(len(values), size=(RESAMPLES, len(values)))
        return numpy.percentile(numpy.asarray(values)[picks], percentile, axis=1)

    estimates = resampled(samples, 0) / (1 if over is None else resampled(over, 0 if paired else 1))
    return [float(end) for end in numpy.percentile(estimates, [2.5, 97.5])]
