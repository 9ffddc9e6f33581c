"""Says whether a stored row is stale. Beside each file of records lies a ledger of the work that they measured."""

import functools
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.problem.source import LIBRARY, source_hash
from harness.record import TIMING_METHOD, Record
from harness.scoring import results


@dataclass
class Work:
    """The digests of a row's trace, and whether the source at the last revalidation still did that work."""

    measured: str  # Tells this measurement of the row from any other.
    text: str
    code: str
    tools: str  # The versions of nvcc and torch that gave the digests.
    same: bool = True


@dataclass
class Source:
    """A solution and its reference at the last revalidation."""

    hashes: list[str]
    without_comments: str


def _row_name(record: Record) -> str:
    return " ".join([record.solution, record.case, record.dtype, record.layout, record.pass_])


def measurement_of(record: Record) -> str:
    return f"{record.date} {record.source_hash}"


@dataclass
class Ledger:
    path: Path
    gpu: dict[str, Any] | None = None  # For the records that do not describe theirs.
    sources: dict[str, Source] = field(default_factory=dict)  # By solution.
    rows: dict[str, Work] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Ledger":
        if not path.exists():
            return cls(path)
        try:
            stored = json.loads(path.read_bytes())
            sources = {name: Source(**each) for name, each in stored["sources"].items()}
            return cls(path, stored["gpu"], sources, {name: Work(**each) for name, each in stored["rows"].items()})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"{path} is not a ledger ({error!r}): restore it, or delete it") from None

    def write(self) -> None:
        """Each entry gets one line, which keeps diffs short."""

        def table(entries: dict[str, Any]) -> str:
            lines = (f"  {json.dumps(name)}: {json.dumps(asdict(each))}" for name, each in sorted(entries.items()))
            return "{\n" + ",\n".join(lines) + "\n }"

        parts = {"gpu": json.dumps(self.gpu), "sources": table(self.sources), "rows": table(self.rows)}
        text = "{\n" + ",\n".join(f' "{name}": {part}' for name, part in parts.items()) + "\n}\n"
        scratch = self.path.with_suffix(".partial")
        scratch.write_text(text, encoding="utf-8")
        scratch.replace(self.path)

    def work_of(self, record: Record) -> Work | None:
        work = self.rows.get(_row_name(record))
        return work if work and work.measured == measurement_of(record) else None

    def enter(self, record: Record, work: Work) -> None:
        self.rows[_row_name(record)] = work


class Checkout:
    """A folder with problems/ and results/. It reads each file once, so make a new one after a change."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        own = self.root / LIBRARY.name
        self.library = own if (own / "__init__.py").is_file() else LIBRARY
        self._ledger = functools.cache(Ledger.read)
        self._hash = functools.cache(lambda path: source_hash(path, self.library) if path.is_file() else None)

    def ledger(self, record: Record) -> Ledger:
        return self._ledger(results.path_of(record, self.root / "results").with_suffix(".work.json"))

    def files(self, record: Record) -> list[Path]:
        """Returns the row's solution and its reference."""
        return [self.root / "problems" / record.problem / name for name in (record.solution, "reference.py")]

    def level(self, record: Record) -> int:
        """Reads the reference's `LEVEL` from its text, since rendering the page runs no problem."""
        reference = self.files(record)[1]
        found = re.search(rb"^LEVEL = (\d+)", reference.read_bytes(), re.MULTILINE) if reference.is_file() else None
        return int(found[1]) if found else 1

    def hashes(self, record: Record) -> list[str]:
        """A file that lies elsewhere cannot be compared, and counts as unchanged."""
        measured = record.source_hash, record.reference_hash
        return [self._hash(path) or old or "" for path, old in zip(self.files(record), measured, strict=True)]

    def is_unedited(self, record: Record) -> bool:
        return self.hashes(record) == [record.source_hash or "", record.reference_hash or ""]

    def is_stale(self, record: Record) -> bool:
        ledger = self.ledger(record)
        work, source = ledger.work_of(record), ledger.sources.get(record.solution)
        revalidated = work and work.same and source and source.hashes == self.hashes(record)
        return record.timing_method != TIMING_METHOD or not (self.is_unedited(record) or revalidated)
