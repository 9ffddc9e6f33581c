"""Says why a job was refused, or got no verdict."""

from harness.errors import MachineFault, UsageError


class BrokenProblem(UsageError):
    """The reference cannot be loaded or run, so its solutions get no verdict."""


class QueueFull(UsageError):
    """The job can be submitted again later."""


class Closed(UsageError):
    """The grader takes no more jobs."""


FAULTS: dict[str, type[UsageError]] = {"problem": BrokenProblem, "machine": MachineFault}  # By their names over HTTP.


def fault_of(error: BaseException) -> str:
    return "problem" if isinstance(error, BrokenProblem) else "machine"
