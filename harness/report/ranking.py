"""Ranks any number of runs or groups on the problems that all of them have a verdict for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from harness.report import resampling
from harness.report.runs import Solution, judged_by_problem
from harness.scoring.grades import NO_SOLUTION
from harness.scoring.summary import BASELINES, Problems, Speed

DECIDING = ("fast_1 eager", "fast_1 tuned")  # The first that all entrants have decides, and then pass@1.
SHOWN = ("compiled", "pass@1", *DECIDING)
ONLY_PYTORCH = "only PyTorch"


@dataclass(frozen=True)
class Rate:
    share: float
    interval: list[float] | None

    @classmethod
    def of(cls, problems: Problems, holds: resampling.Test) -> "Rate":
        (share,), draws = resampling.resampled([problems], holds)
        return cls(share, None if draws is None else resampling.interval(draws[:, 0]))


@dataclass(frozen=True)
class Entry:
    rank: int
    name: str
    solutions: int
    rates: dict[str, Rate]
    means: dict[str, float]  # The geometric mean of its speed-ups, by baseline.


@dataclass(frozen=True)
class Ranking:
    problems: int
    left_out: int  # The problems that only some entrants have a verdict for.
    ranked_by: list[str]
    devices: list[str]
    entries: list[Entry]


def _entry(name: str, problems: Problems, tests: Mapping[str, resampling.Test]) -> Entry:
    grades = [grade for problem in problems for grade in problem]
    rates = {title: Rate.of(problems, tests[title]) for title in SHOWN if title in tests}
    is_measured = any(grade.custom_share is not None for grade in grades)
    if is_measured or not any(grade.only_pytorch is None for grade in grades):
        rates[ONLY_PYTORCH] = Rate.of(problems, lambda grade: grade.only_pytorch)
    means = {baseline: speed.geometric_mean for baseline in BASELINES if (speed := Speed.of(problems, baseline))}
    return Entry(0, name, sum(grade.reason != NO_SOLUTION for grade in grades), rates, means)


def rank(entrants: Mapping[str, Sequence[Solution]]) -> Ranking:
    """Entrants with equal figures share a rank."""
    judged = {name: judged_by_problem(solutions) for name, solutions in entrants.items()}
    every = {problem for problems in judged.values() for problem in problems}
    if not (common := sorted(every.intersection(*judged.values()))):
        return Ranking(0, len(every), [], [], [])
    sides = {name: [[each.grade for each in problems[p]] for p in common] for name, problems in judged.items()}
    tests = resampling.rates(list(sides.values()))
    ranked_by = [*[title for title in DECIDING if title in tests][:1], "pass@1"]

    def figures(entry: Entry) -> list[float]:
        return [round(entry.rates[title].share, 12) for title in ranked_by]  # The order of a sum must not decide.

    entries: list[Entry] = []
    for entry in sorted((_entry(name, side, tests) for name, side in sides.items()), key=figures, reverse=True):
        is_tied = entries and figures(entries[-1]) == figures(entry)
        entries.append(replace(entry, rank=entries[-1].rank if is_tied else len(entries) + 1))
    devices = {each.records[0].device for problems in judged.values() for p in common for each in problems[p]}
    return Ranking(len(common), len(every) - len(common), ranked_by, sorted(devices - {""}), entries)
