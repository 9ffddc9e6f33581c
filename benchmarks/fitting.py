"""Fits the rates of a planner's estimate to measured times. It needs scipy."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy

CLOCKS_PER_MS, LAUNCH_MS = 1.85e6, 0.003
# The variants of one pass: the estimate of each for some rates, and its milliseconds.
Group = Sequence[tuple[Callable[[Any], float], float]]


def print_fit(rates: Any, groups: Sequence[Group]) -> None:
    """The order within a group matters more than its level, and most among variants that are or seem fast."""

    def residuals(logs: numpy.ndarray) -> numpy.ndarray:
        tried, parts = type(rates)(*numpy.exp(logs).tolist()), [0.15 * (logs - start)]
        for group in groups:
            estimated, measured = numpy.log([(clocks(tried) / CLOCKS_PER_MS + LAUNCH_MS, ms) for clocks, ms in group]).T
            weights = numpy.exp(-2.5 * numpy.minimum(measured - measured.min(), estimated - estimated.min()))
            offset = numpy.average(estimated - measured, weights=weights)
            parts += [3 * weights * (estimated - measured - offset), numpy.array([offset])]
        return numpy.concatenate(parts)

    start, optimize = numpy.log(rates), importlib.import_module("scipy.optimize")
    best = optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.15, max_nfev=10).x
    print(type(rates).__module__)
    for name, value in zip(rates._fields, numpy.exp(best), strict=True):
        print(f"  {name}: float = {value:.3g}")
