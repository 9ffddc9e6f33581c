from pathlib import Path

import pytest

from harness.batch.summary import Summary
from harness.batch.tasks import Task
from harness.record import Record


def test_each_problem_weighs_the_same_and_what_was_not_judged_counts_neither_way():
    summary = Summary()
    grades = {"a": [8.0, 0.5, "incorrect", "timeout"], "b": [2.0, "build_error", "not_judged"]}
    for problem, results in grades.items():
        for result in results:
            fields = {"status": result} if isinstance(result, str) else {"speedup": result}
            summary.add(Task(problem, Path(problem), "s", Path()), [Record(*"pscdlpd", **fields)])
    figures = summary.figures()
    assert figures["pass_at"] == pytest.approx({1: 0.5, 2: (5 / 6 + 1) / 2})
    assert figures["eager"]["fast_p"] == {1: 0.375, 2: 0.125, 4: 0.125}
    assert figures["eager"]["geometric_mean"] == pytest.approx(2) and figures["tuned"] is None
    assert "pass@2 91.7%" in summary.text()
