"""Gives pytest-benchmark a test for each solution and baseline on each scored run. The harness takes the times."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from harness import leaderboard
from harness.errors import UsageError
from harness.evaluation import measured
from harness.judge.problem import Problem
from harness.leaderboard.ledger import Checkout
from harness.options import BASELINES, Options, Run
from harness.problem.locate import Job, entries
from harness.scoring import results


@dataclass(frozen=True)
class Row:
    solution: Path
    run: Run
    baseline: str | None  # Timed beside the solution.

    @property
    def group(self):
        pass_ = "backward" if self.run.backward else "forward"
        return "-".join(
            filter(None, (self.solution.parent.name, self.run.case, self.run.dtype, self.run.layout, pass_))
        )


def rows_of(reference):
    on_gpu = torch.cuda.is_available()
    runs = Problem(reference.parent.name, reference, Options()).scored(on_gpu)
    for index, solution in enumerate(entries(reference)):
        baselines = () if index else BASELINES if on_gpu else ("eager",)
        yield from (Row(solution, run, baseline) for run in runs for baseline in (None, *baselines))


def valid_rows(root):
    """The solution and the run of each row that is stored for this device and is not stale."""
    checkout, device = Checkout(root), torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    valid = [r for r in results.load(root / "results") if r.device == device and not checkout.is_stale(r)]
    # A problem that lists no types runs in its own, which only the record names.
    return {
        (checkout.files(r)[0], Run(r.case, dtype, r.layout, r.pass_ == "backward"))
        for r in valid
        for dtype in (r.dtype, None)
    }


def pytest_generate_tests(metafunc):
    parameters, root = [], metafunc.config.getoption("leaderboard_root").resolve()
    skipped = valid_rows(root) if metafunc.config.getoption("only_stale") else set()
    for reference in sorted(root.glob("problems/*/reference.py")):
        try:
            rows = [row for row in rows_of(reference) if (row.solution, row.run) not in skipped]
            parameters += [pytest.param(row, id=f"{row.group}-{row.baseline or row.solution.stem}") for row in rows]
        except UsageError as error:
            parameters.append(pytest.param(error, id=reference.parent.name))
    metafunc.parametrize("row", parameters)


class Evaluations:
    """One for each solution, over the runs that were selected, read as far as the tests have asked."""

    def __init__(self, rows, config):
        self._rows, self._config = rows, config
        self._solution, self._stream, self._found = None, iter(()), {}

    def _start(self, solution):
        self.close()
        runs = [row.run for row in self._rows if row.solution == solution and (solution, row.run) not in self._found]
        job = Job(solution.parent.name, solution.with_name("reference.py"), (solution,), tuple(dict.fromkeys(runs)))
        self._solution, self._runs = solution, iter(job.runs)
        options = {name: self._config.getoption(name) for name in ("timing_seconds", "compile_timeout")}
        self._stream = measured(job, Options(**options))

    def __call__(self, row):
        """The record, and its samples."""
        if (row.solution, row.run) not in self._found and row.solution != self._solution:
            self._start(row.solution)
        while (row.solution, row.run) not in self._found:
            run = next(self._runs)
            try:
                record, _ = self._found[row.solution, run] = next(self._stream)
            except UsageError:
                self._solution = None
                raise
            if self._config.getoption("store"):
                results.store([record], self._config.getoption("leaderboard_root") / "results")
        return self._found[row.solution, row.run]

    def close(self):
        if hasattr(self._stream, "close"):
            self._stream.close()


@pytest.fixture(scope="session")
def evaluation(request):
    rows = [item.callspec.params["row"] for item in request.session.items if "evaluation" in item.fixturenames]
    with contextlib.closing(Evaluations([row for row in rows if isinstance(row, Row)], request.config)) as evaluations:
        yield evaluations
    if request.config.getoption("store"):
        leaderboard.revalidate(request.config.getoption("leaderboard_root"))
        leaderboard.write(request.config.getoption("leaderboard_root"))
