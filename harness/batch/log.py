"""Appends a batch's records to its file, a solution at a time, and reads them back when a stopped run resumes."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness.errors import MachineFault, UsageError
from harness.record import Record
from harness.scoring import results

Place = tuple[int, int]  # The offset and the size of a solution's lines.


def keyed(key: str, records: list[Record]) -> list[Record]:
    return [replace(record, batch_key=key, batch_records=len(records)) for record in records]


class Log:
    """Each record holds its solution's key and how many records that has, so the file needs no index."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            raise UsageError(f"--out {path} is not a plain file, so a run could not resume from it")
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise UsageError(f"another run is writing to {path}") from None

    def finished(self) -> Iterator[tuple[str, list[Record]]]:
        return ((key, records) for key, _, records in self.placed())

    def placed(self) -> Iterator[tuple[str, Place, list[Record]]]:
        """Yields each solution's key, place and records, and then drops a last solution that was half written."""
        self._file.seek(0)
        group: list[Record] = []
        position = start = whole = 0
        for number, line in enumerate(self._file, 1):
            if results.is_torn(line):
                break
            position += len(line)
            if line.strip():
                record = results.parse_line(line, number, self._path)
                if record.batch_key is None:
                    raise UsageError(f"line {number} of {self._path} is not from a batch: choose another file")
                group = [*group, record] if group and group[0].batch_key == record.batch_key else [record]
                start = position - len(line) if len(group) == 1 else start
                if len(group) == record.batch_records:
                    yield record.batch_key, (start, position - start), group
                    group, whole = [], position
        self._file.truncate(whole)

    def at(self, place: Place) -> list[Record]:
        return results.parse(os.pread(self._file.fileno(), place[1], place[0]).decode(), self._path)

    def append(self, key: str, records: list[Record]) -> Place:
        lines = [record.to_json() for record in keyed(key, records)]
        # Nothing may stay in the file's buffer, where closing the file would try to write it again.
        data, descriptor = "".join(f"{line}\n" for line in lines).encode(), self._file.fileno()
        whole, size = os.fstat(descriptor).st_size, len(data)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, whole)
            cause = f"{self._path} cannot be written ({error.strerror})"
            raise MachineFault(f"{cause}: it keeps what was graded, and the same command resumes") from None
        return whole, size

    def close(self) -> None:
        self._file.close()
