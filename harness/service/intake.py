"""Turns JSON lines into jobs for the scheduler, and sees that none is graded twice."""

import contextlib
import shutil
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.batch import lines, resume
from harness.batch.future import Future
from harness.batch.log import keyed
from harness.batch.scheduler import Scheduler
from harness.batch.tasks import Task
from harness.batch.work import Outcome
from harness.build.cache import digest
from harness.errors import MachineFault, UsageError, one_line
from harness.options import Options
from harness.process.scratch import scratch_folder
from harness.record import Record
from harness.service.errors import BrokenProblem, Closed, QueueFull
from harness.service.journal import Journal

KEPT_FAULTS = 1024  # They are not stored, but whoever polls must hear of them.

Pending = Future[list[Record]]


class Intake:
    """A job's key is a digest of its line, its reference and the options. Its files stay on disk until it ends."""

    def __init__(
        self, options: Options, jobs: int | None, ray: str | None, out: Path | None, most_jobs: int | None = None
    ) -> None:
        options = replace(options, sandbox=options.sandbox is not False)
        with contextlib.ExitStack() as stack:
            self._scratch = stack.enter_context(scratch_folder())
            self._journal = stack.enter_context(contextlib.closing(Journal(out))) if out else None
            self.scheduler = stack.enter_context(contextlib.closing(Scheduler(options, jobs, ray, self._scratch)))
            self._resources = stack.pop_all()
        self.on_end: Callable[[list[Record] | UsageError, float], None] = lambda result, seconds: None
        self._most_jobs, self._is_closed, self._lock = most_jobs, False, threading.Lock()
        self._open: dict[str, Pending] = {}
        self._faults = OrderedDict[str, Pending]()

    def submit(self, line: str, problems: dict[str, Path]) -> tuple[str, Pending]:
        """Returns the key and the job, which is an earlier one if that is under way or its verdict is stored."""
        self._require_open()
        try:
            with contextlib.ExitStack() as files:
                folder = Path(tempfile.mkdtemp(dir=self._scratch))
                files.callback(shutil.rmtree, folder, ignore_errors=True)
                entry, task = _read(line, problems, folder)
                key = digest(resume.keys_of([task], self.scheduler.options, self.scheduler.on_gpu)[task], entry)
                with self._lock:
                    if known := self._standing(key):
                        return key, known
                    job = self._admit(key)
                self._start(key, job, task, files)
                return key, job
        except OSError as error:
            self._require_open()  # Closing takes the folder away.
            raise MachineFault(f"the job's files cannot be written or read ({one_line(error)})") from None

    def find(self, key: str) -> Pending | None:
        with self._lock:
            return self._standing(key) or self._open.get(key) or self._faults.get(key)

    def _require_open(self) -> None:
        if self._is_closed:
            raise Closed("the grader is closed")

    def _standing(self, key: str) -> Pending | None:
        self._require_open()
        if (job := self._open.get(key)) and not job.done():
            return job
        if not (self._journal and (records := self._journal.find(key))):
            return None
        (job := Pending()).settle(records)
        return job

    def _admit(self, key: str) -> Pending:
        if self._most_jobs is not None and len(self._open) >= self._most_jobs:
            raise QueueFull(f"{self._most_jobs:,} job(s) have no verdict yet, which is the limit (--queue)")
        self._faults.pop(key, None)
        self._open[key] = job = Pending()
        job.add_done_callback(lambda _: self._retire(key, job))
        return job

    def _retire(self, key: str, job: Pending) -> None:
        with self._lock:
            if self._open.get(key) is not job:  # It has been submitted again since it ended.
                return
            del self._open[key]
            if not job.cancelled() and job.exception():
                self._faults[key] = job
                if len(self._faults) > KEPT_FAULTS:
                    self._faults.popitem(last=False)

    def _start(self, key: str, job: Pending, task: Task, files: contextlib.ExitStack) -> None:
        began = time.monotonic()
        try:
            graded = self.scheduler.submit(task)
        except BaseException:
            job.cancel()
            self._require_open()
            raise
        kept = files.pop_all()

        def finish(_: object) -> None:
            with kept:
                if graded.cancelled():
                    job.cancel()
                    return
                result = self._stored(key, task, graded.result())
            self.on_end(result, time.monotonic() - began)
            job.settle(result)

        job.on_cancel(graded.cancel)
        graded.add_done_callback(finish)

    def _stored(self, key: str, task: Task, outcome: Outcome) -> list[Record] | UsageError:
        if outcome.error:
            return (BrokenProblem if outcome.broken else MachineFault)(f"{task.problem}: {outcome.error}")
        try:
            records = keyed(key, task.labelled(outcome.records))
            if self._journal:
                self._journal.add(key, records)
        except Exception as error:  # Whatever it is, the job must not be left without an end.
            return MachineFault(str(error) if isinstance(error, UsageError) else one_line(error))
        return records

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._resources.close()


def _read(line: str, problems: dict[str, Path], folder: Path) -> tuple[dict[str, Any], Task]:
    try:
        entry = lines.entry_of(line)
        if entry.get("id") is None:
            entry["id"] = digest(entry)
        return entry, lines.task_of(entry, 0, problems, folder)[0]
    except ValueError as error:
        raise UsageError(f"the job is refused: {error}") from None
