"""Judges a reference as its own solution, which times its baselines and shows how much memory its problem takes."""

from dataclasses import replace
from pathlib import Path

from harness.batch import work
from harness.batch.tasks import Task
from harness.options import Options
from harness.problem.locate import Job
from harness.problem.source import write_source

LEAST_SOLUTIONS = 9  # Of the problem, before one more evaluation pays.
SOLUTION = """
from pathlib import Path

from harness.problem.source import run_module

ModelNew = run_module(Path({!r}), "kernelgauge_control").Model
"""


def job_of(task: Task, scratch: Path) -> Job:
    write_source(solution := scratch / "control" / "solution.py", SOLUTION.format(str(task.reference.absolute())))
    return work.job_of(Task(task.problem, task.reference, "control", solution), scratch)


def options_of(options: Options) -> Options:
    """The reference is trusted, and has no kernels of its own to look at."""
    return replace(options, sandbox=False, require_custom=False, profile=False, ncu=False)
