"""Sums up many grades. Each problem weighs the same, however many solutions it has."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from harness.scoring import scores
from harness.scoring.grades import NO_SOLUTION, Grade

BASELINES = ("eager", "tuned")
USUAL_K = (1, 2, 5, 10, 20, 50, 100)

Problems = Sequence[Sequence[Grade]]


def by_problem(grades: Iterable[Grade]) -> list[list[Grade]]:
    problems: dict[object, list[Grade]] = {}
    for grade in grades:
        problems.setdefault(grade.problem, []).append(grade)
    return list(problems.values())


def share(problems: Problems, holds: Callable[[Grade], object]) -> float | None:
    """Returns the share of a problem's solutions for which something holds, averaged over the problems."""
    shares = [statistics.fmean(bool(holds(grade)) for grade in grades) for grades in problems]
    return statistics.fmean(shares) if shares else None


def _pass_at(problems: Problems, passes: Callable[[Grade], object]) -> dict[int, float]:
    """Goes up to the fewest solutions that a problem has. One that has none fails at every k."""
    attempted = [grades for grades in problems if grades[0].reason != NO_SOLUTION]
    least = min(map(len, attempted), default=min(len(problems), 1))
    counts = [(len(grades), sum(bool(passes(grade)) for grade in grades)) for grades in attempted]
    return {
        k: sum(scores.pass_at(k, *count) for count in counts) / len(problems)
        for k in sorted({*USUAL_K, least})
        if 0 < k <= least
    }


@dataclass(frozen=True)
class Speed:
    fast_p: dict[int, float]
    geometric_mean: float
    timed: int

    @classmethod
    def of(cls, problems: Problems, baseline: str) -> "Speed | None":
        speedups = [[getattr(grade, baseline) for grade in grades] for grades in problems]
        if not (timed := [speedup for each in speedups for speedup in each if speedup]):
            return None
        fast = {p: statistics.fmean(scores.fast_p(each, p) for each in speedups) for p in scores.FAST_P}
        return cls(fast, statistics.geometric_mean(timed), len(timed))


@dataclass(frozen=True)
class ByKernelBench:
    """Holds the figures that KernelBench's own rule gives."""

    problems: int
    compile_rate: float | None
    pass_at: dict[int, float]
    only_it_accepts: int
    only_it_rejects: int

    @classmethod
    def of(cls, grades: Iterable[Grade]) -> "ByKernelBench | None":
        if not (known := [grade for grade in grades if grade.kernelbench]):
            return None

        def accepts(grade: Grade) -> bool:
            return bool(grade.kernelbench and grade.kernelbench.correct)

        problems = by_problem(known)
        pairs = Counter((accepts(grade), grade.correct) for grade in known if grade.status != "not_judged")
        compiled = share(problems, lambda grade: grade.kernelbench and grade.kernelbench.compiled)
        return cls(len(problems), compiled, _pass_at(problems, accepts), pairs[True, False], pairs[False, True])


@dataclass(frozen=True)
class Summary:
    """docs/grading.md describes each figure. A solution that was not judged counts neither way."""

    statuses: dict[str, int]
    reasons: dict[str, int]
    problems: int
    without_solution: int
    compile_rate: float | None
    pass_at: dict[int, float]
    eager: Speed | None
    tuned: Speed | None
    under_floor: int
    kernelbench: ByKernelBench | None

    @classmethod
    def of(cls, grades: Sequence[Grade]) -> "Summary":
        solutions = [grade for grade in grades if grade.reason != NO_SOLUTION]
        problems = by_problem(grade for grade in grades if grade.status != "not_judged")
        return cls(
            statuses=dict(Counter(grade.status for grade in solutions).most_common()),
            reasons=dict(Counter(grade.reason for grade in solutions if not grade.correct).most_common()),
            problems=len(problems),
            without_solution=len(grades) - len(solutions),
            compile_rate=share(problems, lambda grade: grade.compiled),
            pass_at=_pass_at(problems, lambda grade: grade.correct),
            eager=Speed.of(problems, "eager"),
            tuned=Speed.of(problems, "tuned"),
            under_floor=sum(grade.under_floor for grade in grades),
            kernelbench=ByKernelBench.of(grades),
        )

    @property
    def solutions(self) -> int:
        return sum(self.statuses.values())

    def text(self) -> str:
        def rates(figures: Summary | ByKernelBench) -> str:
            chances = "  ".join(f"pass@{k} {chance:.1%}" for k, chance in figures.pass_at.items())
            return f"{figures.problems} problem(s): compiled {figures.compile_rate:.1%}  {chances}"

        counts = ", ".join(f"{count} {status}" for status, count in self.statuses.items())
        lines = [f"{self.solutions} solution(s) graded" + f": {counts}" * bool(counts)]
        if self.without_solution:
            lines.append(f"{self.without_solution} problem(s) have no solution, and count as failed.")
        if self.problems:
            lines.append(f"Over {rates(self)}")
        if theirs := self.kernelbench:
            lines.append(f"By KernelBench's own rule, over {rates(theirs)}")
            lines.append(
                f"That rule accepts {theirs.only_it_accepts} solution(s) that fail here, "
                f"and rejects {theirs.only_it_rejects} that pass."
            )
        for baseline in BASELINES:
            if speed := getattr(self, baseline):
                fast = "  ".join(f"fast_{p} {value:.1%}" for p, value in speed.fast_p.items())
                mean = f"geometric mean {speed.geometric_mean:.2f}x of the {speed.timed} correct and timed"
                lines.append(f"Against {baseline} PyTorch: {fast}  {mean}")
        if not (self.eager or self.tuned):
            lines.append("No solution has a speed-up, so there is no fast_p or geometric mean.")
        if self.under_floor:
            lines.append(
                f"{self.under_floor} solution(s) took under half the time of their bytes: see the flag under_floor."
            )
        return "\n".join(lines)
