"""Builds and grades one task."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.batch.tasks import Task
from harness.build.cache import FAILED_BUILDS
from harness.errors import MachineFault, UsageError
from harness.evaluation import JudgeLost, judged, messages
from harness.judge.messages import BuildRequest, End
from harness.options import Options
from harness.problem.locate import Job
from harness.process import cancellation
from harness.process.channel import Ended
from harness.record import Record, Times

RETRIES = 3  # Of an evaluation whose worker or machine died.
KILLED = "its process crashed with SIGKILL"  # A record says this of a runner, be it the solution's or a baseline's.
Capability = tuple[int, int] | None


@dataclass
class Outcome:
    """Holds a task's records, or an error that is not the solution's fault and that a later run tries again."""

    records: list[Record] = field(default_factory=list)
    baselines: dict[str, Times] = field(default_factory=dict)
    error: str | None = None
    broken: bool = False  # Whether the error names the problem, and not the solution.
    memory_share: float = 0.0  # As in `Judged`.


def job_of(task: Task, scratch: Path) -> Job:
    """`scratch` carries from the build to the evaluation what the cache does not: failures, and a sandbox's builds."""
    return Job(
        task.problem,
        task.reference,
        (task.solution,),
        environment={FAILED_BUILDS: str(scratch)},
        tracks_inputs=True,
        folders=[task.solution] * task.owns_folder,
        texts=[task.reference, task.solution] if task.reference_is_text else [],
        scratch=scratch,
    )


def build(job: Job, options: Options, capability: Capability) -> None:
    """Builds for a GPU of this capability, or for the emulator, in processes that see no GPU."""
    hidden = replace(job, environment={**job.environment, "CUDA_VISIBLE_DEVICES": ""})
    with contextlib.suppress(Ended, ConnectionError):
        list(messages("builder", BuildRequest(hidden, options, capability), End))


def _attempt(job: Job, options: Options) -> tuple[Outcome, int]:
    """Also says how many retries such an outcome is worth."""
    outcome = Outcome()
    try:
        for item in judged(job, options):
            if item.record.reason == "no_toolchain":
                return Outcome(error=item.record.message), 0
            outcome.records.append(item.record)
            outcome.memory_share = max(outcome.memory_share, item.memory_share)
            if item.samples and item.samples.baselines:
                outcome.baselines[item.record.run] = item.samples.baselines
    except UsageError as error:
        failed = Outcome(error=str(error), broken=not isinstance(error, MachineFault))
        if isinstance(error, JudgeLost) or KILLED in str(error):
            return failed, RETRIES
        return failed, 0 if failed.broken else 1  # A lost worker can pass for a fault of the machine.
    except ConnectionError as error:
        return Outcome(error=f"the server that starts workers has ended ({error.strerror})"), RETRIES
    return outcome, RETRIES if any(KILLED in record.message for record in outcome.records) else 0


def judge(job: Job, options: Options) -> Outcome:
    """A worker may have been killed from outside, so that counts only if it happens every time."""
    retried = 0
    while True:
        outcome, retries = _attempt(job, options)
        cancellation.current().check()  # Its files may have been taken away, which says nothing of its problem.
        if retried >= retries:
            return outcome
        retried += 1
