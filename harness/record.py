"""A record is the result of one solution on one case, dtype, layout and pass. Every table is a view of records."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT = 1
TIMING_METHOD = 1  # Raise it with any change to how times are taken: every stored row is then stale.
NAME_LENGTH = 300  # Of a kernel's name, at most.
Status = Literal["correct", "incorrect", "build_error", "runtime_error", "timeout", "not_judged"]
Times = dict[str, list[float]]  # Milliseconds of each round, by baseline.


@dataclass
class Samples:
    """Holds the times behind a record."""

    solution: list[float] = field(default_factory=list)
    host: list[float] = field(default_factory=list)
    baselines: Times = field(default_factory=dict)
    paired: bool = True  # Whether the baselines were timed in the same rounds.
    confirmed: bool | None = None  # By the judge's clock. If False, `solution` is not from the baselines' rounds.


@dataclass(frozen=True)
class Resources:
    """Says what a kernel's longest launch takes of a multiprocessor."""

    blocks: int
    threads: int
    registers: int
    spill_bytes: int | None  # A thread's local memory, which also holds the arrays that no register can.
    shared_bytes: int
    occupancy: float
    limited_by: str


@dataclass(frozen=True)
class Counters:
    """Holds what Nsight Compute read of a kernel's longest launch."""

    compute_share: float
    memory_share: float
    dram_share: float
    l2_share: float
    l2_hit_rate: float
    achieved_occupancy: float
    bank_conflicts: float
    waves: float
    bound: str


@dataclass
class KernelTime:
    name: str
    launches: int
    time_ms: float
    custom: bool
    resources: Resources | None = None
    counters: Counters | None = None

    @property
    def function(self) -> str:
        """Returns its qualified name, without its types."""
        head = re.split(r"[<(]", self.name.replace("(anonymous namespace)::", ""))[0].split()
        return head[-1] if head and head[0] not in ("Memcpy", "Memset") else ""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "KernelTime":
        kinds = {"resources": Resources, "counters": Counters}
        return cls(**stored | {name: kind(**stored[name]) for name, kind in kinds.items() if stored.get(name)})


@dataclass(frozen=True)
class KernelBenchVerdict:
    compiled: bool
    correct: bool


@dataclass
class Record:
    """docs/records.md describes each field. What was not measured is None."""

    problem: str
    solution: str
    case: str
    dtype: str
    layout: str
    pass_: str
    device: str
    status: Status = "correct"
    reason: str = "ok"
    message: str = ""
    flags: list[str] = field(default_factory=list)

    time_ms: float | None = None
    time_ci_ms: list[float] | None = None
    samples: int | None = None
    host_ms: float | None = None
    eager_ms: float | None = None
    speedup: float | None = None
    speedup_ci: list[float] | None = None
    tuned_ms: float | None = None
    speedup_tuned: float | None = None
    speedup_tuned_ci: list[float] | None = None
    baselines_ms: dict[str, float] = field(default_factory=dict)
    win: bool | None = None
    floor_ms: float | None = None
    floor_share: float | None = None
    bandwidth_gbps: float | None = None
    peak_tflops: float | None = None
    extra_memory_bytes: int | None = None
    custom_share: float | None = None
    kernels: list[KernelTime] | None = None

    emulated: bool = False
    oracle: str | None = None
    atol: float | None = None
    rtol: float | None = None
    tf32: bool | None = None
    mode: str | None = None
    weights: str | None = None
    frozen_weights: bool = False
    only_case: bool = False
    stress_draws: int | None = None
    checked_calls: int | None = None

    seed: int | None = None
    source_hash: str | None = None
    reference_hash: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    date: str | None = None
    batch_key: str | None = None
    batch_records: int | None = None
    timing_method: int = 1  # That of the records which were stored without this field.
    gpu: dict[str, Any] | None = None
    excused_elements: int | None = None
    inconclusive_draws: int | None = None
    batch_inputs: dict[str, str | None] | None = None
    output: str | None = None
    level: int | None = None
    extra: dict[str, Any] | None = None
    kernelbench: KernelBenchVerdict | None = None
    ncu_error: str | None = None
    plans: dict[str, str] | None = None
    time_confirmed: bool | None = None
    shrunk: dict[str, int] | None = None

    @property
    def run(self) -> str:
        """Returns a key that two records share if the same baselines hold for both."""
        row = [self.case, self.dtype, self.layout, self.pass_]
        return json.dumps([self.reference_hash, self.device, self.gpu, *row])

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT} | {name.removesuffix("_"): value for name, value in asdict(self).items()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Record":
        values = dict(stored)
        if (version := values.pop("format", None)) != FORMAT:
            raise ValueError(f"the record has format {version!r}, and this release reads format {FORMAT}")
        values["pass_"] = values.pop("pass", None)
        if values.get("kernels") is not None:
            values["kernels"] = [KernelTime.from_dict(kernel) for kernel in values["kernels"]]
        if values.get("kernelbench") is not None:
            values["kernelbench"] = KernelBenchVerdict(**values["kernelbench"])
        return cls(**values)
