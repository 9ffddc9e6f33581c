"""Medians and their 95% intervals."""

from collections.abc import Sequence

import numpy

RESAMPLES = 2000


def median(samples: Sequence[float]) -> float:
    return float(numpy.median(samples))


def interval(samples: Sequence[float], over: Sequence[float] | None = None) -> list[float]:
    """A bootstrap interval for the median of `samples`, or its ratio to that of `over`, resampled in pairs."""
    picks = numpy.random.default_rng(0).integers(len(samples), size=(RESAMPLES, len(samples)))
    estimates = numpy.median(numpy.asarray(samples)[picks], axis=1)
    if over is not None:
        estimates = estimates / numpy.median(numpy.asarray(over)[picks], axis=1)
    return [float(end) for end in numpy.percentile(estimates, [2.5, 97.5])]
