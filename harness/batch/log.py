"""Appends a batch's records to its file, a solution at a time, and reads them back when a stopped run resumes."""

import fcntl
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness.errors import UsageError
from harness.record import Record
from harness.scoring import results

_START = b'{"format": '


def _is_torn(line: bytes) -> bool:
    ours = line[: len(_START)] == _START[: len(line)] and b'"batch_key": null' not in line
    return ours and not line.endswith(b"\n")


class Log:
    """Each record holds its solution's key and how many records that has, so the file needs no index."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise UsageError(f"another run is writing to {path}") from None

    def finished(self) -> Iterator[tuple[str, list[Record]]]:
        """Yields each solution's key and records, and then drops a last solution that was half written."""
        self._file.seek(0)
        group: list[Record] = []
        position = whole = 0
        for number, line in enumerate(self._file, 1):
            if _is_torn(line):
                break
            position += len(line)
            if line.strip():
                record = results.parse_line(line, number, self._path)
                if record.batch_key is None:
                    raise UsageError(f"line {number} of {self._path} is not from a batch: choose another file")
                group = [*group, record] if group and group[0].batch_key == record.batch_key else [record]
                if len(group) == record.batch_records:
                    yield record.batch_key, group
                    group, whole = [], position
        self._file.truncate(whole)

    def append(self, key: str, records: list[Record]) -> None:
        lines = [replace(record, batch_key=key, batch_records=len(records)).to_json() for record in records]
        self._file.write("".join(f"{line}\n" for line in lines).encode())
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
