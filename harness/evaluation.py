"""Supervises the judge of a problem. This process imports neither torch nor the problem."""

import contextlib
import os
import secrets
import signal
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from harness.errors import MachineFault, UsageError
from harness.judge.messages import End, Error, Judged, JudgeRequest, Progress, Request, RetryWithoutStress
from harness.options import Options
from harness.problem.locate import Job, locate
from harness.problem.source import write_source
from harness.process.channel import Ended
from harness.process.scratch import scratch_folder
from harness.process.worker import Server, Worker
from harness.record import Record, Samples

Source = str | Path


def messages(entry: str, request: Request, kind: Any) -> Iterator[Any]:
    """Starts a worker on `request`, and yields its messages, which are of this `kind`. Raises Ended if it dies."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if request.options.device == "cpu" else {}
    with contextlib.closing(Worker(Server.connection(), entry, {**request.job.environment, **hidden})) as worker:
        worker.send(request)
        while not isinstance(message := worker.receive(kind | End), End):
            yield message


def reference_ended(ended: Ended, job: Job) -> UsageError:
    if ended.code == -signal.SIGALRM:
        return UsageError(f"the reference {job.reference} is broken: it did not finish within the time limit")
    last = ended.output.strip().splitlines()[-1:] if ended.code == 1 else []
    cause = last[0][:300] if last else ended.limit or f"status {ended.code}"
    return UsageError(f"the process that ran the reference {job.reference} ended early ({cause})")


def seeded(options: Options) -> Options:
    return replace(options, seed=secrets.randbits(31)) if options.seed is None else options


def stream(job: Job, options: Options) -> Iterator[Judged | Progress | UsageError]:
    """Yields each record as it is ready. An error ends only the solution or the problem that it concerns."""
    request = JudgeRequest(job, seeded(options), done=0)
    pending = [request]
    while pending:
        try:
            for message in messages("judge", pending.pop(), Judged | Progress | Error | RetryWithoutStress):
                if isinstance(message, RetryWithoutStress):
                    pending.append(JudgeRequest(job, replace(request.options, stress=False), message.done))
                    break
                if isinstance(message, Error):
                    message = (MachineFault if message.by_machine else UsageError)(message.message)
                yield message
        except Ended as ended:
            yield reference_ended(ended, job)


def measured(job: Job, options: Options) -> Iterator[tuple[Record, Samples | None]]:
    """Yields each record with its samples, and raises the first error."""
    for item in stream(job, options):
        if isinstance(item, UsageError):
            raise item
        if isinstance(item, Judged):
            yield item.record, item.samples


def _as_path(given: Source, place: Path) -> Path:
    """Returns the path that was given, or writes source text to `place` and returns that."""
    if not isinstance(given, str) or ("\n" not in given and (given.endswith(".py") or os.path.exists(given))):
        return Path(given)
    write_source(place, given)
    return place


def evaluate(problem: Source, solution: Source | Sequence[Source] = (), **options: Any) -> list[Record]:
    """Does what `python -m harness.eval` does. `options` are the fields of `harness.options.Options`.

    The problem and each solution may be a path or source text. With no solution, those in the problem's folder are
    judged. Whatever is wrong with a solution's text gives a record; a bad path or problem raises UsageError, and so
    does a full disk or a broken compiler.
    """
    if unknown := options.keys() - {each.name for each in fields(Options)}:
        known = ", ".join(each.name for each in fields(Options))
        raise UsageError(f"unknown option {min(unknown)!r}: choose from {known}")
    given = [solution] if isinstance(solution, str | os.PathLike) else list(solution)
    names = ["solution.py"] if len(given) == 1 else [f"solution_{index}.py" for index in range(len(given))]
    with scratch_folder() as folder:
        if isinstance(problem, str) and "\n" in problem:
            problem = _as_path(problem, Path(folder, "problem", "reference.py"))
        paths = [_as_path(each, Path(folder, "problem", name)) for each, name in zip(given, names, strict=True)]
        return [record for record, _ in measured(locate(problem, paths), Options(**options))]
