"""These are the messages that a runner sends to the judge. A solution could write any of them, so none is trusted."""

import math
from dataclasses import dataclass, field

from harness.build.journal import BuildEvent
from harness.errors import MACHINE_CLAIMS, FailedStatus
from harness.problem.state import Entry
from harness.record import KernelTime


@dataclass(frozen=True)
class Event:
    """Tells of a build while a request is being served. It is no reply."""

    name: BuildEvent


@dataclass(frozen=True)
class UsedFile:
    """Tells of a file that the solution or one of its builds has read, or sought in vain. It is no reply."""

    path: str
    written: bool  # If so, the file is the solution's own product, and no input.


@dataclass(frozen=True)
class Failed:
    """Answers any request that ended in a verdict."""

    status: FailedStatus
    reason: str
    message: str

    def __post_init__(self) -> None:
        if self.status == "not_judged" and self.reason not in ("needs_gpu", *MACHINE_CLAIMS):
            raise ValueError("only the judge can find that cause")


@dataclass(frozen=True)
class Builds:
    """Sums up the extensions that the runner has loaded so far."""

    extensions: int = 0
    launches: int = 0  # Only those under emulation are counted.
    doubtful: bool = False  # Whether emulated code may count on a warp running in lockstep.
    kernels: tuple[str, ...] = ()  # The emulated kernels that have run.
    refusal: str = ""  # Why an emulated launch did not start.
    winners: dict[str, str] = field(default_factory=dict)  # Those of the journal.
    folded: bool = False  # As the journal says.


@dataclass(frozen=True, kw_only=True)
class Reply:
    """Answers a request that has no result. Every other reply extends it."""

    builds: Builds = field(default_factory=Builds)


@dataclass(frozen=True)
class Loaded(Reply):
    found: bool  # Whether the file defines the model's class.


@dataclass(frozen=True)
class Checked(Reply):
    passes: bool


@dataclass(frozen=True)
class Constructed(Reply):
    manifest: list[Entry]


@dataclass(frozen=True)
class Precompiled(Reply):
    late: list[int]  # The indices of the examples that ran out of time.


@dataclass(frozen=True)
class OutputSlot:
    """Says where in the output buffer a tensor was copied."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Work:
    """Sums up what PyTorch's operators and emulated kernels did in a call."""

    amount: int  # With that of cuBLAS, and the elements of the library's operators unless they are the solution's.
    computes: bool
    # The time in emulated kernels: in the solution's own, and in those that it has borrowed.
    own_ns: int = 0
    borrowed_ns: int = 0


@dataclass(frozen=True)
class Called(Reply):
    outputs: list[OutputSlot | None]  # None stands for a gradient that autograd does not reach.
    time_ms: float
    host_ms: float
    extra_bytes: int | None
    changed_weights: list[str]
    kernels: list[KernelTime] | None
    keys: list[str]  # Of the dicts in its result.
    reused: bool  # Whether an output lies in memory that an earlier call has returned.
    work: Work | None
    owns_extension: bool = False  # On a CPU, whether the solution has loaded one that is not the project's.

    def __post_init__(self) -> None:
        numbers = [self.time_ms, self.host_ms, *(each.time_ms for each in self.kernels or ())]
        numbers += [each.resources.occupancy for each in self.kernels or () if each.resources]
        if not all(map(math.isfinite, numbers)) or any(each.counters for each in self.kernels or ()):
            raise ValueError("a number is not finite, or is not a runner's to give")
