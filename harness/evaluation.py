"""Supervises the judge of a problem. This process imports neither torch nor the problem."""

import contextlib
import secrets
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.locate import Job, locate
from harness.options import Options
from harness.process.worker import Ended, Server, Worker
from harness.record import Record


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    doing: str


def _judge(job: Job, options: Options, done: int) -> Iterator[dict[str, Any]]:
    environment = {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
    with contextlib.closing(Worker(Server.connection(), "judge", environment)) as judge:
        judge.send((job, options, done))
        while "end" not in (message := judge.receive(None)):
            yield message


def stream(job: Job, options: Options) -> Iterator[Record | Progress | UsageError]:
    """Yields each record as it is ready. An error ends only the solution or the problem that it concerns."""
    if options.seed is None:
        options = replace(options, seed=secrets.randbits(31))
    done, total, run, errors, again = 0, 0, job.name, set(), True
    while again:
        again = False
        try:
            for message in _judge(job, options, done):
                total, done, run = message.get("total", total), message.get("index", done), message.get("run", run)
                if "record" in message:
                    yield Record.from_dict(message["record"])
                elif "step" in message:
                    yield Progress(done, total, f"{run}: {message['step']}")
                elif "error" in message and message["error"] not in errors:
                    errors.add(message["error"])
                    yield UsageError(message["error"])
                elif "retry_without_stress" in message:
                    options, again = replace(options, stress=False), True
                    break
        except Ended as ended:
            if ended.code == -signal.SIGALRM:
                yield UsageError(f"the reference {job.reference} is broken: it did not finish within the time limit")
            else:
                last = ended.output.strip().splitlines()[-1:] if ended.code == 1 else []
                cause = last[0][:300] if last else ended.limit or f"status {ended.code}"
                yield UsageError(f"the process that ran the reference {job.reference} ended early ({cause})")


def evaluate(problem: str | Path, solution: str | Path | Sequence[str | Path] = (), **options: Any) -> list[Record]:
    """What `python -m harness.eval` does, for paths. `options` are the fields of `harness.options.Options`."""
    job = locate(problem, [solution] if isinstance(solution, str | Path) else list(solution))
    records = []
    for item in stream(job, Options(**options)):
        if isinstance(item, UsageError):
            raise item
        if isinstance(item, Record):
            records.append(item)
    return records
