"""A percentile of timed samples, and its 95% interval."""

from collections.abc import Sequence

import numpy

RESAMPLES = 2000


def estimate(samples: Sequence[float], percentile: float) -> float:
    return float(numpy.percentile(samples, percentile))


def interval(samples: Sequence[float], percentile: float, over: Sequence[float] | None = None) -> list[float]:
    """A bootstrap interval for the estimate, or for its ratio to that of `over`, resampled in pairs."""
    picks = numpy.random.default_rng(0).integers(len(samples), size=(RESAMPLES, len(samples)))
    estimates = numpy.percentile(numpy.asarray(samples)[picks], percentile, axis=1)
    if over is not None:
        estimates = estimates / numpy.percentile(numpy.asarray(over)[picks], percentile, axis=1)
    return [float(end) for end in numpy.percentile(estimates, [2.5, 97.5])]
