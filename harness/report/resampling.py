"""Gives intervals to the rates of several runs on the same problems."""

from collections.abc import Callable, Sequence

import numpy as np

from harness.scoring import scores
from harness.scoring.grades import Grade
from harness.scoring.summary import BASELINES, Problems

RESAMPLES = 4000

Test = Callable[[Grade], object]


def interval(draws: np.ndarray) -> list[float]:
    return np.percentile(draws, [2.5, 97.5]).tolist()


def _faster_than(baseline: str, p: float) -> Test:
    return lambda grade: (getattr(grade, baseline) or 0) > p


def rates(sides: Sequence[Problems]) -> dict[str, Test]:
    """Names the rates that all the runs have, each with its test of a solution."""
    tests: dict[str, Test] = {"compiled": lambda grade: grade.compiled, "pass@1": lambda grade: grade.correct}
    flat = [[grade for problem in side for grade in problem] for side in sides]
    for baseline in BASELINES:
        # A run that was not timed has no fast_p, which is not the same as one of zero.
        timed = [any(getattr(grade, baseline) for grade in side) for side in flat]
        if any(timed) and all(has or not any(g.correct for g in side) for has, side in zip(timed, flat, strict=True)):
            tests |= {f"fast_{p} {baseline}": _faster_than(baseline, p) for p in scores.FAST_P}
    return tests


def resampled(sides: Sequence[Problems], holds: Test) -> tuple[list[float], np.ndarray | None]:
    """Returns each run's rate, and a column of draws for each, unless a run has only one solution.

    It resamples the problems, the same ones for all runs, and then each run's solutions to them.
    """
    tallies = [[(len(problem), sum(bool(holds(grade)) for grade in problem)) for problem in side] for side in sides]
    # Problems with equal tallies are drawn as one kind, so that the time does not grow with their number.
    kinds, problems = np.unique(np.array(tallies).swapaxes(0, 1), axis=0, return_counts=True)
    counts, shares, total = kinds[..., 0], kinds[..., 1] / kinds[..., 0], problems.sum()
    means = (problems @ shares / total).tolist()
    if (problems @ counts).min() == 1:
        return means, None
    random = np.random.default_rng(0)
    chosen = random.multinomial(total, problems / total, size=RESAMPLES)[..., None]
    return means, (random.binomial(chosen * counts, shares) / counts).sum(axis=1) / total
