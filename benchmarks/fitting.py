"""What the tuners share: their command line, their file of times, and the fit of a planner's rates (needs scipy)."""

import argparse
import importlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy

from solutions.machine import Machine

CLOCKS_PER_MS, LAUNCH_MS = 1.85e6, 0.003
# The variants of one pass: the estimate of each for some rates, and its milliseconds.
Group = Sequence[tuple[Callable[[Any], float], float]]


def append(path: Path, row: Sequence[object], machine: Machine, label: str, times: object) -> None:
    with path.open("a") as file:
        print(json.dumps([row, vars(machine), label, times]), file=file)


def read(path: Path) -> Iterator[tuple[list[Any], Machine, list[list[Any]]]]:
    """Each row, its machine, and the label and times of each of its variants."""
    lines = map(json.loads, path.read_text().splitlines())
    for (row, machine), entries in itertools.groupby(lines, lambda line: line[:2]):
        yield row, Machine(**machine | {"capability": tuple(machine["capability"])}), [line[2:] for line in entries]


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


def main(
    description: str | None,
    layers: Iterable[str],
    measure: Callable[[list[str], int, Path], None],
    fit: Callable[[Path], None],
) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", type=Path)
    parser.add_argument("layers", nargs="*", default=list(layers))
    parser.add_argument("--variants", type=int, default=4)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    if arguments.fit:
        fit(arguments.times)
    else:
        measure(arguments.layers, arguments.variants, arguments.times)
