"""Finds out what KernelBench's own rule would have said of a solution."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from harness.errors import Failure
from harness.judge.attribution import attributed
from harness.judge.context import JobContext
from harness.judge.runner_client import RunnerClient
from harness.record import KernelBenchVerdict, Record
from harness.runner.requests import KernelBenchCheck
from harness.scoring.grades import is_built

OUT_OF_REACH = ("needs_gpu", "no_toolchain", "too_large", "emulation_timeout")


def verdict(
    record: Record, start: Callable[[], RunnerClient], context: JobContext, solution: Path
) -> KernelBenchVerdict | None:
    """Returns None if this machine cannot tell. KernelBench calls a solution compiled if its file can be imported."""
    if record.reason in OUT_OF_REACH or record.shrunk:
        return None
    compiled = is_built(record) or record.checked_calls is not None  # It may build on its first call, as Triton does.
    if not compiled or record.status == "timeout":
        return KernelBenchVerdict(compiled, correct=False)
    runners: list[RunnerClient] = []

    def passes() -> bool:
        runners.append(runner := start())
        with contextlib.closing(runner):
            return runner.ask(KernelBenchCheck(record.dtype)).passes

    try:
        return KernelBenchVerdict(True, attributed(passes, context, solution))
    except Failure as failure:
        return None if failure.status == "not_judged" else KernelBenchVerdict(runners[-1].replied, correct=False)
