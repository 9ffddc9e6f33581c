"""Supervises the judge of a problem. This process imports neither torch nor the problem."""

import contextlib
import os
import re
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.build.cache import cache_root
from harness.errors import MachineFault, UsageError
from harness.judge.messages import End, Error, Judged, JudgeRequest, Progress, Request, RetryWithoutStress, VisibleGpu
from harness.options import NCU_IS_UNCONFINED, Options
from harness.problem import submission
from harness.problem.locate import ROOT, Job
from harness.problem.source import write_source
from harness.process import cancellation, landlock, shared_memory, variables
from harness.process.channel import Ended
from harness.process.scratch import scratch_folder
from harness.process.start import Start
from harness.process.worker import Server, Worker
from harness.record import Record, Samples

Source = str | Path
Solution = Source | Mapping[str, str]


class JudgeLost(UsageError):
    """The judge's process ended early. Its reference may have ended it, or something outside."""


class KeeperLost(JudgeLost, MachineFault):
    """The process above the judge has gone, or never came, which says nothing of the reference."""


def _uses_shared_memory(job: Job) -> bool:
    """Says whether the job has files in /dev/shm, which a private one would hide."""
    places = [job.reference, *job.solutions, job.scratch or ROOT, cache_root()]
    places += map(Path, (tempfile.gettempdir(), sys.prefix, "."))
    return any(place.resolve().is_relative_to(shared_memory.FOLDER.resolve()) for place in places)


def messages(entry: str, request: Request, kind: Any) -> Iterator[Any]:
    """Starts a worker on `request`, and yields its messages, which are of this `kind`. Raises Ended if it dies."""
    job, hidden = request.job, {"CUDA_VISIBLE_DEVICES": ""} if request.options.device == "cpu" else {}
    environment = {**os.environ, **job.environment, **hidden}
    if confined := job.confined(request.options):
        request = replace(request, job=replace(job, landlock=landlock.require()))
    if job.reference in confined and os.path.exists("/proc/driver/nvidia") and not os.path.exists("/dev/nvidia-uvm"):
        visible_gpus()  # The driver makes its devices on first use, which a confined judge would not be allowed to do.
    start = Start(
        entry,
        variables.needed(environment) if job.reference in confined else environment,
        own_shared_memory=bool(confined) and not _uses_shared_memory(job),
    )
    (cancelled := cancellation.current()).check()
    with contextlib.closing(Worker(Server.connection(), start)) as worker, cancelled.by(worker.dismiss):
        worker.send(request)
        while not isinstance(message := worker.receive(kind | End), End):
            yield message


def visible_gpus(environment: Mapping[str, str] | None = None) -> list[VisibleGpu]:
    try:
        start = Start("survey", {**os.environ, **(environment or {})})
        with contextlib.closing(Worker(Server.connection(), start)) as survey:
            return survey.receive(list[VisibleGpu])
    except Ended as ended:
        raise UsageError(f"PyTorch could not list the GPUs: {ended.output.strip()[-300:]}") from None


def reference_ended(ended: Ended, job: Job) -> UsageError:
    if ended.code == -signal.SIGALRM:
        return UsageError(f"the reference {job.reference} is broken: it did not finish within the time limit")
    if ended.code is None and not ended.limit:
        return KeeperLost(f"the process that was to run the reference {job.reference} was killed or could not start")
    last = ended.output.strip().splitlines()[-1:] if ended.code == 1 else []
    cause = last[0][:300] if last else ended.limit or f"status {ended.code}"
    return JudgeLost(f"the process that ran the reference {job.reference} ended early ({cause})")


def seeded(options: Options) -> Options:
    return replace(options, seed=secrets.randbits(31)) if options.seed is None else options


def stream(job: Job, options: Options) -> Iterator[Judged | Progress | UsageError]:
    """Yields each record as it is ready. An error ends only the solution or the problem that it concerns."""
    if (confined := job.confined(options)) and options.ncu:
        raise UsageError(NCU_IS_UNCONFINED)
    if confined and not job.scratch:
        with scratch_folder() as scratch:
            yield from stream(replace(job, scratch=scratch), options)
        return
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


def judged(job: Job, options: Options) -> Iterator[Judged]:
    """Yields what the judge says of each run, and raises the first error."""
    for item in stream(job, options):
        if isinstance(item, UsageError):
            raise item
        if isinstance(item, Judged):
            yield item


def measured(job: Job, options: Options) -> Iterator[tuple[Record, Samples | None]]:
    """Yields each record with its samples, and raises the first error."""
    for item in judged(job, options):
        yield item.record, item.samples


def is_path(given: object) -> bool:
    """A string is a path if it names something that exists, or a `.py` file that might have, as no sentence does."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    if "\n" in given:
        return False
    is_plain = re.fullmatch(r"[\w./~+-]+", given, re.ASCII)
    is_in_a_folder = os.path.isdir(os.path.dirname(given))
    return os.path.exists(given) or (given.endswith(".py") and bool(is_plain or is_in_a_folder))


def _submitted(given: Solution, place: Path) -> Path | submission.Submission:
    if isinstance(given, Mapping):
        return submission.of_files(given, place.with_suffix(""))
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"a solution must be a path, text, or a mapping of file names to text, but is {given!r:.100}")
    return Path(given) if is_path(given) else submission.of_text(str(given), place)


def evaluate(problem: Source, solution: Solution | Sequence[Solution] = (), **options: Any) -> list[Record]:
    """Does what `python -m harness.eval` does. `options` are the fields of `harness.options.Options`.

    The problem is a path or source text. So is each solution, which may also be a model's raw reply, a folder, or a
    mapping of file names to text. With no solution, those in the problem's folder are judged. Whatever is wrong with
    a solution's text gives a record; a bad path or problem raises UsageError, and so does a fault of the machine.
    What comes as text is confined, unless `sandbox` is False.
    """
    chosen = Options.of(options)
    if not isinstance(problem, str | os.PathLike):
        raise UsageError(f"the problem must be a path or source text, but is {problem!r:.100}")
    several = isinstance(solution, Iterable) and not isinstance(solution, str | bytes | Mapping)
    given: list[Any] = list(solution) if several else [solution]  # type: ignore[arg-type]
    names = ["solution.py"] if len(given) == 1 else [f"solution_{index}.py" for index in range(len(given))]
    with scratch_folder() as folder:
        if isinstance(problem, str) and "\n" in problem:
            write_source(path := folder / "problem" / "reference.py", problem)
            problem = path
        found = [_submitted(each, folder / "problem" / name) for each, name in zip(given, names, strict=True)]
        return [record for record, _ in measured(submission.locate(problem, found, folder), chosen)]
