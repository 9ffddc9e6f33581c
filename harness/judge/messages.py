"""These are the messages between a supervisor and the workers that it starts. This module imports no torch."""

from dataclasses import dataclass
from typing import Literal

from harness.options import Options
from harness.problem.locate import Job
from harness.record import Record, Samples


@dataclass(frozen=True)
class Request:
    """A worker gets one request, and nothing else. The auditor needs no more fields than these."""

    job: Job
    options: Options


@dataclass(frozen=True)
class JudgeRequest(Request):
    done: int  # How many records an earlier judge has sent, which this one skips.


@dataclass(frozen=True)
class BuildRequest(Request):
    capability: tuple[int, int] | None  # Of the GPU that will judge, or None if builds will be emulated.


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    doing: str


@dataclass(frozen=True)
class Judged:
    record: Record
    samples: Samples | None
    memory_share: float = 1.0  # Of its GPU, by an estimate. It is 1 if the GPU cannot be shared.


@dataclass(frozen=True)
class Error:
    """Says why a problem or a solution gets no verdict."""

    message: str
    by_machine: bool = False  # If so, neither of them is at fault.


@dataclass(frozen=True)
class RetryWithoutStress:
    """Asks for a new judge, because a stressed input made the reference assert on the device."""

    done: int


@dataclass(frozen=True)
class Finding:
    level: Literal["fail", "warning", "skipped"]
    text: str


@dataclass(frozen=True)
class Audited:
    case: str
    dtype: str | None
    findings: list[Finding]
    ran: bool  # False if the case was skipped, or the findings come from its shapes alone.


@dataclass(frozen=True)
class VisibleGpu:
    name: str  # The value of CUDA_VISIBLE_DEVICES that picks it.
    capability: tuple[int, int]
    description: str = ""  # For a prompt.


@dataclass(frozen=True)
class End:
    """A worker sends this last."""
