"""Stores verdicts in a batch's file, and finds them again by their keys."""

import sqlite3
import threading
from pathlib import Path

from harness.batch.log import Log
from harness.record import Record


class Journal:
    """Its index is made anew at each start, in a temporary file, so memory does not grow with the verdicts."""

    def __init__(self, path: Path) -> None:
        self._log, self._lock = Log(path), threading.Lock()
        self._index = sqlite3.connect("", check_same_thread=False)
        try:
            self._index.execute("create table places (key text primary key, start, size) without rowid")
            for key, place, _ in self._log.placed():
                self._enter(key, place)
        except BaseException:
            self.close()
            raise

    def _enter(self, key: str, place: tuple[int, int]) -> None:
        self._index.execute("replace into places values (?, ?, ?)", (key, *place))

    def add(self, key: str, records: list[Record]) -> None:
        with self._lock:
            self._enter(key, self._log.append(key, records))

    def find(self, key: str) -> list[Record] | None:
        with self._lock:
            place = self._index.execute("select start, size from places where key = ?", (key,)).fetchone()
            return self._log.at(place) if place else None

    def close(self) -> None:
        with self._lock:
            self._index.close()
            self._log.close()
