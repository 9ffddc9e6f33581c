"""Compares two runs on the problems that both have a verdict for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.report.runs import Solution
from harness.scoring import scores
from harness.scoring.grades import Grade
from harness.scoring.summary import BASELINES

RESAMPLES = 4000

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


def _interval(draws: np.ndarray) -> list[float]:
    return np.percentile(draws, [2.5, 97.5]).tolist()


def _change(pairs: Pairs, holds: Callable[[Grade], bool]) -> Change:
    """Resamples the problems, the same ones for both runs, and then each run's solutions to them."""
    counts = np.array([[len(side) for side in pair] for pair in pairs.values()])
    shares = np.array([[sum(holds(each.grade) for each in side) for side in pair] for pair in pairs.values()]) / counts
    random = np.random.default_rng(0)
    chosen = random.integers(len(pairs), size=(RESAMPLES, len(pairs)))
    draws = (random.binomial(counts[chosen], shares[chosen]) / counts[chosen]).mean(axis=1)
    first, second = shares.mean(axis=0).tolist()
    interval = _interval(draws[:, 1] - draws[:, 0]) if counts.sum(axis=0).min() > 1 else None
    return Change(first, second, second - first, interval)


def _faster_than(baseline: str, p: float) -> Callable[[Grade], bool]:
    return lambda grade: (getattr(grade, baseline) or 0) > p


def _changes(pairs: Pairs) -> dict[str, Change]:
    tests: dict[str, Callable[[Grade], bool]] = {"compiled": lambda g: g.compiled, "pass@1": lambda g: g.correct}
    for baseline in BASELINES:
        # A run that was not timed has no fast_p, which is not the same as one of zero.
        sides = [[each.grade for pair in pairs.values() for each in pair[side]] for side in (0, 1)]
        timed = [any(getattr(grade, baseline) for grade in side) for side in sides]
        if any(timed) and all(has or not any(g.correct for g in side) for has, side in zip(timed, sides, strict=True)):
            tests |= {f"fast_{p} {baseline}": _faster_than(baseline, p) for p in scores.FAST_P}
    return {name: _change(pairs, holds) for name, holds in tests.items()} if pairs else {}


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
    draws = np.exp(np.random.default_rng(0).choice(logs, (RESAMPLES, len(logs))).mean(axis=1))
    return SpeedChange(
        len(logs),
        math.exp(logs.mean()),
        _interval(draws) if len(logs) > 1 else None,
        [name for name, (a, b) in bests.items() if b[1] > a[2]],
        [name for name, (a, b) in bests.items() if b[2] < a[1]],
    )


def _judged(solutions: Sequence[Solution]) -> dict[str, list[Solution]]:
    problems: dict[str, list[Solution]] = {}
    for solution in solutions:
        if solution.grade.status != "not_judged":
            problems.setdefault(solution.problem, []).append(solution)
    return problems


def compare(first: Sequence[Solution], second: Sequence[Solution]) -> Comparison:
    before, after = _judged(first), _judged(second)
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
