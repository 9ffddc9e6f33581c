"""Compares two runs on the problems that both have a verdict for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.report import resampling
from harness.report.runs import Solution, judged_by_problem
from harness.scoring import scores

Pairs = dict[str, tuple[list[Solution], list[Solution]]]


@dataclass(frozen=True)
class Change:
    first: float
    second: float
    difference: float
    interval: list[float] | None


@dataclass(frozen=True)
class SpeedChange:
    """Compares each problem's best speed-up over eager PyTorch, where both runs have one."""

    problems: int
    ratio: float
    interval: list[float] | None
    faster: list[str]  # The problems on which the two speed-ups' own intervals do not meet.
    slower: list[str]


@dataclass(frozen=True)
class Comparison:
    problems: int
    only_in_first: list[str]
    only_in_second: list[str]
    won: list[str]  # The second run has a correct solution, and the first has none.
    lost: list[str]
    sign_test_p: float
    changes: dict[str, Change]
    speed: SpeedChange | None


def _changes(pairs: Pairs) -> dict[str, Change]:
    if not pairs:
        return {}
    sides, changes = [[[each.grade for each in pair[side]] for pair in pairs.values()] for side in (0, 1)], {}
    for name, holds in resampling.rates(sides).items():
        (first, second), draws = resampling.resampled(sides, holds)
        interval = None if draws is None else resampling.interval(draws[:, 1] - draws[:, 0])
        changes[name] = Change(first, second, second - first, interval)
    return changes


def _best(solutions: Sequence[Solution]) -> tuple[float, float, float]:
    """Returns the greatest speed-up and the ends of its interval, or zeros."""
    best = max(solutions, key=lambda each: each.grade.eager or 0)
    ends = ([record.speedup_ci and record.speedup_ci[end] for record in best.records] for end in (0, 1))
    low, high = (scores.geometric_mean(each or None for each in end) for end in ends)
    return best.grade.eager or 0, low or 0, high or math.inf


def _speed(pairs: Pairs) -> SpeedChange | None:
    bests = {name: (_best(first), _best(second)) for name, (first, second) in pairs.items()}
    if not (bests := {name: (a, b) for name, (a, b) in bests.items() if a[0] and b[0]}):
        return None
    logs = np.log([b[0] / a[0] for a, b in bests.values()])
    draws = np.exp(np.random.default_rng(0).choice(logs, (resampling.RESAMPLES, len(logs))).mean(axis=1))
    return SpeedChange(
        len(logs),
        math.exp(logs.mean()),
        resampling.interval(draws) if len(logs) > 1 else None,
        [name for name, (a, b) in bests.items() if b[1] > a[2]],
        [name for name, (a, b) in bests.items() if b[2] < a[1]],
    )


def compare(first: Sequence[Solution], second: Sequence[Solution]) -> Comparison:
    before, after = judged_by_problem(first), judged_by_problem(second)
    pairs = {name: (before[name], after[name]) for name in before if name in after}
    solved = {name: [any(each.grade.correct for each in side) for side in pair] for name, pair in pairs.items()}
    won, lost = ([name for name in pairs if solved[name] == change] for change in ([False, True], [True, False]))
    changed = len(won) + len(lost)
    tail = sum(math.comb(changed, count) for count in range(min(len(won), len(lost)) + 1)) / 2**changed
    return Comparison(
        problems=len(pairs),
        only_in_first=[name for name in before if name not in pairs],
        only_in_second=[name for name in after if name not in pairs],
        won=won,
        lost=lost,
        sign_test_p=min(2 * tail, 1.0),
        changes=_changes(pairs),
        speed=_speed(pairs),
    )
