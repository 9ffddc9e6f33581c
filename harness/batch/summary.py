"""Sums a batch up. Each problem weighs the same, however many solutions it has."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from harness.batch.tasks import Task
from harness.record import Record
from harness.scoring import scores

BASELINES = ("eager", "tuned")


@dataclass(frozen=True, slots=True)
class _Grade:
    correct: bool
    eager: float | None
    tuned: float | None


class Summary:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self._flagged = 0
        self._problems: dict[object, list[_Grade]] = {}

    def add(self, task: Task, records: list[Record]) -> None:
        """Counts a solution. It is correct if all its runs are, and its speed-up is their geometric mean."""
        statuses = [record.status for record in records if record.status != "correct"]
        status = min(statuses, key=lambda each: each == "not_judged", default="correct")
        self.statuses[status] += 1
        self._flagged += any("under_floor" in record.flags for record in records)
        if status != "not_judged":
            eager = scores.geometric_mean(record.speedup for record in records)
            tuned = scores.geometric_mean(record.speedup_tuned for record in records)
            self._problems.setdefault(task.reference, []).append(_Grade(status == "correct", eager, tuned))

    def figures(self) -> dict[str, Any]:
        problems = list(self._problems.values())
        figures: dict[str, Any] = {"statuses": dict(self.statuses), "problems": len(problems), "pass_at": {}}
        least = min(map(len, problems), default=0)
        for k in sorted(k for k in {1, 2, 5, 10, 20, 50, 100, least} if 0 < k <= least):
            chances = (scores.pass_at(k, len(grades), sum(grade.correct for grade in grades)) for grades in problems)
            figures["pass_at"][k] = statistics.fmean(chances)
        for baseline in BASELINES:
            speedups = [[getattr(grade, baseline) for grade in grades] for grades in problems]
            timed = [speedup for each in speedups for speedup in each if speedup]
            figures[baseline] = None
            if timed:
                fast = {p: statistics.fmean(scores.fast_p(each, p) for each in speedups) for p in scores.FAST_P}
                figures[baseline] = {
                    "fast_p": fast,
                    "geometric_mean": scores.geometric_mean(timed),
                    "timed": len(timed),
                }
        return figures | {"under_floor": self._flagged}

    def text(self) -> str:
        figures = self.figures()
        counts = ", ".join(f"{count} {status}" for status, count in self.statuses.most_common())
        lines = [f"{self.statuses.total()} solution(s) graded" + f": {counts}" * bool(counts)]
        if figures["pass_at"]:
            chances = "  ".join(f"pass@{k} {chance:.1%}" for k, chance in figures["pass_at"].items())
            lines.append(f"Over {figures['problems']} problem(s): {chances}")
        for baseline in BASELINES:
            if found := figures[baseline]:
                fast = "  ".join(f"fast_{p} {share:.1%}" for p, share in found["fast_p"].items())
                mean = f"geometric mean {found['geometric_mean']:.2f}x of the {found['timed']} correct and timed"
                lines.append(f"Against {baseline} PyTorch: {fast}  {mean}")
        if not any(figures[baseline] for baseline in BASELINES):
            lines.append("No solution has a speed-up, so there is no fast_p or geometric mean.")
        if self._flagged:
            lines.append(
                f"{self._flagged} solution(s) took under half the time of their bytes: see the flag under_floor."
            )
        return "\n".join(lines)
