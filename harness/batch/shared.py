"""Keeps what the solutions of a problem share, and gives the verdicts that need no judge."""

import datetime
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field, replace

from harness.batch.tasks import Task
from harness.batch.work import Capability, Outcome
from harness.errors import Failure
from harness.problem.source import source_hash
from harness.problem.submission import require_code
from harness.record import KernelBenchVerdict, Record, Times

KEPT_PROBLEMS = 4096
MOST_ERRORS = 3  # One failure could be a solution's doing.
BROKEN_SECONDS = 60  # Then it is tried again, since what it lacked may have come.
# The fields that a judge fills in before it has read the solution.
ROW = (
    *("problem", "solution", "case", "dtype", "layout", "pass_", "device", "gpu", "level", "mode"),
    *("frozen_weights", "only_case", "seed", "reference_hash", "timing_method", "versions"),
)


@dataclass
class Shared:
    """Holds what the verdicts on one problem have shown."""

    baselines: dict[str, Times] = field(default_factory=dict)
    memory_shares: dict[Capability, float] = field(default_factory=dict)  # Of its last correct solution.
    started: int = 0  # How many of its solutions have come to be built.
    rows: list[Record] = field(default_factory=list)  # One for each run, with no verdict.
    _errors: int = 0
    _last_error: Outcome | None = None
    _broken_until: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def broken(self) -> Outcome | None:
        """Returns the error of a problem that fails often and never works."""
        is_broken = self._errors >= MOST_ERRORS and not self.rows and time.monotonic() < self._broken_until
        return self._last_error if is_broken else None

    def learn(self, outcome: Outcome) -> Outcome:
        with self._lock:
            if outcome.broken:
                self._errors, self._last_error = self._errors + 1, outcome
                self._broken_until = time.monotonic() + BROKEN_SECONDS
            self.rows = self.rows or [Record(**{name: getattr(each, name) for name in ROW}) for each in outcome.records]
            self.baselines = outcome.baselines | self.baselines
        return outcome


class Problems:
    """Keeps the problems that were used last. One is known by its text, so an edited file starts afresh."""

    def __init__(self) -> None:
        self._kept, self._lock = OrderedDict[tuple[str, str], Shared](), threading.Lock()

    def of(self, task: Task) -> Shared:
        key = task.problem, source_hash(task.reference)
        with self._lock:
            self._kept[key] = shared = self._kept.pop(key, None) or Shared()
            if len(self._kept) > KEPT_PROBLEMS:
                self._kept.popitem(last=False)
        return shared


class Order:
    """Joins a task to what is known of it before it runs."""

    def __init__(self, task: Task, shared: Shared, kernelbench: bool) -> None:
        self.task, self.shared, self._kernelbench = task, shared, kernelbench
        self._refusal: Failure | None = None
        try:
            require_code(task.solution)
        except Failure as failure:
            self._refusal = Failure(failure.status, failure.reason, failure.message)  # Its traceback holds the text.

    @property
    def has_code(self) -> bool:
        return self._refusal is None

    def foregone(self) -> Outcome | None:
        """Returns the outcome, if it is known: the problem is broken, or it works and the reply has no code."""
        if not (self._refusal and self.shared.rows):
            return self.shared.broken()
        verdict = {name: getattr(self._refusal, name) for name in ("status", "reason", "message")}
        verdict["source_hash"] = source_hash(self.task.solution)
        verdict["date"] = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        theirs = {"forward": KernelBenchVerdict(compiled=False, correct=False)} if self._kernelbench else {}
        return Outcome([replace(row, **verdict, kernelbench=theirs.get(row.pass_)) for row in self.shared.rows])
