"""Holds what `torch.export` has assumed of a model's sizes against the ranges that it was exported for.

It rejects an assumption only if it can solve it. Others are left to a check that AOTInductor's code does not have.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from solutions.geometry import Refused
from solutions.runtime import torch_private

MOST_VALUES = 4096  # From each end of a range. A remainder repeats well within them, and a limit shows at an end.


def _points(bounds: Mapping[Any, tuple[int, int]]) -> Iterator[dict[Any, int]]:
    """Each symbol runs through its range, while the others stand at the ends of theirs."""
    for symbol, (low, high) in bounds.items():
        values = range(low, high + 1)
        choices = {**bounds, symbol: sorted({*values[:MOST_VALUES], *values[-MOST_VALUES:]})}
        yield from (dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values()))


def require_true(assumptions: Iterable[Any], bounds: Mapping[Any, tuple[int, int]], names: Mapping[Any, str]) -> None:
    """Raises Refused if one fails within the bounds. `names` says which size each symbol stands for."""
    for assumption in (each for each in assumptions if each.free_symbols <= bounds.keys()):
        own = {symbol: bounds[symbol] for symbol in bounds if symbol in assumption.free_symbols}
        if not all(torch_private.worked_out(assumption, point) for point in _points(own)):
            raise Refused(
                f"its trace does not hold for all values of {' and '.join(names[symbol] for symbol in own)}, as "
                f"where `int` or `if` is applied to a size: it assumes {assumption}"
            )
