"""Reduces the records of one solution to what a summary counts."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.record import KernelBenchVerdict, Record, Status
from harness.scoring.scores import geometric_mean

NO_SOLUTION = "no_solution"  # The reason in the record that stands for a problem which nobody attempted.
LEAST_CUSTOM_SHARE = 0.5  # Of the work, for a solution's own kernels to be what solves the problem.


def is_built(record: Record) -> bool:
    """Says whether the solution compiled and could be imported, which is what a compile rate counts."""
    return record.status != "build_error" and record.reason not in ("import_error", "build_timeout")


def status_of(record: Record) -> Status:
    """A stored record may say `not_judged` of a mismatch that the solution's own choice of weights brought about."""
    is_own_doing = (record.status, record.reason) == ("not_judged", "weights_not_shared")
    return "incorrect" if is_own_doing else record.status


def deciding(records: Sequence[Record]) -> Record:
    """Returns the record that gives a solution its status: a failed one, else one not judged, else the first."""
    return min(records, key=lambda record: (record.status == "correct", status_of(record) == "not_judged"))


@dataclass(frozen=True, slots=True)
class Grade:
    problem: tuple[int | None, str, str | None]  # Its level, its name and the hash of its reference.
    status: Status
    reason: str
    compiled: bool
    eager: float | None  # The speed-up over that baseline.
    tuned: float | None
    under_floor: bool
    kernelbench: KernelBenchVerdict | None
    custom_share: float | None  # The least of its runs', where that was measured.
    only_pytorch: bool | None  # Whether it gave right answers with no kernel of its own. None: it is not known.

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Grade":
        """A solution is correct if all its runs are, and its speed-up is their geometric mean."""
        decisive = deciding(records)
        timed = records if decisive.status == "correct" else ()
        theirs = [record.kernelbench for record in records if record.kernelbench]
        shares = [record.custom_share for record in records if record.custom_share is not None]
        is_right = all(record.status == "correct" or record.reason == "not_custom" for record in records)
        return cls(
            (decisive.level, decisive.problem, decisive.reference_hash),
            status_of(decisive),
            decisive.reason,
            all(map(is_built, records)),
            geometric_mean(record.speedup for record in timed),
            geometric_mean(record.speedup_tuned for record in timed),
            any("under_floor" in record.flags for record in records),
            min(theirs, key=lambda verdict: (verdict.correct, verdict.compiled), default=None),
            min(shares, default=None),
            (not any(shares) if shares else None) if is_right else False,
        )

    @property
    def correct(self) -> bool:
        return self.status == "correct"
