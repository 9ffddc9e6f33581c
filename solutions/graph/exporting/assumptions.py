"""Holds what `torch.export` has assumed of a model's sizes against its ranges, and against each call.

It rejects an assumption only if it can solve it. Others are left to a check that AOTInductor's code does not have.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import torch

MOST_VALUES = 4096  # From each end of a range. A remainder repeats well within them, and a limit shows at an end.


def points(bounds: Mapping[str, tuple[int, int]]) -> Iterator[dict[str, int]]:
    """Samples the ranges: each symbol runs through its own, while the others stand at the ends of theirs."""
    for symbol, (low, high) in bounds.items():
        values = range(low, high + 1)
        choices = {**bounds, symbol: sorted({*values[:MOST_VALUES], *values[-MOST_VALUES:]})}
        yield from (dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values()))


class Assumption:
    """A condition on symbols, written in Python as torch writes its guards. `where` names their dimensions."""

    def __init__(self, condition: str, where: str) -> None:
        self._code = compile(condition, "<assumption>", "eval")
        self.failure = (
            f"its trace does not hold for all values of {where}, as where `int` or `if` is applied to a size, or "
            f"one that may be 1 is sliced or squeezed: it assumes {condition}"
        )

    def holds(self, symbols: Mapping[str, int]) -> bool:
        return bool(eval(self._code, {"math": math, "torch": torch}, symbols))
