"""Grades one task, and keeps what the tasks of a problem share."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.batch.tasks import Task
from harness.errors import MachineFault, UsageError
from harness.evaluation import measured
from harness.options import Options
from harness.problem.locate import Job
from harness.record import Record, Times

MOST_ERRORS = 3
KEPT_PROBLEMS = 256  # Tasks come sorted by problem, so older baselines are not wanted again.


@dataclass
class Outcome:
    """Holds a task's records, or an error that is not the solution's fault and that a later run tries again."""

    records: list[Record] = field(default_factory=list)
    baselines: dict[str, Times] = field(default_factory=dict)
    error: str | None = None
    broken: bool = False  # Whether the error names the problem, and not the solution.


def job_of(task: Task, environment: Mapping[str, str]) -> Job:
    return Job(task.problem, task.reference, (task.solution,), environment=environment, tracks_inputs=True)


def judge(job: Job, name: str, options: Options) -> Outcome:
    outcome = Outcome()
    try:
        for record, samples in measured(job, options):
            if record.reason == "no_toolchain":
                return Outcome(error=record.message)
            outcome.records.append(replace(record, solution=name))
            if samples and samples.baselines:
                outcome.baselines[record.run] = samples.baselines
    except UsageError as error:
        return Outcome(error=str(error), broken=not isinstance(error, MachineFault))
    return outcome


class Shared:
    """Keeps the baselines' times of each problem, or the error that the problem gives."""

    def __init__(self) -> None:
        self._baselines: dict[Path, dict[str, Times]] = {}
        self._errors: dict[Path, list[Outcome]] = {}
        self._working: set[Path] = set()
        self._lock = threading.Lock()

    def baselines(self, task: Task) -> dict[str, Times]:
        return self._baselines.get(task.reference, {})

    def broken(self, task: Task) -> Outcome | None:
        """Returns the error of a problem that fails often and never works. One failure could be a solution's doing."""
        errors = self._errors.get(task.reference, [])
        return errors[0] if len(errors) >= MOST_ERRORS and task.reference not in self._working else None

    def learn(self, task: Task, outcome: Outcome) -> Outcome:
        with self._lock:
            if outcome.broken:
                self._errors.setdefault(task.reference, []).append(outcome)
            elif outcome.records:
                self._working.add(task.reference)
            self._baselines[task.reference] = outcome.baselines | self.baselines(task)
            if len(self._baselines) > KEPT_PROBLEMS:
                del self._baselines[next(iter(self._baselines))]
        return outcome
